/// What the graph alone proves about the inputs, in the terms that Python asks in.
#pragma once

#include <memory>
#include <optional>

#include "survey.h"
#include "walk.h"

namespace gradwalk {

/// A node as Python may know it. It is a copy: see Note [No Python objects for nodes].
struct NodeInfo {
  std::string name;
  uint64_t sequence_nr;
  uint64_t thread_id;
  bool has_derivative;
};

/// Nothing for kNone.
std::optional<NodeInfo> describe(const Graph& graph, uint32_t vertex);

/// About one input. gradwalk/_C.pyi says what each field means.
struct Facts {
  bool wants_gradient = false, fed = false, live = false, open = false, stale = false;
  bool used_elsewhere = false;
  std::optional<NodeInfo> maker, dropper, zeroer, opaque, raiser;
  py::object source = py::none();
};

/// A Graph with the survey of it. Python calls this Graph. Every function needs the GIL.
struct Surveyed {
  explicit Surveyed(const py::list& outputs);

  std::vector<Facts> facts(const py::list& inputs, py::handle names) const;
  std::vector<std::vector<size_t>> trained_by(const std::vector<size_t>& term_of_output,
                                              size_t terms, const py::list& inputs) const;
  std::vector<Graph::Step> path(const py::list& input) const;

  std::shared_ptr<const Graph> graph;
  std::vector<at::Tensor> leaves;

 private:
  std::vector<Target> targets(const py::list& inputs, py::handle names) const;
  uint32_t port_of(const Target& target) const;

  std::vector<Arrival> arrivals_;
  /// The port through which `.backward()` fills each leaf's .grad.
  ska::flat_hash_map<const c10::TensorImpl*, uint32_t> leaf_ports_;
  py::list outputs_;
};

}  // namespace gradwalk
