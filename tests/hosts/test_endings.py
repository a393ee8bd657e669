"""What is said, written and returned, however a program ends or treats its process."""

import signal

import pytest

from gradwalk import Report
from tests.hosts.support import reported, run
from tests.support import failures, python

pytestmark = pytest.mark.slow

BODY = {"body.weight": "detached", "body.bias": "detached"}
ON_A_THREAD = "import threading; threading.Thread(target=lambda: {}).start()"


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("train(cut=False); raise KeyError", 1),
        ("train(cut=False); sys.exit(3)", 3),
        ("train(cut=False); os._exit(3)", 3),
        (ON_A_THREAD.format("[train(cut=False), 1 / 0]"), 2),
    ],
    ids=["raise", "exit", "_exit", "thread"],
)
def test_no_all_clear_for_a_program_that_died(loop, tmp_path, ending, code):
    result, report = reported(tmp_path, "--strict", loop(ending))
    assert result.returncode == code and not report.ok and not report.complete
    assert "the program died; gradwalk has no diagnosis for this error" in result.stderr
    assert "All " not in result.stderr + str(report)


@pytest.mark.parametrize(
    "code",
    [
        "sys.stderr.close(); train()",
        "sys.stderr = None; train()",
        "train(steps=1); os._exit(0)",
        "import gc; train(wrap=lambda model: [gc.freeze(), model][1])",
        ON_A_THREAD.format("train()"),
    ],
    ids=["closed-stderr", "no-stderr", "_exit", "gc-freeze", "thread"],
)
def test_the_report_survives(loop, tmp_path, code):
    result, report = reported(tmp_path, loop(code))
    assert result.returncode == 0 and failures(report) == BODY and "detached" in result.stderr


def test_a_file_that_cannot_be_written_fails_the_run_but_not_the_other(loop, tmp_path):
    program = loop("os.mkdir('r.json'); train(cut=False)")
    result = run("--json=r.json", "--html=r.html", program, cwd=tmp_path)
    assert result.returncode == 2 and "r.json" in result.stderr and (tmp_path / "r.html").exists()


def test_a_program_that_never_trains_is_not_passed(script, tmp_path):
    result, report = reported(tmp_path, "--strict", script("import torch"))
    assert result.returncode == 2 and not report.complete and "Nothing was audited" in result.stderr


def test_a_warning_fails_only_on_request(script):
    program = script("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model])
        model(torch.ones(2)).backward()
        optimizer.step()
    """)
    result = run("--strict", program)
    assert result.returncode == 0 and "1 warning" in result.stderr
    assert run("--fail-on-warnings", program).returncode == 1


def test_a_model_that_is_not_counted_is_named(script):
    program = script("""
        import torch
        encoder, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(head.parameters())
        head(encoder(torch.ones(2))).backward()
        optimizer.step()
    """)
    assert "Not counted: encoder" in run("--verbose", program).stderr


def test_steps_all_finds_a_late_cut(script, tmp_path):
    program = script("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(200):
            optimizer.zero_grad()
            h = model[0](torch.ones(2))
            model[1](h if step < 50 else h.detach()).backward()
            optimizer.step()
    """)
    _, report = reported(tmp_path, "--steps=all", program)
    assert [(group.cause, group.step) for group in report.groups] == [("detached", 51)]


def test_a_local_module_named_like_one_of_ours(script):
    script("print('mine')", "argparse.py")
    script("print('mine too')", "random.py")
    assert run(script("import argparse, random"), fresh=True).stdout == "mine\nmine too\n"


@pytest.mark.parametrize("has_handler", [False, True])
def test_sigterm_reports_and_then_ends_as_the_program_would(loop, tmp_path, has_handler):
    path = loop(f"""
        import signal
        def save(number, frame):
            print("saved", signal.getsignal(number) is save)
            sys.exit(7)
        if {has_handler}:
            assert signal.signal(signal.SIGTERM, save) is signal.SIG_DFL
        train(steps=2)
        os.kill(os.getpid(), signal.SIGTERM)
        print("went on")
    """)
    plain, (result, report) = python(path, check=False), reported(tmp_path, path)
    assert (result.returncode, result.stdout) == (plain.returncode, plain.stdout)
    assert plain.returncode == (7 if has_handler else -signal.SIGTERM)
    assert [group.cause for group in report.groups] == ["detached"] and not report.complete
    assert "detached" in result.stderr


def test_a_file_that_is_written_during_the_run_is_incomplete(loop, tmp_path):
    path = loop("""
        train(cut=False, steps=20)
        print(open("report.json").read())
    """)
    result, report = reported(tmp_path, "--steps=all", path)
    assert report.ok and not Report.from_json(result.stdout).complete


def test_a_finding_that_later_steps_refute_is_withdrawn(script, tmp_path):
    path = script("""
        import torch
        experts = torch.nn.ModuleList(torch.nn.Linear(2, 1) for _ in range(2))
        optimizer = torch.optim.SGD(experts.parameters(), lr=0.1)
        for step in range(30):
            optimizer.zero_grad()
            experts[step == 20](torch.ones(2)).sum().backward()
            optimizer.step()
    """)
    result, report = reported(tmp_path, "--strict", path)
    early, _, late = result.stderr.partition("withdraws")
    assert "so far" in early and "get a gradient and move" in late
    assert report.ok and result.returncode == 0


def test_a_cut_that_ends_again_is_withdrawn(script, tmp_path):
    path = script("""
        import time, torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(80):
            time.sleep(12 * (step == 30))  # a report in the middle of a run is due every 10 s
            optimizer.zero_grad()
            h = model[0](torch.ones(2))
            model[1](h.detach() if 10 < step < 40 else h).sum().backward()
            optimizer.step()
    """)
    result, report = reported(tmp_path, "--steps=all", path)
    early, _, late = result.stderr.partition("withdraws")
    assert "steps so far" in early and "detached" in early and "get a gradient and move" in late
    assert report.ok
