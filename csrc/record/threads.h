/// Tracks which traces each thread reports to.
///
/// Note [Following threads]
/// torch calls a RecordFunction callback for each op, on the threads that have one. A thread gets
/// ours when it opens a trace, or when Python hands it work from a traced thread.
///
/// The engine copies the callbacks of the thread that called backward to its device threads. The
/// handle of the copy then tells whose traces a device thread should report to.
///
/// The engine also restores a thread's callbacks after every node, so one that is removed during
/// backward comes back; and no thread can remove another's. So the callback removes itself whenever
/// it finds that no trace listens.
#pragma once

#include <memory>

#include "op_callback.h"
#include "recorder.h"

namespace gradwalk::trace {

using Recorders = c10::SmallVector<std::shared_ptr<Recorder>, 2>;

// These change the traces of threads, and need the GIL.

/// Makes these the calling thread's traces, and returns those that it had.
Recorders set_traces_of_thread(Recorders recorders);
/// Opens a trace, or brings the calling thread into an open one.
void join(const std::shared_ptr<Recorder>& recorder);
/// Closes a trace for all threads. Those that followed it go on with its successor, if it has one.
void close_everywhere(const std::shared_ptr<Recorder>& recorder);
/// Stops every trace without taking its lock. This is for a forked child, and for the interpreter's
/// exit.
void abandon_all();

// Questions about the calling thread.

/// Returns the thread's own traces, whether or not it is paused.
Recorders traces_of_thread();
/// Returns the traces that the thread reports to now. There are none while it is paused, or inside
/// an op or a steady pass.
Recorders listeners();
/// Returns the Python id of the thread that started the backward pass which this one is working on.
unsigned long thread_that_called_backward();
/// Returns whether the thread has gradwalk's RecordFunction callback.
bool has_callback();

/// Adds `change` to the calling thread's count of pauses. While a thread's pauses add up to more
/// than zero, nothing that it does is recorded, nor anything that device threads do for it.
void change_pauses(int change);

/// Pauses recording on the calling thread for as long as it exists.
struct Pause {
  Pause() { change_pauses(+1); }
  ~Pause() { change_pauses(-1); }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
};

// For the callback.

/// Returns the open traces for a thread whose callback has this handle, or nullopt if it is paused.
std::optional<Recorders> traces_for(at::CallbackHandle handle);

}  // namespace gradwalk::trace
