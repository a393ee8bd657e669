"""A gradient arrives, or could, and no optimizer applies it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from gradwalk._causes.verdict import Verdict
from gradwalk._evidence.trace import Site
from gradwalk._report.finding import Cause, Rule


def _unapplied(variant: str, reason: str, fix: str, step: int | None = None) -> Verdict:
    cause = Cause.NOT_IN_OPTIMIZER
    return Verdict(cause, reason, fix, status="reachable", variant=variant, step=step)


def not_held(step: int | None = None) -> Verdict:
    return _unapplied(
        Rule.NOT_HELD,
        "A gradient arrives, but no optimizer applies it.",
        "Give it to the optimizer, building that after the last change to the model. If it is "
        "not meant to train, freeze it.",
        step,
    )


def dropped_by_new_optimizer(step: int | None) -> Verdict:
    return _unapplied(
        "dropped",
        "A gradient arrives, but the optimizer that took over from its first one does not hold it.",
        "Give it to the new optimizer too. A generator or filter() of parameters is used up by "
        "the first optimizer, so make it a list. If it is no longer meant to train, freeze it.",
        step,
    )


def cleared_before_step(site: Site) -> Verdict:
    verdict = _unapplied(
        "cleared",
        "A gradient arrived in its .grad, and by the step was gone again.",
        "Call zero_grad() before backward(), not between that and step().",
    )
    return dataclasses.replace(verdict, site=site, so_far=True)


def outside_tensor(described: str) -> str:
    return (
        f"The loss also reaches a {described} that no optimizer holds. "
        "That is right for an input, and wrong for a weight."
    )


def outside_models(names: Iterable[str]) -> str:
    return (
        f"Not counted: {', '.join(names)}, which the loss reaches and no optimizer holds. Give "
        "that to an optimizer if it is meant to train, and freeze it if not."
    )


def left_out() -> Verdict:
    return Verdict(
        Cause.LEFT_OUT,
        "Its optimizer stepped, but no backward pass had it among its `inputs`.",
        "Add it to `inputs`, or leave that argument out. If it is not meant to train, freeze it.",
    )


def made_plain(cast: Site) -> Verdict:
    verdict = _unapplied(
        "made-plain",
        "This line casts or moves a Parameter, and the result is a plain tensor. The model keeps "
        "that, so model.parameters() leaves the weight out, and no optimizer applies its gradient.",
        "Cast or move the data first, and wrap it last: `nn.Parameter(data.to(...))`.",
    )
    return dataclasses.replace(verdict, site=cast)


def unregistered() -> Verdict:
    return _unapplied(
        "unregistered",
        "A gradient arrives, but no optimizer applies it. The model has not registered it, so "
        "model.parameters() leaves it out.",
        "Keep layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter with no "
        ".to() after it; or pass it to the optimizer yourself. If it is not meant to train, "
        "freeze it.",
    )
