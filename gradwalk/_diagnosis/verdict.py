"""What the diagnosis concludes about one tensor, and its words for ops and places."""

from __future__ import annotations

import dataclasses
import os
import re

from gradwalk._diagnosis.evidence import Op, Site
from gradwalk._report.finding import Cause, Place, Status


@dataclasses.dataclass(frozen=True)
class Verdict:
    cause: Cause | None = None
    reason: str = ""
    fix: str | None = None
    site: Site = Site()  # noqa: RUF009
    op: str | None = None
    status: Status = "unreachable"
    notes: tuple[str, ...] = ()
    root: Place | None = None
    way: tuple[str, ...] = ()
    verified: bool = False

    @property
    def is_sound(self) -> bool:
        """A gradient arrives, and no cause speaks against it."""
        return self.status == "reachable" and self.cause is None

    def noting(self, *notes: str) -> Verdict:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


REACHED = Verdict(status="reachable")


def label(op: Op) -> str:
    """An op as the user would have written it."""
    if op.kind in ("call", "result"):
        return f"{op.name}.apply()"
    names = {
        "data": ".data",
        "_local_scalar_dense": "item()",
        "is_nonzero": "bool()",
        "pickle": "pickling",
        "lift_fresh": "torch.tensor()",
    }
    return names.get(op.name, f"{op.name}()") if op.name else "requires_grad_()"


def node_label(name: str) -> str:
    """SignBackward0 is sign(); a Function keeps its class name."""
    if generated := re.fullmatch(r"(.+)Backward\d\w*", name):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", generated[1]).lower() + "()"
    return {"CopyBackwards": "copy_()"}.get(name, name.removesuffix("Backward"))


def at(site: Site, quote: bool = True) -> str:
    place = site.nearest
    if place is None:
        return ""
    source = f" (`{place.source}`)" if quote and place.source else ""
    return f" at {os.path.basename(place.file)}:{place.line}{source}"
