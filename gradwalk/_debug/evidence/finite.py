"""Find out whether a pass has NaN or Inf in its outputs or gradients, and where they came from."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence

from torch import Tensor

from gradwalk._debug.evidence import frameworks
from gradwalk._debug.evidence.trace import Op, Recording
from gradwalk._debug.torch_.batch import Batch, checked
from gradwalk._walk.arguments import Endpoint, requires_grad
from gradwalk._walk.load import C


class Holds(enum.IntFlag):
    """The kinds of non-finite value in a tensor. See NonFinite in csrc/values/value_checks.h."""

    MINUS_INF = 1
    PLUS_INF = 2
    NAN = 4


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where the first NaN or Inf that matters was made. With no `op` or `node`, that is unknown."""

    made: Holds
    op: Op | None = None
    is_in_loss: bool = False
    inputs: Sequence[int] = ()  # the inputs whose gradient it reaches
    # These fields apply if it was made in the forward pass; see ValueOrigin in _C.pyi.
    is_exact: bool = True
    is_ambiguous: bool = False
    use: Op | None = None
    nan_maker: Op | None = None
    nan_maker_got: Holds = Holds(0)  # noqa: RUF009
    # This is set if a gradient was seen to turn non-finite.
    gradient: C.GradientOrigin | None = None
    #: Whether all that the op read and made was finite. `use` may then be in a custom backward.
    is_in_derivative: bool = False


def non_finite(tensors: Sequence[object]) -> dict[int, Holds]:
    """Return the kinds of non-finite value that the tensors hold, by their positions.

    This waits for the device, if reading from it is allowed.
    """
    return {index: Holds(holds) for index, holds in checked(tensors).non_finite().items()}


