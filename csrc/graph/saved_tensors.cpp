#include "saved_tensors.h"

#include <c10/util/ScopeExit.h>

#include "../core/function_role.h"
#include "../core/names.h"

namespace gradwalk {
namespace {

using internals::SavedState;

/// Note [Saved tensors lie at fixed offsets]
/// Each of torch's generated node types keeps its saved tensors as fields, and gives Python a
/// `_raw_saved_*` getter for each. The getters are called once, to learn where the fields are.
std::vector<internals::SavedField>& fields_of(const NodeType& type) {
  if (!type.saved_fields) {
    auto fields = internals::saved_fields(*type.id);  // which may let another thread run
    if (!type.saved_fields) type.saved_fields = std::move(fields);
  }
  return *type.saved_fields;
}

/// Starts loading the node's mutex and the fields in which it saves tensors.
void prefetch_fields(const TypedNode& typed) {
  const auto& fields = fields_of(*typed.type);
  if (!fields.empty()) __builtin_prefetch(&internals::mutex_of(*typed.node), 1);
  for (const internals::SavedField& field : fields) {
    const char* start = reinterpret_cast<const char*>(typed.node) + field.offset;
    __builtin_prefetch(start);
    __builtin_prefetch(start + 56);
  }
}

}  // namespace

/// Works in stages, for the reason given in Note [The walk waits for memory].
void SavedTensorReader::read(c10::ArrayRef<TypedNode> nodes,
                             c10::function_ref<void(const SavedTensor&)> visit,
                             void (*prefetch)(const c10::TensorImpl*)) {
  for (size_t first = 0; first < nodes.size(); first += kBatch) {
    const size_t end = std::min(first + kBatch, nodes.size());
    for (size_t i = first; i < end; ++i) prefetch_fields(nodes[i]);
    // The engine frees saved tensors without the GIL, so their nodes stay locked meanwhile.
    const auto unlock = c10::make_scope_exit([&] {
      for (std::mutex* mutex : locked_) mutex->unlock();
      locked_.clear();
      found_.clear();
    });
    for (size_t i = first; i < end; ++i) collect(i, *nodes[i].node, *nodes[i].type);
    // Prefetch only now, since taking a lock waits for the loads that have been started.
    for (const SavedTensor& saved : found_) internals::prefetch_counter_field(saved.state.tensor);
    for (const SavedTensor& saved : found_) prefetch(saved.state.tensor);
    for (const SavedTensor& saved : found_) visit(saved);
  }
}

/// Tries to lock the node until the end of the batch, and returns whether that worked. It never
/// waits, since the calling thread may itself be inside the node, in an unpack hook.
bool SavedTensorReader::lock(Node& node) {
  std::mutex& mutex = internals::mutex_of(node);
  if (!mutex.try_lock()) return false;
  locked_.push_back(&mutex);
  return true;
}

void SavedTensorReader::collect(size_t saved_by, Node& node, const NodeType& type) {
  bool is_read = true;
  const auto add = [&](const SavedState& state) { found_.push_back({saved_by, state, is_read}); };
  if (type.kind == Kind::Python) {
    is_read = reads_its_tensors(node);
    internals::saved_by_python_function(node, add);
  } else if (type.kind == Kind::Custom) {
    is_read = false;
    if (starts_with(type.name, "CppNode<") && lock(node))
      internals::saved_by_cpp_function(node, add);
  } else if (type.kind == Kind::ViewWrite) {
    if (!lock(node)) return;
    Node* inner = internals::node_of_view_write(node);
    if (inner) {
      collect(saved_by, *inner, type_of(*inner));
    } else {
      add({SavedState::Freed});
    }
  } else if (auto& fields = fields_of(type); !fields.empty() && lock(node)) {
    for (internals::SavedField& field : fields) internals::saved_in_field(node, field, add);
  }
}

bool SavedTensorReader::reads_its_tensors(const Node& node) {
  PyTypeObject* function = internals::python_class(node);
  const auto found = readers_.find(function);
  if (found != readers_.end()) return found->second;
  return readers_[function] = reads_saved_tensors(function);
}

}  // namespace gradwalk
