#include "sites.h"

namespace gradwalk::trace {
namespace {

bool refers_to(const py::object& weak, PyObject* object) {
#if PY_MINOR_VERSION >= 13
  PyObject* target = nullptr;
  PyWeakref_GetRef(weak.ptr(), &target);
  Py_XDECREF(target);
  return target == object;
#else
  return PyWeakref_GET_OBJECT(weak.ptr()) == object;
#endif
}

}  // namespace

Owner Owners::of(PyCodeObject* code) const {
  for (const auto& [known, owner] : codes) {
    if (known.ptr() == reinterpret_cast<PyObject*>(code)) return owner;
  }
  const char* utf8 = PyUnicode_AsUTF8(code->co_filename);
  if (!utf8) PyErr_Clear();
  const std::string_view file = utf8 ? utf8 : "";
  for (const auto& [prefix, owner] : prefixes) {
    if (file.substr(0, prefix.size()) == prefix) return owner;
  }
  return Owner::User;
}

size_t Sites::Hash::operator()(const Site& site) const {
  size_t hash = 0;
  for (const Id part : {site.inner, site.via, site.near, site.user, site.module}) {
    hash = hash * 1000003 + part;
  }
  return hash;
}

size_t Sites::Hash::operator()(const std::pair<PyCodeObject*, int>& key) const {
  return reinterpret_cast<uintptr_t>(key.first) * 8191 + key.second;
}

Owner Sites::owner_of(PyCodeObject* code) {
  auto found = codes_.find(code);
  if (found == codes_.end()) {
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(code));
    found = codes_.emplace(code, Code{std::move(held), owners_.of(code)}).first;
  }
  return found->second.owner;
}

Id Sites::frame_number(StackFrame frame, Owner owner) {
  if (!frame) return kNoId;
  PyCodeObject* code = frame.code();
  const int offset = frame.offset();
  const auto [entry, is_new] = frame_numbers_.emplace(std::pair(code, offset), frames_.size());
  if (is_new)
    frames_.push_back({codes_.at(code).code, offset, PyCode_Addr2Line(code, offset), owner});
  return entry->second;
}

Id Sites::module_number(py::handle module) {
  if (!module) return kNoId;
  const auto found = module_numbers_.find(module.ptr());
  if (found != module_numbers_.end() && refers_to(modules_[found->second], module.ptr())) {
    return found->second;
  }
  auto weak = py::reinterpret_steal<py::object>(PyWeakref_NewRef(module.ptr(), nullptr));
  if (!weak) {
    PyErr_Clear();
    return kNoId;
  }
  modules_.push_back(std::move(weak));
  return module_numbers_[module.ptr()] = modules_.size() - 1;
}

Id Sites::locate(StackFrame frame) {
  Site site;
  StackFrame inner, via;
  // A module met for the first time is the occasion to note those around it, which may run no op.
  bool wants_module = true;
  for (; frame && (site.user == kNoId || wants_module); frame = frame.caller()) {
    const Owner owner = owner_of(frame.code());
    if (owner == Owner::Boundary) break;
    if (owner == Owner::Compiler) return kCompiling;
    if (owner == Owner::ModuleCall && wants_module) {
      const size_t known = modules_.size();
      const Id module = module_number(frame.first_argument("self"));
      if (site.module == kNoId) site.module = module;
      wants_module = modules_.size() > known;
    } else if (owner == Owner::Plumbing && site.near == kNoId) {
      via = frame;
      if (!inner) inner = frame;
    } else if (owner == Owner::User && site.user == kNoId) {
      site.user = frame_number(frame, owner);
      if (site.near == kNoId) site.near = site.user;
    } else if (owner == Owner::Library && site.near == kNoId) {
      site.near = frame_number(frame, owner);
    }
  }
  site.inner = frame_number(inner, Owner::Plumbing);
  site.via = via == inner ? site.inner : frame_number(via, Owner::Plumbing);
  const auto [entry, is_new] = site_numbers_.emplace(site, sites_.size());
  if (is_new) sites_.push_back(site);
  return entry->second;
}

bool Sites::on_one_line(Id a, Id b) const {
  const Id first = (*this)[a].near, second = (*this)[b].near;
  return first != kNoId && second != kNoId && frames_[first].line == frames_[second].line &&
         frames_[first].code.is(frames_[second].code);
}

}  // namespace gradwalk::trace
