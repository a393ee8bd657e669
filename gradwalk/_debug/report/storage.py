"""Write and read a report as JSON. Every release must read what any earlier one has written."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from gradwalk._debug.report.comparison import Comparison
from gradwalk._debug.report.content import NOTHING_AUDITED, Content
from gradwalk._debug.report.finding import Cause, Detail, Finding, Group, Place
from gradwalk._debug.report.grouping import Member, by_root_cause
from gradwalk._debug.report.history import History
from gradwalk._debug.report.memory import Curve, Memory, MemoryPlan

SCHEMA_VERSION = 4

Document: TypeAlias = dict[str, Any]

_FINDING_FIELDS = (
    "name",
    "status",
    "ok",
    "cause",
    "op",
    "file",
    "line",
    "message",
    "fix",
    "verified",
)
_GROUP_FIELDS = ("cause", "file", "line", "fix", "message", "step", "stage", "module", "ratio")
_DETAIL_PLACES = ("place", "library", "root")
_DETAIL_LISTS = ("notes", "way", "aliases", "spellings")


def dump(content: Content) -> str:
    """Return a report's content as JSON text."""
    return json.dumps(to_document(content), indent=1)


def to_document(content: Content) -> Document:
    """Return a report's content as a dict that `json` can write, in the current schema."""
    positions = _positions(content.all_findings)
    return {
        "schema_version": SCHEMA_VERSION,
        "ok": content.ok,
        "complete": not content.missing,
        "missing": content.missing,
        "noun": content.noun,
        "scope": content.scope,
        "have_moved": content.have_moved,
        "notes": content.all_notes,
        "groups": [_dump_group(group, positions) for group in content.groups],
        "warnings": [_dump_group(group, positions) for group in content.warnings],
        "memory": _dump_memory(content.memory) if content.memory else None,
        "comparison": _dump_comparison(content.comparison) if content.comparison else None,
        "history": _dump_history(content.history) if content.history else None,
        "terms": dict(content.terms),
        "failed_terms": [_dump_finding(finding) for finding in content.failed_terms],
        "findings": [_dump_finding(finding) for finding in content.findings],
    }


def _positions(findings: tuple[Finding, ...]) -> dict[int, int]:
    """Return the position of each finding, by its id.

    A group lists its members by position as well as by name, since a loss term may have the name of
    a parameter.
    """
    return {id(finding): number for number, finding in enumerate(findings)}


def _dump_memory(memory: Memory | MemoryPlan) -> Document:
    """Return the fields as a dict, with no underscore before the names of private ones."""
    return {
        key.lstrip("_"): _dump_memory(value) if isinstance(value, MemoryPlan) else value
        for key, value in vars(memory).items()
    }


def _dump_number(value: float) -> float | str | None:
    """Return a float in a form that JSON allows: None for NaN, and a string for an infinity."""
    if math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


def _dump_history(history: History) -> Document:
    return {
        "steps": history.steps,
        "loss": list(map(_dump_number, history.loss)),
        "gradient_norm": list(map(_dump_number, history.gradient_norm)),
        "gradient_norms": {
            name: list(map(_dump_number, own)) for name, own in history.gradient_norms.items()
        },
    }


def _dump_comparison(comparison: Comparison) -> Document:
    return {
        "summary": comparison.summary,
        "largest": {
            stage: list(map(_dump_number, both)) for stage, both in comparison.largest.items()
        },
        "errors": {
            stage: {module: _dump_number(error) for module, error in own.items()}
            for stage, own in comparison.errors.items()
        },
    }


def _dump_detail(detail: Detail) -> Document:
    """Return the fields of a Detail as a dict, without those that are empty."""
    return {
        key: vars(value) if isinstance(value, Place) else value
        for key, value in vars(detail).items()
        if value
    }


def _dump_finding(finding: Finding) -> Document:
    fields = {field: getattr(finding, field) for field in _FINDING_FIELDS}
    return fields | {"detail": _dump_detail(finding._detail)}


