"""Probabilities are given to a loss that wants logits, or their logarithms."""

from __future__ import annotations

from gradwalk._causes.verdict import Verdict, places
from gradwalk._evidence.trace import Op
from gradwalk._report.finding import Cause

#: By their names on the tape: what the user calls them.
SQUASHES = {
    "softmax": "softmax",
    "special_softmax": "softmax",
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
}
_WANT_LOGITS = {
    "cross_entropy_loss": "cross_entropy",
    "binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "soft_margin_loss": "soft_margin_loss",
}
_WANT_LOGARITHMS = {"nll_loss_nd": "nll_loss", "kl_div": "kl_div", "ctc_loss": "ctc_loss"}
LOSSES = _WANT_LOGITS | _WANT_LOGARITHMS


def squashed_twice(squash: Op, loss: Op) -> Verdict:
    name = SQUASHES[squash.name]
    if loss.name in _WANT_LOGITS:
        wants = "logits and squashes them itself"
        fix = f"Give the loss the values from before this {name}(). Keep that for predictions only."
    else:
        wants = "their logarithms"
        logarithm = "log_softmax" if name == "softmax" else "logsigmoid"
        fix = f"Give the loss the result of {logarithm}() in the place of this {name}()."
    reason = (
        f"The probabilities from {name}() are the input of {LOSSES[loss.name]}(), which wants "
        f"{wants}. A confident mistake then gets almost no gradient."
    )
    lines = places(loss=loss.site) if loss.site.place != squash.site.place else ()
    return Verdict(Cause.SQUASHED_TWICE, reason, fix, squash.site, variant=loss.name, places=lines)
