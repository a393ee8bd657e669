#include "session.h"

#include <algorithm>

#include "../gil.h"
#include "tensor_hooks.h"

namespace gradwalk::trace {
namespace {

using Recorders = std::vector<std::shared_ptr<Recorder>>;

/// Note [Muting]
/// torch boxes the arguments of every inner operator for the callback, only for it to ignore them.
/// Switching the callback off and on again costs about as much as this many inner calls.
constexpr int kWorthMuting = 5;

struct Session {
  Recorders own;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  int pauses = 0;
  /// The outermost operator running. The operators that it calls are its own business.
  const at::RecordFunction* op = nullptr;
  int inner_calls = 0;  ///< of `op`, so far
  bool muted = false;
  ska::flat_hash_set<const char*> composites;  ///< see Note [Muting]
  Recorders hearing;                           ///< of `op`
  std::vector<Pending> pending;
  std::vector<std::pair<const at::RecordFunction*, Recorders>> functions;
};

thread_local Session session;

/// Every open trace, guarded by the GIL. Never freed: it may still hold some at exit.
Recorders& open_recorders() {
  static auto* recorders = new Recorders;
  return *recorders;
}

/// The engine's device threads inherit the callback, and report to the thread that made the node.
Recorders borrowed() {
  Recorders found;
  const uint64_t owner = internals::forward_thread_of_running_node();
  if (!owner || !Py_IsInitialized()) return found;
  WithGil gil;
  for (const auto& recorder : open_recorders()) {
    if (recorder->ledger.thread_id() == owner) found.push_back(recorder);
  }
  return found;
}

/// A trace that cannot record is cut short; the program must go on.
template <class Action>
void tell(Recorder& recorder, Action action) {
  try {
    action();
  } catch (const std::exception&) {
    recorder.fail();
  }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& record) {
  Session& here = session;
  if (here.op || here.pauses) {
    ++here.inner_calls;
    return nullptr;
  }
  here.op = &record;  // already, since finding the line may collect garbage, which may run ops
  here.hearing = here.callback == at::INVALID_CALLBACK_HANDLE ? borrowed() : here.own;
  if (here.pending.size() < here.hearing.size()) here.pending.resize(here.hearing.size());
  bool is_operator = false;
  for (size_t i = 0; i < here.hearing.size(); ++i) {
    Recorder& recorder = *here.hearing[i];
    here.pending[i].what = nullptr;
    if (recorder.recording())
      tell(recorder, [&] { is_operator |= recorder.start(record, here.pending[i]); });
  }
  if (!is_operator) {
    if (record.seqNr() >= 0) here.functions.emplace_back(&record, here.hearing);
    here.hearing.clear();
    here.op = nullptr;
    return nullptr;
  }
  here.inner_calls = 0;
  here.muted = here.callback != at::INVALID_CALLBACK_HANDLE && here.composites.count(record.name());
  if (here.muted) at::disableCallback(here.callback);
  return nullptr;
}

void on_end(const at::RecordFunction& record, at::ObserverContext*) {
  Session& here = session;
  if (here.op == &record) {
    if (here.muted && here.callback != at::INVALID_CALLBACK_HANDLE)
      at::reenableCallback(here.callback);
    if (here.inner_calls >= kWorthMuting) here.composites.insert(record.name());
    for (size_t i = 0; i < here.hearing.size(); ++i) {
      tell(*here.hearing[i], [&] { here.hearing[i]->finish(record, here.pending[i]); });
    }
    here.hearing.clear();
    here.op = nullptr;
  } else if (!here.functions.empty() && here.functions.back().first == &record) {
    for (const auto& recorder : here.functions.back().second) {
      if (recorder->recording()) recorder->leave_function(record);
    }
    here.functions.pop_back();
  }
}

void remove(Recorders& recorders, const std::shared_ptr<Recorder>& recorder) {
  recorders.erase(std::remove(recorders.begin(), recorders.end(), recorder), recorders.end());
}

void unhook_if_idle() {
  if (session.own.empty() && session.callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(session.callback, at::INVALID_CALLBACK_HANDLE));
  }
  if (open_recorders().empty()) remove_tensor_hooks();
}

}  // namespace

void attach(std::shared_ptr<Recorder> recorder) {
  if (open_recorders().empty()) install_tensor_hooks();
  open_recorders().push_back(recorder);
  session.own.push_back(std::move(recorder));
  if (session.callback != at::INVALID_CALLBACK_HANDLE) return;
  session.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                    .needsInputs(true)
                                                    .needsOutputs(true)
                                                    .scopes({at::RecordScope::FUNCTION}));
}

void detach(const std::shared_ptr<Recorder>& recorder) {
  recorder->close();
  remove(open_recorders(), recorder);
  remove(session.own, recorder);
  unhook_if_idle();
}

void abandon_all() {
  for (const auto& recorder : open_recorders()) recorder->abandon();
  open_recorders().clear();
  session.own.clear();
  unhook_if_idle();
}

Recorders listeners() {
  Recorders found;
  if (session.op || session.pauses) return found;
  for (const auto& recorder : session.own) {
    if (recorder->recording()) found.push_back(recorder);
  }
  return found;
}

Recorders own_recorders() {
  return session.own;
}

void change_pauses(int change) {
  session.pauses += change;
}

}  // namespace gradwalk::trace
