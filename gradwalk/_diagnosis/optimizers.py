"""Does an optimizer apply each gradient, and does the model still have what the optimizers hold?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._arguments import requires_grad
from gradwalk._diagnosis.causes import reached, stand_ins
from gradwalk._diagnosis.decide import Diagnosis
from gradwalk._diagnosis.subjects import Subject, described
from gradwalk._diagnosis.verdict import Verdict
from gradwalk._report.finding import Cause
from gradwalk._torch.distributed import any_in_fsdp
from gradwalk._torch.modules import converted_parameter, own_name, unregistered

Judged: TypeAlias = list[tuple[Subject, Verdict]]


def listed(optimizer: object) -> list[Optimizer] | None:
    if optimizer is None:
        return None
    given: list[Any] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in given or [optimizer]:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer is or holds a {type(each).__name__}. "
                "Pass a torch.optim.Optimizer, a list of them, or None."
            )
    return given


def held_by(optimizers: Iterable[Optimizer]) -> Iterator[tuple[str, Tensor]]:
    for number, optimizer in enumerate(optimizers):
        for g, group in enumerate(optimizer.param_groups):
            for p, tensor in enumerate(group["params"]):
                yield f"optimizer{number or ''}.param_groups.{g}.params.{p}", tensor


def held_ids(*optimizers: Optimizer) -> set[int]:
    return {id(tensor) for _, tensor in held_by(optimizers)}


def strays(parameters: Sequence[Subject], optimizers: Iterable[Optimizer]) -> list[Subject]:
    """The trainable tensors that an optimizer holds and that are not among the parameters."""
    known = {id(subject.held) for subject in parameters}
    found = {
        id(t): Subject.of(name, t)
        for name, t in held_by(optimizers)
        if id(t) not in known and t.requires_grad
    }
    return list(found.values())


def other_leaves(diagnosis: Diagnosis, subjects: Iterable[Subject]) -> list[Tensor]:
    """The leaves that the outputs reach, and that stand for none of the subjects."""
    known = {id(tensor) for subject in subjects for tensor in (subject.value, subject.held)}
    return [leaf for leaf in diagnosis.graph.leaves() if id(leaf) not in known]


def attribute_names(model: nn.Module) -> dict[int, str]:
    """By id, the tensors that the model keeps without having registered them."""
    names = {}
    for path, module in model.named_modules():
        for name, tensor in unregistered(module):
            names[id(converted_parameter(tensor))] = own_name(model, f"{path}.{name}".lstrip("."))
    return names


def judge(
    model: nn.Module,
    judged: Judged,
    parameters: int,
    optimizers: Sequence[Optimizer],
    diagnosis: Diagnosis,
    notes: list[str],
) -> Judged:
    """Revise the verdicts on the model's parameters and the strays, and add unregistered leaves."""
    held = held_ids(*optimizers)
    unheld = [
        s for s, _ in judged[:parameters] if id(s.held) not in held and requires_grad(s.value)
    ]
    revised = [
        (subject, unapplied(subject, verdict, held)) for subject, verdict in judged[:parameters]
    ]
    leaves = other_leaves(diagnosis, diagnosis.subjects)
    names = attribute_names(model) if leaves or len(judged) > parameters else {}

    for subject, verdict in judged[parameters:]:
        is_attribute = id(subject.value) in names
        subject.name = names.get(id(subject.value), subject.name)
        if verdict.is_sound:
            continue  # another model's, or the loss's own
        revised.append((subject, verdict if is_attribute else as_orphan(verdict, bool(unheld))))
    return revised + unregistered_leaves(leaves, names, notes)


def unapplied(subject: Subject, verdict: Verdict, held: set[int]) -> Verdict:
    if verdict.is_sound and id(subject.held) not in held:
        return reached.not_in_optimizer(registered=True)
    return verdict


def as_orphan(verdict: Verdict, model_has_unheld: bool) -> Verdict:
    """A stray that nothing uses was replaced, if the model has parameters that none holds."""
    is_idle = verdict.cause in (Cause.UNUSED, Cause.UNDETERMINED)
    if is_idle and verdict.status == "unreachable" and model_has_unheld:
        return stand_ins.orphaned()
    return verdict


def unregistered_leaves(
    leaves: Iterable[Tensor], names: dict[int, str], notes: list[str]
) -> Judged:
    """Leaves that get a gradient, and that neither the model nor an optimizer knows."""
    found: Judged = []
    for leaf in leaves:
        if any_in_fsdp([leaf]):
            continue
        verdict = reached.not_in_optimizer(registered=False)
        if id(leaf) in names:
            found.append((Subject.of(names[id(leaf)], leaf), verdict))
        elif isinstance(leaf, nn.Parameter):
            subject = Subject.of(f"unregistered.{len(found)}", leaf)
            found.append((subject, verdict.noting(f"One is a {described(leaf)}.")))
        elif not any(note.startswith("The loss also") for note in notes):
            notes.append(
                f"The loss also reaches a {described(leaf)} that no optimizer holds. "
                "That is right for an input, and wrong for a weight."
            )
    return found
