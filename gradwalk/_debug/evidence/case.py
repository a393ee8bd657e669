"""Gather the evidence on why some outputs do or do not send gradients to some inputs.

`Evidence` covers the whole question, and a `Case` narrows it to one input.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from gradwalk._debug.evidence import observed
from gradwalk._debug.evidence.finite import FiniteCheck, Origin
from gradwalk._debug.evidence.observed import Observed
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._debug.evidence.trace import Op, Recording, TraceEvidence
from gradwalk._debug.torch_.batch import Batch
from gradwalk._debug.torch_.objects import is_lazy, is_module, registered, unregistered
from gradwalk._walk.arguments import Endpoint
from gradwalk._walk.load import C


class Home(NamedTuple):
    """The module that owns a parameter, and whether that module ran under the trace."""

    name: str  # the parameter's dotted name, starting with the outermost module's class
    module: nn.Module
    lineage: tuple[nn.Module, ...]  # from the outermost module to this one
    ran: bool


class Homes:
    """Finds the Home of each parameter in or under the given models, or the modules that ran."""

    def __init__(self, models: Sequence[nn.Module], ran: Iterable[weakref.ref[nn.Module]]) -> None:
        self._ran: dict[int, nn.Module] = {}
        for reference in ran:
            module = reference()
            if module is not None:
                self._ran[id(module)] = module
        self._by_id: dict[int, Home] = {}
        self._seen: set[int] = set()
        inner = {id(member) for module in self._ran.values() for _, member in registered(module)}
        # Add the outermost modules first, since they give the names that the user knows.
        for root in (*models, *sorted(self._ran.values(), key=lambda m: id(m) in inner)):
            self._add(root)

    def of(self, parameter: object) -> Home | None:
        """Return the parameter's Home, or None if no known module owns it."""
        return self._by_id.get(id(parameter))

    def ran(self, module: nn.Module) -> bool:
        """Return whether the module was called under the trace."""
        return id(module) in self._ran

    def _add(self, root: nn.Module) -> None:
        """Record a Home for each parameter under `root` that has none yet, breadth first."""
        queue: list[tuple[str, tuple[nn.Module, ...]]] = [(type(root).__name__, (root,))]
        for path, lineage in queue:
            module = lineage[-1]
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            # A list of parameters is never called, so the module around it stands for it.
            is_list = isinstance(module, nn.ParameterList | nn.ParameterDict)
            has_parent = len(lineage) > 1
            ran = self.ran(lineage[-2] if is_list and has_parent else module)
            for name, member in registered(module):
                if isinstance(member, nn.Module):
                    queue.append((f"{path}.{name}", (*lineage, member)))
                else:
                    self._by_id.setdefault(id(member), Home(f"{path}.{name}", module, lineage, ran))


class Cache(NamedTuple):
    """A tensor that a module computed with grad mode off, kept, and then used with it on."""

    name: str
    made: Op
    use: Op


def _shapes(module: nn.Module) -> list[object]:
    """Return the name and shape of each parameter. A lazy one has True in place of a shape."""
    return [
        (name, True if is_lazy(parameter) else parameter.shape)
        for name, parameter in module.named_parameters()
    ]


