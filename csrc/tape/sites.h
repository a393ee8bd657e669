/// Where in the Python program each op ran. Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <vector>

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

struct Frame {
  py::object code;
  int offset;  ///< of the instruction, in bytes
  int line;
  Owner owner;
  bool is_frameworks;  ///< its code copies, shards or broadcasts weights
};

/// Frames and a module, by number; kNoId where there is none.
struct Site {
  Id inner = kNoId;  ///< the innermost frame, if it is plumbing
  Id via = kNoId;    ///< the plumbing that `near` called
  Id near = kNoId;   ///< the innermost frame that is not plumbing
  Id user = kNoId;   ///< the innermost frame in the user's code
  Id module = kNoId;
  /// The user's frames that lie straight above `user`. Only for a write or a possible cut.
  std::array<Id, 2> callers = {kNoId, kNoId};
  /// With those, if `near` is a library's: the frame of another library that called into its
  /// package, or else its own caller.
  Id library_caller = kNoId;

  bool operator==(const Site& other) const {
    return inner == other.inner && via == other.via && near == other.near && user == other.user &&
           module == other.module && callers == other.callers &&
           library_caller == other.library_caller;
  }
};

struct Sites {
  std::vector<Site> sites;
  std::vector<Frame> frames;
  /// Weak references to every module that was running during some op.
  std::vector<py::object> modules;
  /// By module: the user's frame that it was first called from, or kNoId.
  std::vector<Id> callers;

  Site operator[](Id site) const { return site == kNoId ? Site{} : sites.at(site); }

  /// A framework's frames also lie above the ops of each module that it runs.
  bool is_frameworks(Id number) const {
    const Site site = (*this)[number];
    const auto is = [&](Id frame) { return frame != kNoId && frames[frame].is_frameworks; };
    if (is(site.inner == kNoId ? site.near : site.inner)) return true;
    return site.module == kNoId && (is(site.via) || is(site.near));
  }

  bool on_one_line(Id a, Id b) const {
    const Id first = (*this)[a].near, second = (*this)[b].near;
    if (first == kNoId || second == kNoId) return false;
    return frames[first].line == frames[second].line && frames[first].code.is(frames[second].code);
  }
};

}  // namespace gradwalk::trace
