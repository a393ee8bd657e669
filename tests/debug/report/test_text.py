import pytest

from gradwalk._debug.report.names import Folder

MODEL = [
    f"h.{i}.{part}.{kind}" for i in range(12) for part in ("attn", "mlp", "norm") for kind in "wb"
]


@pytest.mark.parametrize(
    ("wanted", "folded"),
    [
        (lambda i, part, kind: i < 6, ["h.{0..5}"]),
        (lambda i, part, kind: part == "mlp" and i != 4, ["h.{0..3,5..11}.mlp"]),
        (lambda i, part, kind: part != "mlp" and i % 2, ["h.{1,3,…,11}.{attn,norm}"]),
        (lambda i, part, kind: i == 0 or (part, kind) == ("mlp", "b"), ["h.0", "h.{1..11}.mlp.b"]),
        (lambda i, part, kind: (i, part) == (3, "mlp"), ["h.3.mlp.w", "h.3.mlp.b"]),
    ],
)
def test_folding(wanted, folded):
    names = [name for name in MODEL if wanted(int(name.split(".")[1]), *name.split(".")[2:])]
    assert Folder(MODEL).fold(names) == folded


def test_the_text_has_result_place_reason_and_fix(report):
    text = str(report)
    assert text.startswith(
        "8 of 16 parameters get no gradient and 1 of 2 loss terms trains nothing"
    )
    for part in ("conftest.py:", "| h = block(h.detach()", "blocks.{0..2}", "Remove .detach()"):
        assert part in text


def test_names_cannot_steer_the_terminal(report):
    assert "\x1b" not in str(report) and r"[bold]\x1b[31m" in str(report)
