"""Verdicts on a tensor in whose place the output uses another, or an earlier state of itself."""

import dataclasses
import itertools

from torch import nn

from gradwalk._debug.causes.cuts import Cuts, followed_by
from gradwalk._debug.causes.verdict import Cut, Verdict, at, label, node_label, site_of
from gradwalk._debug.evidence.case import Case
from gradwalk._debug.evidence.subjects import described
from gradwalk._debug.evidence.trace import Op, Site
from gradwalk._debug.report.finding import Cause, Rule
from gradwalk._debug.torch_.objects import is_lazy, unregistered
from gradwalk._walk.load import C

#: The variants that mean that a weight is no longer part of its model.
_LEFT_MODEL = (Rule.ORPHANED, Rule.ASSIGNED)
_REBUILD = "Build the optimizer after the last change to the model, from all of its parameters."


def replaced(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a parameter that was swapped into or out of a module, which used the other tensor."""
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None or history.has_uncut_path:
        return None
    found = []
    came_in, went_out = history.swapped_in, history.swapped_out
    if (
        came_in
        and came_in.other_used_in_module
        and not came_in.own_has_result
        and history.cut is None
    ):
        found.append((came_in.op, _stale_reference(trace.op(came_in.other_use))))
    # If it has a path of its own, the swap matters only where that leads into the other tensor.
    if went_out and (
        history.cut is None or (history.cut < went_out.op and not went_out.own_used_in_same_module)
    ):
        found.append((went_out.op, _swapped_out(trace.op(went_out.op))))
    if not found:
        return None
    _, verdict = max(found, key=lambda pair: pair[0])
    cut = cuts.first(case)
    if cut is None:
        return verdict
    # To swap in computed weights is what functional_call is for, so the mistake is the cut.
    if verdict.variant is Rule.FUNCTIONAL_CALL and cut.site.place != verdict.site.place:
        return cut.noting(f"The result takes its place in the module{at(verdict.site)}.")
    return verdict.noting(f"That one was made from it through {cut.op}{at(cut.site)}.")


def _swapped_out(swap: Op) -> Verdict:
    """Return the verdict for a parameter that an assignment or functional_call has replaced."""
    reason = (
        "This line put another tensor in its place in the module, and the output uses that one."
    )
    variant = Rule.ASSIGNED
    fix = "Ask about the new tensor, and build the optimizer after this line."
    if swap.site.called("swap_tensor"):
        variant = Rule.FUNCTIONAL_CALL
        fix = (
            "Differentiate the tensors that were passed in, or compute them from the module's "
            "own: dict(model.named_parameters()) keeps the graph, and state_dict() does not."
        )
    return Verdict(Cause.REPLACED, reason, fix, swap.site, "assignment", variant=variant)


def stale_twin(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain a parameter whose module used an unregistered Parameter of the same shape instead."""
    trace, home, parameter = case.evidence.trace, case.home, case.subject.value
    if trace is None or home is None or not home.ran or not isinstance(parameter, nn.Parameter):
        return None
    if is_lazy(parameter):
        return None
    for name, other in unregistered(home.module):
        is_loose = isinstance(other, nn.Parameter) and case.evidence.homes.of(other) is None
        if is_loose and other.shape == parameter.shape:
            use = trace.first_use_of(other)
            if use:
                return _stale_reference(use, name)
    return None


def _stale_reference(use: Op, kept_as: str | None = None) -> Verdict:
    """Return the verdict for a module that still uses a parameter which has been replaced."""
    where = f" (`{kept_as}`)" if kept_as else ""
    return Verdict(
        Cause.REPLACED,
        "It was put into the module, but this line still used the old tensor, through a "
        f"reference that the module keeps apart from its parameters{where}.",
        "Read the weights from the module's attributes on each forward, or refresh the cached "
        "list there (for an RNN, _flat_weights).",
        use.site,
        label(use),
        variant="stale-reference",
    )


def copied(cut: Cut) -> Verdict | None:
    """Explain a cut that is a copy made by deepcopy(), copy() or load_state_dict()."""
    op, site = cut.op, cut.op.site
    if site.called("deepcopy") or site.called("__deepcopy__"):
        by = "deepcopy()"
    elif site.called("copy", "copy.py"):
        by = "copy()"
    elif loading := [step for step in _state_dict_ops(cut) if step.site.called("load_state_dict")]:
        op, by = loading[0], "load_state_dict()"
    else:
        return None
    return Verdict(
        Cause.REPLACED,
        f"The output uses the copy that {by} made here, and a copy has no link to its original.",
        "Copy a tensor with .clone(). For a module, run the original with "
        "torch.func.functional_call, on weights computed from its named_parameters().",
        op.site,
        by,
        variant="copied",
    )


def _state_dict_ops(cut: Cut) -> list[Op]:
    """Return the cut's op, and the ops after it as far as they are torch's work on a state dict."""
    own = itertools.takewhile(lambda op: op.site.plumbing or op.site.place is None, cut.path[1:])
    return [cut.op, *own]


def enabled_late(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input whose requires_grad was turned on only after it had been used."""
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None:
        return None
    early = history.early_use
    if early is None:
        return None
    # An early use that was cut anyway matters less than a later one.
    if early.before_cut is not None and (history.has_uncut_path or history.cut is not None):
        return None
    enabled, use = trace.op(early.enabled), trace.op(early.use)
    when = "here" if enabled.site.place else "later"
    verdict = Verdict(
        Cause.ENABLED_LATE,
        f"requires_grad was switched on {when}, after the use{at(use.site)}. Autograd does not "
        "look back.",
        "Call .requires_grad_() before that first use, or run the computation again afterwards.",
        enabled.site,
        "requires_grad_()",
    )
    if early.before_cut is None:
        return verdict
    cut = cuts.at(trace, early.before_cut)
    # A view gets requires_grad along with its base, on no line of its own.
    return verdict if cut.site.place in (None, enabled.site.place) else followed_by(verdict, [cut])


def derived_input(case: Case, cuts: Cuts) -> Verdict | None:
    """Explain an input that was made from the tensor that the output uses, or changed after use."""
    facts, history = case.facts, case.history
    if not case.is_own:
        return None
    changed = case.op(history.changed_after_use) if history else None
    if changed:
        return Verdict(
            Cause.DERIVED_INPUT,
            f"This line changed it in place, by {label(changed)}. The output used what it held "
            "before.",
            "Use the out-of-place form of this op, under another name.",
            changed.site,
            label(changed),
            variant="changed",
        )
    made = case.op(history.made) if history else None
    use = case.op(history.source_use) if history else None
    if made and use:
        maker, how = label(made), C.rearrangement_of(made.name)
    elif facts.source is not None and facts.maker:
        maker, how = node_label(facts.maker.name), facts.maker.rearrangement
    else:
        return None
    if facts.source is None and not facts.maker:  # What it came from may not require grad.
        variant = "new-leaf"
        fix = (
            "Make this tensor before the forward pass, call .requires_grad_() on it, and compute "
            "from it all that the output uses."
        )
    elif how == C.Rearrangement.PART:
        variant = "part"
        fix = (
            "Differentiate the whole tensor and slice the gradient, or slice first and run the "
            "forward pass on the slice."
        )
    elif how == C.Rearrangement.JOIN:
        variant = "join"
        fix = (
            "Differentiate the parts and join their gradients, or join first and run the forward "
            "pass on the result."
        )
    else:
        variant = maker
        fix = (
            f"Differentiate the original and apply {maker} to the gradient, or run the forward "
            "pass on this tensor."
        )
    reason = (
        f"It was made by {maker} beside the path to the output, which uses "
        f"{_describe_source(case)} in its place{at(site_of(use))}."
    )
    return Verdict(Cause.DERIVED_INPUT, reason, fix, site_of(made), maker, variant=variant)


def _describe_source(case: Case) -> str:
    """Return the words for the tensor that the input was made from."""
    source, evidence = case.facts.source, case.evidence
    if source is None:
        return "the tensor that it came from"
    if source.leaf is None:
        return f"the tensor of shape {source.shape} from {node_label(source.node)}"
    home = evidence.homes.of(source.leaf)
    name = evidence.names.get(id(source.leaf))
    if name:
        return name
    return home.name if home else f"the {described(source.leaf)}"


def with_outdated_optimizer(verdicts: list[Verdict]) -> list[Verdict]:
    """Return the verdicts, with those that stem from an outdated optimizer reworded alike.

    Old weights in an optimizer, and new ones outside it, are one mistake and so form one group.
    """
    old = [v for v in verdicts if v.cause is Cause.REPLACED and v.variant in _LEFT_MODEL]
    if not old or not any(verdict.variant is Rule.NOT_HELD for verdict in verdicts):
        return verdicts
    site = next((verdict.site for verdict in old if verdict.site.place), old[0].site)

    def reworded(verdict: Verdict) -> Verdict:
        if verdict.variant not in (*_LEFT_MODEL, Rule.NOT_HELD):
            return verdict
        return dataclasses.replace(
            verdict,
            reason="The optimizer holds weights that the model has replaced, and lacks new ones.",
            fix=_REBUILD,
            site=site,
            variant=Rule.OUTDATED_OPTIMIZER,
            notes=(),
        )

    return [reworded(verdict) for verdict in verdicts]


def trains_old_model() -> Verdict:
    """Return the verdict for an optimizer that steps a model which the loss no longer uses."""
    return Verdict(
        Cause.REPLACED,
        "The optimizer goes on stepping these, and the loss now comes from another model, which no "
        "optimizer holds.",
        "Load the weights into the model that the optimizer holds, with load_state_dict(). Or "
        "build a new optimizer for the new model.",
        variant=Rule.ORPHANED,
    )


def as_orphan(verdict: Verdict, model_has_unheld: bool) -> Verdict:
    """Return the verdict for a tensor that an optimizer holds and the model does not.

    If nothing uses it, and the model has parameters that no optimizer holds, it counts as replaced
    by those. Otherwise its verdict stays as it is.
    """
    is_idle = verdict.cause in (Cause.UNUSED, Cause.UNDETERMINED)
    if not (is_idle and verdict.status == "unreachable" and model_has_unheld):
        return verdict
    return Verdict(
        Cause.REPLACED,
        "The optimizer holds a tensor that the model no longer has, and that the output does not "
        "use.",
        _REBUILD,
        variant=Rule.ORPHANED,
        step=verdict.step,
    )


def old_cast(site: Site, is_by_autocast: bool) -> Verdict:
    """Return the verdict for a weight that is used through a cast from before its last step."""
    reason = "Every forward pass uses a cast that was made of it before its last step"
    fix = "Cast it anew in each forward pass, or leave autocast between one step and the next."
    if is_by_autocast:
        reason += ", which autocast keeps until this block ends"
        fix = (
            "Put autocast around each forward pass alone, and not around the loop. Or pass "
            "cache_enabled=False."
        )
    reason += ". So the weight moves, and the model never sees that."
    return Verdict(Cause.REPLACED, reason, fix, site, status="reachable", variant=Rule.OLD_CAST)
