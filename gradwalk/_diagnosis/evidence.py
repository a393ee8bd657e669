"""What a trace says about some outputs and inputs, with its numbers turned into places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from torch import Tensor, nn

from gradwalk._arguments import Endpoint
from gradwalk._diagnosis import numbers
from gradwalk._native import C
from gradwalk._report.finding import Place
from gradwalk._torch.modules import registered, unregistered


class Lead(NamedTuple):
    """csrc/trace/lead.h says what each field means."""

    seen: bool
    lost: bool
    fed: bool
    hidden: bool
    uncut: bool
    cut: int | None
    rival_cut: int | None
    first_use: int | None
    made: int | None
    lost_grad: int | None
    early_use: int | None
    enabled: int | None
    swap: int | None
    stale_use: int | None
    source_use: int | None
    changed: int | None
    end: int | None
    escape: int | None


class Site(NamedTuple):
    """Where an op ran."""

    place: Place | None = None  # the user's line, or else the library's
    library: Place | None = None  # the library's line, if that is another
    plumbing: tuple[CodeType, ...] = ()  # the function of torch's that was called, and the last
    instruction: int | None = None  # equal for the ops of one call
    module: str | None = None

    def called(self, function: str, file: str = "") -> bool:
        return any(code.co_name == function and file in code.co_filename for code in self.plumbing)

    def hides(self, word: str) -> bool:
        """Whether the line can be read, and got there by a call that does not say so."""
        return bool(self.nearest and self.nearest.source and word not in self.nearest.source)

    @property
    def called_by_user(self) -> CodeType | None:
        """The public function of torch's that the line called, if it is written in Python."""
        name = self.plumbing[0].co_name if self.plumbing else ""
        return self.plumbing[0] if name.isidentifier() and name[0] != "_" else None

    @property
    def nearest(self) -> Place | None:
        return self.library or self.place


class Op(NamedTuple):
    """csrc/trace/tape.h and inquiry.h say what each field means."""

    number: int
    name: str
    kind: str
    context: str
    site: Site
    call: int | None
    grad_off: bool
    inference: bool
    engine: bool
    discrete: bool
    cut: bool
    switch: Site
    switch_is_bare: bool
    switch_stayed: bool


class Home(NamedTuple):
    """The module that a parameter belongs to."""

    name: str
    module: nn.Module
    lineage: tuple[nn.Module, ...]
    ran: bool


class Evidence:
    def __init__(
        self,
        recorder: C.Recorder,
        outputs: list[Endpoint],
        inputs: list[Endpoint],
        models: Sequence[nn.Module] = (),
    ) -> None:
        self._recorder, self._outputs, self._models = recorder, outputs, models
        self._inquiry = C.Inquiry(recorder, outputs, inputs)
        self._modules = recorder.modules()
        self._sites: dict[int | None, Site] = {None: Site()}
        self.leads = list(map(Lead._make, self._inquiry.leads()))
        self.sources_readable = True

    def follow_numbers(self) -> None:
        """Search again, now also through numbers that left torch. This reads source files."""
        escapes, entries = (
            {number: numbers.Frame(*self._recorder.frame(number)) for number in frames}
            for frames in self._inquiry.escapes_and_entries()
        )
        links, self.sources_readable = numbers.link(escapes, entries)
        self._inquiry.follow_numbers(links)
        self.leads = list(map(Lead._make, self._inquiry.leads()))

    @property
    def gap(self) -> str:
        """Why the trace may lack part of the forward pass, if it may."""
        return self._inquiry.gap()

    def precedes_gradient(self, op: Op) -> bool:
        """Whether the outputs are made from a gradient that was taken after this op."""
        first = self._inquiry.first_engine_op()
        return first is not None and op.number < first

    def number_may_return(self, escape: int) -> bool:
        entry = self._inquiry.last_entry()
        return entry is not None and entry > escape

    def op(self, number: int) -> Op:
        return self._op(Op._make(self._inquiry.op(number)))

    def op_of(self, node: C.NodeInfo) -> Op | None:
        number = self._inquiry.op_of_node(node.sequence_nr, node.thread_id)
        return None if number is None else self.op(number)

    def way(self, value: int) -> list[Op]:
        return [self._op(Op._make(step)) for step in self._inquiry.way(value, 24)]

    def way_through(self, value: int) -> list[Op]:
        """The op that made a value, and the way on from there."""
        return [self._op(Op._make(self._inquiry.maker(value))), *self.way(value)]

    def next_cut(self, value: int) -> int | None:
        return self._inquiry.next_cut(value)

    def _op(self, raw: Op) -> Op:
        return raw._replace(site=self._site(raw.site), switch=self._site(raw.switch))  # type: ignore[arg-type]

    def _site(self, number: int | None) -> Site:
        if number is not None and number not in self._sites:
            inner, via, near, user, module = self._recorder.site(number)
            plumbing = tuple(self._recorder.frame(n)[0] for n in (via, inner) if n is not None)
            running = None if module is None else self._modules[module]()
            self._sites[number] = Site(
                self._place(near if user is None else user),
                self._place(near) if user not in (None, near) else None,
                plumbing,
                near,
                None if running is None else type(running).__name__,
            )
        return self._sites[number]

    def _place(self, frame: int | None) -> Place | None:
        if frame is None:
            return None
        code, _, line, _ = self._recorder.frame(frame)
        function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        source = "".join(numbers.source_lines(code.co_filename)[line - 1 : line]).strip()[:200]
        return Place(code.co_filename, line, "" if function.startswith("<") else function, source)

    @functools.cached_property
    def _ran(self) -> dict[int, nn.Module]:
        return {id(module): module for ref in self._modules if (module := ref()) is not None}

    def ran(self, module: nn.Module) -> bool:
        return id(module) in self._ran

    @functools.cached_property
    def homes(self) -> dict[int, Home]:
        """By the id of each parameter in or under a given model, or a module that ran."""
        ran = self._ran
        inner = {id(member) for module in ran.values() for _, member in registered(module)}
        homes: dict[int, Home] = {}
        seen: set[int] = set()
        # Outermost modules first, since theirs are the names that the user knows.
        for root in (*self._models, *sorted(ran.values(), key=lambda m: id(m) in inner)):
            queue: list[tuple[str, tuple[nn.Module, ...]]] = [(type(root).__name__, (root,))]
            for path, lineage in queue:
                module = lineage[-1]
                for name, member in registered(module) if id(module) not in seen else ():
                    if isinstance(member, nn.Module):
                        queue.append((f"{path}.{name}", (*lineage, member)))
                    else:
                        is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
                        user = lineage[-2:][0] if is_list else module  # a list is never called
                        homes.setdefault(
                            id(member), Home(f"{path}.{name}", module, lineage, id(user) in ran)
                        )
                seen.add(id(module))
        return homes

    def stale_twin(self, parameter: Tensor) -> tuple[str, Op] | None:
        """A like tensor that the parameter's module keeps unregistered and used in its place."""
        home = self.homes.get(id(parameter))
        if home is None or not home.ran:
            return None
        for name, other in unregistered(home.module):
            is_weight = isinstance(other, nn.Parameter) and id(other) not in self.homes
            if is_weight and other.shape == parameter.shape:
                [lead] = map(Lead._make, C.Inquiry(self._recorder, self._outputs, [other]).leads())
                if lead.first_use is not None:
                    return name, self.op(lead.first_use)
        return None
