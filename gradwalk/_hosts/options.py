"""What the user has asked of a watch, and what a host makes of its report."""

from __future__ import annotations

import dataclasses
import enum

from gradwalk._report.content import Content
from gradwalk._report.finding import Cause

SWITCHES = ("strict", "fail_on_warnings", "all_cuts", "verify", "verbose")


@dataclasses.dataclass(frozen=True)
class Options:
    steps: int | None
    ignore: list[str]
    json: str | None
    html: str | None
    strict: bool
    fail_on_warnings: bool
    all_cuts: bool = False
    verify: bool = False
    verbose: bool = False
    ignore_cause: list[str] = dataclasses.field(default_factory=list)

    def as_flags(self) -> list[str]:
        flags = [f"--steps={self.steps or 'all'}", *(f"--ignore={each}" for each in self.ignore)]
        flags += [f"--{name}={path}" for name in ("json", "html") if (path := getattr(self, name))]
        flags += [f"--ignore-cause={cause}" for cause in self.ignore_cause]
        return flags + [f"--{name.replace('_', '-')}" for name in SWITCHES if getattr(self, name)]

    def applied_to(self, content: Content) -> Content:
        content = content.ignoring(self.ignore_cause)
        return dataclasses.replace(content, shows_inventory=self.verbose)

    def exit_code(self, content: Content) -> int:
        if (self.strict and content.groups) or (self.fail_on_warnings and content.warnings):
            return 1
        return 2 if self.strict and content.missing else 0


class Fate(enum.Enum):
    """How the watched code has ended. The value is what an incomplete report then says."""

    DONE = ""
    RUNNING = "the program is still running; the report covers what was watched so far."
    DIED = "the program died; gradwalk has no diagnosis for this error."
    INTERRUPTED = "the program was interrupted; the report covers what was watched until then."
    TERMINATED = "the program got SIGTERM; the report covers what was watched until then."

    @classmethod
    def after(cls, error: BaseException | None) -> Fate:
        if error is None:
            return cls.DONE
        return cls.INTERRUPTED if isinstance(error, KeyboardInterrupt) else cls.DIED

    def applied_to(self, content: Content, crash: Content | None) -> Content:
        """`crash` explains the last error of a backward pass."""
        # An error that the program caught and survived is its own business.
        if crash and (self is Fate.DIED or not content.findings):
            return crash
        if self is Fate.DIED and any(group.cause is Cause.NON_FINITE for group in content.groups):
            return content.lacking("the program died, perhaps of the NaN.")
        return content.lacking(self.value) if self.value else content
