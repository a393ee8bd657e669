#include "module_parameters.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <vector>

namespace gradwalk {
namespace {

/// Note [Listing parameters waits for memory]
/// A module's tables lie five pointers away from it, and each step is a cache miss. So modules are
/// read a level at a time, each step for the whole level before the next, which lets the
/// misses overlap. A second pass, over the copy, puts the parameters in torch's depth-first order.
class ModuleTree {
 public:
  explicit ModuleTree(py::handle root) {
    modules_.push_back({{{}, py::reinterpret_borrow<py::object>(root)}, kNoParent});
    for (size_t done = 0; done < modules_.size();) {
      const size_t size = std::min(kBatch, modules_.size() - done);
      read_batch(done, size);
      done += size;
    }
  }

  /// Returns the lists that `parameters_of` describes, and moves the parameters out of the tree.
  py::tuple take_parameters() {
    struct PendingChildren {
      Range children;
      size_t prefix_size;
    };
    py::list names(parameters_.size()), values(parameters_.size());
    size_t filled = 0;
    std::string path;
    std::vector<PendingChildren> stack{{{0, 1}, 0}};
    while (!stack.empty()) {
      PendingChildren& level = stack.back();
      if (level.children.begin == level.children.end) {
        stack.pop_back();
        continue;
      }
      const ModuleEntry& module = modules_[level.children.begin++];
      path.resize(level.prefix_size);
      if (module.member.name) append_name(path, module.member.name) += '.';
      const size_t prefix_size = path.size();
      for (uint32_t i = module.parameters.begin; i < module.parameters.end; ++i, ++filled) {
        append_name(path, parameters_[i].name);
        PyObject* name = PyUnicode_DecodeUTF8(path.data(), path.size(), kAnyCharacter);
        if (!name) throw py::error_already_set();
        PyList_SET_ITEM(names.ptr(), filled, name);
        PyList_SET_ITEM(values.ptr(), filled, parameters_[i].value.release().ptr());
        path.resize(prefix_size);
      }
      if (module.children.begin != module.children.end)
        stack.push_back({module.children, prefix_size});
    }
    return py::make_tuple(names, values, classes_);
  }

 private:
  /// The number of modules that are read together, which covers a whole level of most trees. With
  /// more, the first ones would leave the cache before they are used.
  static constexpr size_t kBatch = 1024;
  static constexpr uint32_t kNoParent = UINT32_MAX;
  static constexpr const char* kAnyCharacter = "surrogatepass";

  /// A parameter or a submodule, with its name in the module that owns it.
  struct NamedObject {
    py::object name;
    py::object value;
  };
  /// Consecutive indices into `parameters_` or `modules_`.
  struct Range {
    uint32_t begin = 0;
    uint32_t end = 0;

    void add(uint32_t next) {
      if (begin == end) begin = next;
      end = next + 1;
    }
  };
  /// An item borrowed from one of the tables that `read_tables` was given.
  struct TableItem {
    PyObject* name;
    PyObject* value;
    uint32_t table;
  };
  struct ModuleEntry {
    NamedObject member;
    uint32_t parent;
    Range parameters = {};
    Range children = {};
  };

  /// Reads the parameters and the children of `size` modules, beginning with number `first`.
  void read_batch(size_t first, size_t size) {
    const auto module = [&](size_t i) { return modules_[first + i].member.value.ptr(); };
    std::vector<py::object> attributes(size);
    for (size_t i = 0; i < size; ++i) note_class(Py_TYPE(module(i)));
    for (size_t i = 0; i < size; ++i) {
      attributes[i] =
          py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module(i), nullptr));
      if (!attributes[i]) throw py::error_already_set();
    }
    for (size_t i = 0; i < size; ++i) prefetch_entries(attributes[i]);

    // Finding a key runs no Python, so nothing can free a table before it is held.
    std::vector<PyObject*> found(2 * size);
    for (size_t i = 0; i < 2 * size; ++i)
      found[i] = PyDict_GetItem(attributes[i / 2].ptr(), keys_[i % 2].ptr());
    std::vector<py::object> tables(2 * size);
    for (size_t i = 0; i < 2 * size; ++i) tables[i] = py::reinterpret_borrow<py::object>(found[i]);
    for (size_t i = 0; i < 2 * size; ++i) {
      if (!tables[i]) tables[i] = py::getattr(module(i / 2), keys_[i % 2]);
      // A scripted module's tables are no dicts, and an OrderedDict keeps its order elsewhere.
      if (!PyDict_CheckExact(tables[i].ptr())) tables[i] = py::dict(tables[i].attr("items")());
    }
    for (size_t i = 0; i < 2 * size; ++i) prefetch_entries(tables[i]);
    read_tables(first, tables);
  }

