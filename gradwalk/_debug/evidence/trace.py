"""What a trace says about some outputs and inputs, with its numbers turned into places."""

from __future__ import annotations

import dataclasses
import functools
import traceback
import weakref
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from torch import nn

from gradwalk._debug.evidence import numbers, source
from gradwalk._debug.report.finding import Place
from gradwalk._debug.torch_ import frames
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.load import C

_LONGEST_PATH = 24
_FURTHEST_FUNCTION = 500  # ops


class Site(NamedTuple):
    """Where an op ran."""

    place: Place | None = None  # the user's line, or else the library's
    library: Place | None = None  # the library's line, if that is another
    plumbing: tuple[CodeType, ...] = ()  # the function of torch's that was called, and the last
    instruction: int | None = None  # equal for the ops of one call
    module: str | None = None
    package: str = ""  # if the nearest line is in an installed library
    decorates: str = ""  # the function's name, if the nearest line is a decorator of grad mode
    # These two are known only for a cut or a write in place.
    callers: tuple[Place, ...] = ()  # the user's lines that led straight to `place`
    library_caller: Place | None = None  # the library's line that led to `library`

    @classmethod
    def of_caller(cls) -> Site:
        """For a hook: the line that led to it."""
        return cls(source.place_at(*frames.calling_line()))

    @classmethod
    def of_user(cls) -> Site:
        """For a hook: the user's line that led to it, with that of any library in between."""
        nearest, users = cls.of_caller(), frames.users_first(frames.stack())[0]
        if not users:
            return nearest
        own = source.place_at(users[0].f_code.co_filename, users[0].f_lineno)
        return cls(own, None if own == nearest.place else nearest.place)

    @classmethod
    def of_error(cls, error: BaseException) -> Site:
        """Return the user's line at which an error was raised, and any library's that it called."""
        lines = dict(list(traceback.walk_tb(error.__traceback__))[::-1])
        users, libraries = frames.users_first(lines)
        nearest = next((frame for frame in lines if frame in (*users, *libraries)), None)
        found = [
            source.place_at(frame.f_code.co_filename, lines[frame])
            for frame in dict.fromkeys([*users[:1], nearest])
            if frame is not None
        ]
        return cls(*found[:2])  # type: ignore[arg-type]

    def called(self, function: str, file: str = "") -> bool:
        return any(code.co_name == function and file in code.co_filename for code in self.plumbing)

    def hides(self, word: str) -> bool:
        """Whether the line can be read, and got there by a call that does not say so."""
        return self.nearest is not None and not source.streaks(self.nearest, word)

    @property
    def called_by_user(self) -> CodeType | None:
        """The public function of torch's that the line called, if it is written in Python."""
        codes = (code for code in self.plumbing if not frames.is_torchs_decorator(code))
        code = next((code for code in codes if code.co_name != "wrapper"), None)
        return code if code and code.co_name.isidentifier() and code.co_name[0] != "_" else None

    def stripped(self) -> Site:
        """What holds beyond one trace, and can be sent to another process."""
        return self._replace(plumbing=(), instruction=None)

    @property
    def nearest(self) -> Place | None:
        return self.library or self.place


class GradModeOff(NamedTuple):
    """What turned grad mode off."""

    site: Site
    is_bare: bool  # a call that is not the start of a `with` block
    lasted: bool  # grad mode was still off when an output was made


@dataclasses.dataclass(frozen=True)
class Op:
    """C.Op, with its sites looked up. _C.pyi says what each field means."""

    number: int
    name: str
    kind: C.OpKind
    context: C.Context
    site: Site
    call: int | None
    grad_off: bool
    inference: bool
    engine: bool
    is_discrete: bool
    is_boolean: bool
    is_cut: bool
    has_zero_derivative: bool
    creates_graph: bool
    grad_mode_off: GradModeOff | None

    @property
    def computes(self) -> bool:
        return self.kind in (C.OpKind.COMPUTE, C.OpKind.REARRANGE)


