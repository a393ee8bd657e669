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

#: The traces of whoever put each item into each queue, by the ids of the two.
_senders: dict[tuple[int, int], list[C.Recorder]] = {}
#: `traces`: those that this thread has only because of the last item that it took from a queue.
_borrowed = threading.local()


def _run_under(
    traces: list[C.Recorder], task: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    before = C.set_traces_of_thread(traces)
    try:
        return task(*args, **kwargs)
    finally:
        C.set_traces_of_thread(before)


def _under_own_traces(task: Callable[..., Any]) -> Callable[..., Any]:
    """Even with none: the pool's thread may have been started by a traced thread."""
    return functools.partial(_run_under, C.listeners(), task)


def _start_thread(original: Any, thread: Any) -> None:
    if traces := C.listeners():
        # This method catches what the thread raises, so no frame of ours gets into a traceback.
        def begin() -> None:
            del thread._bootstrap_inner
            _run_under(traces, thread._bootstrap_inner)

        thread._bootstrap_inner = begin
    original(thread)


def _submit(original: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(pool, _under_own_traces(task), *args, **kwargs)


def _submit_to_pool(original: Any, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    is_threads = isinstance(pool, multiprocessing.pool.ThreadPool)
    return original(pool, _under_own_traces(func) if is_threads else func, *args, **kwargs)


def _put(original: Any, line: Any, item: object) -> None:
    if traces := C.listeners():
        _senders[id(line), id(item)] = traces
    original(line, item)


def _get(original: Any, line: Any) -> object:
    item = original(line)
    # One object, such as None, may stand in the queue several times.
    senders = _senders.get((id(line), id(item)), [])
    if senders and not any(other is item for other in itertools.islice(line.queue, 64)):
        del _senders[id(line), id(item)]
    before = getattr(_borrowed, "traces", [])
    if senders or before:
        own = [trace for trace in C.traces_of_thread() if trace not in before]
        _borrowed.traces = [trace for trace in senders if trace not in own]
        C.set_traces_of_thread(own + _borrowed.traces)
    return item


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """New threads, the standard library's pools, and workers that wait on a queue.Queue."""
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
