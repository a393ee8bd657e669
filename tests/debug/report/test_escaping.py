"""Control characters from outside reach no rendering, and the data keeps them."""

import dataclasses
import html
import json

import pytest
import torch
from torch import nn

import gradwalk
from gradwalk._hosts.output import ErrorStream

#: A colour, a window title, the one-byte CSI, a carriage return, a backspace and a bidi override.
CODES = "\x1b[31m\x1b]0;x\x07\x9b2J\r\x08\u202e"
SHOWN = r"\x1b[31m\x1b]0;x\x07\x9b2J"

SOURCE = """
def losses(model, x, codes):
    h = model["body" + codes](x).relu()  # {codes}
    h = model["head"](h.detach())  # {codes}
    return {{"main" + codes: h.square().sum(), "count" + codes: (h > 0).sum()}}
"""


@pytest.fixture(scope="module")
def tainted(tmp_path_factory):
    """The codes are in a module's name, two terms, a pattern, a file's name and its lines."""
    file = tmp_path_factory.mktemp("escaping") / f"model{CODES}.py"
    file.write_text(SOURCE.format(codes=CODES.replace("\r", "")), encoding="utf-8")
    scope = {}
    exec(compile(file.read_text(encoding="utf-8"), str(file), "exec"), scope)
    names = (f"body{CODES}", "head", f"spare{CODES}\nfix: forged")
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    model[f"last{CODES}"] = last = nn.Linear(2, 2)

    def losses():
        found = scope["losses"](model, torch.ones(2), CODES)
        return found | {"last": last(torch.ones(2)).sum()}

    return gradwalk.audit(model, losses, terms=True, memory=True, ignore=CODES)


RENDERINGS = {
    "report": lambda report: [report],
    "stored report": lambda report: [gradwalk.Report.from_json(report.to_json())],
    "findings": lambda report: report.findings,
    "groups": lambda report: report.groups,
    "places": lambda report: [g._detail.place for g in report.groups if g.file],
    "memory": lambda report: [report.memory],
}


def controls(text):
    return {character for character in text if not character.isprintable()} - {"\n"}


@pytest.mark.parametrize("show", [str, repr, format])
@pytest.mark.parametrize("kind", RENDERINGS)
def test_text_shows_the_codes_and_does_not_hold_them(tainted, kind, show):
    text = "\n".join(map(show, RENDERINGS[kind](tainted)))
    assert SHOWN in text and not controls(text)


@pytest.mark.parametrize("method", ["to_html", "_repr_html_"])
def test_nor_does_the_html(tainted, method):
    page = getattr(tainted, method)()
    assert SHOWN in page and not controls(html.unescape(html.unescape(page)))


def test_a_finding_keeps_its_own_lines_and_a_name_adds_none(tainted):
    cut, spare = tainted[f"body{CODES}.weight"], tainted[f"spare{CODES}\nfix: forged.weight"]
    assert len(str(cut).splitlines()) == cut.message.count("\n") + 2 > 3
    assert "\nfix: forged" not in str(spare)
    assert not controls(str(dataclasses.replace(cut, fix=CODES)))


def test_the_columns_of_terms_still_line_up(tainted):
    lines = str(tainted).splitlines()
    heading = next(line for line in lines if line.startswith("trained by"))
    row = next(line for line in lines if line.startswith("last"))
    assert row.index("yes") == heading.rindex("last")


def test_the_data_and_the_json_keep_the_names(tainted):
    document = json.loads(tainted.to_json())
    assert document["findings"][0]["name"] == tainted.findings[0].name == f"body{CODES}.weight"
    assert f"main{CODES}" in document["terms"]


def test_the_one_line_of_a_command_is_escaped(capfd):
    ErrorStream().say(f"{CODES} gets a gradient")
    said = capfd.readouterr().err
    assert SHOWN in said and not controls(said)
