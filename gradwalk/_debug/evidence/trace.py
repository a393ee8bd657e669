"""Ask a trace about some outputs and inputs, and turn its numbers into ops and source lines."""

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

_LONGEST_PATH = 24  # the most ops of a path that are looked up
_FURTHEST_FUNCTION = 500  # how many ops along a path are searched for hidden Functions


class Site(NamedTuple):
    """Where an op ran."""

    place: Place | None = None  # the user's line, or else the library's
    library: Place | None = None  # the library's line, if that is another
    plumbing: tuple[CodeType, ...] = ()  # torch's function that was called, and the innermost
    instruction: int | None = None  # equal for the ops of one call
    module: str | None = None
    package: str = ""  # if the nearest line is in an installed library
    decorates: str = ""  # the function's name, if the nearest line is a decorator of grad mode
    # These two are known only for a cut or a write in place.
    callers: tuple[Place, ...] = ()  # the user's lines that led straight to `place`
    library_caller: Place | None = None  # the library's line that led to `library`

    @classmethod
    def of_caller(cls) -> Site:
        """Return the nearest line outside torch and gradwalk that led to the running hook."""
        return cls(source.place_at(*frames.calling_line()))

    @classmethod
    def of_user(cls) -> Site:
        """Return the user's line that led to the running hook, and any library's in between."""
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
        """Return whether the op ran through this function of torch's, with `file` in its path."""
        return any(code.co_name == function and file in code.co_filename for code in self.plumbing)

    def hides(self, word: str) -> bool:
        """Return whether the line can be read, and did not itself name the operation `word`."""
        return self.nearest is not None and not source.mentions(self.nearest, word)

    @property
    def called_by_user(self) -> CodeType | None:
        """Return the public function of torch's that the line called, if that is in Python."""
        codes = (code for code in self.plumbing if not frames.is_torchs_decorator(code))
        code = next((code for code in codes if code.co_name != "wrapper"), None)
        return code if code and code.co_name.isidentifier() and code.co_name[0] != "_" else None

    def stripped(self) -> Site:
        """Return only what stays valid beyond one trace, and can be sent to another process."""
        return self._replace(plumbing=(), instruction=None)

    @property
    def nearest(self) -> Place | None:
        """Return the line that is nearest to the op: the library's, or else the user's."""
        return self.library or self.place


class GradModeOff(NamedTuple):
    """The call that turned grad mode off."""

    site: Site
    is_bare: bool  # a call that is not the start of a `with` block
    lasted: bool  # grad mode was still off when an output was made


@dataclasses.dataclass(frozen=True)
class Op:
    """A C.Op whose sites have been looked up. _C.pyi says what each field means."""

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
        """Return whether the op computes or rearranges values."""
        return self.kind in (C.OpKind.COMPUTE, C.OpKind.REARRANGE)


