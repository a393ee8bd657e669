"""Define the plain data that a report is made of."""

import dataclasses
import enum
import functools
import os
import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

from gradwalk._debug.report.names import printable, printable_lines

Status: TypeAlias = Literal["reachable", "unreachable", "unknown"]


class Rule(str, enum.Enum):
    """The variants of a verdict that some decision depends on.

    Any other variant is a plain string, which only keeps groups apart.
    """

    ASSIGNED = "assigned"
    CLONE_INPUT = "clone-input"
    CLONE_RESULT = "clone-result"
    FUNCTIONAL_CALL = "functional-call"
    NOT_HELD = "not-held"
    OPAQUE_NODE = "opaque-node"  # a custom Function or compiled region was seen to hand on zeros
    NOTHING_TO_TRAIN = "nothing-to-train"  # an optimizer steps, with all its weights frozen
    OLD_CAST = "old-cast"
    RAISED_IN_FORWARD = "raised-in-forward"
    SATURATED = "saturated"
    TIMES_ZERO = "times-zero"
    ORPHANED = "orphaned"
    OUTDATED_OPTIMIZER = "outdated-optimizer"  # its findings share a group whatever their causes

    def __str__(self) -> str:
        return self.value


class Cause(str, enum.Enum):
    """Why a gradient does not arrive, or what else is wrong. Each member equals its string."""

    FROZEN = "frozen"
    ENABLED_LATE = "enabled-late"
    DERIVED_INPUT = "derived-input"
    DETACHED = "detached"
    REWRAPPED = "rewrapped"
    NO_GRAD = "no-grad"
    NON_DIFFERENTIABLE = "non-differentiable"
    LEFT_TORCH = "left-torch"
    NO_CREATE_GRAPH = "no-create-graph"
    REENTRANT_CHECKPOINT = "reentrant-checkpoint"
    REPLACED = "replaced"
    DEAD_END = "dead-end"
    UNUSED = "unused"
    ZERO_GRADIENT = "zero-gradient"
    NON_LEAF = "non-leaf"
    NOT_IN_OPTIMIZER = "not-in-optimizer"
    LEFT_OUT = "left-out"
    UNDETERMINED = "undetermined"
    MODIFIED_IN_PLACE = "modified-in-place"
    FREED_GRAPH = "freed-graph"
    NON_FINITE = "non-finite"
    KEPT_GRAPH = "kept-graph"
    NO_UPDATE = "no-update"
    RANKS_DIVERGED = "ranks-diverged"
    STALE_GRADIENT = "stale-gradient"
    AUTOGRAD_ERROR = "autograd-error"
    RECOMPUTED_DIFFERENTLY = "recomputed-differently"
    WRONG_GRADIENT = "wrong-gradient"
    SQUASHED_TWICE = "squashed-twice"
    EXPLODING_GRADIENT = "exploding-gradient"
    NEGATIVE_RATE = "negative-rate"
    LEFT_IN_EVAL = "left-in-eval"
    WRONG_CLIPPING = "wrong-clipping"
    LOST_TIE = "lost-tie"
    DIFFERS = "differs"

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class Place:
    """A line of code. It includes its text, so a report can be read without the source files."""

    file: str
    line: int
    function: str = ""
    source: str = ""

    def __str__(self) -> str:
        return f"{printable(_shortened(self.file, _working_folder()))}:{self.line}"

    @property
    def heading(self) -> str:
        """The file and the line, with the function if that is known."""
        return f"{self} in {self.function}" if self.function else str(self)

    @property
    def listing(self) -> str:
        """The line's number and text, or "" if the text is unknown."""
        return f"{self.line:>6} | {self.source}" if self.source else ""


def _working_folder() -> str:
    """Return the current directory, or "" if it no longer exists."""
    try:
        return os.getcwd()
    except FileNotFoundError:  # the program has deleted it
        return ""


@functools.lru_cache(maxsize=256)
def _shortened(file: str, folder: str) -> str:
    """Return an installed file's path from its package on, and any other relative to `folder`."""
    installed: str = re.split(r"(?:site|dist)-packages[/\\]", file)[-1]
    return installed.removeprefix(os.path.join(folder, ""))