class Evidence:
    """What the graph, the trace and the engine show about some outputs and subjects.

    `whole` promises that the trace holds the entire forward pass, and `checked_values` that the
    trace has checked that pass for NaN and Inf. If a `recording` of these subjects is given, it
    stands in for the current state of the trace, and for outputs that no longer exist.
    """

    def __init__(
        self,
        outputs: list[Endpoint],
        subjects: Sequence[Subject],
        recorder: C.Recorder | None,
        whole: bool = False,
        models: Sequence[nn.Module] = (),
        checked_values: bool = False,
        graph: C.GraphQuery | None = None,
        recording: Recording | None = None,
    ) -> None:
        self._recording = recording
        self.outputs, self.subjects, self.recorder = outputs, subjects, recorder
        self.whole, self.models, self.checked_values = whole, models, checked_values
        #: Where NaN and Inf came from. It is None until the engine has been asked.
        self.origins: list[Origin] | None = None
        self.verified: set[int] = set()  # the inputs that the engine was asked about
        self.engine_error = ""  # the error, if the engine was asked and raised
        self._twins: dict[int, bool] = {}  # the answers of has_trained_twin, by a module's id
        self.inputs = [subject.value for subject in subjects]
        self.graph = graph or C.GraphQuery(outputs)
        names = [s.name for s in subjects] if all(s.is_named for s in subjects) else None
        self.facts = self.graph.facts(self.inputs, names)

    @functools.cached_property
    def trace(self) -> TraceEvidence | None:
        """Return what the trace shows about the inputs, or None if there is no trace.

        The trace is searched on first use, which never comes for a healthy eager model.
        """
        if self.recorder is None:
            return None
        trace = TraceEvidence(
            self._recording or Recording(self.recorder, self.outputs, self.inputs)
        )
        for facts, history in zip(self.facts, trace.histories, strict=True):
            arrives = facts.open and facts.live and not facts.opaque
            is_explained = arrives or history.has_uncut_path or history.before_cut is not None
            if facts.wants_gradient and not is_explained and history.escape is not None:
                trace.follow_numbers()
                break
        return trace

    @functools.cached_property
    def homes(self) -> Homes:
        """Return the index of the modules that own the parameters. It is empty with no trace."""
        return Homes(self.models, self.trace.modules) if self.trace else Homes((), ())

    @functools.cached_property
    def caches(self) -> list[Cache]:
        """Return the tensors that modules made with grad mode off, kept, and used with it on."""
        trace = self.trace
        if trace is None:
            return []
        modules = filter(is_module, (reference() for reference in trace.modules))
        kept = [
            (module, name, tensor)
            for module in modules
            for name, tensor in unregistered(module)
            if not tensor.requires_grad
        ]
        histories = trace.query.about([tensor for *_, tensor in kept]).histories()
        found = []
        for (module, name, _), history in zip(kept, histories, strict=True):
            made, use = trace.op_or_none(history.made), trace.op_or_none(history.first_use)
            if made is None or use is None:
                continue
            if not made.grad_off or not made.site.module or use.grad_off:
                continue
            if trace.module_of(use) is module:
                found.append(Cache(f"{type(module).__name__}.{name}", made, use))
        return found

    def has_trained_twin(self, home: Home) -> bool:
        """Return whether a network around `home` has the shapes of another that gets gradients."""
        for parent, module in zip((None, *home.lineage), home.lineage, strict=False):
            is_layer = isinstance(parent, nn.ModuleList | nn.Sequential) or not module._modules
            if id(module) not in self._twins:
                self._twins[id(module)] = not is_layer and self._has_trained_twin(module)
            if self._twins[id(module)]:
                return True
        return False

    def _has_trained_twin(self, module: nn.Module) -> bool:
        """Return whether `module` gets no gradient, while one of its type and shapes does."""
        fed = {id(each) for each, facts in zip(self.inputs, self.facts, strict=True) if facts.fed}

        def is_trained(network: nn.Module) -> bool:
            return any(id(each) in fed or each.grad is not None for each in network.parameters())

        references = self.trace.modules if self.trace else []
        ran = (reference() for reference in references)
        candidates = (*ran, *(each for model in self.models for each in model.modules()))
        alike = (each for each in candidates if each is not None and type(each) is type(module))
        return not is_trained(module) and any(
            is_trained(each) and _shapes(each) == _shapes(module) for each in alike
        )

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """Return the name of each subject, by the id of what stands for it in the graph."""
        return {id(subject.value): subject.name for subject in self.subjects}

    @property
    def has_regions(self) -> bool:
        """Return whether compiled regions ran under the trace."""
        return self.recorder is not None and self.recorder.has_regions()

    def ask_engine(self) -> dict[int, Observed]:
        """Run a backward pass, and return what it delivers to each input, by the input's index.

        This also sets `origins` and `verified`. Raise EngineUnavailable if no pass can be run.
        """
        asked = [
            index
            for index, facts in enumerate(self.facts)
            if facts.wants_gradient and not facts.stale and not is_lazy(self.inputs[index])
        ]
        if not asked:
            return {}
        inputs, expected = [self.inputs[i] for i in asked], [self.facts[i].fed for i in asked]
        seen, probe = observed.observe(self.graph, self.outputs, inputs, expected)
        batch = Batch()
        check = FiniteCheck(self.graph, self.outputs, self.recorder, self.checked_values, batch)
        batch.add(probe.checks())
        batch.read()
        self.origins = [
            dataclasses.replace(origin, inputs=[asked[index] for index in origin.inputs])
            for origin in check.origins(probe, inputs)
            if origin.is_in_loss or not all(seen[index].is_finite for index in origin.inputs)
        ]
        self.verified = set(asked)
        return dict(zip(asked, seen, strict=True))


class Reachability(enum.Enum):
    """Whether a gradient arrives, by the graph and, where that cannot tell, by the trace."""

    YES = enum.auto()
    INSIDE_CHECKPOINT = enum.auto()  # yes, though the graph has no edge to it
    ZEROS_FOR_NONE = enum.auto()  # it is cut off, and a checkpoint fills in zeros
    NO = enum.auto()
    UNKNOWN = enum.auto()  # a checkpoint hides it