class Recording:
    """A snapshot of a trace, with its paths to some outputs. It holds no tensor."""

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
        """Return weak references to the modules that ran, in the order of their numbers."""
        return self.recorder.modules()

    def follow_numbers(self) -> None:
        """Search again, now also through numbers that left torch. This reads source files."""
        self.query.follow_numbers(self._reader.link(self._frames(of_escapes=True)))

    @functools.cached_property
    def _reader(self) -> numbers.Reader:
        return numbers.Reader(self._frames(of_escapes=False))

    def _frames(self, of_escapes: bool) -> dict[int, C.Frame]:
        """Return, by number, the frames at which values left torch, or those of all other ops."""
        return {number: self.query.frame(number) for number in self.query.frames(of_escapes)}

    def about(self, leaves: Sequence[Endpoint]) -> Recording:
        """Return a recording of the same outputs, with `leaves` as its inputs.

        This works even when the outputs no longer exist.
        """
        return Recording(self.recorder, query=self.query.about([*leaves]))

    def module_of(self, op: Op) -> nn.Module | None:
        """Return the innermost module that was running when the op ran."""
        site = self.query.op(op.number).site
        if site is None:
            return None
        number = self.query.site(site).module
        return None if number is None else self.modules[number]()

    def op_or_none(self, number: int | None) -> Op | None:
        return None if number is None else self.op(number)

    def forward_op(self, op: Op) -> Op | None:
        """Return the forward op whose derivative this op of a backward pass is part of."""
        found = self.query.forward_op(op.number)
        return None if found is None else self._op(found)

    def op(self, number: int) -> Op:
        """Return the op with this number."""
        return self._op(self.query.op(number))

    def op_of(self, node: C.NodeInfo) -> Op | None:
        """Return the op that made a node of the graph, if the trace has it."""
        op = self.query.op_of_node(node)
        return None if op is None else self._op(op)

    def maker_of(self, tensor: Endpoint) -> Op | None:
        """Return the op that made the tensor's grad_fn."""
        [facts] = C.GraphQuery([]).facts([tensor], None)
        return self.op_of(facts.maker) if facts.maker else None

    def ops_named(self, *names: str) -> list[Op]:
        """Return the ops with these names that a gradient from the outputs goes through.

        Only the last one at each site is returned.
        """
        return list(map(self._op, self.query.ops_named(names)))

    def sources(self, op: Op) -> list[Op]:
        """Return the ops that made the op's tensor arguments, in order."""
        return list(map(self._op, self.query.sources(op.number)))

    def readers(self, op: Op) -> list[Op]:
        """Return the ops that read one of the op's results, and feed the outputs."""
        return list(map(self._op, self.query.readers(op.number)))

    def failed_op(self) -> tuple[str, Site, list[Op]] | None:
        """Return the name, the site and the sources of the last op that raised."""
        failed = self.query.failed_op()
        if failed is None:
            return None
        name, site, sources = failed
        return f"{name}()", self.site(site), list(map(self._op, sources))

    def last_differentiated(self) -> Op | None:
        """Return the op of the forward pass whose backward the engine ran last."""
        found = self.query.last_differentiated()
        if found is None:
            return None
        return self.forward_op(self._op(found)) or self._op(found)

    def partings(self) -> list[tuple[Op, Op, bool]]:
        """Return the first pair of ops at which the two runs of each checkpoint differ.

        The third item is True if they differ only in value.
        """
        return [(self._op(a), self._op(b), in_value) for a, b, in_value in self.query.partings()]

    def path(self, value: int) -> list[Op]:
        """Return the first ops on the best path from a value to the outputs."""
        return list(map(self._op, self.query.path(value, _LONGEST_PATH)))

    def path_through(self, value: int) -> list[Op]:
        """Return the op that made a value, followed by the path from there."""
        return [self._op(self.query.maker(value)), *self.path(value)]

    def hidden_functions(self, value: int) -> list[Op]:
        """Return the custom Function calls inside reentrant checkpoints, on a value's path."""
        path = [self.query.maker(value), *self.query.path(value, _FURTHEST_FUNCTION)]
        numbers = {op.call: None for op in path if op.context == C.Context.FUNCTION}
        calls = (self.op(number) for number in numbers if number is not None)
        return [call for call in calls if call.context == C.Context.CHECKPOINT]

    def _op(self, op: C.Op) -> Op:
        """Turn a C.Op into an Op, by looking up its sites."""
        fields = {name: getattr(op, name) for name in Op.__dataclass_fields__}
        fields["site"] = self.site(op.site)
        if off := op.grad_mode_off:
            fields["grad_mode_off"] = GradModeOff(self.site(off.site), off.is_bare, off.lasted)
        return Op(**fields)

    def site(self, number: int | None) -> Site:
        """Return the site with this number, or an empty site for None."""
        if number is not None and number not in self._sites:
            site = self.query.site(number)
            near, user = site.near, site.user
            running = None if site.module is None else self.modules[site.module]()
            in_torch = site.via, site.inner
            package = decorates = ""
            if near is not None:
                frame = self.query.frame(near)
                if frame.owner == C.Owner.LIBRARY:
                    package = frames.package_of(frame.code.co_filename)
                if frames.is_at_decorator(frame.code):
                    decorates = frame.code.co_name
            self._sites[number] = Site(
                place=self.place(near if user is None else user),
                library=self.place(near) if user not in (None, near) else None,
                plumbing=tuple(self.query.frame(n).code for n in in_torch if n is not None),
                instruction=near,
                module=None if running is None else type(running).__name__,
                package=package,
                decorates=decorates,
                callers=tuple(filter(None, map(self.place, site.callers))),
                library_caller=self.place(site.library_caller),
            )
        return self._sites[number]

    def place(self, number: int | None) -> Place | None:
        """Return the line of the frame with this number."""
        return None if number is None else place_of(self.query.frame(number))


def place_of(frame: C.Frame) -> Place:
    """Return the line that a recorded frame was at."""
    name = getattr(frame.code, "co_qualname", frame.code.co_name)
    return source.place_at(frame.code.co_filename, frame.line, name)


class TraceEvidence(Recording):
    """A recording together with the history of each input, and any gap in the trace."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.recorder, query=recording.query)
        self._followed: dict[int, bool] = {}
        self.histories, self.gap = self.query.histories(), self.query.gap()

    def follow_numbers(self) -> None:
        """Search again through numbers that left torch, and refresh the histories."""
        super().follow_numbers()
        self.histories, self.gap = self.query.histories(), self.query.gap()

    def number_may_return(self, escape: Op) -> bool:
        """Return whether the number that left torch at `escape` may have come back unnoticed."""
        entry, frame = self.query.last_number_entry(), escape.site.instruction
        if entry is None or entry < escape.number:
            return False
        if escape.name == "pickle":  # the bytes go wherever the file does
            return True
        if frame is None:
            return True
        if frame not in self._followed:
            self._followed[frame] = self._reader.is_followed(self.query.frame(frame))
        return not self._followed[frame]

    def first_use_of(self, other: Endpoint) -> Op | None:
        """Return the first op at which a tensor that is none of the inputs fed the outputs."""
        [history] = self.query.about([other]).histories()
        return self.op_or_none(history.first_use)
