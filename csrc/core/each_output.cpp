#include "each_output.h"

#include <array>

namespace gradwalk {
namespace {

/// Each pass over the graph serves 64 outputs for each word. The words are limited, so that memory
/// does not grow with the number of outputs.
constexpr size_t kFewWords = 2, kMostWords = 8;
/// A graph with more ports than this gets the few words, whatever the number of outputs.
constexpr size_t kMostPortsForMostWords = 1 << 20;

/// The outputs that reach a port, with one bit for each.
template <size_t kWords>
struct OutputBits {
  using Words = std::array<uint64_t, kWords>;
  Words linked = {};   ///< edges lead here from them
  Words arrived = {};  ///< their gradient arrives here

  void merge(const OutputBits& other) {
    for (size_t word = 0; word < kWords; ++word) {
      linked[word] |= other.linked[word];
      arrived[word] |= other.arrived[word];
    }
  }
};

/// Returns the outputs whose gradient leaves node `v` by `edge`. `all` holds the outputs that reach
/// any input of that node.
template <class Bits>
Bits bits_along(const Graph& graph, const std::vector<Bits>& by_port, uint32_t v,
                const Graph::EdgeEntry& edge, const Bits& all, Zeros zeros) {
  const Graph::NodeEntry& entry = graph[v];
  if (entry.type->kind == Kind::Plain) return all;
  Bits out = feeding(graph, by_port, v, all, edge.slot);
  out.linked = all.linked;
  if (zeros == Zeros::Count && materializes(entry)) out.arrived = out.linked;
  if (zeros == Zeros::DoNotCount && zeroes(*entry.node, *entry.type, edge.slot)) out.arrived = {};
  return out;
}

/// Sets `answers[output][input]`, going over the graph once for every 64 * kWords outputs.
template <size_t kWords>
void fill_answers(const Graph& graph, const std::vector<Seed>& seeds,
                  const std::vector<uint32_t>& ports, Zeros zeros,
                  const std::vector<Delivery>& deliveries,
                  std::vector<std::vector<bool>>& answers) {
  using Bits = OutputBits<kWords>;
  std::vector<Bits> by_port;
  for (size_t first = 0; first < answers.size(); first += 64 * kWords) {
    by_port.assign(graph.ports(), {});
    for (const Seed& seed : seeds) {
      const size_t bit = seed.output - first;  // wraps round for the outputs of earlier passes
      if (bit >= 64 * kWords) continue;
      by_port[seed.port].linked[bit / 64] |= uint64_t{1} << bit % 64;
      by_port[seed.port].arrived[bit / 64] |= uint64_t{1} << bit % 64;
    }
    for (const uint32_t v : graph.order()) {
      Bits all;
      for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
        all.merge(by_port[port]);
      for (const Graph::EdgeEntry& edge : graph.next_edges(v)) {
        Bits out = bits_along(graph, by_port, v, edge, all, zeros);
        const Delivery delivery =
            deliveries.empty() ? Delivery::AsExpected : deliveries[graph.index(edge)];
        const bool is_zeros = zeros == Zeros::DoNotCount && delivery >= Delivery::Zeros;
        if (delivery == Delivery::Nothing || is_zeros) out.arrived = {};
        by_port[edge.port].merge(out);
      }
    }
    for (size_t input = 0; input < ports.size(); ++input) {
      for (size_t word = 0; ports[input] != kNone && word < kWords; ++word) {
        for (uint64_t left = by_port[ports[input]].arrived[word]; left; left &= left - 1)
          answers[first + 64 * word + __builtin_ctzll(left)][input] = true;
      }
    }
  }
}

}  // namespace

std::vector<Seed> seeds_of_roots(const Graph& graph, const std::vector<size_t>& output_of_root) {
  std::vector<Seed> seeds;
  for (const Graph::EdgeEntry& root : graph.roots())
    seeds.push_back({root.port, output_of_root.at(root.slot)});
  return seeds;
}

std::vector<std::vector<bool>> reach_of_each(const Graph& graph, const std::vector<Seed>& seeds,
                                             size_t outputs, const std::vector<uint32_t>& ports,
                                             Zeros zeros, const std::vector<Delivery>& deliveries) {
  for (const Seed& seed : seeds) TORCH_CHECK(seed.output < outputs, "a seed has no output");
  std::vector<std::vector<bool>> answers(outputs, std::vector<bool>(ports.size()));
  if (outputs <= 64 * kFewWords || graph.ports() > kMostPortsForMostWords) {
    fill_answers<kFewWords>(graph, seeds, ports, zeros, deliveries, answers);
  } else {
    fill_answers<kMostWords>(graph, seeds, ports, zeros, deliveries, answers);
  }
  return answers;
}

}  // namespace gradwalk
