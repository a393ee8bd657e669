/// Classifies torch's operators, and works out which arguments each one reads and writes.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <string>
#include <vector>

#include "../tape/tape.h"

namespace gradwalk::trace {

/// What an operator does with an argument. `Updates` writes it from its old content, `Overwrites`
/// discards that content, and `Rebinds` gives the tensor other memory, as set_() does.
enum class Access : uint8_t { Reads, ShapeOnly, Updates, Overwrites, Rebinds };

/// What the recorder needs to know of one operator overload. It is worked out once per trace.
struct Operator {
  std::string qualified_name;
  uint32_t name;  ///< in Tape::names
  OpKind kind;
  bool by_element;      ///< output i comes from element i of each list
  bool checks_reads;    ///< see Note [Which values are checked]
  bool checks_updates;  ///< the same, for the arguments that it also writes
  bool keeps_finite;    ///< see Note [Sparing a device]
  bool divides;         ///< a division keeps values finite too, if it is by a Python number
  int beta = -1;        ///< the position of the factor of its first argument, as addmm has
  int epsilon = -1;     ///< the position of a norm's `eps`, which it needs to stay finite
  bool is_random;
  std::vector<Access> arguments;
};

/// A cache of the operators and op names that one trace has met.
class Operators {
 public:
  /// Returns the description of a record's operator. Returns null for a record that is not an
  /// operator, such as a custom Function, the engine or a profiler range.
  Operator* find(const at::RecordFunction& record, Tape& tape);
  /// Returns the index of `name` in Tape::names, and adds it there if it is new.
  uint32_t name_number(const std::string& name, Tape& tape);

 private:
  std::deque<Operator> operators_;
  ska::flat_hash_map<const char*, Operator*> by_address_;
  ska::flat_hash_map<std::string, uint32_t> name_numbers_;
};

}  // namespace gradwalk::trace
