#include "site_locator.h"

#include "../core/names.h"

namespace gradwalk::trace {
namespace {

/// Returns what a weak reference refers to, or null. The result is borrowed, and so valid only
/// until Python next runs.
PyObject* referent(const py::object& weak) {
#if PY_MINOR_VERSION >= 13
  PyObject* target = nullptr;
  PyWeakref_GetRef(weak.ptr(), &target);
  Py_XDECREF(target);
  return target;
#else
  PyObject* target = PyWeakref_GET_OBJECT(weak.ptr());
  return target == Py_None ? nullptr : target;
#endif
}

/// Returns a weak reference to the object, or null if it allows none.
py::object weak_reference(py::handle object) {
  auto weak = py::reinterpret_steal<py::object>(PyWeakref_NewRef(object.ptr(), nullptr));
  if (!weak) PyErr_Clear();
  return weak;
}

/// Disables garbage collection while it exists. A collection runs Python, and so other threads,
/// which may change the tables under the caller.
struct NoCollections {
  const int was_enabled = PyGC_Disable();
  ~NoCollections() {
    if (was_enabled) PyGC_Enable();
  }
};

/// Returns the name of the code's file. The view is valid for as long as the code lives.
std::string_view file_of(PyCodeObject* code) {
  const char* utf8 = PyUnicode_AsUTF8(code->co_filename);
  if (!utf8) PyErr_Clear();
  return utf8 ? utf8 : "";
}

}  // namespace

Owners Owners::from(const py::dict& owners_by_key) {
  Owners owners;
  for (const auto& [key, value] : owners_by_key) {
    const auto owner = value.cast<Owner>();
    if (PyCode_Check(key.ptr())) {
      owners.codes.emplace_back(py::reinterpret_borrow<py::object>(key), owner);
    } else {
      owners.prefixes.emplace_back(py::bytes(key.attr("encode")("utf-8", "replace")), owner);
    }
  }
  return owners;
}

Owner Owners::of(PyCodeObject* code) const {
  for (const auto& [known, owner] : codes) {
    if (known.ptr() == reinterpret_cast<PyObject*>(code)) return owner;
  }
  const auto* prefix = prefix_of(file_of(code));
  return prefix ? prefix->second : Owner::User;
}

const std::pair<std::string, Owner>* Owners::prefix_of(std::string_view file) const {
  for (const auto& prefix : prefixes) {
    if (starts_with(file, prefix.first)) return &prefix;
  }
  return nullptr;
}

size_t SiteLocator::Hash::operator()(const Site& site) const {
  size_t hash = 0;
  for (const Id part : {site.inner, site.via, site.near, site.user, site.module}) {
    hash = hash * 1000003 + part;
  }
  return hash;
}

size_t SiteLocator::Hash::operator()(const std::pair<PyCodeObject*, int>& key) const {
  return reinterpret_cast<uintptr_t>(key.first) * 8191 + key.second;
}

Owner SiteLocator::owner_of(PyCodeObject* code) {
  auto found = codes_.find(code);
  if (found == codes_.end()) {
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(code));
    found = codes_.emplace(code, Code{std::move(held), owners_.of(code)}).first;
  }
  return found->second.owner;
}

Id SiteLocator::frame_number(PyCodeObject* code, int offset) {
  const auto [entry, is_new] =
      frame_numbers_.emplace(std::pair(code, offset), sites_.frames.size());
  if (is_new) {
    const Owner owner = owner_of(code);
    const int line = line_at(codes_.at(code), offset);
    const auto is_in = [&](const std::string& part) {
      return file_of(code).find(part) != part.npos;
    };
    const bool is_frameworks =
        std::any_of(owners_.frameworks.begin(), owners_.frameworks.end(), is_in);
    sites_.frames.push_back({codes_.at(code).code, offset, line, owner, is_frameworks});
  }
  return entry->second;
}

/// Returns the line of an instruction. Python searches from the start of the function, which takes
/// quadratic time over a long generated one, so such a function's lines are cached.
int SiteLocator::line_at(Code& code, int offset) {
  constexpr int kFarFromStart = 8192;
  if (offset < kFarFromStart)
    return PyCode_Addr2Line(reinterpret_cast<PyCodeObject*>(code.code.ptr()), offset);
  if (code.lines.empty()) {
    const NoCollections guard;
    for (const py::handle range : code.code.attr("co_lines")()) {
      const auto [start, end, line] = range.cast<std::tuple<int, int, py::object>>();
      code.lines.resize(end / 2, line.is_none() ? -1 : line.cast<int>());
    }
  }
  return code.lines.at(offset / 2);
}