def _dump_group(group: Group, positions: dict[int, int]) -> Document:
    """Return a group as a dict. `positions` comes from `_positions`."""
    return {field: getattr(group, field) for field in _GROUP_FIELDS} | {
        "places": {role: dataclasses.asdict(place) for role, place in group.places.items()},
        "findings": [finding.name for finding in group.findings],
        "members": [positions[id(finding)] for finding in group.findings],
        "variant": group._variant,
        "detail": _dump_detail(group._detail),
    }


def load(text: str | bytes) -> Content:
    """Read JSON of this or an earlier schema. Raise a ValueError if it is no report, or too new."""
    remedy = "Pass the string that Report.to_json() returned, or the content of a --json file."
    if not isinstance(text, str | bytes):
        raise TypeError(f"text is of type {type(text).__name__}. {remedy}")
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        version = document["schema_version"]
        if not isinstance(version, int):
            raise ValueError(f"its schema_version, {version!r}, is not an integer")
        if 1 <= version <= SCHEMA_VERSION:
            for older in range(version, SCHEMA_VERSION):
                document = _MIGRATIONS[older](document)
            return from_document(document)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"text is not a gradwalk report ({problem}). {remedy}") from None
    raise ValueError(
        f"text has schema_version {version!r}, and this gradwalk reads up to {SCHEMA_VERSION}. "
        "Upgrade gradwalk."
    )


def from_document(document: Document) -> Content:
    """Build a report's content from a document in the current schema."""
    findings = tuple(map(_load_finding, document["findings"]))
    failed_terms = tuple(map(_load_finding, document["failed_terms"]))
    members = findings + failed_terms
    first_note = 1 if document["scope"] else 0  # the scope is also stored as the first note
    content = Content(
        findings=findings,
        noun=document["noun"],
        groups=tuple(_load_group(group, members) for group in document["groups"]),
        warnings=tuple(_load_group(group, members) for group in document["warnings"]),
        terms={term: tuple(names) for term, names in document["terms"].items()},
        failed_terms=failed_terms,
        scope=document["scope"],
        have_moved=document["have_moved"],
        notes=tuple(document["notes"][first_note:]),
        missing=tuple(document["missing"]),
        memory=_load_memory(document["memory"]) if document["memory"] else None,
        history=_load_history(document["history"]) if document["history"] else None,
        comparison=_load_comparison(document["comparison"]) if document["comparison"] else None,
    )
    if content.ok and not (document["ok"] and document.get("complete", True)):
        raise ValueError("it says that it is not ok, and has no failure and nothing missing")
    return content


def _load_memory(stored: Document) -> Memory:
    """Build a Memory, with its plan if it has one."""

    def fields(kind: type[Memory | MemoryPlan], stored: Document) -> Document:
        found = {name: stored[name.lstrip("_")] for name in kind.__dataclass_fields__}
        return found | {
            "notes": tuple(found["notes"]),
            "_curve": Curve(*map(tuple, found["_curve"])),
        }

    plan = MemoryPlan(**fields(MemoryPlan, stored["plan"])) if stored["plan"] else None
    return dataclasses.replace(Memory(**fields(Memory, stored)), plan=plan)


def _load_number(stored: float | str | None) -> float:
    """Return the float that `_dump_number` stored."""
    return math.nan if stored is None else float(stored)


def _load_history(stored: Document) -> History:
    """Build a History. Raise a ValueError if its lists are empty, or differ in length."""
    steps = list(map(int, stored["steps"]))

    def points(values: list[Any]) -> list[float]:
        if not steps or len(values) != len(steps):
            raise ValueError("the lists of its history differ in length")
        return list(map(_load_number, values))

    norms = {name: points(values) for name, values in stored["gradient_norms"].items()}
    return History(steps, points(stored["loss"]), points(stored["gradient_norm"]), norms)


def _load_comparison(stored: Document) -> Comparison:
    largest = stored["largest"].items()
    return Comparison(
        str(stored["summary"]),
        {
            stage: (_load_number(error), _load_number(allowed))
            for stage, (error, allowed) in largest
        },
        {
            stage: {module: _load_number(error) for module, error in own.items()}
            for stage, own in stored["errors"].items()
        },
    )


