#include "fault_search.h"

#include <map>

namespace gradwalk::trace {
namespace {

/// Only this many faults get their `carried` ops, since finding those takes a pass over the graph.
constexpr size_t kMostWithCarried = 16;

/// What the tape knows of the graph's nodes. Hold the recorder's lock.
class NodeHistory {
 public:
  NodeHistory(const Obstacles& obstacles, const TraceQuery& query)
      : graph_(obstacles.graph()), query_(query), tape_(query.tape()) {
    for (uint32_t v = 0; v < graph_.size(); ++v) {
      for (const Graph::EdgeEntry& edge : graph_.next_edges(v)) parents_[edge.node_nr] = v;
    }
    find_runs();
    for (const Obstacle& obstacle : obstacles.all()) writes_[obstacle.counter];
    for (size_t i = 0; i < tape_.writes.size(); ++i) {
      const Write& write = tape_.writes[i];
      if (const auto found = writes_.find(write.counter); found != writes_.end())
        found->second.push_back(write);
      if (write.is_weight) last_weight_write_ = write.op;
    }
    for (Id op = 0; op < tape_.ops.size(); ++op) {
      if (tape_.ops[op].engine || !tape_.ops[op].computes()) continue;
      auto& [first, last] = ops_at_.emplace(tape_.ops[op].site, std::pair(op, op)).first->second;
      last = op;
    }
  }

  /// Returns the op that made a node, or kNoId. A node that raises has no sequence number. If it is
  /// inside an op, the node after it tells which op that is.
  Id op_of(uint32_t v) const {
    const Id op = query_.op_number_of(*graph_[v].node);
    const auto parent = parents_.find(v);
    if (op != kNoId || graph_[v].type->kind != Kind::Raises || parent == parents_.end()) return op;
    return query_.op_number_of(*graph_[parent->second].node);
  }

  /// Returns the first write to the obstacle's tensor after the op `saver` saved it.
  std::optional<FaultyWrite> write_to(const Obstacle& obstacle, Id saver) const {
    const std::vector<Write>& writes = writes_.at(obstacle.counter);
    // Earlier entries may be of a tensor that had the same address.
    const auto is_earlier = [&](const Write& write) { return saver != kNoId && write.op < saver; };
    for (auto write = std::partition_point(writes.begin(), writes.end(), is_earlier);
         write != writes.end(); ++write) {
      if (write->version > obstacle.saved_version)
        return FaultyWrite{write->op, write->is_view, write->is_weight};
    }
    return std::nullopt;
  }

  /// Returns the pass that freed the node or, if none did, the first that ran it; or kNoId.
  Id pass_of(uint32_t v) const {
    const auto found = passes_.find(v);
    return found == passes_.end() ? kNoId : found->second;
  }

  /// Returns whether `pass` ran one of this graph's roots.
  bool is_root_of(Id pass) const {
    const auto roots = graph_.roots();
    return std::any_of(roots.begin(), roots.end(), [&](const Graph::EdgeEntry& root) {
      return ran_.count(key(root.node_nr, pass));
    });
  }

  /// Returns whether a pass from these roots came to the node after another had freed it, and so
  /// raised.
  bool has_raised_at(uint32_t v, const std::vector<Id>& own_passes) const {
    const auto came_later = [&](Id own) { return own > pass_of(v) && ran_.count(key(v, own)); };
    return std::any_of(own_passes.begin(), own_passes.end(), came_later) && !is_root_of(pass_of(v));
  }

  /// Describes where the present pass enters the old graph, by going up from a node that `pass`
  /// ran.
  Reuse reuse_of(uint32_t v, Id pass) {
    const Pass& earlier = tape_.passes[pass];
    uint32_t entry = v, top = v;
    for (uint32_t above = v; above != kNone && is_older(above, earlier); above = parent(above)) {
      top = above;
      if (ran_.count(key(above, pass))) entry = above;
      // Many nodes share the way up.
      if (const auto known = reuses_.find(key(above, pass)); known != reuses_.end())
        return remembered(v, above, pass, known->second);
    }
    Reuse reuse;
    reuse.pass_site = maybe(earlier.site);
    // A state that is carried over need not have fed the earlier loss itself.
    reuse.made_again = parent(top) != kNone && ran_since(op_of(top), earlier.op);
    if (reuse.made_again) entry = top;
    reuse.made = maybe(op_of(entry));
    reuse.is_root = parent(entry) == kNone;
    if (!reuse.is_root) reuse.used = maybe(op_of(parent(entry)));
    reuse.used_before =
        reuse.used && *reuse.used >= earlier.op && ran_before(*reuse.used, earlier.op);
    reuse.weights_changed = last_weight_write_ != kNoId && last_weight_write_ > earlier.op;
    return remembered(v, entry, pass, reuse);
  }

