/// Where in the Python program each op ran. Everything here needs the GIL.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "python_stack.h"
#include "tape.h"

namespace gradwalk::trace {

namespace py = pybind11;

/// Whose code a frame runs.
enum class Owner : uint8_t {
  User,
  Library,
  Plumbing,    ///< torch and the standard library
  Gradwalk,    ///< passed over
  ModuleCall,  ///< nn.Module.__call__
  Boundary,    ///< gradwalk calling the traced code: nothing above it matters
  Compiler,    ///< torch.compile at work: its ops are not the program's
};

/// Tells owners apart without running Python code, in which a Ctrl-C would be lost.
struct Owners {
  /// Tried in order against the start of a file's name. No match means the user's.
  std::vector<std::pair<std::string, Owner>> prefixes;
  std::vector<std::pair<py::object, Owner>> codes;

  Owner of(PyCodeObject* code) const;
};

struct Frame {
  py::object code;
  int offset;  ///< of the instruction, in bytes
  int line;
  Owner owner;
};

/// Frames and a module, by number; kNoId where there is none.
struct Site {
  Id inner = kNoId;  ///< the innermost frame, if it is plumbing
  Id via = kNoId;    ///< the plumbing that `near` called
  Id near = kNoId;   ///< the innermost frame that is not plumbing
  Id user = kNoId;   ///< the innermost frame in the user's code
  Id module = kNoId;

  bool operator==(const Site& other) const {
    return inner == other.inner && via == other.via && near == other.near && user == other.user &&
           module == other.module;
  }
};

class Sites {
 public:
  static constexpr Id kCompiling = kNoId - 1;

  explicit Sites(Owners owners) : owners_(std::move(owners)) {}

  /// The site of the stack that ends in `frame`, which may be null.
  Id locate(StackFrame frame);
  Id module_number(py::handle module);

  const Site& operator[](Id site) const { return site == kNoId ? nowhere_ : sites_.at(site); }
  const Frame& frame(Id frame) const { return frames_.at(frame); }
  /// Weak references to every module that was running during some op.
  const std::vector<py::object>& modules() const { return modules_; }
  bool on_one_line(Id a, Id b) const;

 private:
  struct Code {
    py::object code;  // held, so that its address stays its own
    Owner owner;
  };
  struct Hash {
    size_t operator()(const Site& site) const;
    size_t operator()(const std::pair<PyCodeObject*, int>& key) const;
  };

  Owner owner_of(PyCodeObject* code);
  Id frame_number(StackFrame frame, Owner owner);

  Owners owners_;
  ska::flat_hash_map<PyCodeObject*, Code> codes_;
  std::vector<Frame> frames_;
  ska::flat_hash_map<std::pair<PyCodeObject*, int>, Id, Hash> frame_numbers_;
  std::vector<Site> sites_;
  ska::flat_hash_map<Site, Id, Hash> site_numbers_;
  std::vector<py::object> modules_;
  ska::flat_hash_map<PyObject*, Id> module_numbers_;
  Site nowhere_;
};

}  // namespace gradwalk::trace
