/// Which arguments of each of torch's operators it reads, and which it writes.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <string>
#include <vector>

#include "../tape/tape.h"

namespace gradwalk::trace {

enum class Access : uint8_t { Reads, ShapeOnly, Updates, Overwrites, Rebinds };

struct Operator {
  std::string qualified_name;
  uint32_t name;  ///< in Tape::names
  OpKind kind;
  bool by_element;      ///< output i comes from element i of each list
  bool checks_reads;    ///< see Note [Which values are checked]
  bool checks_updates;  ///< the same, for the arguments that it also writes
  bool keeps_finite;    ///< see Note [Sparing a device]
  bool divides;         ///< which is tame too, if it is by a Python number
  int beta = -1;        ///< the position of the factor of its first argument, as addmm has
  int epsilon = -1;     ///< the position of a norm's `eps`, without which it is not tame
  bool is_random;
  std::vector<Access> arguments;
};

class Operators {
 public:
  /// Null for a record that is not an operator: a custom Function, the engine, a profiler range.
  Operator* find(const at::RecordFunction& record, Tape& tape);
  uint32_t name_number(const std::string& name, Tape& tape);

 private:
  std::deque<Operator> operators_;
  ska::flat_hash_map<const char*, Operator*> by_address_;
  ska::flat_hash_map<std::string, uint32_t> name_numbers_;
};

}  // namespace gradwalk::trace
