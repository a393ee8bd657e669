/// The C++ baselines: the walk of DDP's reducer, and the floor.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <unordered_set>
#include <vector>

namespace {

using torch::autograd::Node;

Node* root_of(pybind11::handle tensor) {
  return THPVariable_Unpack(tensor.ptr()).grad_fn().get();
}

/// A stack and a std::unordered_set, as DDP finds unused parameters. Returns the nodes met.
size_t ddp_walk(pybind11::handle output) {
  std::unordered_set<Node*> seen{root_of(output)};
  std::vector<Node*> stack{root_of(output)};
  while (!stack.empty()) {
    const Node* node = stack.back();
    stack.pop_back();
    for (const auto& edge : node->next_edges()) {
      if (Node* next = edge.function.get(); next && seen.insert(next).second) stack.push_back(next);
    }
  }
  return seen.size();
}

/// Reads every node's edges in an order known beforehand, so that no load waits for another.
class Floor {
 public:
  explicit Floor(pybind11::handle output) : order_{root_of(output)} {
    std::unordered_set<Node*> seen{order_[0]};
    for (size_t i = 0; i < order_.size(); ++i) {
      for (const auto& edge : order_[i]->next_edges()) {
        if (Node* next = edge.function.get(); next && seen.insert(next).second)
          order_.push_back(next);
      }
    }
  }

  size_t read() const {
    size_t edges = 0;
    for (const Node* node : order_) {
      for (const auto& edge : node->next_edges()) edges += edge.is_valid();
    }
    return edges;
  }

 private:
  std::vector<Node*> order_;
};

}  // namespace

PYBIND11_MODULE(baselines, module) {
  module.def("ddp_walk", &ddp_walk);
  pybind11::class_<Floor>(module, "Floor")
      .def(pybind11::init<pybind11::handle>())
      .def("read", &Floor::read);
}
