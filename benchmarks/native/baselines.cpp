/// The C++ baselines: the walk of DDP's reducer, the same walk with a flat set, and the floor.
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_set>
#include <vector>

namespace {

namespace py = pybind11;
using torch::autograd::Node;

Node* root_of(py::handle tensor) {
  return THPVariable_Unpack(tensor.ptr()).grad_fn().get();
}

/// A stack and a set, as DDP finds unused parameters. The set lives as long as this object, so that
/// the caller can stop the clock before it is freed.
template <class Set>
class Search {
 public:
  Search(py::handle output, const py::list& leaves) : seen_{root_of(output)} {
    std::vector<Node*> stack{root_of(output)};
    while (!stack.empty()) {
      const Node* node = stack.back();
      stack.pop_back();
      for (const auto& edge : node->next_edges()) {
        Node* next = edge.function.get();
        if (next && seen_.insert(next).second) stack.push_back(next);
      }
    }
    for (const py::handle leaf : leaves) {
      const auto accumulator =
          torch::autograd::impl::try_get_grad_accumulator(THPVariable_Unpack(leaf.ptr()));
      answers.append(py::bool_(seen_.count(accumulator.get()) > 0));
    }
  }

  py::list answers;

 private:
  Set seen_;
};

/// Reads every node's edges in an order known beforehand, and asks for each well before it is
/// needed. It answers no question: it is the part of a walk that no method can avoid.
class Floor {
 public:
  explicit Floor(py::handle output) {
    std::vector<const Node*> nodes{root_of(output)};
    ska::flat_hash_set<const Node*> seen{nodes[0]};
    std::vector<std::pair<size_t, size_t>> ways(1);  // by node: its parent, and that one's slot
    for (size_t i = 0; i < nodes.size(); ++i) {
      const auto& edges = nodes[i]->next_edges();
      order_.push_back(&edges);
      for (size_t slot = 0; slot < edges.size(); ++slot) {
        const Node* next = edges[slot].function.get();
        if (!next || !seen.insert(next).second) continue;
        nodes.push_back(next);
        ways.emplace_back(i, slot);
      }
    }
    for (size_t i = nodes.size() - 1; i; i = ways[i].first) slots_.push_back(ways[i].second);
    std::reverse(slots_.begin(), slots_.end());
    nodes_ = std::move(nodes);
  }

  /// As `rolling`, but it also reads each node's type, as a walk must to tell a checkpoint.
  size_t typed(size_t ahead) const {
    size_t sum = 0;
    const size_t last = nodes_.size() - 1;
    for (size_t i = 0; i <= last; ++i) {
      const Node* coming = nodes_[std::min(i + 2 * ahead, last)];
      __builtin_prefetch(coming);
      __builtin_prefetch(&coming->next_edges());
      __builtin_prefetch(nodes_[std::min(i + ahead, last)]->next_edges().data());
      sum += reinterpret_cast<size_t>(&typeid(*nodes_[i]));
      for (const auto& edge : nodes_[i]->next_edges()) sum += edge.is_valid();
    }
    return sum;
  }

  /// Follows only the shortest path to the farthest node, and learns each address from the last.
  size_t chase() const {
    const Node* node = nodes_[0];
    for (const size_t slot : slots_) node = node->next_edges()[slot].function.get();
    return node->num_inputs();
  }

  /// Asks for one node and one array of edges at each step, `ahead` steps before they are needed.
  size_t rolling(size_t ahead) const {
    size_t edges = 0;
    const size_t last = order_.size() - 1;
    for (size_t i = 0; i <= last; ++i) {
      __builtin_prefetch(order_[std::min(i + 2 * ahead, last)]);
      __builtin_prefetch(order_[std::min(i + ahead, last)]->data());
      for (const auto& edge : *order_[i]) edges += edge.is_valid();
    }
    return edges;
  }

  /// Asks for a batch of nodes, and for the edges of the batch before, and reads a third.
  size_t batched(size_t batch) const {
    size_t edges = 0;
    const size_t size = order_.size();
    for (size_t at = 0; at < size; at += batch) {
      const auto end = [&](size_t batches) { return std::min(at + batches * batch, size); };
      for (size_t i = end(2); i < end(3); ++i) __builtin_prefetch(order_[i]);
      for (size_t i = end(1); i < end(2); ++i) __builtin_prefetch(order_[i]->data());
      for (size_t i = at; i < end(1); ++i) {
        for (const auto& edge : *order_[i]) edges += edge.is_valid();
      }
    }
    return edges;
  }

 private:
  std::vector<const torch::autograd::edge_list*> order_;
  std::vector<const Node*> nodes_;
  std::vector<uint32_t> slots_;
};

template <class Set>
void bind_search(py::module_& module, const char* name) {
  py::class_<Search<Set>>(module, name)
      .def(py::init<py::handle, const py::list&>())
      .def_readonly("answers", &Search<Set>::answers);
}

}  // namespace

PYBIND11_MODULE(baselines, module) {
  bind_search<std::unordered_set<Node*>>(module, "DdpSearch");
  bind_search<ska::flat_hash_set<Node*>>(module, "FlatSearch");
  py::class_<Floor>(module, "Floor")
      .def(py::init<py::handle>())
      .def("rolling", &Floor::rolling)
      .def("batched", &Floor::batched)
      .def("typed", &Floor::typed)
      .def("chase", &Floor::chase);
}
