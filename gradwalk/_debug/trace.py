"""Record how values flow through a forward pass."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from gradwalk._debug.torch_ import frames, handoffs, patches
from gradwalk._walk.compiler import uncompiled
from gradwalk._walk.load import C

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

DEFAULT_MAX_OPS = 20_000_000

_open: list[Trace] = []  # on all threads, oldest first
_patches = contextlib.ExitStack()
_lock = threading.RLock()


class Trace:
    """A record of a forward pass, for `explain` and `audit`. It holds no tensor."""

    def __init__(self, max_ops: int = DEFAULT_MAX_OPS, checks_values: bool = False) -> None:
        """Prepare a trace, which starts to record at `__enter__`.

        With `checks_values` it checks values for NaN and Inf. On a GPU each check takes a kernel.
        """
        self._max_ops, self._checks_values = max_ops, checks_values
        self._recorder: C.Recorder | None = None
        self._thread = 0
        self._is_shared = True  # calls that are given no trace may take this one

    @property
    def ops(self) -> int:
        """How many ops were recorded on the thread that opened the trace."""
        return self._recorder.ops_of_first_thread() if self._recorder else 0

    @property
    def truncated(self) -> bool:
        """Whether recording stopped early, at `max_ops`."""
        return self._recorder is not None and self._recorder.is_truncated()

    @uncompiled
    def __enter__(self) -> Self:
        if self._recorder is not None:
            raise RuntimeError("A trace records once. Call gradwalk.trace() again for another.")
        _abandon_traces_at_fork_and_exit()
        try:
            with _lock:
                self._thread = threading.get_ident()
                _open.append(self)
                if len(_open) == 1:
                    _patches.enter_context(patches.tracing())
                    _patches.enter_context(handoffs.followed())
                self._recorder = self._new_recorder()
        except BaseException:
            self.__exit__()
            raise
        return self

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self._recorder is not None:
                self._recorder.close(None)
            if self in _open:
                _open.remove(self)
            if not _open:
                _patches.close()

    def __repr__(self) -> str:
        return f"<gradwalk trace of {self.ops:,} ops{', truncated' if self.truncated else ''}>"

    def _new_recorder(self, on_full: Callable[[], None] | None = None) -> C.Recorder:
        """Start a C++ recorder, which calls `on_full` when it reaches `max_ops`."""
        recorder = C.Recorder(
            frames.owners(call_traced.__code__), frames.FRAMEWORKS, self._max_ops, on_full
        )
        if self._checks_values:
            recorder.set_checking(C.Checking.EVERYTHING)
        patches.swaps_allowed.__enter__()
        weakref.finalize(recorder, patches.swaps_allowed.__exit__)
        return recorder


class RollingTrace(Trace):
    """A trace for a loop of any length. When it is full, it starts again on the same threads."""

    def __init__(self, max_ops: int, is_shared: bool, starts_again: bool = True) -> None:
        super().__init__(max_ops, checks_values=starts_again)
        self._is_shared, self._starts_again = is_shared, starts_again
        self._threads_left: set[int] = set()

    @property
    def recorder(self) -> C.Recorder:
        """The current recorder. The trace must have begun."""
        assert self._recorder is not None
        return self._recorder

    @property
    def has_begun(self) -> bool:
        return self._recorder is not None

    def leave_thread(self) -> None:
        """Stop recording the calling thread until `return_to_thread`.

        Meanwhile its ops cost what they would without a trace.
        """
        own = C.traces_of_thread()
        if self.recorder in own:
            self._threads_left.add(threading.get_ident())
            C.set_traces_of_thread([each for each in own if each is not self.recorder])

    def return_to_thread(self) -> None:
        """Record the calling thread again, if it has called `leave_thread`."""
        if threading.get_ident() in self._threads_left:
            self._threads_left.remove(threading.get_ident())
            self.recorder.join()

    @uncompiled
    def restart(self) -> None:
        """Replace the recorder with an empty one, which takes over its threads."""
        with _lock:
            if self in _open:
                old, self._recorder = self.recorder, self._new_recorder()
                old.close(self._recorder)

    def _new_recorder(self, on_full: Callable[[], None] | None = None) -> C.Recorder:
        return super()._new_recorder(self.restart if self._starts_again else None)


def trace(max_ops: int = DEFAULT_MAX_OPS) -> Trace:
    """Record the forward pass in a `with` block, so that `explain` can name the line of a cut.

    >>> x = torch.ones(2, requires_grad=True)
    >>> with gradwalk.trace() as t:
    ...     y = x.detach() * 2
    >>> print(gradwalk.explain(y, x, trace=t).findings[0].cause)
    detached

    It records the calling thread, and those that it hands work to. It changes no result and keeps
    no tensor alive. Past `max_ops`, counted over all threads, it stops recording, and reports
    say so.
    """
    if isinstance(max_ops, bool) or not isinstance(max_ops, int):
        raise TypeError(
            f"max_ops is of type {type(max_ops).__name__}, not int. "
            "Use `with gradwalk.trace() as t:` around the forward pass."
        )
    if max_ops < 1:
        raise ValueError(f"max_ops is {max_ops}. Pass a number of at least 1.")
    return Trace(min(max_ops, 2**62))


def recorder_of(given: object) -> C.Recorder | None:
    """Return the recorder behind a `trace=` argument.

    An argument of None means this thread's newest open trace, if it has one.
    """
    if given is None:
        mine = [each for each in _open if each._is_shared and each._thread == threading.get_ident()]
        return mine[-1]._recorder if mine else None
    if not isinstance(given, Trace):
        raise TypeError(
            f"trace is of type {type(given).__name__}. Pass the t of `with gradwalk.trace() as t:`."
        )
    if given._recorder is None:
        raise ValueError("trace has recorded nothing. Run the forward pass inside `with trace:`.")
    return given._recorder


def call_traced(function: Callable[[], T]) -> T:
    """Call `function`. The recorder's search up the stack for the user's line stops here."""
    return function()


@contextlib.contextmanager
def paused(pause: bool = True) -> Iterator[None]:
    """Keep gradwalk's own work out of the open traces or, with False, let the user's back in."""
    change = 1 if pause else -1
    C.pause(change)
    try:
        yield
    finally:
        C.pause(-change)


@functools.cache
def _abandon_traces_at_fork_and_exit() -> None:
    """Arrange, once, for all traces to be abandoned in a forked child and at exit.

    A forked DataLoader worker must not go on recording, and nor must an interpreter that is
    shutting down.
    """

    def abandon() -> None:
        global _lock
        _lock = threading.RLock()
        C.abandon_traces()
        _open.clear()
        _patches.close()

    C.abandon_traces  # noqa: B018 - loads the extension now, not in a child
    os.register_at_fork(after_in_child=abandon)
    atexit.register(abandon)
