/// The part of gradwalk._C that counts memory. gradwalk/_C.pyi documents it.
#include <pybind11/stl.h>

#include <map>

#include "../bindings.h"
#include "../core/arguments.h"
#include "../graph/memory_count.h"
#include "trace_query.h"

namespace gradwalk {
namespace {

using namespace trace;

/// The storages that nodes of one kind keep at one site, on one device.
struct MemoryShare {
  size_t bytes;
  std::string device, node;
  KeptAs kept_as;
  std::optional<Id> op;
};

/// The memory that a graph keeps, with the bytes of the weights and of their gradients.
struct MemoryShares {
  std::vector<MemoryShare> shares;
  size_t weights = 0, gradients = 0;
};

/// Adds up the storages that the outputs' graph keeps. `query` supplies the sites, and may be null.
MemoryShares count_memory(const py::list& outputs, const py::list& weights,
                          const TraceQuery* query) {
  const MemoryCount count(roots_of(outputs), weights);
  MemoryShares result;
  result.gradients = count.gradient_bytes;
  const Recorder::Lock held = query ? query->lock() : Recorder::Lock();
  // By the node's type, the site, the op's name, and the device with how the storage is kept.
  std::map<std::tuple<const char*, Id, Id, int>, size_t> positions;
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < count.storages.size(); ++i) {
    if (i + kAhead < count.storages.size()) __builtin_prefetch(count.storages[i + kAhead].node);
    const KeptStorage& kept = count.storages[i];
    if (kept.is_weight) result.weights += kept.bytes;
    if (kept.is_weight || !kept.bytes) continue;
    const Node& node = *kept.node;
    const Id op = query ? query->op_number_of(node) : kNoId;
    const Op none{kNoId, kNoId, kNoId};
    const Op& made = op == kNoId ? none : query->tape().ops[op];
    const int where = static_cast<int>(kept.device.type()) << 16 | (kept.device.index() + 1) << 2 |
                      static_cast<int>(kept.kept_as);
    const std::string_view name = name_of(node);
    const auto [entry, is_new] =
        positions.try_emplace({name.data(), made.site, Id{made.name}, where}, result.shares.size());
    if (is_new)
      result.shares.push_back({0, kept.device.str(), std::string(name), kept.kept_as, maybe(op)});
    result.shares[entry->second].bytes += kept.bytes;
  }
  return result;
}

}  // namespace

void bind_memory(py::module_& module) {
  py::enum_<KeptAs>(module, "KeptAs", py::module_local())
      .value("SAVED", KeptAs::Saved)
      .value("WEIGHT_COPY", KeptAs::WeightCopy)
      .value("CHECKPOINT_INPUT", KeptAs::CheckpointInput);
  py::class_<MemoryShare>(module, "MemoryShare", py::module_local())
      .def_readonly("bytes", &MemoryShare::bytes)
      .def_readonly("device", &MemoryShare::device)
      .def_readonly("node", &MemoryShare::node)
      .def_readonly("kept_as", &MemoryShare::kept_as)
      .def_readonly("op", &MemoryShare::op);
  py::class_<MemoryShares>(module, "MemoryShares", py::module_local())
      .def(py::init(&count_memory))
      .def_readonly("shares", &MemoryShares::shares)
      .def_readonly("weights", &MemoryShares::weights)
      .def_readonly("gradients", &MemoryShares::gradients);
}

}  // namespace gradwalk
