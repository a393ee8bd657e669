#include "threads.h"

#include <pthread.h>

#include <algorithm>

#include "steady_pass.h"
#include "tensor_hooks.h"

namespace gradwalk::trace {
namespace {

struct Subscription;

/// Lists the subscriptions of all threads, and the open traces. Nothing else is locked, and no
/// recorder is freed, while `mutex` is held.
struct Registry {
  std::mutex mutex;
  std::vector<Subscription*> subscriptions;
  Recorders open;  // guarded by the GIL
};

/// Returns the one registry. It is never freed, since threads may outlive the static objects.
Registry& registry() {
  static Registry* const instance = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *instance;
}

using Guard = std::lock_guard<std::mutex>;

template <class List, class Item>
bool contains(const List& list, const Item& item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

template <class List, class Item>
void remove_from(List& list, const Item& item) {
  list.erase(std::remove(list.begin(), list.end(), item), list.end());
}

/// The traces of one thread.
struct Subscription {
  Subscription() {
    const Guard lock(registry().mutex);
    registry().subscriptions.push_back(this);
  }
  ~Subscription() {
    const Guard lock(registry().mutex);
    remove_from(registry().subscriptions, this);
  }

  const unsigned long python_thread = PyThread_get_thread_ident();
  std::atomic<int> pauses = 0;
  // Guarded by the registry's mutex.
  Recorders recorders;
  at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
};

thread_local Subscription subscription;

/// Returns the subscription of the thread whose callback has this handle, or else `own`. Needs the
/// registry's mutex.
const Subscription& owner_of(at::CallbackHandle handle, const Subscription& own) {
  if (handle == own.handle || handle == at::INVALID_CALLBACK_HANDLE) return own;
  for (const Subscription* other : registry().subscriptions) {
    if (other->handle == handle) return *other;
  }
  return own;
}

/// Gives the thread the callback if it has traces, and else takes it away.
void update_callback() {
  const at::CallbackHandle present = callback_handle();
  Subscription& own = subscription;
  const Guard lock(registry().mutex);
  if (present == at::INVALID_CALLBACK_HANDLE) {
    if (!own.recorders.empty()) own.handle = add_op_callback();
  } else if (present == own.handle && own.recorders.empty()) {
    at::removeCallback(present);
  }
}

}  // namespace

bool has_callback() {
  return callback_handle() != at::INVALID_CALLBACK_HANDLE;
}

Recorders set_traces_of_thread(Recorders given) {
  Recorders wanted;
  for (auto recorder : given) {
    if (auto successor = recorder->successor()) recorder = std::move(successor);
    if (recorder->is_open() && !contains(wanted, recorder)) wanted.push_back(recorder);
  }
  Subscription& own = subscription;
  Recorders before = wanted;
  {
    const Guard lock(registry().mutex);
    std::swap(before, own.recorders);
  }
  for (const auto& recorder : before) {
    if (!contains(wanted, recorder)) recorder->end_thread();
  }
  for (const auto& recorder : wanted) {
    if (!contains(before, recorder)) recorder->begin_thread();
  }
  update_callback();
  return before;
}

void join(const std::shared_ptr<Recorder>& recorder) {
  if (!recorder->is_open()) return;
  Recorders& open = registry().open;
  if (open.empty()) install_tensor_hooks();
  if (!contains(open, recorder)) open.push_back(recorder);
  Recorders recorders = traces_of_thread();
  recorders.push_back(recorder);
  set_traces_of_thread(std::move(recorders));
}

void close_everywhere(const std::shared_ptr<Recorder>& recorder) {
  recorder->close();
  const std::shared_ptr<Recorder> successor = recorder->successor();
  {
    const Guard lock(registry().mutex);
    for (Subscription* thread : registry().subscriptions) {
      if (!contains(thread->recorders, recorder)) continue;
      remove_from(thread->recorders, recorder);
      if (successor && !contains(thread->recorders, successor))
        thread->recorders.push_back(successor);
    }
  }
  remove_from(registry().open, recorder);
  if (registry().open.empty()) remove_tensor_hooks();
  update_callback();
}

void abandon_all() {
  const Recorders open = std::exchange(registry().open, {});
  for (const auto& recorder : open) recorder->abandon();
  Subscription& own = subscription;
  {
    const Guard lock(registry().mutex);
    // After a fork the other threads are gone, and new ones will reuse their memory.
    registry().subscriptions = {&own};
    own.recorders.clear();
  }
  remove_tensor_hooks();
  update_callback();
}

std::optional<Recorders> traces_for(at::CallbackHandle handle) {
  const Subscription& own = subscription;
  const Guard lock(registry().mutex);
  const Subscription& owner = owner_of(handle, own);
  if (own.pauses || owner.pauses) return std::nullopt;
  Recorders recorders = own.recorders;
  if (&owner == &own) return recorders;
  // A worker's copies are the inside of a collective, which was recorded as one op when it was
  // called.
  if (internals::is_collective_worker()) return std::nullopt;
  for (const auto& recorder : owner.recorders) {
    if (!contains(recorders, recorder)) recorders.push_back(recorder);
  }
  return recorders;
}

Recorders traces_of_thread() {
  const Subscription& own = subscription;
  const Guard lock(registry().mutex);
  return own.recorders;
}

Recorders listeners() {
  const at::CallbackHandle handle = callback_handle();
  if (handle == at::INVALID_CALLBACK_HANDLE || is_inside_op() || SteadyPass::is_running())
    return {};
  return traces_for(handle).value_or(Recorders());
}

unsigned long thread_that_called_backward() {
  const at::CallbackHandle handle = callback_handle();
  const Subscription& own = subscription;
  const Guard lock(registry().mutex);
  return owner_of(handle, own).python_thread;
}

void change_pauses(int change) {
  subscription.pauses += change;
}

}  // namespace gradwalk::trace
