"""The output uses another tensor in its place, or what this one was before."""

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

_LEFT_MODEL = (Rule.ORPHANED, Rule.ASSIGNED)
_REBUILD = "Build the optimizer after the last change to the model, from all of its parameters."


def replaced(case: Case, cuts: Cuts) -> Verdict | None:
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
    reason = (
        "This line put another tensor in its place in the module, and the output uses that one."
    )
    variant, fix = (
        Rule.ASSIGNED,
        "Ask about the new tensor, and build the optimizer after this line.",
    )
    if swap.site.called("swap_tensor"):
        variant = Rule.FUNCTIONAL_CALL
        fix = (
            "Differentiate the tensors that were passed in, or compute them from the module's "
            "own: dict(model.named_parameters()) keeps the graph, and state_dict() does not."
        )
    return Verdict(Cause.REPLACED, reason, fix, swap.site, "assignment", variant=variant)


def stale_twin(case: Case, cuts: Cuts) -> Verdict | None:
    """Its module keeps a tensor like it apart from its parameters, and used that one."""
    trace, home, parameter = case.evidence.trace, case.home, case.subject.value
    if trace is None or home is None or not home.ran or not isinstance(parameter, nn.Parameter):
        return None
    for name, other in () if is_lazy(parameter) else unregistered(home.module):
        is_loose = isinstance(other, nn.Parameter) and case.evidence.homes.of(other) is None
        if is_loose and other.shape == parameter.shape and (use := trace.first_use_of(other)):
            return _stale_reference(use, name)
    return None


def _stale_reference(use: Op, kept_as: str | None = None) -> Verdict:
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
    op, site = cut.op, cut.op.site
    if site.called("deepcopy") or site.called("__deepcopy__"):
        by = "deepcopy()"
    elif site.called("copy", "copy.py"):
        by = "copy()"
    elif loading := [step for step in _moves(cut) if step.site.called("load_state_dict")]:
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


def _moves(cut: Cut) -> list[Op]:
    """The cut, and the ops after it as far as they are torch's own work on a state dict."""
    own = itertools.takewhile(lambda op: op.site.plumbing or op.site.place is None, cut.path[1:])
    return [cut.op, *own]


def enabled_late(case: Case, cuts: Cuts) -> Verdict | None:
    trace, history = case.evidence.trace, case.history
    if trace is None or history is None or (early := history.early_use) is None:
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
    facts, history = case.facts, case.history
    if not case.is_own:
        return None
    if history and (changed := case.op(history.changed_after_use)):
        return Verdict(
            Cause.DERIVED_INPUT,
            f"This line changed it in place, by {label(changed)}. The output used what it held "
            "before.",
            "Use the out-of-place form of this op, under another name.",
            changed.site,
            label(changed),
            variant="changed",
        )
    made, use = (case.op(history.made), case.op(history.source_use)) if history else (None, None)
    if made and use:
        maker, how = label(made), C.rearrangement_of(made.name)
    elif facts.source is not None and facts.maker:
        maker, how = node_label(facts.maker.name), facts.maker.rearrangement
    else:
        return None
    if facts.source is None and not facts.maker:  # so what it came from may not require grad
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
        f"It was made by {maker} beside the path to the output, which uses {_source(case)} in its "
        f"place{at(site_of(use))}."
    )
    return Verdict(Cause.DERIVED_INPUT, reason, fix, site_of(made), maker, variant=variant)


def _source(case: Case) -> str:
    source, evidence = case.facts.source, case.evidence
    if source is None:
        return "the tensor that it came from"
    if source.leaf is None:
        return f"the tensor of shape {source.shape} from {node_label(source.node)}"
    home = evidence.homes.of(source.leaf)
    return evidence.names.get(id(source.leaf)) or (
        home.name if home else f"the {described(source.leaf)}"
    )


def with_outdated_optimizer(verdicts: list[Verdict]) -> list[Verdict]:
    """Old weights in an optimizer, and new ones outside it, are one mistake and so one group."""
    old = [v for v in verdicts if v.cause is Cause.REPLACED and v.variant in _LEFT_MODEL]
    if not old or not any(verdict.variant is Rule.NOT_HELD for verdict in verdicts):
        return verdicts
    site = next((verdict.site for verdict in old if verdict.site.place), old[0].site)
    return [
        dataclasses.replace(
            verdict,
            reason="The optimizer holds weights that the model has replaced, and lacks new ones.",
            fix=_REBUILD,
            site=site,
            variant=Rule.OUTDATED_OPTIMIZER,
            notes=(),
        )
        if verdict.variant in (*_LEFT_MODEL, Rule.NOT_HELD)
        else verdict
        for verdict in verdicts
    ]


def trains_old_model() -> Verdict:
    return Verdict(
        Cause.REPLACED,
        "The optimizer goes on stepping these, and the loss now comes from another model, which no "
        "optimizer holds.",
        "Load the weights into the model that the optimizer holds, with load_state_dict(). Or "
        "build a new optimizer for the new model.",
        variant=Rule.ORPHANED,
    )


def as_orphan(verdict: Verdict, model_has_unheld: bool) -> Verdict:
    """For a tensor that only an optimizer has. If nothing uses it, and the model has parameters
    that no optimizer holds, it was replaced by those."""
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