Id SiteLocator::site_number(const Site& site) {
  const auto [entry, is_new] = site_numbers_.emplace(site, sites_.sites.size());
  if (is_new) sites_.sites.push_back(site);
  return entry->second;
}

Id SiteLocator::module_number(py::handle module) {
  if (!module) return kNoId;
  if (const auto found = replicas_.find(module.ptr());
      found != replicas_.end() && referent(found->second.replica) == module.ptr()) {
    if (PyObject* original = referent(found->second.original)) module = original;
  }
  const auto found = module_numbers_.find(module.ptr());
  if (found != module_numbers_.end() && referent(sites_.modules[found->second]) == module.ptr()) {
    return found->second;
  }
  py::object weak = weak_reference(module);
  if (!weak) return kNoId;
  sites_.modules.push_back(std::move(weak));
  sites_.callers.push_back(kNoId);
  return module_numbers_[module.ptr()] = sites_.modules.size() - 1;
}

void SiteLocator::note_replica(py::handle replica, py::handle original) {
  Replica pair{weak_reference(replica), weak_reference(original)};
  if (pair.replica && pair.original) replicas_[replica.ptr()] = std::move(pair);
}

/// Returns the innermost frame of the user's code, from `frame` outwards, or a null frame.
StackFrame SiteLocator::users_frame_above(StackFrame frame) {
  while (frame && owner_of(frame.code()) != Owner::User) frame = frame.caller();
  return frame;
}

/// Returns Site::library_caller for a frame in a library.
Id SiteLocator::library_caller_of(StackFrame frame) {
  for (const StackFrame above : {outside_package(frame), frame.caller()}) {
    if (above && owner_of(above.code()) == Owner::Library) return frame_number(above);
  }
  return kNoId;
}

Id SiteLocator::locate(StackFrame frame, bool with_callers) {
  Site site;
  StackFrame inner, via;
  // When a module is met for the first time, those around it are noted too: they may run no op.
  bool wants_module = true;
  for (; frame && (site.user == kNoId || wants_module); frame = frame.caller()) {
    const Owner owner = owner_of(frame.code());
    if (owner == Owner::Boundary) break;
    if (owner == Owner::Compiler) return kCompiling;
    if (owner == Owner::ModuleCall && wants_module) {
      const size_t known = sites_.modules.size();
      const Id module = module_number(frame.first_argument("self"));
      if (site.module == kNoId) site.module = module;
      wants_module = sites_.modules.size() > known;
      if (wants_module) sites_.callers[module] = frame_number(users_frame_above(frame));
    } else if (owner == Owner::Plumbing && site.near == kNoId) {
      via = frame;
      if (!inner) inner = frame;
    } else if (owner == Owner::User && site.user == kNoId) {
      site.user = frame_number(frame);
      if (site.near == kNoId) site.near = site.user;
      StackFrame above = with_callers ? frame.caller() : StackFrame();
      for (Id& caller : site.callers) {
        if (!above || owner_of(above.code()) != Owner::User) break;
        caller = frame_number(above);
        above = above.caller();
      }
    } else if (owner == Owner::Library && site.near == kNoId) {
      site.near = frame_number(frame);
      if (with_callers) site.library_caller = library_caller_of(frame);
    }
  }
  site.inner = frame_number(inner);
  site.via = via == inner ? site.inner : frame_number(via);
  return site_number(site);
}

StackFrame SiteLocator::outside_package(StackFrame frame) {
  if (!frame || owner_of(frame.code()) != Owner::Library) return frame;
  const std::string_view file = file_of(frame.code());
  const auto package = file.substr(0, file.find('/', owners_.prefix_of(file)->first.size()));
  while (frame && starts_with(file_of(frame.code()), package)) frame = frame.caller();
  return frame;
}

Id SiteLocator::copy_site(const Sites& others, Id number, Id caller) {
  const auto copy = [&](Id frame, Id otherwise) {
    if (frame == kNoId) return otherwise;
    const Frame& original = others.frames[frame];
    return frame_number(reinterpret_cast<PyCodeObject*>(original.code.ptr()), original.offset);
  };
  const Site site = others[number], outer = sites_[caller];
  return site_number({copy(site.inner, kNoId), copy(site.via, kNoId), copy(site.near, outer.near),
                      copy(site.user, outer.user), outer.module});
}

}  // namespace gradwalk::trace
