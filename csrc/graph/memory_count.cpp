#include "memory_count.h"

#include "../core/names.h"

namespace gradwalk {
namespace {

/// How many references a search follows in a row. It takes about ten to get from a checkpoint's
/// hook to a tensor in a tuple among its keyword arguments.
constexpr int kDeepestSearch = 14;

/// Returns whether the tensor may keep its values in other tensors, as a sparse one does.
bool is_composite(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return impl->is_python_dispatch() || !impl->unsafe_storage();
}

/// Visits the plain tensors inside a sparse tensor, or inside a subclass such as DTensor. A plain
/// tensor is visited itself. This may run Python.
void for_each_part(const at::Tensor& tensor, c10::function_ref<void(const at::Tensor&)> visit) {
  if (!is_composite(tensor)) return visit(tensor);
  const py::object object = internals::wrap(tensor);
  py::list parts;
  if (py::hasattr(object, "__tensor_flatten__")) {
    // pybind11's `a[i]` and `a.attr(n)` do not own `a`, so a loop over one needs a variable for it.
    const py::tuple flattened = object.attr("__tensor_flatten__")();
    for (const py::handle name : flattened[0]) parts.append(object.attr(name));
  } else if (tensor.is_sparse()) {
    parts.append(object.attr("_indices")());
    parts.append(object.attr("_values")());
  } else if (tensor.layout() == at::kSparseCsr) {
    for (const char* name : {"crow_indices", "col_indices", "values"})
      parts.append(object.attr("detach")().attr(name)());
  } else if (tensor.unsafeGetTensorImpl()->unsafe_storage()) {
    return visit(tensor);
  }
  for (const py::handle part : parts) {
    if (internals::is_tensor(part)) for_each_part(internals::unpack(part), visit);
  }
}

const c10::StorageImpl* storage_behind(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// Starts loading the parts of a tensor that `add_tensor` reads. The tensor may be null.
void prefetch_storage_and_history(const c10::TensorImpl* tensor) {
  if (!tensor) return;
  const char* storage =
      reinterpret_cast<const char*>(tensor->unsafe_storage().unsafeGetStorageImpl());
  const char* history = reinterpret_cast<const char*>(tensor->autograd_meta());
  for (const size_t offset : {0, 64}) __builtin_prefetch(storage + offset);
  for (const size_t offset : {32, 96, 160}) __builtin_prefetch(history + offset);
  __builtin_prefetch(reinterpret_cast<const char*>(tensor) + sizeof(c10::TensorImpl) - 1);
}

/// Returns whether the tensor is a cast of a parameter, as autocast makes of each that trains.
bool is_cast_of_leaf(const c10::TensorImpl* root) {
  const Node* maker = internals::stored_grad_fn(root);
  if (!maker || type_of(*maker).rearrangement != Rearrangement::Whole ||
      type_of(*maker).name != "ToCopyBackward0") {
    return false;
  }
  const Node* source = maker->next_edges().empty() ? nullptr : maker->next_edge(0).function.get();
  return source && type_of(*source).kind == Kind::Accumulator &&
         internals::is_parameter(internals::wrap(internals::accumulated_leaf(*source)));
}

/// Returns whether an unpack hook comes from torch.utils.checkpoint.
bool is_torchs_checkpoint(py::handle hook) {
  const py::object home = py::getattr(hook, "__module__", py::none());
  return home.equal(py::str("torch.utils.checkpoint"));
}

/// Returns the objects that an object refers to. It does not go into modules, classes, frames or a
/// function's globals, which live on without the graph.
std::vector<py::object> referents(py::handle object, py::handle module_class) {
  std::vector<py::object> found;
  PyObject* raw = object.ptr();
  const auto add = [](PyObject* referent, void* list) {
    static_cast<std::vector<py::object>*>(list)->push_back(
        py::reinterpret_borrow<py::object>(referent));
    return 0;
  };
  if (PyFunction_Check(raw)) {
    for (PyObject* part : {PyFunction_GetClosure(raw), PyFunction_GetDefaults(raw)}) {
      if (part) add(part, &found);
    }
  } else if (!PyType_Check(raw) && !PyModule_Check(raw) && !PyFrame_Check(raw) &&
             !PyObject_TypeCheck(raw, reinterpret_cast<PyTypeObject*>(module_class.ptr())) &&
             PyObject_IS_GC(raw) && Py_TYPE(raw)->tp_traverse) {
    Py_TYPE(raw)->tp_traverse(raw, add, &found);
  }
  return found;
}

}  // namespace

MemoryCount::MemoryCount(edge_list roots, const py::list& weights) : roots_(std::move(roots)) {
  for (const py::handle weight : weights) add_weight(internals::unpack(weight));
  for_each_block(roots_, {}, [&](c10::ArrayRef<TypedNode> nodes) { add_block(nodes); });

  // The rest runs Python, which must wait until no node is locked.
  std::stable_sort(hidden_.begin(), hidden_.end(), [](const Hidden& a, const Hidden& b) {
    return a.node->sequence_nr() < b.node->sequence_nr();
  });
  for (size_t i = 0; i < hidden_.size(); ++i) search(Hidden(hidden_[i]));
  for (const at::Tensor& tensor : maybe_weights_) {
    if (internals::is_parameter(internals::wrap(tensor))) add_weight(tensor);
  }
  for (const auto& [tensor, node] : composite_) {
    if (tensor.is_leaf() && internals::is_parameter(internals::wrap(tensor))) add_weight(tensor);
    for_each_part(tensor,
                  [&, node = node](const at::Tensor& part) { enter(part, node, KeptAs::Saved); });
  }
}

std::pair<KeptStorage&, bool> MemoryCount::enter(const at::Tensor& tensor, const Node* node,
                                                 KeptAs kept_as) {
  const c10::StorageImpl* storage = storage_behind(tensor);
  const auto [position, is_new] = positions_.emplace(storage, storages.size());
  if (is_new) {
    const auto bytes = static_cast<size_t>(storage->sym_nbytes().maybe_as_int().value_or(0));
    storages.push_back({bytes, node, storage->device(), kept_as});
  }
  return {storages[position->second], is_new};
}

void MemoryCount::add_block(c10::ArrayRef<TypedNode> nodes) {
  for (const auto& [node, type] : nodes) {
    if (type->kind == Kind::Accumulator) {
      const at::Tensor& leaf = internals::accumulated_leaf(*node);
      if (internals::is_parameter(internals::wrap(leaf))) add_weight(leaf);
    } else if (type->kind == Kind::Python) {
      const py::object attributes =
          py::getattr(internals::python_context(*node), "__dict__", py::none());
      hidden_.push_back({node, attributes, false});
    }
  }
  reader_.read(
      nodes,
      [&](const SavedTensor& saved) {
        add_saved(saved.state, nodes[saved.saved_by].node, KeptAs::Saved);
      },
      prefetch_storage_and_history);
}

void MemoryCount::add_saved(const internals::SavedState& saved, const Node* node, KeptAs kept_as) {
  if (saved.data) return add_tensor(*saved.data, node, kept_as);
  if (!saved.packed) return;
  hidden_.push_back({node, py::reinterpret_borrow<py::object>(saved.packed), false});
  if (!searched_.count(saved.unpack_hook))
    hidden_.push_back({node, py::reinterpret_borrow<py::object>(saved.unpack_hook), true});
}

void MemoryCount::add_tensor(const at::Tensor& tensor, const Node* node, KeptAs kept_as) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->is_wrapped_number()) return;
  if (is_composite(tensor)) return composite_.push_back({tensor, node});
  // No op marks a checkpoint's call, and the first op inside it has nothing to do with its
  // arguments.
  if (kept_as == KeptAs::CheckpointInput && internals::stored_grad_fn(impl))
    node = internals::stored_grad_fn(impl);
  const auto [kept, is_new] = enter(tensor, node, kept_as);
  if (!is_new) {
    if (!kept.is_weight && node->sequence_nr() < kept.node->sequence_nr()) kept.node = node;
    return;
  }
  const c10::TensorImpl* root = internals::view_root(impl);
  if (is_cast_of_leaf(root)) kept.kept_as = KeptAs::WeightCopy;
  // A frozen weight has no accumulator to be known by.
  if (!root->requires_grad() && (root != impl || tensor.use_count() > 1))
    maybe_weights_.push_back(root == impl ? tensor : at::Tensor(tensor._base()));
}

