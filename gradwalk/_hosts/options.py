"""The options that the commands, the pytest plugin and the cell magic have in common."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import os
from collections.abc import Callable

from gradwalk._debug.clock import DEFAULT_STEPS
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.finding import Cause

SWITCHES = ("strict", "fail_on_warnings", "all_cuts", "verify", "verbose")
_PATHS = ("json", "html", "record", "tensorboard")


@dataclasses.dataclass(frozen=True)
class Options:
    """The user's choices of how to watch a program, and how to report on it."""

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
    # Only `gradwalk run` has these.
    record: str | None = None
    tensorboard: str | None = None
    fail_fast: bool | None = False

    def as_flags(self) -> list[str]:
        """Return the flags that would give `gradwalk run` these options."""
        flags = [f"--steps={self.steps or 'all'}", *(f"--ignore={each}" for each in self.ignore)]
        flags += [f"--{name}={path}" for name in _PATHS if (path := getattr(self, name))]
        flags += [f"--ignore-cause={cause}" for cause in self.ignore_cause]
        if self.fail_fast:
            flags.append("--fail-fast")
        return flags + [f"--{name.replace('_', '-')}" for name in SWITCHES if getattr(self, name)]

    def applied_to(self, content: Content) -> Content:
        """Return the report without the ignored causes, and as verbose as was asked."""
        content = content.ignoring(self.ignore_cause)
        return dataclasses.replace(content, shows_inventory=self.verbose)

    def exit_code(self, content: Content) -> int:
        """Return 1 for problems that these options fail on, 2 for an incomplete report, or 0.

        An incomplete report fails only under `strict`.
        """
        fails_on_groups = self.strict or self.fail_fast
        if (fails_on_groups and content.groups) or (self.fail_on_warnings and content.warnings):
            return 1
        return 2 if self.strict and content.missing else 0


class Fate(enum.Enum):
    """How the watched code has ended. The value is what an incomplete report then says."""

    DONE = ""
    RUNNING = "the program is still running; the report covers what was watched so far."
    DIED = "the program died; gradwalk has no diagnosis for this error."
    INTERRUPTED = "the program was interrupted; the report covers what was watched until then."
    FAILED_FAST = "--fail-fast has ended the program."
    TERMINATED = "the program got SIGTERM; the report covers what was watched until then."

    @classmethod
    def after(cls, error: BaseException | None) -> Fate:
        """Return the fate of code that raised `error`, or that ended normally if it is None."""
        if error is None:
            return cls.DONE
        return cls.INTERRUPTED if isinstance(error, KeyboardInterrupt) else cls.DIED

    def applied_to(self, content: Content, crash: Content | None) -> Content:
        """Return the report to show for code that has ended in this way.

        That is `content`, marked as incomplete if need be, or else `crash`, which explains the last
        error of a backward pass.
        """
        # An error that the program caught and survived is its own business.
        if crash and (self is Fate.DIED or not content.findings):
            return crash
        if self is Fate.DIED and any(group.cause is Cause.NON_FINITE for group in content.groups):
            return content.lacking("the program died, perhaps of the NaN.")
        if self is Fate.DIED and (content.groups or content.warnings):
            return content.lacking(
                "the program died; the report covers what was watched until then."
            )
        return content.lacking(self.value) if self.value else content


def add_for_reports(add: Callable[..., object], prefix: str = "--") -> None:
    """Declare the options that decide what a report fails on.

    `add` is argparse's `add_argument`, or pytest's `addoption`.
    """
    add(
        f"{prefix}ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="parameters that are unused on purpose, such as 'pooler.*'; may be repeated",
    )
    add(f"{prefix}fail-on-warnings", action="store_true", help="fail if there are warnings")


def add_for_files(add: Callable[..., object]) -> None:
    """Declare the options that write the report to a file."""
    add("--json", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as one web page")


def add_for_watching(add: Callable[..., object], prefix: str = "--") -> None:
    """Declare the options for watching a training loop."""
    add(
        f"{prefix}steps",
        type=_steps,
        default=DEFAULT_STEPS,
        metavar="N",
        help=f"steps of each optimizer to trace for certain, or 'all' (default: {DEFAULT_STEPS})",
    )
    switches = {
        "strict": "fail if there are findings, or if the report is not complete",
        "all-cuts": "warn of every cut between a trained parameter and the loss",
        "verify": "compare custom backwards and recomputations with their forward pass",
        "verbose": "show the notes of a clean run, and which weights are frozen or tied",
    }
    for name, words in switches.items():
        add(prefix + name, action="store_true", help=words)
    add(
        f"{prefix}ignore-cause",
        action="append",
        default=[],
        type=_cause,
        metavar="CAUSE",
        help="leave out the findings and warnings that have this cause; may be repeated",
    )


def _cause(text: str) -> str:
    """Check that the text is the name of a cause, and return it."""
    if text not in list(Cause):
        raise argparse.ArgumentTypeError(f"{text!r} is no cause. Choose from {', '.join(Cause)}")
    return text


def _steps(text: str) -> int | None:
    """Parse a number of steps. Return None for "all"."""
    if text == "all":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 'all' nor a whole number of at least 1"
        )
    return int(text)


def options_of(given: argparse.Namespace, prefix: str = "") -> Options:
    """Collect the Options from parsed arguments, whose names begin with `prefix`."""
    values = {name: getattr(given, prefix + name, None) for name in Options.__dataclass_fields__}
    # The paths are made absolute, since the program may change folder.
    values |= {name: os.path.abspath(path) for name in _PATHS if (path := values[name])}
    return Options(**values)  # type: ignore[arg-type]