  /// Returns the ops, one for each site, whose results are from before `pass` and were used since.
  std::vector<Id> carried_over(Id pass) const {
    std::vector<Id> ops;
    ska::flat_hash_set<Id> sites;
    for (uint32_t v = 0; v < graph_.size(); ++v) {
      if (graph_.next_edges(v).empty() || is_older(v, tape_.passes[pass])) continue;
      for (const Graph::EdgeEntry& edge : graph_.next_edges(v)) {
        const Id op = graph_.next_edges(edge.node_nr).empty() ? kNoId : op_of(edge.node_nr);
        if (op < tape_.passes[pass].op && sites.insert(tape_.ops[op].site).second)
          ops.push_back(op);
      }
    }
    std::sort(ops.begin(), ops.end());
    return ops;
  }

 private:
  static uint64_t key(uint32_t node_nr, Id pass) { return uint64_t{node_nr} << 32 | pass; }

  /// Notes which passes ran each node of the graph, and which of them `pass_of` returns.
  void find_runs() {
    std::map<std::pair<uint64_t, uint64_t>, uint32_t> node_nrs;
    for (uint32_t v = 0; v < graph_.size() && !tape_.runs.empty(); ++v)
      node_nrs[{graph_[v].node->thread_id(), graph_[v].node->sequence_nr()}] = v;
    for (size_t i = 0; i < tape_.runs.size(); ++i) {
      const NodeRun& run = tape_.runs[i];
      const auto found = node_nrs.find({run.thread, run.sequence});
      if (found == node_nrs.end()) continue;
      ran_.insert(key(found->second, run.pass));
      Id& pass = passes_.emplace(found->second, run.pass).first->second;
      if (tape_.passes[pass].keeps_graph && !tape_.passes[run.pass].keeps_graph) pass = run.pass;
    }
  }

  uint32_t parent(uint32_t v) const {
    const auto found = parents_.find(v);
    return found == parents_.end() ? kNone : found->second;
  }

  /// Returns whether the node was made before `pass` began.
  bool is_older(uint32_t v, const Pass& pass) const {
    const Id op = op_of(v);
    return op != kNoId ? op < pass.op : !query_.made_after_trace(*graph_[v].node);
  }

  /// Returns whether an op at the same site as `op` ran at or after the op `moment`.
  bool ran_since(Id op, Id moment) const {
    const auto found = op == kNoId ? ops_at_.end() : ops_at_.find(tape_.ops[op].site);
    return found != ops_at_.end() && found->second.second >= moment;
  }

  /// Returns whether an op at the same site as `op` ran before the op `moment`.
  bool ran_before(Id op, Id moment) const {
    const auto found = ops_at_.find(tape_.ops[op].site);
    return found != ops_at_.end() && found->second.first < moment;
  }

  /// Caches `reuse` for every node on the way up from `from` to `to`, and returns it.
  Reuse remembered(uint32_t from, uint32_t to, Id pass, Reuse reuse) {
    for (; from != to; from = parent(from)) reuses_[key(from, pass)] = reuse;
    return reuses_[key(to, pass)] = reuse;
  }

