"""Its values leave torch, and come back as new tensors."""

from __future__ import annotations

import dataclasses
import itertools

from gradwalk._causes.cut import Cut
from gradwalk._causes.verdict import Verdict, at, label
from gradwalk._evidence.trace import Op
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause

_MOVES = ("detach", "data", "set_", "to", "contiguous")


def escapes(cut: Cut) -> Verdict | None:
    """The escape may follow a detach on its line, as in `h.detach().numpy()`."""
    if launch := _launch(cut):
        return _through_kernel(cut, launch)
    op = next((op for op in cut.line if op.kind == C.OpKind.ESCAPE), None)
    if op is None:
        return None
    entry = cut.after(op)
    if entry is None or entry.site.instruction != op.site.instruction:
        return _through_python(cut, op, entry)
    if entry.kind == C.OpKind.LIFT:
        return None  # torch.tensor([a, b]), which is a new leaf
    through = f"an argument that {label(entry)} reads as a Python number"
    fix = "Write it with ops that take a tensor there."
    return cut.verdict(Cause.LEFT_TORCH, through, fix, "argument", op=op)


def _launch(cut: Cut) -> Op | None:
    """A library may detach or rewrap a kernel's arguments, on other lines of the same call."""
    call = itertools.takewhile(lambda op: op.site.place == cut.op.site.place, cut.path)
    before = itertools.takewhile(lambda op: op.kind != C.OpKind.COMPUTE or op.name in _MOVES, call)
    return next((op for op in (*cut.line, *before) if op.name == "data_ptr"), None)


def _through_kernel(cut: Cut, op: Op) -> Verdict:
    verdict = cut.verdict(
        Cause.LEFT_TORCH,
        "code outside torch, such as a Triton, CuPy or C kernel, which was given its address",
        "Launch the kernel from the forward of a custom autograd.Function, and write its backward.",
        "kernel",
        "Autograd records nothing of such a kernel. What it wrote is inferred, from the other "
        "tensors that it was given.",
        op,
    )
    return dataclasses.replace(verdict, suits_caller=True)


def _through_python(cut: Cut, op: Op, entry: Op | None) -> Verdict:
    how, variant = label(op), op.name
    fix = f"Compute with the tensor itself, and keep {how} for logging."
    if op.name in ("numpy", "to_dlpack"):
        fix = "Do this computation with torch's ops, or wrap it in a custom autograd.Function."
    elif op.name == "pickle":
        fix = "Use the tensor itself, or its .clone(): what is stored and loaded has no history."
    elif op.name in ("item", "_local_scalar_dense") and op.site.hides("item"):
        how, variant = "a conversion to a Python number", "conversion"
        fix = "Compute with torch's functions, not with float(), int() or those of math."
    is_elsewhere = entry and entry.site.nearest != op.site.nearest
    back = at(entry.site) if entry and is_elsewhere else " on the same line"
    more = (
        f"The value seems to return to torch{back}; that link is inferred, since no trace "
        "follows Python's numbers."
    )
    through = f"{how}, where the value leaves torch"
    return cut.verdict(Cause.LEFT_TORCH, through, fix, variant, more, op)


def term_is_number() -> Verdict:
    return Verdict(
        Cause.LEFT_TORCH,
        "The term is a Python number, not a tensor.",
        "Pass the tensor, without .item() or float().",
        variant="term",
    )
