"""Name the cut at the start of a way."""

from __future__ import annotations

import dataclasses
import itertools

from gradwalk._diagnosis.causes import severed, stand_ins, unknown
from gradwalk._diagnosis.evidence import Evidence, Op
from gradwalk._diagnosis.verdict import Verdict, label
from gradwalk._report.finding import Cause, Place


def first_cut(evidence: Evidence, value: int, rival: int | None) -> Verdict:
    """The first cut on the best way from a value, with notes on one beside it and on the next."""
    way = evidence.way(value)
    verdict = name_cut(evidence, way)
    if rival is not None:
        other = name_cut(evidence, evidence.way_through(rival))
        same_block = other.cause is verdict.cause is Cause.NO_GRAD and other.root == verdict.root
        if not same_block and other.site.nearest not in (None, verdict.site.nearest):
            verdict = severed.beside(verdict, other)
    if (later := evidence.next_cut(value)) is not None:
        head, *rest = evidence.way(later)
        # In the same no_grad block, a second cut is one that would stay if the block went.
        head = head._replace(
            grad_off=head.grad_off and (head.engine or head.switch != way[0].switch)
        )
        second = name_cut(evidence, [head, *rest])
        if second.site != verdict.site:
            verdict = verdict.noting(severed.second_cut(second))
    after = [label(op) for op in way[1:] if op.kind in ("compute", "call")]
    return dataclasses.replace(verdict, way=(verdict.op or str(verdict.cause), *after[:2]))


def name_cut(evidence: Evidence, way: list[Op]) -> Verdict:
    op = way[0]
    if op.engine and op.grad_off:
        return severed.no_create_graph(op)
    if op.call is not None and (op.kind == "result" or op.context not in ("plain", "checkpoint")):
        call = evidence.op(op.call)
        if "Compiled" in call.name:
            return unknown.undetermined("compiled")
        if op.context != "function":
            return severed.reentrant_checkpoint(call, leaked=op.context == "checkpoint")
        return (
            severed.undifferentiated_result(op)
            if op.kind == "result"
            else severed.captured(op, call.name)
        )
    if op.site.called("sample", "distributions") or op.site.called("sample_n", "distributions"):
        return severed.sampled(op)
    if op.site.called("deepcopy") or op.site.called("__deepcopy__"):
        return stand_ins.copied(op, "deepcopy()")
    if op.site.called("copy", "copy.py"):
        return stand_ins.copied(op, "copy()")
    if loading := next((step for step in way[:2] if step.site.called("load_state_dict")), None):
        return stand_ins.copied(loading, "load_state_dict()")
    if op.kind == "collective":
        return severed.collective(op)
    if op.grad_off and any(
        "_aot_autograd" in code.co_filename or "_dynamo" in code.co_filename
        for code in op.site.plumbing
    ):
        # The compiler turns grad mode off wherever it has found a cut.
        return unknown.undetermined("compiled")
    if op.grad_off:
        return severed.no_grad(op)
    if op.name == "set_":
        return severed.detached(op)
    if op.kind in ("compute", "rearrange"):
        return severed.non_differentiable(op)
    return _by_its_ending(way)


def _continues(first: Place | None, other: Place | None) -> bool:
    """The same line, or one more call of a method chain that has been broken across lines."""
    if first is None or other is None or first == other:
        return first == other
    is_near = first.file == other.file and 0 < other.line - first.line < 5
    return is_near and other.source.startswith(".")


def _by_its_ending(way: list[Op]) -> Verdict:
    """A detach may be only the first step of its line: `nn.Parameter(h)`, `h.detach().numpy()`."""
    first = way[0]
    line = list(
        itertools.takewhile(lambda op: _continues(first.site.nearest, op.site.nearest), way)
    )
    for index, op in enumerate(line):
        following = way[index + 1] if index + 1 < len(way) else None
        same_call = following is not None and following.site.instruction == op.site.instruction
        if op.kind == "escape":
            if same_call and following is not None and following.kind == "lift":
                return severed.rewrapped(op, "torch.tensor([...])")
            return severed.left_torch(op, following)
        if op.site.called("__new__", "parameter.py"):
            return severed.rewrapped(op, "nn.Parameter()")
        if (
            op.name == "detach"
            and same_call
            and not op.site.plumbing
            and following
            and following.name == "to"
        ):
            return severed.rewrapped(op, "torch.tensor()")
        if op.kind == "enable":
            return severed.rewrapped(op, "requires_grad_()")
        if index == 1 and op.cut and op.discrete and op.kind in ("compute", "rearrange"):
            return severed.non_differentiable(op)
    return severed.detached(first)
