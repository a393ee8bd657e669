/// The places in the Python program at which ops ran. Everything here needs the GIL.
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
  Gradwalk,    ///< gradwalk's own code, which is skipped
  ModuleCall,  ///< nn.Module.__call__
  Boundary,    ///< gradwalk calling the traced code: nothing above it matters
  Compiler,    ///< torch.compile at work: its ops are not the program's
};

/// One instruction of a Python function that was on the stack during an op.
struct Frame {
  py::object code;
  int offset;  ///< of the instruction, in bytes
  int line;
  Owner owner;
  bool is_frameworks;  ///< its code copies, shards or broadcasts weights
};

/// Where an op ran: a few frames of the stack and the running module. Each is a number in `Sites`,
/// or kNoId if there is none. "Plumbing" is torch and the standard library.
struct Site {
  Id inner = kNoId;  ///< the innermost frame, if it is plumbing
  Id via = kNoId;    ///< the plumbing that `near` called
  Id near = kNoId;   ///< the innermost frame that is not plumbing
  Id user = kNoId;   ///< the innermost frame in the user's code
  Id module = kNoId;
  /// The user's frames directly above `user`. They are recorded only for a write or a possible cut.
  std::array<Id, 2> callers = {kNoId, kNoId};
  /// If `near` is in a library, the frame of another library that called into its package, or else
  /// its own caller. It is recorded only when `callers` are.
  Id library_caller = kNoId;

  bool operator==(const Site& other) const {
    return inner == other.inner && via == other.via && near == other.near && user == other.user &&
           module == other.module && callers == other.callers &&
           library_caller == other.library_caller;
  }
};

/// The sites, frames and modules of one trace, each indexed by its number.
struct Sites {
  std::vector<Site> sites;
  std::vector<Frame> frames;
  /// Weak references to every module that was running during some op.
  std::vector<py::object> modules;
  /// For each module, the user's frame that it was first called from, or kNoId.
  std::vector<Id> callers;

  Site operator[](Id site) const { return site == kNoId ? Site{} : sites.at(site); }

  /// Returns whether the site is in a framework's code that copies, shards or broadcasts weights. A
  /// framework's frames also lie above the ops of each module that it runs, so outer frames count
  /// only when no module is running.
  bool is_frameworks(Id number) const {
    const Site site = (*this)[number];
    const auto is = [&](Id frame) { return frame != kNoId && frames[frame].is_frameworks; };
    if (is(site.inner == kNoId ? site.near : site.inner)) return true;
    return site.module == kNoId && (is(site.via) || is(site.near));
  }

  /// Returns whether the `near` frames of two sites are on the same line of the same function.
  bool on_one_line(Id a, Id b) const {
    const Id first = (*this)[a].near, second = (*this)[b].near;
    if (first == kNoId || second == kNoId) return false;
    return frames[first].line == frames[second].line && frames[first].code.is(frames[second].code);
  }
};

}  // namespace gradwalk::trace
