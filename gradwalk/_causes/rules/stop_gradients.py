"""A detach() that is right where it is. What it cuts off needs a term of its own."""

from __future__ import annotations

import re

from gradwalk._causes.cut import Cut
from gradwalk._causes.verdict import Verdict, at
from gradwalk._extension.load import C
from gradwalk._report.finding import Cause


def straight_through(cut: Cut) -> Verdict | None:
    """`soft + (hard - soft).detach()`, where it is `hard` that should learn."""
    trace, (op, *after) = cut.trace, cut.path
    if op.kind != C.OpKind.DETACH or not after or after[0].name != "add":
        return None
    differences = [each for each in trace.sources(op) if each.name == "sub"]
    subtracted = {each.number for d in differences for each in trace.sources(d)[1:]}
    if subtracted.isdisjoint(each.number for each in trace.sources(after[0])):
        return None
    through = f"the straight-through estimator{at(op.site)}, which sends it no gradient"
    fix = (
        "Keep the estimator as it is. Give the loss a term on the value from before the estimator, "
        "with no detach() on that, as a codebook's loss is."
    )
    # A term that takes the estimator's result as a constant was most likely meant to be that one.
    terms = (each for each in trace.readers(after[0]) if each.kind == C.OpKind.DETACH)
    return Cut(trace, [next(terms, op)]).verdict(Cause.DETACHED, through, fix, "estimator")


def baseline(cut: Cut) -> Verdict | None:
    """`(returns - value.detach()) * log_prob`, where nothing else trains `value`."""
    computing = [each for each in cut.path[1:] if each.kind == C.OpKind.COMPUTE]
    if cut.op.kind != C.OpKind.DETACH or not computing or computing[0].name not in ("sub", "rsub"):
        return None
    use = next(
        (each for each in computing if re.search("mul$|pow|square|abs|loss|norm", each.name)), None
    )
    factors = cut.trace.sources(use) if use and use.name == "mul" else []
    if len({factor.number for factor in factors}) != 2:
        return None
    through = "detach(), as a baseline that is subtracted from the weight of another term"
    fix = "Keep the detach(), and train the baseline by a term of its own, such as a squared error."
    return cut.verdict(Cause.DETACHED, through, fix, "baseline")
