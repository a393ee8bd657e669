"""Large reports stay small and right. benchmarks/reports.py has their times."""

from benchmarks import reports


def test_many_loss_terms_get_a_row_each():
    report = reports.loss_terms(400)()
    [group] = report.groups
    assert group.cause == "detached" and len(group.findings) == 600
    assert report.terms["term2"] == ["2.weight", "2.bias"] and report.terms["term3"] == []
    assert len(report.to_html()) < 300_000 and max(map(len, str(report).splitlines())) <= 100


def test_each_of_many_cuts_in_one_long_function_has_its_own_line():
    for question, cause in ((reports.item_cuts, "left-torch"), (reports.causes, "detached")):
        report = question(400)()
        assert {finding.cause for finding in report} == {cause}
        assert [report[f"{i}.weight"].line for i in range(400)] == list(range(3, 403))


def test_deep_modules_fold_into_the_outermost():
    assert "cut off  inner   (600 tensors" in str(reports.deep_modules(300)())
