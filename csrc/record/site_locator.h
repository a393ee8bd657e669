/// Turns a Python stack into a Site. Everything here needs the GIL.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <string>

#include "../tape/sites.h"
#include "python_stack.h"

namespace gradwalk::trace {

/// The rules that say whose code a frame runs. They are applied without running Python code, in
/// which a Ctrl-C would be lost.
struct Owners {
  /// These are tried in order against the start of a file's name. A file with no match is the
  /// user's.
  std::vector<std::pair<std::string, Owner>> prefixes;
  std::vector<std::pair<py::object, Owner>> codes;

  std::vector<std::string> frameworks;  ///< substrings of the names of frameworks' files

  /// Builds the rules from a dict whose keys are code objects or prefixes of file names.
  static Owners from(const py::dict& owners_by_key);
  /// Returns the owner of a code object. An entry in `codes` wins over a prefix.
  Owner of(PyCodeObject* code) const;
  /// Returns the first entry of `prefixes` that matches the file, or null.
  const std::pair<std::string, Owner>* prefix_of(std::string_view file) const;
};

/// Builds a trace's Sites, and gives each distinct site, frame and module one number.
class SiteLocator {
 public:
  /// Takes the place of a site while torch.compile is compiling.
  static constexpr Id kCompiling = kNoId - 1;

  explicit SiteLocator(Owners owners) : owners_(std::move(owners)) {}

  const Sites& sites() const { return sites_; }
  /// Returns the site of the stack whose innermost frame is `frame`, which may be null.
  Id locate(StackFrame frame, bool with_callers = false);
  /// Returns the nearest caller of a library's frame that is outside its package. Any other frame
  /// is returned as it is.
  StackFrame outside_package(StackFrame frame);
  /// Copies a site of another trace, as if it had been reached from the site `caller` of this one.
  /// Returns its number here.
  Id copy_site(const Sites& others, Id site, Id caller);
  Owner owner_of(PyCodeObject* code);

  /// Returns a module's number, or kNoId if it is null or allows no weak reference.
  Id module_number(py::handle module);
  /// Makes `original` count as running whenever `replica` runs.
  void note_replica(py::handle replica, py::handle original);

 private:
  struct Code {
    py::object code;  // held, so that its address stays its own
    Owner owner;
    std::vector<int> lines;  // by instruction; only for long code
  };
  struct Replica {
    py::object replica;  // both are weak references
    py::object original;
  };
  struct Hash {
    size_t operator()(const Site& site) const;
    size_t operator()(const std::pair<PyCodeObject*, int>& key) const;
  };

  Id frame_number(PyCodeObject* code, int offset);
  Id frame_number(StackFrame frame) {
    return frame ? frame_number(frame.code(), frame.offset()) : kNoId;
  }
  static int line_at(Code& code, int offset);
  StackFrame users_frame_above(StackFrame frame);
  Id library_caller_of(StackFrame frame);
  Id site_number(const Site& site);

  Owners owners_;
  Sites sites_;
  ska::flat_hash_map<PyCodeObject*, Code> codes_;
  ska::flat_hash_map<std::pair<PyCodeObject*, int>, Id, Hash> frame_numbers_;
  ska::flat_hash_map<Site, Id, Hash> site_numbers_;
  ska::flat_hash_map<PyObject*, Id> module_numbers_;
  ska::flat_hash_map<PyObject*, Replica> replicas_;
};

}  // namespace gradwalk::trace
