"""Carry a thread's traces along when it hands work to another thread."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing.pool
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradwalk._debug.torch_.wrapping import wrapped
from gradwalk._walk.load import C

#: The traces of the thread that put an item into a queue, by the ids of the queue and the item.
_senders: dict[tuple[int, int], list[C.Recorder]] = {}
#: Its `traces` are those that this thread has only from the last item that it took from a queue.
_borrowed = threading.local()


def _run_under(
    traces: list[C.Recorder], task: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a task with `traces` as this thread's traces, and then restore the earlier ones."""
    before = C.set_traces_of_thread(traces)
    try:
        return task(*args, **kwargs)
    finally:
        C.set_traces_of_thread(before)


def _under_own_traces(task: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of the task that runs under the calling thread's traces.

    This is needed even if there are none: a traced thread may have started the pool's thread.
    """
    return functools.partial(_run_under, C.listeners(), task)


def _start_thread(original: Any, thread: Any) -> None:
    """Replace Thread.start, so that the new thread inherits the traces of this one."""
    if traces := C.listeners():
        # _bootstrap_inner catches what the thread raises, so our frames stay out of tracebacks.
        def begin() -> None:
            del thread._bootstrap_inner
            _run_under(traces, thread._bootstrap_inner)

        thread._bootstrap_inner = begin
    original(thread)


def _submit(original: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace ThreadPoolExecutor.submit, so that the task runs under the caller's traces."""
    return original(pool, _under_own_traces(task), *args, **kwargs)


def _submit_to_pool(original: Any, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace a method of multiprocessing's Pool, so that a ThreadPool's tasks are traced."""
    is_threads = isinstance(pool, multiprocessing.pool.ThreadPool)
    return original(pool, _under_own_traces(func) if is_threads else func, *args, **kwargs)


def _put(original: Any, work_queue: Any, item: object) -> None:
    """Replace Queue._put, to remember the traces of the thread that sends the item."""
    if traces := C.listeners():
        _senders[id(work_queue), id(item)] = traces
    original(work_queue, item)


def _get(original: Any, work_queue: Any) -> object:
    """Replace Queue._get, so that this thread borrows the sender's traces until its next get."""
    item = original(work_queue)
    # One object, such as None, may stand in the queue several times.
    senders = _senders.get((id(work_queue), id(item)), [])
    if senders and not any(other is item for other in itertools.islice(work_queue.queue, 64)):
        del _senders[id(work_queue), id(item)]
    before = getattr(_borrowed, "traces", [])
    if senders or before:
        own = [trace for trace in C.traces_of_thread() if trace not in before]
        _borrowed.traces = [trace for trace in senders if trace not in own]
        C.set_traces_of_thread(own + _borrowed.traces)
    return item


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Carry traces into other threads while the block runs.

    This covers new threads, the standard library's pools, and workers that wait on a queue.Queue.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_senders.clear)
        stack.enter_context(wrapped(threading.Thread, "start", _start_thread))
        stack.enter_context(wrapped(concurrent.futures.ThreadPoolExecutor, "submit", _submit))
        for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
            stack.enter_context(wrapped(multiprocessing.pool.Pool, name, _submit_to_pool))
        for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
            stack.enter_context(wrapped(kind, "_put", _put))
            stack.enter_context(wrapped(kind, "_get", _get))
        yield
