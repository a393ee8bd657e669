#include "op_callback.h"

#include "../core/gil.h"
#include "threads.h"

namespace gradwalk::trace {
namespace {

/// The operator and the Functions that one thread is running.
struct InProgress {
  const at::RecordFunction* op = nullptr;  ///< the outermost operator
  internals::CallbackMute mute;    ///< on during `op`, whose inner operators are of no interest
  Recorders recorders;             ///< the traces that record `op`
  std::vector<PendingOp> pending;  ///< one for each of them
  std::vector<std::pair<const at::RecordFunction*, Recorders>> functions;
};

thread_local InProgress in_progress;

/// Runs the Python callbacks that are due, which may replace a full trace by a new one. It does
/// nothing in the middle of a Function or of backward, whose beginning the new trace would lack.
void call_back(InProgress& here, at::CallbackHandle handle) {
  if (!here.functions.empty() || internals::running_backward() != -1) return;
  for (const auto& recorder : here.recorders) {
    if (!recorder->wants_to_call_back()) continue;
    WithGil gil;
    recorder->guarded([&] { recorder->call_back(); });
  }
  here.recorders = traces_for(handle).value_or(Recorders());
}

/// Reports the start of an outermost operator, or of a Function, to the thread's traces. Removes
/// the callback if no trace needs it any more.
std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& record) {
  InProgress& here = in_progress;
  if (here.op) return nullptr;
  const at::CallbackHandle handle = callback_handle();
  std::optional<Recorders> traces = traces_for(handle);
  if (!traces) return nullptr;
  bool any_recording = false, any_calling = false;
  for (const auto& recorder : *traces) {
    any_recording |= recorder->is_recording();
    any_calling |= recorder->wants_to_call_back();
  }
  if (!any_recording && !any_calling) {
    if (handle != at::INVALID_CALLBACK_HANDLE) at::removeCallback(handle);
    return nullptr;
  }

  // Set this first, since finding the line may collect garbage, which may run ops.
  here.op = &record;
  here.recorders = std::move(*traces);
  if (any_calling) call_back(here, handle);
  if (here.pending.size() < here.recorders.size()) here.pending.resize(here.recorders.size());
  bool is_operator = false;
  for (size_t i = 0; i < here.recorders.size(); ++i) {
    Recorder& recorder = *here.recorders[i];
    here.pending[i].clear();
    if (recorder.is_recording()) recorder.guarded([&] { recorder.start(record, here.pending[i]); });
    is_operator |= here.pending[i].is_started();
  }
  if (!is_operator) {
    if (record.seqNr() >= 0) here.functions.emplace_back(&record, here.recorders);
    here.recorders.clear();
    here.op = nullptr;
    return nullptr;
  }
  here.mute.begin(on_start);
  return nullptr;
}

/// Reports the end of an operator or a Function to the traces that saw its start.
void on_end(const at::RecordFunction& record, at::ObserverContext*) {
  InProgress& here = in_progress;
  if (here.op == &record) {
    here.mute.end();
    for (size_t i = 0; i < here.recorders.size(); ++i) {
      Recorder& recorder = *here.recorders[i];
      PendingOp& pending = here.pending[i];
      if (pending.is_started()) recorder.guarded([&] { recorder.finish(record, pending); });
      pending.clear();
    }
    here.recorders.clear();
    here.op = nullptr;
  } else if (!here.functions.empty() && here.functions.back().first == &record) {
    for (const auto& recorder : here.functions.back().second) {
      if (recorder->is_recording()) recorder->leave_function(record);
    }
    here.functions.pop_back();
  }
}

}  // namespace

at::CallbackHandle add_op_callback() {
  return at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                        .needsInputs(true)
                                        .needsOutputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
}

at::CallbackHandle callback_handle() {
  return internals::handle_of_callback(on_start);
}

bool is_inside_op() {
  return in_progress.op;
}

}  // namespace gradwalk::trace