class FiniteCheck:
    """Checks one pass for NaN and Inf.

    Create it after the pass, and read the batch before calling `origins`. `checked_values` says
    that the recorder has checked the values of the forward pass.
    """

    def __init__(
        self,
        graph: C.GraphQuery,
        outputs: list[Endpoint],
        recorder: C.Recorder | None,
        checked_values: bool,
        batch: Batch,
    ) -> None:
        self._graph, self._outputs, self._recorder = graph, outputs, recorder
        self._checked_values = checked_values and recorder is not None
        # If some output has a graph, those without one are only metrics, and are not checked.
        losses = [each if requires_grad(each) else None for each in outputs]
        self._of_outputs = batch.check(losses if any(map(requires_grad, outputs)) else outputs)
        if recorder and checked_values:
            batch.add(recorder.checks())

    def origins(self, probe: C.EdgeProbe | None, inputs: list[Endpoint]) -> list[Origin]:
        """Return the origin of a non-finite output or, if none is, of each non-finite gradient."""
        gradients = probe.origins(self._graph, inputs) if probe else []
        for index, holds in self._of_outputs.non_finite().items():
            # An output that is no loss may hold a mask's infinities.
            output = self._outputs[index]
            if holds & Holds.NAN or (isinstance(output, Tensor) and output.numel() == 1):
                affected = sorted(index for each in gradients for index in each.inputs)
                origin = self._of_output(index, Holds(holds))
                return [dataclasses.replace(origin, is_in_loss=True, inputs=affected)]
        return [
            dataclasses.replace(self._of_gradient(each), inputs=each.inputs, gradient=each)
            for each in gradients
        ]

    @property
    def is_finite(self) -> bool:
        """Return whether the outputs and the checked values of the forward pass are all finite.

        A -Inf inside the forward pass does not count, since masks hold it on purpose.
        """
        in_values = self._recorder.checks().found() if self._recorder else 0
        return not (self._of_outputs.found() or in_values & (Holds.NAN | Holds.PLUS_INF))

    @property
    def is_scaled(self) -> bool:
        """Return whether torch's GradScaler made an output."""
        makers = (facts.maker for facts in self._graph.facts(self._outputs, None))
        ops = (self._recording.op_of(node) for node in makers if node and self._recording)
        return any(op and op.site.called("scale", "grad_scaler") for op in ops)

    @functools.cached_property
    def _recording(self) -> Recording | None:
        return Recording(self._recorder, self._outputs) if self._recorder else None

    def _of_output(self, index: int, holds: Holds) -> Origin:
        """Return the origin of the NaN or Inf in an output. It has no op if that is unknown."""
        recording = self._recording if self._checked_values else None
        if recording is None:
            return Origin(holds)
        found = recording.query.origin_of_output(index, holds)
        return _in_values(recording, found) if found else Origin(holds)

    def _of_gradient(self, gradient: C.GradientOrigin) -> Origin:
        """Trace a non-finite gradient to a value of the forward pass, or else to a derivative."""
        recording, made = self._recording, Holds(gradient.made)
        if gradient.suspects is not None:
            return self._among(gradient.suspects, made)
        op = recording.op_of(gradient.node) if recording else None
        if gradient.by_hook:
            return Origin(made, op, is_in_derivative=True)
        if recording and op and self._checked_values:
            if found := recording.query.origin_at_op(op.number):
                return _in_values(recording, found)
            inside = recording.query.origin_in_backward(gradient.node)
            maker = recording.op(inside.op) if inside else None
            return Origin(made, recording.forward_op(op) or op, is_in_derivative=True, use=maker)
        return Origin(made, op, is_in_derivative=not gradient.saved_non_finite, is_exact=False)

    def _among(self, suspects: list[C.NodeInfo], made: Holds) -> Origin:
        """Return the origin of a non-finite gradient that one of some unchecked nodes made.

        Such nodes keep finite values finite. Unless its backward overflows, one makes a NaN only
        from a non-finite tensor that it has saved.
        """
        recording = self._recording
        assert recording is not None
        ops = list(filter(None, map(recording.op_of, suspects)))
        for op in ops:
            if found := recording.query.origin_at_op(op.number):
                return _in_values(recording, found)
        # With several ranks, .grad may also hold what another rank has made.
        is_own = ops and not frameworks.world()
        return Origin(made, ops[0] if is_own else None, is_in_derivative=True, is_ambiguous=True)


def dropped_loss(recorder: C.Recorder, has_died: bool) -> Origin | None:
    """Return the origin of a loss that was not finite, and so got no backward pass.

    Return None if there was no such loss. Read the recorder's checks first.
    """
    if not recorder.checks().found() & (Holds.NAN | Holds.PLUS_INF):
        return None
    recording = Recording(recorder)
    found = recording.query.origin_of_dropped_loss(has_died)
    return dataclasses.replace(_in_values(recording, found), is_in_loss=True) if found else None


def _in_values(recording: Recording, found: C.ValueOrigin) -> Origin:
    """Turn a C.ValueOrigin into an Origin, by looking up its ops."""
    op = recording.op(found.op)
    if op.call is not None and op.context == C.Context.FUNCTION and op.kind == C.OpKind.BLANK:
        op = recording.op(op.call)  # a kernel of the Function's has filled that memory
    forward = recording.forward_op(op)  # the value may be a gradient, which the loss is made from
    return Origin(
        Holds(found.made),
        forward or op,
        is_exact=found.is_exact or forward is not None,
        is_ambiguous=found.is_ambiguous,
        use=_with_callers(recording, recording.op_or_none(found.use)),
        nan_maker=recording.op_or_none(found.nan_maker),
        nan_maker_got=Holds(found.nan_maker_got),
        is_in_derivative=forward is not None,
    )


def _with_callers(recording: Recording, op: Op | None) -> Op | None:
    """Return the op, adding the callers of its line if it was the first to read a NaN."""
    site = recording.site(recording.recorder.site_of_first_nan())
    if op is not None and op.site.instruction == site.instruction:
        return dataclasses.replace(op, site=site)
    return op
