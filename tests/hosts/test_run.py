from pathlib import Path

import pytest

from gradwalk import Report
from tests.hosts.support import free_port, run
from tests.support import LOOPBACK, python

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("cut", [[], ["--cut"]], ids=["healthy", "cut"])
@pytest.mark.parametrize(
    ("name", "needs"),
    [("plain", "torch"), ("with_trainer", "accelerate"), ("with_lightning", "lightning")],
)
def test_training_is_audited_and_bit_for_bit_the_same(tmp_path, name, needs, cut):
    pytest.importorskip(needs)
    program = PROGRAMS / f"{name}.py"
    plain = python(program, *cut, cwd=tmp_path)
    result = run("--strict", "--json", "r.json", "--html", "r.html", program, *cut, cwd=tmp_path)
    assert result.stdout == plain.stdout and plain.stdout.count("0x") >= 5, result.stderr
    report = Report.from_json((tmp_path / "r.json").read_text())
    assert result.returncode == len(cut) and (tmp_path / "r.html").exists(), result.stderr
    assert [(group.cause, group.file) for group in report.groups] == [
        ("detached", str(program))
    ] * len(cut)
    if not cut:
        [line] = [line for line in result.stderr.splitlines() if line not in plain.stderr]
        assert line.startswith("gradwalk: All ") and "5 optimizer steps" in line


def test_findings_change_the_exit_code_only_under_strict():
    assert run(PROGRAMS / "plain.py", "--cut").returncode == 0
    assert run("--strict", "--ignore", "0.*", PROGRAMS / "plain.py", "--cut").returncode == 0


@pytest.mark.parametrize("target", [["package/__main__.py"], ["-m", "package"], ["package"]])
def test_the_program_sees_what_python_would_give_it(script, tmp_path, target):
    code = """
        import sys, __main__
        print(sys.argv, __name__, __file__, __package__, sys.path[0], input())
        print(vars(__main__) is globals(), "torch" in sys.modules)
        sys.exit(7)
    """
    script(code, "package/__main__.py")
    arguments, options = (
        [*target, "--steps", "-m", "x y"],
        {"cwd": tmp_path, "input": "typed", "fresh": True},
    )
    result, plain = run(*arguments, **options), python(*arguments, check=False, **options)
    assert (result.returncode, result.stdout) == (7, plain.stdout)


def test_another_error_is_shown_as_python_shows_it(script):
    program = script("import torch\ndef fail(): raise KeyError('x')\nfail()")
    result, plain = run(program, fresh=True), python(program, check=False, fresh=True)
    assert (result.returncode, result.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize(
    ("last_line", "error", "diagnosis"),
    [
        (
            "torch.autograd.grad(u.sum(), time)",
            "not have been used",
            "time gets no gradient\n\nderived-input",
        ),
        (
            "torch.autograd.grad(net(points.detach()).sum(), [net.bias, points])",
            "not have been used",
            "cut off  points",
        ),
        ("u.argmax().float().backward()", "does not require grad", "non-differentiable"),
        (
            "torch.autograd.grad(u.sum(), data)",
            "does not require grad",
            "data gets no gradient\n\nfrozen",
        ),
    ],
)
def test_the_diagnosis_follows_the_traceback(script, last_line, error, diagnosis):
    code = f"""
        import torch
        net, data = torch.nn.Linear(2, 1), torch.rand(4, 2)
        points = data.clone().requires_grad_()
        u = net(points)
        time = points[:, 1]
        {last_line}
    """
    result = run(script(code))
    traceback, _, rest = result.stderr.partition("gradwalk: ")
    assert result.returncode == 1 and error in traceback and diagnosis in rest
    assert "gradwalk/" not in traceback


def test_two_models_go_by_their_variables_names(script):
    code = """
        import torch
        maker, critic, teacher = (torch.nn.Linear(2, 2) for _ in range(3))
        scale = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([*maker.parameters(), *critic.parameters(), scale])
        critic(maker(teacher(torch.ones(2))).detach()).sum().backward()
        optimizer.step()
    """
    printed = run(script(code)).stderr
    assert "maker.weight, maker.bias" in printed and "cut off  scale" in printed
    assert "3 of 5 parameters" in printed


def test_a_fault_in_gradwalk_leaves_the_program_alone(tmp_path):
    broken = {"CXX": "no-such-compiler", "GRADWALK_CACHE_DIR": str(tmp_path)}
    result = run(PROGRAMS / "plain.py", env=broken)
    assert result.returncode == 0 and result.stdout.count("0x") == 5
    assert result.stderr.count("needs a C++ compiler") == 1 and "All " not in result.stderr
    assert run("--strict", PROGRAMS / "plain.py", env=broken).returncode == 2


@pytest.mark.parametrize(
    "arguments", [[], ["missing.py"], ["--json", "no/such/folder.json", __file__]]
)
def test_what_cannot_run_says_why_in_one_line(arguments):
    result = run(*arguments)
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("find_unused", [[], ["--find"]])
def test_under_torchrun_there_is_one_report(find_unused):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        *torchrun,
        f"--master-port={free_port()}",
        "-m",
        "gradwalk",
        "run",
        PROGRAMS / "with_ddp.py",
    ]
    result = python(*command, *find_unused, env=LOOPBACK, check=False)
    assert result.stderr.count("gradwalk: ") == 1 and "spare.weight, spare.bias" in result.stderr
    assert ("Expected to have finished reduction" in result.stderr) == (not find_unused)
    assert (result.returncode == 0) == bool(find_unused)


def test_a_clean_run_is_one_line_unless_it_is_verbose(loop):
    path = loop("train(cut=False, wrap=lambda net: [net, net.body.requires_grad_(False)][0])")
    [line] = run(path).stderr.splitlines()
    assert line.startswith("gradwalk: All 2 trained parameters get a gradient and move")
    assert "frozen   body" in run("--verbose", path).stderr


def test_a_cause_can_be_ignored(loop):
    path = loop("train()")
    assert run("--strict", "--ignore-cause=unused", path).returncode == 1
    assert run("--strict", "--ignore-cause=detached", path).returncode == 0
    refused = run("--ignore-cause=detach", path)
    assert refused.returncode == 2 and "--ignore-cause" in refused.stderr
