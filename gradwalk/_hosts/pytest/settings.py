"""How a test is watched: by pytest's command line, and then by its `gradwalk` markers."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

import pytest

from gradwalk._hosts import flags
from gradwalk._hosts.options import SWITCHES, Options
from gradwalk._report.errors import CannotRun
from gradwalk._session.defaults import DEFAULT_STEPS

_USAGE = 'Pass enabled=False, ignore="pooler.*", steps=10, strict=True or fail_on_warnings=True.'


def of_command_line(config: pytest.Config) -> Options:
    given = config.option
    try:
        is_default = given.gradwalk_steps is None
        steps = DEFAULT_STEPS if is_default else flags.steps(given.gradwalk_steps)
    except argparse.ArgumentTypeError as error:
        raise pytest.UsageError(f"--gradwalk-steps: {error}.") from None
    more = {name: getattr(given, f"gradwalk_{name}") for name in (*SWITCHES, "ignore_cause")}
    return Options(steps, given.gradwalk_ignore, None, None, **more)


def of_test(item: pytest.Item, common: Options) -> Options | None:
    """None if it has opted out. The nearest marker wins, except that patterns add up."""
    chosen: dict[str, Any] = {}
    ignore = list(common.ignore)
    for marker in item.iter_markers("gradwalk"):
        if marker.args:
            raise CannotRun(f"it takes only keyword arguments. {_USAGE}")
        for name, value in marker.kwargs.items():
            if name == "ignore":
                ignore += _patterns(value)
            else:
                chosen.setdefault(name, _checked(name, value))
    is_enabled = chosen.pop("enabled", True)
    return dataclasses.replace(common, ignore=ignore, **chosen) if is_enabled else None


def _patterns(value: object) -> list[str]:
    patterns = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise CannotRun(f'ignore is {value!r}. Pass name patterns, as in ignore=["pooler.*"].')
    return list(map(str, patterns))


def _checked(name: str, value: object) -> object:
    if name in ("enabled", *SWITCHES):
        if not isinstance(value, bool):
            raise CannotRun(f"{name} is {value!r}. Pass True or False.")
        return value
    if name != "steps":
        raise CannotRun(f"it has no argument {name!r}. {_USAGE}")
    if value is None or value == "all":
        return None
    if type(value) is not int or value < 1:
        raise CannotRun(f'steps is {value!r}. Pass an int of at least 1, or "all".')
    return value