void MemoryCount::add_weight(const at::Tensor& tensor) {
  if (!weights_.insert(tensor.unsafeGetTensorImpl()).second) return;
  for_each_part(tensor, [&](const at::Tensor& part) {
    enter(part, nullptr, KeptAs::Saved).first.is_weight = true;
    if (tensor.requires_grad())
      gradient_bytes += part.sym_numel().maybe_as_int().value_or(0) * part.element_size();
  });
}

/// Counts the tensors inside a Python object. A checkpoint, an offloading hook or a Function's
/// `ctx` keeps tensors in ordinary Python objects.
void MemoryCount::search(const Hidden& hidden) {
  if (searched_.count(hidden.object.ptr())) return;
  const KeptAs kept_as = hidden.is_checkpoint && is_torchs_checkpoint(hidden.object)
                             ? KeptAs::CheckpointInput
                             : KeptAs::Saved;
  const py::object module_class = py::module_::import("torch.nn").attr("Module");
  const auto add = [&](const internals::SavedState& saved) {
    add_saved(saved, hidden.node, kept_as);
  };
  std::vector<std::pair<py::object, int>> queue{{hidden.object, 0}};
  for (size_t i = 0; i < queue.size(); ++i) {
    const auto [object, depth] = queue[i];
    if (!searched_.insert(object.ptr()).second) continue;
    if (internals::is_tensor(object)) {
      const at::Tensor& tensor = internals::unpack(object);
      add_tensor(tensor, hidden.node, kept_as);
      // Older checkpoints keep their arguments in the node of an empty tensor.
      const Node* maker = internals::stored_grad_fn(tensor.unsafeGetTensorImpl());
      if (maker && kept_as == KeptAs::CheckpointInput &&
          starts_with(name_of(*maker), "_NoopSaveInputs"))
        internals::saved_by_python_function(*maker, add);
    } else if (!internals::saved_in_python_object(object, add) && depth < kDeepestSearch) {
      for (py::object& next : referents(object, module_class))
        queue.emplace_back(std::move(next), depth + 1);
    }
  }
}

}  // namespace gradwalk
