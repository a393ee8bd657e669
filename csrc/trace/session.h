/// The traces open on each thread, and the callback through which torch reports to them.
#pragma once

#include <memory>
#include <vector>

#include "recorder.h"

namespace gradwalk::trace {

/// Starts feeding this thread's ops to the recorder. These three need the GIL.
void attach(std::shared_ptr<Recorder> recorder);
void detach(const std::shared_ptr<Recorder>& recorder);
/// Silences every trace without taking a lock: for a forked child, and for the interpreter's exit.
void abandon_all();

/// This thread's open traces.
std::vector<std::shared_ptr<Recorder>> own_recorders();
/// Those of them that are recording; none while the thread is inside an op or paused.
std::vector<std::shared_ptr<Recorder>> listeners();

/// Nothing that this thread does is recorded while its pauses add up to more than zero.
void change_pauses(int change);

struct Pause {
  Pause() { change_pauses(+1); }
  ~Pause() { change_pauses(-1); }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
};

}  // namespace gradwalk::trace
