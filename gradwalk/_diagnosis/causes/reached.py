"""A gradient arrives, and yet there is something to say."""

from __future__ import annotations

import dataclasses
import re

from gradwalk._diagnosis.evidence import Op, Site
from gradwalk._diagnosis.verdict import Verdict, at, label, node_label
from gradwalk._report.finding import Cause


def zero_gradient(node: str | None, op: Op | None, always: bool) -> Verdict:
    name = label(op) if op else node_label(node) if node else None
    if node is None:
        reason = "The gradients that arrive cancel out, or a hook sets them to zero."
        fix = "Check for a term that is added and subtracted again, and for hooks on the tensor."
    elif "Softmax" in node:
        reason = (
            f"{name} gives the same result whatever its input is: it runs over one element, or is "
            "saturated."
        )
        fix = "Take the softmax over all the scores, before selecting any, and check its dim."
    elif always:
        reason = f"Every path crosses {name}, whose derivative is zero everywhere."
        fix = (
            "Use a smooth stand-in such as sigmoid or tanh, or pass the gradient straight "
            "through with `x + (hard - x).detach()`."
        )
        if re.match("Normal|Bernoulli|Poisson|Uniform", node):
            fix = (
                "Draw the noise apart, as in `mean + std * torch.randn_like(std)`, or use "
                "rsample()."
            )
        elif re.match("Copy|Fill|Zero", node):
            fix = "This op overwrites the tensor. Write into another one, or add to it."
    elif re.search("Mul|[Mm]m|Convolution|Norm", node):
        reason = (
            f"The gradient turns to zeros at {name}, where the other factor is zero and gets no "
            "gradient either."
        )
        fix = (
            "Start one of the factors at values other than zero, and check masks and loss weights."
        )
    else:
        reason = f"On this batch, the gradient turns to zeros at {name}."
        fix = "Look at that op's inputs: they may be saturated, clamped, masked or never selected."
    return Verdict(Cause.ZERO_GRADIENT, reason, fix, op.site if op else Site(), name, "reachable")


def zeros_for_none(cut: Verdict) -> Verdict:
    note = (
        "A checkpoint or custom Function turns the missing gradient into zeros, so .grad is not "
        "None."
    )
    return dataclasses.replace(cut, cause=Cause.ZERO_GRADIENT, status="reachable").noting(note)


def non_leaf(maker: str, made: Op | None) -> Verdict:
    fix = "Call .retain_grad() on it before backward, or ask torch.autograd.grad for it."
    if maker in ("to()", "to_copy()", "type_as()"):
        fix = (
            "To train it, convert before wrapping: nn.Parameter(data.to(...)). To read its "
            "gradient, call .retain_grad()."
        )
    reason = f"It is the result of {maker}, not a leaf, so .backward() leaves its .grad as None."
    return Verdict(Cause.NON_LEAF, reason, fix, made.site if made else Site(), maker, "reachable")


def not_in_optimizer(registered: bool) -> Verdict:
    reason = "A gradient arrives, but no optimizer applies it."
    fix = (
        "Give it to the optimizer, building that after the last change to the model. If it is "
        "not meant to train, freeze it."
    )
    if not registered:
        reason += " The model has not registered it, so model.parameters() leaves it out."
        fix = (
            "Keep layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter with no "
            ".to() after it; or pass it to the optimizer yourself. If it is not meant to train, "
            "freeze it."
        )
    return Verdict(Cause.NOT_IN_OPTIMIZER, reason, fix, status="reachable")


def cleared_before_step() -> Verdict:
    return Verdict(
        Cause.NOT_IN_OPTIMIZER,
        "The graph leads to it, but at every step its .grad was None or zeros.",
        "Call zero_grad() before backward(), not between that and step(). If that is so already, "
        "audit() with verify=True finds where the gradient is lost.",
        status="reachable",
    )


def crosses(node: str) -> list[str]:
    if node == "RegisterPostBackwardFunctionBackward":  # FSDP's own, which drops nothing
        return []
    if node == "DifferentiableGraphBackward":
        return ["Every path crosses a TorchScript region. verify=True looks for zeros behind it."]
    if "Compiled" in node:
        return [
            f"Every path crosses a compiled region ({node}), which can hide a cut. To look inside, "
            "give audit() a function that runs the model."
        ]
    return [
        f"Every path crosses a custom Function ({node}), whose backward may return None or zeros. "
        "verify=True asks the engine."
    ]


def only_sometimes(reached: int, steps: int, miss: Verdict) -> str:
    return (
        f"Reached in only {reached} of {steps} steps; in the others: {miss.cause}{at(miss.site)}."
    )


WAITS_FOR_FACTOR = (
    "The gradient is zero for now, since another factor is zero. That factor gets a gradient, so "
    "this ends with the first step, as in LoRA."
)
MASTERS = (
    "No optimizer holds it, but one steps other tensors whose .grad is set by hand. They were "
    "taken for its master copies."
)
INSIDE_CHECKPOINT = (
    "The gradient arrives through a reentrant checkpoint, so .backward() delivers it and "
    "autograd.grad does not."
)
STALE_ACCUMULATOR = (
    "Its dtype or device changed after the forward pass, so .backward() fills .grad and "
    "autograd.grad gives None."
)
