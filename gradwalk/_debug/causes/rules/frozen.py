"""Verdicts on a tensor that does not require grad."""

import dataclasses

from torch import Tensor, nn

from gradwalk._debug.causes.cuts import Cuts
from gradwalk._debug.causes.verdict import Cut, Verdict
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._walk.load import C

_TURNED_OFF = "This line turned requires_grad off."
_TURN_ON = "Leave it out here, or call .requires_grad_() on it before the forward pass."


def does_not_require_grad(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a tensor that does not require grad, with the line to blame if the trace shows it."""
    tensor = case.subject.value
    if case.facts.wants_gradient or not isinstance(tensor, Tensor):
        return None
    is_parameter = isinstance(tensor, nn.Parameter)
    is_discrete = not (tensor.is_floating_point() or tensor.is_complex())
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None or history.lost_grad is None:
        return as_given(is_discrete, is_parameter)
    lost = trace.op(history.lost_grad)
    if lost.kind == C.OpKind.FREEZE:
        is_own = is_parameter or lost.number > (history.made or 0)
        return _frozen_here(case, lost) if is_own else _made_from_frozen(lost)
    if is_discrete or is_parameter:
        return dataclasses.replace(as_given(is_discrete, True), site=lost.site)
    return _made_through(cuts.name(Cut(trace, [lost])))


def as_given(is_discrete: bool, is_parameter: bool) -> Verdict:
    """Return the verdict for a tensor that does not require grad, with no line to blame."""
    if is_discrete:
        return Verdict(
            Cause.FROZEN,
            "Integer and boolean tensors cannot require grad.",
            "Differentiate the float tensor that is made from it, such as the embeddings of token "
            "ids, or make it a float tensor with requires_grad=True from the start.",
            variant="discrete",
        )
    fix = "Call .requires_grad_() on it before the forward pass."
    if not is_parameter:
        fix += " If it came from state_dict(), take it from named_parameters() instead."
    variant = "parameter" if is_parameter else "tensor"
    return Verdict(Cause.FROZEN, "requires_grad is False.", fix, variant=variant)


def _frozen_here(case: Case, op: Op) -> Verdict:
    """Return the verdict for a tensor whose requires_grad was turned off by `op`."""
    reason, fix = _TURNED_OFF, _TURN_ON
    lineage = case.home.lineage if case.home else ()
    flagged = next((module for module in lineage if vars(module).get("requires_grad")), None)
    if flagged is not None:
        reason += (
            f" `requires_grad = True` was set on the {type(flagged).__name__} module, where it is "
            "a plain attribute that nothing reads."
        )
        fix = "Call module.requires_grad_(True), which reaches the module's parameters."
    variant = "turned-off" if flagged is None else "flag-on-module"
    name = "requires_grad_()"
    return Verdict(Cause.FROZEN, reason, fix, op.site, name, variant=variant, order=op.number)


def turned_off(site: Site) -> Verdict:
    """Return the verdict for a line that turned requires_grad off while nothing was traced."""
    return Verdict(
        Cause.FROZEN, _TURNED_OFF, _TURN_ON, site, "requires_grad_()", variant="turned-off"
    )


def all_of_optimizer(frozen: Verdict) -> Verdict:
    """Reword a frozen weight's verdict, for an optimizer that has nothing left to train."""
    reason = f"{frozen.reason} Its optimizer goes on stepping, with nothing left to train."
    fix = "Leave it out here, or call .requires_grad_() on it again before training goes on."
    return dataclasses.replace(frozen, reason=reason, fix=fix, variant=Rule.NOTHING_TO_TRAIN)


def _made_from_frozen(op: Op) -> Verdict:
    """Return the verdict for a tensor that is computed only from tensors that `op` froze."""
    return Verdict(
        Cause.FROZEN,
        "It is computed only from tensors that do not require grad; this line froze them.",
        "Call .requires_grad_() on the model's input before the forward pass. The weights can stay "
        "frozen.",
        op.site,
        "requires_grad_()",
        variant="sources",
    )


def _made_through(cut: Verdict) -> Verdict:
    """Reword a cut's verdict, for a tensor that came out of it and so does not require grad."""
    reason = f"requires_grad is False, since it was made through {cut.op} on this line."
    if cut.cause is Cause.NO_GRAD:
        reason = "requires_grad is False, since it was computed here with grad mode off."
    return dataclasses.replace(cut, cause=Cause.FROZEN, reason=reason, status="unreachable")


def in_idle_optimizer_group(frozen: Verdict, names: str) -> Verdict:
    """Return the warning for a parameter group in which everything is frozen.

    That is suspicious, because a group is normally made in order to train it.
    """
    return dataclasses.replace(
        frozen,
        reason=f"A parameter group of the optimizer holds nothing trainable: {names}.",
        fix="Call .requires_grad_() on these before the forward pass. If they are meant to stay "
        "frozen, leave the group out.",
        variant=f"optimizer-group {names}",
    )


def constant_term() -> Verdict:
    """Return the verdict for a loss term that is computed from no trainable parameter."""
    return Verdict(
        Cause.FROZEN,
        "The term is computed from no trainable parameter of the model.",
        "Compute it from the model's output, or unfreeze what it should train.",
        variant="term",
    )