  void note_class(PyTypeObject* type) {
    if (known_classes_.insert(type).second) classes_.append(reinterpret_cast<PyObject*>(type));
  }

  /// Appends the tables' items to `parameters_` and `modules_`. `tables` has two plain dicts for
  /// each module, in the order of `keys_`. This runs no Python, so the borrowed items stay valid.
  void read_tables(uint32_t first, c10::ArrayRef<py::object> tables) {
    entries_.clear();
    for (uint32_t i = 0; i < tables.size(); i += 2) {
      if (PyDict_GET_SIZE(tables[i + 1].ptr()) && is_inside_itself(first + i / 2)) continue;
      for (const uint32_t table : {i, i + 1}) {
        PyObject *dict = tables[table].ptr(), *name, *value;
        Py_ssize_t position = 0, left = PyDict_GET_SIZE(dict);
        while (left-- > 0 && PyDict_Next(dict, &position, &name, &value)) {
          if (value != Py_None) entries_.push_back({name, value, table});
        }
      }
    }
    for (const TableItem& entry : entries_) prefetch_object(entry.value);
    for (const auto& [name, value, table] : entries_) {
      const uint32_t owner = first + table / 2;
      NamedObject member{py::reinterpret_borrow<py::object>(name),
                         py::reinterpret_borrow<py::object>(value)};
      if (table % 2 == 0) {
        modules_[owner].parameters.add(parameters_.size());
        parameters_.push_back(std::move(member));
      } else {
        modules_[owner].children.add(modules_.size());
        modules_.push_back({std::move(member), owner});
      }
    }
  }

  /// Returns whether the module is one of its own ancestors.
  bool is_inside_itself(uint32_t number) const {
    const ModuleEntry& module = modules_[number];
    for (uint32_t at = module.parent; at != kNoParent; at = modules_[at].parent) {
      if (modules_[at].member.value.is(module.member.value)) return true;
    }
    return false;
  }

  static void prefetch_object(PyObject* object) {
    internals::prefetch_line(object);
    // From Python 3.11, the pointer to an object's attributes lies just before it.
    internals::prefetch_line(reinterpret_cast<const char*>(object) - 3 * sizeof(void*));
  }

  /// Starts loading a dict's items. This is only a hint, and reads nothing that Python's headers do
  /// not declare.
  static void prefetch_entries(py::handle table) {
    if (PyDict_GET_SIZE(table.ptr()) == 0) return;
    const auto* dict = reinterpret_cast<const PyDictObject*>(table.ptr());
    const auto* entries = dict->ma_values ? reinterpret_cast<const char*>(dict->ma_values)
                                          : reinterpret_cast<const char*>(dict->ma_keys);
    internals::load_line(entries);
    internals::prefetch_line(entries + 64);
    if (PyDict_GET_SIZE(table.ptr()) > 2) internals::prefetch_line(entries + 128);
  }

  /// Appends a name to `path` as UTF-8, and returns `path`.
  static std::string& append_name(std::string& path, py::handle name) {
    PyObject* text = name.ptr();
    if (PyUnicode_CheckExact(text) && PyUnicode_IS_COMPACT_ASCII(text))
      return path.append(static_cast<const char*>(PyUnicode_DATA(text)),
                         PyUnicode_GET_LENGTH(text));
    const py::bytes utf8 = py::str("{}").format(name).attr("encode")("utf-8", kAnyCharacter);
    return path += std::string(utf8);
  }

  /// Returns an interned string, which a dict finds by its address without comparing the text.
  static py::str interned(const char* text) {
    PyObject* key = PyUnicode_InternFromString(text);
    if (!key) throw py::error_already_set();
    return py::reinterpret_steal<py::str>(key);
  }

  const std::array<py::str, 2> keys_{interned("_parameters"), interned("_modules")};
  ska::flat_hash_set<PyTypeObject*> known_classes_;
  py::list classes_;
  std::vector<TableItem> entries_;
  std::vector<ModuleEntry> modules_;
  std::vector<NamedObject> parameters_;
};

}  // namespace

py::tuple parameters_of(py::handle module) {
  return ModuleTree(module).take_parameters();
}

}  // namespace gradwalk
