#include "steady_pass.h"

#include "../core/node_type.h"
#include "threads.h"

namespace gradwalk::trace {
namespace {

std::unique_ptr<at::ObserverContext> on_node(const at::RecordFunction& record);

/// Removes the callback for nodes, and enables the one for ops again.
void listen_to_ops_again() {
  if (const auto nodes = internals::handle_of_callback(on_node)) at::removeCallback(nodes);
  if (const auto ops = callback_handle()) at::reenableCallback(ops);
}

/// Reports a node that is about to run. Switches back to ops for a Python Function, and for a pass
/// that creates a graph.
std::unique_ptr<at::ObserverContext> on_node(const at::RecordFunction& record) {
  const Node* node = internals::running_node();
  // A node that wraps another, as CopySlices does, announces both.
  if (!node || static_cast<int64_t>(node->sequence_nr()) != record.seqNr()) return nullptr;
  for (const auto& recorder : traces_for(callback_handle()).value_or(Recorders()))
    recorder->guarded([&] { recorder->note_node(*node); });
  if (type_of(*node).kind == Kind::Python || c10::GradMode::is_enabled()) listen_to_ops_again();
  return nullptr;
}

}  // namespace

SteadyPass::SteadyPass() {
  const Recorders recorders = listeners();
  const auto passes_over = [](const auto& recorder) { return recorder->passes_over_nodes(); };
  has_switched_ =
      !recorders.empty() && std::all_of(recorders.begin(), recorders.end(), passes_over);
  if (!has_switched_) return;
  at::disableCallback(callback_handle());
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(on_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

SteadyPass::~SteadyPass() {
  if (has_switched_) listen_to_ops_again();
}

bool SteadyPass::is_running() {
  return internals::handle_of_callback(on_node);
}

}  // namespace gradwalk::trace