@dataclasses.dataclass(frozen=True)
class Detail:
    """What the renderers need beyond a finding's public fields."""

    reason: str = ""  # names no tensor, so that it can serve for a whole group
    notes: tuple[str, ...] = ()
    place: Place | None = None
    library: Place | None = None  # the frame inside a library that `place` called
    root: Place | None = None  # a line that findings at several places have in common
    way: tuple[str, ...] = ()  # the ops from the cut onwards
    aliases: tuple[str, ...] = ()  # a tied parameter's other names
    spellings: tuple[str, ...] = ()  # its names with the parts that wrappers add
    values: int = 0  # how many elements the tensor, or all of a group's tensors, have
    ignored: bool = False
    untrained: bool = False  # no optimizer holds it, so that it needs no gradient
    raises: bool = False  # backward raises, or would if it were run
    so_far: bool = False  # later steps may refute the finding
    stopped: bool = False  # it learnt at first, and was frozen or no longer used later


@dataclasses.dataclass(frozen=True)
class Finding:
    """The verdict on one tensor.

    `status` says what `.backward()` would do. `file` and `line` are the innermost frame in the
    user's own code. `verified` is true if the engine was run, and agreed.
    """

    name: str
    status: Status
    ok: bool
    cause: Cause | str | None  # a plain string only if a later release wrote it
    op: str | None
    file: str | None
    line: int | None
    message: str
    fix: str | None
    verified: bool
    _detail: Detail = dataclasses.field(default=Detail(), repr=False)

    def __str__(self) -> str:
        # Escape the name first, since a line break in it is not one of the message's own.
        message = self.message.replace(self.name, printable(self.name))
        return printable_lines(f"{message}\nfix: {self.fix}" if self.fix else message)


@dataclasses.dataclass(frozen=True)
class Group:
    """One root cause, with the failed findings that it explains; a warning has none.

    `file` and `line` are the line to edit, and `places` has other lines that take part, by role.
    `step` is the optimizer step at which it was first seen, counted from 1, or None.

    In a comparison, `stage` is where in that step the runs part. `module` is where the difference
    begins, and `ratio` turns the reference's gradients into the candidate's; either may be None.
    """

    cause: Cause | str
    file: str | None
    line: int | None
    fix: str | None
    findings: tuple[Finding, ...] = dataclasses.field(repr=False)
    _detail: Detail = dataclasses.field(default=Detail(), repr=False)
    message: str = dataclasses.field(default="", repr=False)
    step: int | None = dataclasses.field(default=None, repr=False)
    places: Mapping[str, Place] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    _variant: str = dataclasses.field(default="", repr=False)
    stage: str | None = dataclasses.field(default=None, repr=False)
    module: str | None = dataclasses.field(default=None, repr=False)
    ratio: float | None = dataclasses.field(default=None, repr=False)


def names_of(finding: Finding) -> tuple[str, ...]:
    """Return every name under which a finding can be looked up."""
    return (finding.name, *finding._detail.aliases, *finding._detail.spellings)


def with_note(finding: Finding, note: str) -> Finding:
    """Return a copy of the finding with a note added to its message and its detail."""
    detail = dataclasses.replace(finding._detail, notes=(*finding._detail.notes, note))
    return dataclasses.replace(finding, message=f"{finding.message}\n{note}", _detail=detail)


def ignored(finding: Finding) -> Finding:
    """Return a copy of the finding that is marked as ignored, and so counts as ok."""
    detail = dataclasses.replace(finding._detail, ignored=True)
    return dataclasses.replace(finding, ok=True, _detail=detail)


def renamed(finding: Finding, name: str) -> Finding:
    """Return a copy of the finding with another name, also at the start of its message."""
    message = name + finding.message.removeprefix(finding.name)
    return dataclasses.replace(finding, name=name, message=message)


def message_lines(opening: str, detail: Detail, module: str | None = None) -> list[str]:
    """Return the lines of a message: the opening, the places with their source, and the notes.

    `module` is the class name of the module that was running at the place.
    """
    lines = [opening]
    if detail.place:
        running = f", while {module} ran" if module else ""
        lines += [f"  at {detail.place.heading}{running}", detail.place.listing]
    if detail.library:
        lines += [f"  inside {detail.library.heading}", detail.library.listing]
    return list(filter(None, (*lines, *detail.notes)))
