import json
import pickle
from pathlib import Path

import pytest

from gradwalk import Cause, Report

STORED = sorted(Path(__file__).with_name("stored").glob("*.json"))


def test_json_and_pickle_give_back_the_same_report(report):
    for copy in (Report.from_json(report.to_json()), pickle.loads(pickle.dumps(report))):
        assert copy == report and str(copy) == str(report) and copy.groups == report.groups
        assert copy["blocks.0.bias"].cause is Cause.DETACHED
    assert json.loads(report.to_json())["schema_version"] == 1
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
    assert {key: again[key] for key in stored if key != "schema_version"} == {
        key: value for key, value in stored.items() if key != "schema_version"
    }
    assert "detached" in str(report) and "detached" in report.to_html()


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