class Case:
    """The evidence on one input.

    `facts` come from the graph, `history` comes from the trace, and `observed` is what a backward
    pass delivered. The last two may be missing. _C.pyi explains the fields of the first two.
    """

    def __init__(
        self,
        evidence: Evidence,
        index: int,
        observed: Observed | None = None,
        facts: C.GraphFacts | None = None,
    ) -> None:
        self.evidence, self._index, self.observed = evidence, index, observed
        self.subject, self.facts = evidence.subjects[index], facts or evidence.facts[index]

    @property
    def history(self) -> C.InputHistory | None:
        """Return what the trace shows about the input, or None if there is no trace."""
        trace = self.evidence.trace
        return trace.histories[self._index] if trace else None

    @property
    def home(self) -> Home | None:
        """Return the input's Home, if it is a parameter of a known module."""
        value = self.subject.value
        return self.evidence.homes.of(value) if isinstance(value, nn.Parameter) else None

    @property
    def is_own(self) -> bool:
        """Return whether the tensor that an optimizer would hold is itself in the graph.

        That is false under FSDP, where another tensor stands for it.
        """
        return self.subject.value is self.subject.held

    def op(self, number: int | None) -> Op | None:
        """Return the op with this number, or None if there is no number or no trace."""
        if number is None:
            return None
        trace = self.evidence.trace
        return trace.op(number) if trace else None

    def op_of(self, node: C.NodeInfo | None) -> Op | None:
        """Return the op that made a node of the graph, if the trace has it."""
        return self.evidence.trace.op_of(node) if node and self.evidence.trace else None

    @functools.cached_property
    def hidden_functions(self) -> list[Op]:
        """Return the custom Functions on the input's path that a reentrant checkpoint hides.

        The graph has no node for them, only one for the checkpoint.
        """
        if not self.evidence.graph.has_checkpoint():
            return []
        trace, history = self.evidence.trace, self.history
        if trace is None or history is None or history.first_step is None:
            return []
        return trace.hidden_functions(history.first_step)

    @property
    def gap(self) -> C.TraceGap | None:
        """Return why the input's history cannot prove that something did not happen.

        Return None if it can, or if there is no history.
        """
        trace, history = self.evidence.trace, self.history
        if trace is None or history is None:
            return None
        if self.evidence.whole:
            return None if trace.gap == C.TraceGap.UNTRACED else trace.gap
        left_no_sign = history.last_result is None and history.before_cut is None
        if trace.gap is None and self.facts.used_elsewhere and left_no_sign:
            return C.TraceGap.UNTRACED
        return trace.gap

    @property
    def has_idle_replicas(self) -> bool:
        """Return whether nn.DataParallel copied the input, and no gradient reaches any copy."""
        zeroer = self.facts.zeroer
        return zeroer is not None and zeroer.role == C.FunctionRole.REPLICATE

    @property
    def is_cut_in_region(self) -> bool:
        """Return whether a compiled region cuts the input off from the outputs.

        A region has an edge to every input, so only the trace shows which of them it cuts.
        """
        if not self.facts.opaque or not self.evidence.has_regions:
            return False
        if self.observed and self.observed.gradient == "values":
            return False
        history = self.history
        if history is None or not history.was_seen or self.gap is not None:
            return False
        return not history.has_uncut_path

    @functools.cached_property
    def arrival(self) -> Reachability:
        """Return whether and how a gradient reaches the input."""
        facts = self.facts
        if self.has_idle_replicas or self.is_cut_in_region:
            return Reachability.NO
        if facts.fed and facts.open:
            return Reachability.YES
        if not self.evidence.graph.has_checkpoint():
            return Reachability.NO
        # The graph shows neither what a reentrant checkpoint uses nor what it cuts.
        history = self.history
        if history is None:
            return Reachability.YES if facts.fed else Reachability.UNKNOWN
        is_partial = self.gap is not None
        if history.gets_gradient and history.before_cut is not None and not is_partial:
            return Reachability.ZEROS_FOR_NONE
        if history.through_checkpoint and history.has_uncut_path and not facts.fed:
            return Reachability.INSIDE_CHECKPOINT
        if facts.fed and (history.gets_gradient or is_partial or not history.was_seen):
            return Reachability.YES
        return Reachability.UNKNOWN if is_partial else Reachability.NO

    @property
    def arrives(self) -> bool:
        """Return whether the input is known to get a gradient, even one that is all zeros."""
        return self.arrival not in (Reachability.NO, Reachability.UNKNOWN)
