import json
import pickle
from pathlib import Path

import pytest
import torch

import gradwalk
from gradwalk import Cause, Report

STORED = sorted(Path(__file__).with_name("stored").glob("*.json"))


def test_json_and_pickle_give_back_the_same_report(report):
    for copy in (Report.from_json(report.to_json()), pickle.loads(pickle.dumps(report))):
        assert copy == report and str(copy) == str(report) and copy.groups == report.groups
        assert copy["blocks.0.bias"].cause is Cause.DETACHED
    assert json.loads(report.to_json())["schema_version"] == 4
    assert b"torch" not in pickle.dumps(report).replace(b"torch.", b"")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows(report, encoding):
    assert Report.from_json(report.to_json().replace("\n", "\r\n").encode(encoding)) == report


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_what_a_release_wrote_opens_whole(path):
    """Never regenerate these files: each stands for the reports that users have kept."""
    stored = json.loads(path.read_text())
    report = Report.from_json(path.read_text())
    again = json.loads(report.to_json())
    assert again["groups"] and len(again["groups"]) == len(stored["groups"])
    # A later format may add keys to a group, as it may to the whole.
    for kind in {"groups", "warnings"} & stored.keys():
        again[kind] = [
            {key: new[key] for key in old}
            for new, old in zip(again[kind], stored[kind], strict=True)
        ]
    assert {key: again[key] for key in stored if key != "schema_version"} == {
        key: value for key, value in stored.items() if key != "schema_version"
    }
    assert "detached" in str(report) and "detached" in report.to_html()


def changed(report, **keys):
    return Report.from_json(json.dumps(json.loads(report.to_json()) | keys))


@pytest.mark.parametrize(
    ("keeps_findings", "note", "complete"),
    [
        (True, "Watched 3 optimizer steps.", True),
        (False, "No backward pass was seen.", False),
        (True, "gradwalk stopped watching after a fault of its own (KeyError).", False),
        (True, "Only 1 of 2 ranks reported.", False),
    ],
)
def test_version_1_said_in_a_note_what_it_had_not_seen(keeps_findings, note, complete):
    stored = json.loads(STORED[0].read_text())
    findings = [finding for finding in stored["findings"] if finding["ok"] and keeps_findings]
    stored |= {"findings": findings, "failed_terms": [], "groups": [], "terms": {}, "notes": [note]}
    stored["ok"] = True  # whatever it had not seen
    report = Report.from_json(json.dumps(stored))
    assert report.complete == report.ok == complete and report.warnings == ()
    assert note in json.loads(report.to_json())["notes"] and note in " ".join(str(report).split())


def test_a_cause_from_a_later_release_opens_as_a_string(report):
    later = Report.from_json(report.to_json().replace('"detached"', '"yet-to-come"'))
    assert later["blocks.0.bias"].cause == "yet-to-come" and not later.ok
    assert "yet-to-come" in str(later) and "yet-to-come" in later.to_html()


@pytest.mark.parametrize("kind", ["groups", "warnings"])
def test_a_group_may_have_several_places_and_no_finding(kind):
    healthy = gradwalk.audit(layer := torch.nn.Linear(1, 1), lambda: layer(torch.ones(1)))
    place = {"file": "a.py", "line": 7, "function": "f", "source": "y = x.exp()"}
    group = {
        "cause": "detached",
        "file": "a.py",
        "line": 9,
        "fix": "Mend it.",
        "message": "It broke.",
    }
    group |= {"step": 2, "places": {"saved": place}, "findings": [], "members": [], "variant": ""}
    group |= {"stage": None, "module": None, "ratio": None}
    report = changed(healthy, **{kind: [group | {"detail": {"reason": "It broke."}}]})
    [found] = getattr(report, kind)
    assert (found.findings, found.step, found.places) == ((), 2, {"saved": gradwalk.Place(**place)})
    assert report.ok == (kind == "warnings") and report.complete
    assert Report.from_json(report.to_json()) == report
    for shown in (str(report), report.to_html()):
        assert all(text in shown for text in ("a.py:7", "y = x.exp()", "It broke.", "Mend it."))


def test_an_incomplete_report_is_never_ok():
    healthy = gradwalk.audit(layer := torch.nn.Linear(1, 1), lambda: layer(torch.ones(1)))
    report = changed(healthy, missing=["No report came from rank 1."])
    assert healthy.ok and not report.ok and not report.complete
    for shown in (str(report), report.to_html()):
        assert "rank 1" in shown and "All 2" not in shown


@pytest.mark.parametrize(
    ("text", "error", "says"),
    [
        ("report.json", ValueError, "not a gradwalk report"),
        ("[]", ValueError, "not a gradwalk report"),
        ('{"schema_version": 1}', ValueError, "lacks 'findings'"),
        ('{"schema_version": "1"}', ValueError, "not an integer"),
        ('{"schema_version": 99}', ValueError, "Upgrade gradwalk"),
        ({}, TypeError, "text is of type dict"),
    ],
)
def test_what_is_no_report(text, error, says):
    with pytest.raises(error, match=says):
        Report.from_json(text)


@pytest.mark.parametrize("keys", [{"ok": False}, {"complete": False}])
def test_a_file_that_says_it_is_not_ok_never_opens_as_ok(keys):
    healthy = gradwalk.audit(layer := torch.nn.Linear(1, 1), lambda: layer(torch.ones(1)))
    with pytest.raises(ValueError, match="not a gradwalk report"):
        changed(healthy, **keys)


def test_a_file_whose_paths_were_blanked_is_refused(report):
    stored = json.loads(report.to_json())
    stored["groups"][0]["detail"]["place"]["file"] = None
    with pytest.raises(ValueError, match="a place has the file None"):
        Report.from_json(json.dumps(stored))