def _load_cause(name: str | None) -> Cause | str | None:
    """Return the Cause with this name, or the name itself if only a later release knows it."""
    try:
        return Cause(name)
    except ValueError:
        return name


def _load_place(stored: Document) -> Place:
    """Build a Place. Raise a ValueError if a field has the wrong type."""
    place = Place(**stored)
    if tuple(map(type, dataclasses.astuple(place))) != (str, int, str, str):
        raise ValueError(f"a place has the file {place.file!r} and the line {place.line!r}")
    return place


def _load_detail(stored: Document) -> Detail:
    """Build a Detail, skipping unknown fields. Raise a ValueError if one has the wrong type."""
    detail = {key: value for key, value in stored.items() if key in Detail.__dataclass_fields__}
    detail |= {key: _load_place(detail[key]) for key in _DETAIL_PLACES if key in detail}
    detail |= {key: tuple(detail[key]) for key in _DETAIL_LISTS if key in detail}
    for key, value in detail.items():
        if key not in _DETAIL_PLACES and type(value) is not type(getattr(Detail, key)):
            raise ValueError(f"the {key} of a finding is of type {type(value).__name__}")
    return Detail(**detail)


def _load_finding(stored: Document) -> Finding:
    fields = {field: stored[field] for field in _FINDING_FIELDS}
    fields["cause"] = _load_cause(fields["cause"])
    return Finding(**fields, _detail=_load_detail(stored["detail"]))


def _load_group(stored: Document, members: tuple[Finding, ...]) -> Group:
    """Build a group. The positions that it stores are indices into `members`."""
    fields = {field: stored[field] for field in _GROUP_FIELDS}
    fields["cause"] = _load_cause(fields["cause"])
    return Group(
        **fields,
        places={role: _load_place(place) for role, place in stored["places"].items()},
        findings=tuple(members[number] for number in stored["members"]),
        _detail=_load_detail(stored["detail"]),
        _variant=stored["variant"],
    )


def _from_version_1(document: Document) -> Document:
    """Migrate a document to version 2.

    Version 1 grouped findings by their fix, and told only in a note of what it had not seen.
    """
    findings = tuple(map(_load_finding, (*document["findings"], *document["failed_terms"])))
    variants: dict[str | None, int] = {}
    groups = by_root_cause(
        Member(finding, str(variants.setdefault(finding.fix, len(variants))))
        for finding in findings
        if not finding.ok
    )
    signs = ("gradwalk stopped watching after a fault", "ranks reported.")
    missing = [note for note in document["notes"] if any(sign in note for sign in signs)]
    if not missing and not findings:
        missing = [NOTHING_AUDITED]
    positions = _positions(findings)
    return document | {
        "missing": missing,
        "scope": "",
        "groups": [_dump_group(group, positions) for group in groups],
        "warnings": [],
        "memory": None,
    }


def _from_version_2(document: Document) -> Document:
    """Migrate a document to version 3.

    In version 2, only a group's cause or variant told whether backward raises.
    """
    members = [*document["findings"], *document["failed_terms"]]
    for group in document["groups"]:
        is_sure = group["cause"] in (Cause.MODIFIED_IN_PLACE, Cause.FREED_GRAPH)
        if is_sure or group["variant"].startswith("raises "):
            for each in (group, *(members[number] for number in group["members"])):
                each["detail"]["raises"] = True
    if document["memory"]:
        document["memory"] |= {"peak": None, "peak_line": None, "plan": None, "curve": []}
    return document | {"have_moved": False}


def _from_version_3(document: Document) -> Document:
    """Migrate a document to version 4. Version 3 had neither histories nor comparisons."""
    for group in (*document["groups"], *document["warnings"]):
        group |= {"stage": None, "module": None, "ratio": None}
    return document | {"comparison": None, "history": None}


#: By version, the function that migrates a document from it to the next.
_MIGRATIONS: dict[int, Callable[[Document], Document]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
}
