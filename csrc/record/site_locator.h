/// Turns a Python stack into a Site. Everything here needs the GIL.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <string>

#include "../tape/sites.h"
#include "python_stack.h"

namespace gradwalk::trace {

/// Tells owners apart without running Python code, in which a Ctrl-C would be lost.
struct Owners {
  /// Tried in order against the start of a file's name. No match means the user's.
  std::vector<std::pair<std::string, Owner>> prefixes;
  std::vector<std::pair<py::object, Owner>> codes;

  std::vector<std::string> frameworks;  ///< parts of the names of their files

  /// The keys are code objects, or the starts of the names of files.
  static Owners from(const py::dict& owners_by_key);
  Owner of(PyCodeObject* code) const;
  const std::pair<std::string, Owner>* prefix_of(std::string_view file) const;
};

class SiteLocator {
 public:
  /// Stands for a site while torch.compile is at work.
  static constexpr Id kCompiling = kNoId - 1;

  explicit SiteLocator(Owners owners) : owners_(std::move(owners)) {}

  const Sites& sites() const { return sites_; }
  /// The site of the stack that ends in `frame`, which may be null.
  Id locate(StackFrame frame, bool with_callers = false);
  /// For a frame in a library, the nearest one around it that is not in the same package.
  StackFrame outside_package(StackFrame frame);
  /// A site of another trace, as if it had been reached from the site `caller` of this one.
  Id copy_site(const Sites& others, Id site, Id caller);
  Owner owner_of(PyCodeObject* code);

  Id module_number(py::handle module);
  /// When `replica` runs, `original` counts as running.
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