  const Graph& graph_;
  const TraceQuery& query_;
  const Tape& tape_;
  ska::flat_hash_map<uint32_t, uint32_t> parents_;
  ska::flat_hash_map<uint32_t, Id> passes_;
  ska::flat_hash_set<uint64_t> ran_;
  ska::flat_hash_map<uint64_t, Reuse> reuses_;
  ska::flat_hash_map<uintptr_t, std::vector<Write>> writes_;
  ska::flat_hash_map<Id, std::pair<Id, Id>> ops_at_;  // by site, the first and the last
  Id last_weight_write_ = kNoId;
};

/// Fills in the fields of a fault that come from the tape.
void add_history(Fault& fault, NodeHistory& history, const TraceQuery& query) {
  const Obstacle& obstacle = fault.obstacle;
  const Id op = history.op_of(obstacle.node_nr), pass = history.pass_of(obstacle.node_nr);
  fault.op = maybe(op);
  if (op != kNoId) fault.forward_op = maybe(query.forward_op_of(op));
  if (obstacle.kind == ObstacleKind::Modified) fault.write = history.write_to(obstacle, op);
  const bool is_reused =
      obstacle.kind == ObstacleKind::Freed || (fault.write && fault.write->is_weight);
  if (is_reused && pass != kNoId) fault.reuse = history.reuse_of(obstacle.node_nr, pass);
}

/// Returns the obstacles without the nodes that a pass from these same roots has freed.
std::vector<Obstacle> apart_from_own_pass(const Obstacles& obstacles, const NodeHistory* history) {
  std::vector<Obstacle> kept;
  std::vector<Id> own_passes;
  for (const Obstacle& obstacle : obstacles.all()) {
    const Id pass = history ? history->pass_of(obstacle.node_nr) : kNoId;
    const bool is_own = pass != kNoId && history->is_root_of(pass);
    if (obstacle.kind != ObstacleKind::Freed ||
        (!is_own && (pass != kNoId || obstacles.is_apart_from_freeing_pass()))) {
      kept.push_back(obstacle);
    } else if (is_own &&
               std::find(own_passes.begin(), own_passes.end(), pass) == own_passes.end()) {
      own_passes.push_back(pass);
    }
  }
  for (uint32_t v = 0; v < obstacles.graph().size() && !own_passes.empty(); ++v) {
    if (obstacles.is_freed(v) && history->has_raised_at(v, own_passes))
      kept.push_back(obstacles.obstacle_at(ObstacleKind::Freed, v));
  }
  return kept;
}

/// Gives each input to the first fault that lies between it and the roots.
void assign_inputs(const Obstacles& obstacles, std::vector<uint32_t> at_node,
                   std::vector<Fault>& faults) {
  const Graph& graph = obstacles.graph();
  std::vector<uint32_t> at_port(graph.ports(), kNone);
  for (const uint32_t v : graph.order()) {
    for (uint32_t port = graph[v].first_port; port < graph.end_port(v); ++port)
      at_node[v] = std::min(at_node[v], at_port[port]);
    for (const Graph::EdgeEntry& edge : graph.next_edges(v))
      at_port[edge.port] = std::min(at_port[edge.port], at_node[v]);
  }
  const std::vector<uint32_t>& ports = obstacles.input_ports();
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i] != kNone && at_port[ports[i]] != kNone)
      faults[at_port[ports[i]]].inputs.push_back(i);
  }
}

}  // namespace

std::vector<Fault> find_faults(const Obstacles& obstacles, const TraceQuery* query,
                               bool spares_own_pass) {
  if (obstacles.all().empty()) return {};
  const Recorder::Lock held = query ? query->lock() : Recorder::Lock();
  std::optional<NodeHistory> history;
  if (query) history.emplace(obstacles, *query);
  const auto site = [&](std::optional<Id> op) { return op ? query->tape().ops[*op].site : kNoId; };

  std::vector<Fault> faults;
  std::map<std::tuple<ObstacleKind, bool, std::string, Id, Id>, uint32_t> numbers;
  std::vector<uint32_t> at_node(obstacles.graph().size(), kNone);
  const std::vector<Obstacle> counted =
      spares_own_pass ? apart_from_own_pass(obstacles, history ? &*history : nullptr)
                      : obstacles.all();
  for (const Obstacle& obstacle : counted) {
    Fault fault{obstacle};
    if (history) add_history(fault, *history, *query);
    std::optional<Id> culprit_op = fault.forward_op;
    if (fault.write) {
      culprit_op = fault.write->op;
    } else if (fault.reuse) {
      culprit_op = fault.reuse->made;
    }
    const Id culprit = site(culprit_op);
    const auto [entry, is_new] =
        numbers.emplace(std::tuple(obstacle.kind, obstacle.is_certain,
                                   obstacle.node.name + obstacle.error, site(fault.op), culprit),
                        faults.size());
    if (is_new && fault.reuse && faults.size() < kMostWithCarried)
      fault.carried = history->carried_over(history->pass_of(obstacle.node_nr));
    if (is_new) faults.push_back(std::move(fault));
    if (obstacle.is_certain)
      at_node[obstacle.node_nr] = std::min(at_node[obstacle.node_nr], entry->second);
  }
  assign_inputs(obstacles, std::move(at_node), faults);
  return faults;
}

}  // namespace gradwalk::trace