class Recording:
    """A trace as it was when this was made, and its paths to some outputs. It holds no tensor."""

    def __init__(
        self,
        recorder: C.Recorder,
        outputs: Sequence[Endpoint] = (),
        inputs: Sequence[Endpoint] = (),
        query: C.TraceQuery | None = None,
    ) -> None:
        self.query = query or C.TraceQuery(recorder, [*outputs], [*inputs])
        self.recorder = recorder
        self._sites: dict[int | None, Site] = {None: Site()}

    @functools.cached_property
    def modules(self) -> list[weakref.ref[nn.Module]]:
        return self.recorder.modules()

    def follow_numbers(self) -> None:
        """Search again, now also through numbers that left torch. This reads source files."""
        self.query.follow_numbers(self._reader.link(self._frames(True)))

    @functools.cached_property
    def _reader(self) -> numbers.Reader:
        return numbers.Reader(self._frames(False))

    def _frames(self, of_escapes: bool) -> dict[int, C.Frame]:
        return {number: self.query.frame(number) for number in self.query.frames(of_escapes)}

    def about(self, leaves: Sequence[Endpoint]) -> Recording:
        """The same outputs, with these for inputs. It works once the outputs are gone."""
        return Recording(self.recorder, query=self.query.about([*leaves]))

    def module_of(self, op: Op) -> nn.Module | None:
        """The innermost that was running."""
        site = self.query.op(op.number).site
        number = None if site is None else self.query.site(site).module
        return None if number is None else self.modules[number]()

    def op_or_none(self, number: int | None) -> Op | None:
        return None if number is None else self.op(number)

    def forward_op(self, op: Op) -> Op | None:
        """For an op of a backward pass, the op whose derivative it is part of."""
        found = self.query.forward_op(op.number)
        return None if found is None else self._op(found)

    def op(self, number: int) -> Op:
        return self._op(self.query.op(number))

    def op_of(self, node: C.NodeInfo) -> Op | None:
        op = self.query.op_of_node(node)
        return None if op is None else self._op(op)

    def maker_of(self, tensor: Endpoint) -> Op | None:
        """The op that made its grad_fn."""
        [facts] = C.GraphQuery([]).facts([tensor], None)
        return self.op_of(facts.maker) if facts.maker else None

    def ops_named(self, *names: str) -> list[Op]:
        """The last at each site, of those through which a gradient goes from the outputs."""
        return list(map(self._op, self.query.ops_named(names)))

    def sources(self, op: Op) -> list[Op]:
        """What made each of its tensor arguments, in order."""
        return list(map(self._op, self.query.sources(op.number)))

    def readers(self, op: Op) -> list[Op]:
        """The ops that read one of its results, and feed the outputs."""
        return list(map(self._op, self.query.readers(op.number)))

    def failed_op(self) -> tuple[str, Site, list[Op]] | None:
        """The name, the site and the sources of the last op that raised."""
        if (failed := self.query.failed_op()) is None:
            return None
        return f"{failed[0]}()", self.site(failed[1]), list(map(self._op, failed[2]))

    def last_differentiated(self) -> Op | None:
        """The op of the forward pass whose backward the engine ran last."""
        if (found := self.query.last_differentiated()) is None:
            return None
        return self.forward_op(self._op(found)) or self._op(found)

    def partings(self) -> list[tuple[Op, Op, bool]]:
        """The first ops at which the two runs of each checkpoint differ; True if only in value."""
        return [(self._op(a), self._op(b), in_value) for a, b, in_value in self.query.partings()]

    def path(self, value: int) -> list[Op]:
        """The first ops on the best path from a value to the outputs."""
        return list(map(self._op, self.query.path(value, _LONGEST_PATH)))

    def path_through(self, value: int) -> list[Op]:
        """The op that made a value, and the path on from there."""
        return [self._op(self.query.maker(value)), *self.path(value)]

    def hidden_functions(self, value: int) -> list[Op]:
        """The calls of custom Functions inside reentrant checkpoints, on the path from a value."""
        path = [self.query.maker(value), *self.query.path(value, _FURTHEST_FUNCTION)]
        numbers = {op.call: None for op in path if op.context == C.Context.FUNCTION}
        calls = (self.op(number) for number in numbers if number is not None)
        return [call for call in calls if call.context == C.Context.CHECKPOINT]

    def _op(self, op: C.Op) -> Op:
        fields = {name: getattr(op, name) for name in Op.__dataclass_fields__}
        fields["site"] = self.site(op.site)
        if off := op.grad_mode_off:
            fields["grad_mode_off"] = GradModeOff(self.site(off.site), off.is_bare, off.lasted)
        return Op(**fields)

    def site(self, number: int | None) -> Site:
        if number is not None and number not in self._sites:
            site = self.query.site(number)
            near, user = site.near, site.user
            running = None if site.module is None else self.modules[site.module]()
            frame = None if near is None else self.query.frame(near)
            is_library = frame is not None and frame.owner == C.Owner.LIBRARY
            self._sites[number] = Site(
                self.place(near if user is None else user),
                self.place(near) if user not in (None, near) else None,
                tuple(self.query.frame(n).code for n in (site.via, site.inner) if n is not None),
                near,
                None if running is None else type(running).__name__,
                frames.package_of(frame.code.co_filename) if frame and is_library else "",
                frame.code.co_name if frame and frames.is_at_decorator(frame.code) else "",
                tuple(filter(None, map(self.place, site.callers))),
                self.place(site.library_caller),
            )
        return self._sites[number]

    def place(self, number: int | None) -> Place | None:
        return None if number is None else place_of(self.query.frame(number))


def place_of(frame: C.Frame) -> Place:
    name = getattr(frame.code, "co_qualname", frame.code.co_name)
    return source.place_at(frame.code.co_filename, frame.line, name)


class TraceEvidence(Recording):
    """With the history of each input."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.recorder, query=recording.query)
        self._followed: dict[int, bool] = {}
        self.histories, self.gap = self.query.histories(), self.query.gap()

    def follow_numbers(self) -> None:
        super().follow_numbers()
        self.histories, self.gap = self.query.histories(), self.query.gap()

    def number_may_return(self, escape: Op) -> bool:
        entry, frame = self.query.last_number_entry(), escape.site.instruction
        if entry is None or entry < escape.number:
            return False
        if escape.name == "pickle":  # the bytes go wherever the file does
            return True
        if frame is not None and frame not in self._followed:
            self._followed[frame] = self._reader.is_followed(self.query.frame(frame))
        return frame is None or not self._followed[frame]

    def first_use_of(self, other: Endpoint) -> Op | None:
        """The first op at which a tensor that is none of the inputs fed the outputs."""
        [history] = self.query.about([other]).histories()
        return self.op_or_none(history.first_use)
