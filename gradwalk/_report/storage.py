"""A report as JSON. Whatever a release has written, every later one must read."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from gradwalk._report.content import Content
from gradwalk._report.finding import Cause, Detail, Finding, Place

SCHEMA_VERSION = 1

_FIELDS = ("name", "status", "ok", "cause", "op", "file", "line", "message", "fix", "verified")
_PLACES = ("place", "library", "root")
_LISTS = ("notes", "way", "aliases", "spellings")


def dump(content: Content) -> str:
    groups = [
        {
            "cause": g.cause,
            "file": g.file,
            "line": g.line,
            "fix": g.fix,
            "findings": [f.name for f in g.findings],
        }
        for g in content.groups
    ]
    document = {
        "schema_version": SCHEMA_VERSION,
        "ok": not groups,
        "noun": content.noun,
        "notes": content.notes,
        "groups": groups,
        "terms": dict(content.terms),
        "failed_terms": [_dump_finding(finding) for finding in content.failed_terms],
        "findings": [_dump_finding(finding) for finding in content.findings],
    }
    return json.dumps(document, indent=1)


def _dump_finding(finding: Finding) -> dict[str, Any]:
    detail = {key: value for key, value in dataclasses.asdict(finding._detail).items() if value}
    return {field: getattr(finding, field) for field in _FIELDS} | {"detail": detail}


def load(text: str | bytes) -> Content:
    remedy = "Pass the string that Report.to_json() returned, or the content of a --json file."
    if not isinstance(text, str | bytes):
        raise TypeError(f"text is of type {type(text).__name__}. {remedy}")
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        version = document["schema_version"]
        if not isinstance(version, int):
            raise ValueError(f"its schema_version, {version!r}, is not an integer")
        if version == SCHEMA_VERSION:
            return Content(
                tuple(map(_load_finding, document["findings"])),
                document["noun"],
                {term: tuple(names) for term, names in document["terms"].items()},
                tuple(map(_load_finding, document["failed_terms"])),
                tuple(document["notes"]),
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"text is not a gradwalk report ({problem}). {remedy}") from None
    raise ValueError(
        f"text has schema_version {version!r}, and this gradwalk reads up to {SCHEMA_VERSION}. "
        "Upgrade gradwalk."
    )


def _load_finding(stored: dict[str, Any]) -> Finding:
    fields = {field: stored[field] for field in _FIELDS}
    fields["cause"] = fields["cause"] and Cause(fields["cause"])
    detail = dict(stored["detail"])
    detail |= {key: Place(**detail[key]) for key in _PLACES if key in detail}
    detail |= {key: tuple(detail[key]) for key in _LISTS if key in detail}
    return Finding(**fields, _detail=Detail(**detail))
