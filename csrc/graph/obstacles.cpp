#include "obstacles.h"

#include "../core/missing_formulas.h"
#include "saved_tensors.h"

namespace gradwalk {
namespace {

using internals::SavedState;

bool is_modified(const SavedState& saved) {
  return saved.tensor && internals::version_of(saved.tensor) != saved.version;
}

/// Returns the node itself or, for a write into a view, the node of the op that wrote. Returns null
/// once that inner node has been freed.
const Node* acting_node(const Node& node, const NodeType& type) {
  return type.kind == Kind::ViewWrite ? internals::node_of_view_write(node) : &node;
}

bool always_raises(const Node& node, const NodeType& type) {
  return type.kind == Kind::Raises ||
         (type.kind == Kind::Python && refuses_second_derivative(internals::python_class(node)));
}

bool may_lack_derivative(const TypedNode& typed) {
  const Node* node = acting_node(*typed.node, *typed.type);
  if (!node) return false;
  const NodeType& type = node == typed.node ? *typed.type : type_of(*node);
  return type.without_formula || always_raises(*node, type) || ran_in_eval_mode(*node, type);
}

/// Checks with one fast walk whether any node might raise, even one that the pass would not run.
bool may_have_obstacles(const edge_list& roots, const std::vector<Target>& targets) {
  bool found = false;
  const auto check_saved = [&](const SavedTensor& saved) {
    found |= saved.state.holds == SavedState::Freed || is_modified(saved.state);
  };
  SavedTensorReader reader;
  for_each_block(roots, targets, [&](c10::ArrayRef<TypedNode> nodes) {
    found = found || std::any_of(nodes.begin(), nodes.end(), may_lack_derivative);
    if (!found) reader.read(nodes, check_saved);
  });
  return found;
}

/// Copies the facts about a modified tensor into the obstacle.
void describe_tensor(const SavedState& saved, Obstacle& obstacle) {
  const c10::TensorImpl* tensor = saved.tensor;
  if (!tensor->is_nested() && !tensor->has_symbolic_sizes_strides())
    obstacle.shape = tensor->sizes_default().vec();
  obstacle.counter = internals::version_counter_of(tensor);
  obstacle.saved_version = saved.version;
  obstacle.is_output = saved.is_output;
}

}  // namespace

Obstacles::Obstacles(const edge_list& roots, const std::vector<Target>& inputs, Demand demand) {
  const std::vector<Target> none;
  if (!may_have_obstacles(roots, demand == Demand::Everything ? none : inputs)) return;
  graph_ = std::make_unique<Graph>(roots);
  for (const Target& input : inputs) input_ports_.push_back(graph_->port_of(input.edge));
  find_nodes_that_run(demand);
  add_saved_tensors();
  add_missing_derivatives();
  std::vector<uint32_t> rank(graph_->size());
  for (uint32_t i = 0; i < rank.size(); ++i) rank[graph_->order()[i]] = i;
  std::stable_sort(all_.begin(), all_.end(), [&](const Obstacle& a, const Obstacle& b) {
    return rank[a.node_nr] < rank[b.node_nr];
  });
  if (all_.empty()) graph_.reset();
}

/// Decides which nodes would run, as the engine does. A node runs if it has an edge to a node that
/// runs, or to the node of an input.
void Obstacles::find_nodes_that_run(Demand demand) {
  const Graph& graph = *graph_;
  runs_.assign(graph.size(), demand == Demand::Everything);
  is_wanted_ = runs_;
  if (demand == Demand::Everything) return;
  std::vector<bool> is_input(graph.ports());
  for (const uint32_t port : input_ports_) {
    if (port != kNone) is_input[port] = true;
  }
  for (auto v = graph.order().rbegin(); v != graph.order().rend(); ++v) {
    bool has_input = false, leads_on = false;
    for (uint32_t port = graph[*v].first_port; port < graph.end_port(*v); ++port)
      has_input |= is_input[port];
    for (const Graph::EdgeEntry& edge : graph.next_edges(*v)) leads_on |= is_wanted_[edge.node_nr];
    runs_[*v] = leads_on || (has_input && demand == Demand::FillingInputs);
    is_wanted_[*v] = leads_on || has_input;
  }
}

Obstacle Obstacles::obstacle_at(ObstacleKind kind, uint32_t node_nr) const {
  Obstacle obstacle{kind, node_nr, *describe(*graph_, node_nr)};
  if (const Node* node = acting_node(*(*graph_)[node_nr].node, *(*graph_)[node_nr].type))
    obstacle.node.name = name_of(*node);
  return obstacle;
}

Obstacle& Obstacles::add(ObstacleKind kind, uint32_t node_nr) {
  return all_.emplace_back(obstacle_at(kind, node_nr));
}

void Obstacles::add_saved_tensors() {
  const Graph& graph = *graph_;
  std::vector<TypedNode> nodes;
  for (uint32_t v = 0; v < graph.size(); ++v) nodes.push_back({graph[v].node, graph[v].type});
  // kHolds: the node still has saved tensors. kFreed: it has freed ones, and with kSurelyFreed its
  // backward is known to read them. kBelowSaver: a node with kHolds leads to it. kOpen: a root
  // leads to it by a path through no kSurelyFreed node.
  enum : uint8_t { kHolds = 1, kFreed = 2, kSurelyFreed = 4, kBelowSaver = 8, kOpen = 16 };
  std::vector<uint8_t> flags(graph.size());
  SavedTensorReader().read(nodes, [&](const SavedTensor& saved) {
    const auto v = static_cast<uint32_t>(saved.saved_by);
    if (saved.state.holds == SavedState::Freed) {
      flags[v] |= saved.is_read ? kFreed | kSurelyFreed : kFreed;
      return;
    }
    flags[v] |= kHolds;
    if (runs_[v] && is_modified(saved.state))
      describe_tensor(saved.state, add(ObstacleKind::Modified, v));
  });

  is_freed_.resize(graph.size());
  // Of a freed part, only the nodes at which the pass would enter it are listed.
  for (const Graph::EdgeEntry& root : graph.roots()) flags[root.node_nr] |= kOpen;
  for (const uint32_t v : graph.order()) {
    const uint8_t own = flags[v];
    is_freed_[v] = (own & kSurelyFreed) && runs_[v];
    if (own & kFreed) is_apart_ |= (own & kBelowSaver) != 0;
    if ((own & kFreed) && (own & kOpen) && runs_[v])
      add(ObstacleKind::Freed, v).is_certain = own & kSurelyFreed;
    uint8_t passed = 0;
    if (own & (kHolds | kBelowSaver)) passed |= kBelowSaver;
    if (!(own & kSurelyFreed)) passed |= own & kOpen;
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) flags[edge.node_nr] |= passed;
  }
}

void Obstacles::add_missing_derivatives() {
  const Graph& graph = *graph_;
  const std::vector<Arrival> arrivals = route_gradients(graph);
  for (uint32_t v = 0; v < graph.size(); ++v) {
    const Node* node = runs_[v] ? acting_node(*graph[v].node, *graph[v].type) : nullptr;
    if (!node) continue;
    const NodeType& type = type_of(*node);
    if (always_raises(*node, type)) {
      Obstacle& obstacle = add(ObstacleKind::NoFormula, v);
      if (type.kind == Kind::Raises) obstacle.error = internals::error_of(*node);
      continue;
    }
    // A formula is evaluated only if a gradient came in, and only for an edge that is wanted.
    bool is_fed = false, is_evaluated = false, lacks_formula = false;
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
      is_fed |= arrivals[port].fed != 0;
    for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
      if (!is_wanted_[edge.node_nr]) continue;
      is_evaluated = true;
      lacks_formula |= type.without_formula >> std::min(edge.slot, 31u) & 1;
    }
    if (is_fed && lacks_formula) add(ObstacleKind::NoFormula, v);
    if (is_fed && is_evaluated && ran_in_eval_mode(*node, type)) add(ObstacleKind::EvalMode, v);
  }
}

}  // namespace gradwalk
