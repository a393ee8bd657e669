"""`gradwalk run` while the program runs: --fail-fast, --tensorboard, and the history of ranks."""

import importlib.util

import pytest
import torch

from gradwalk._hosts.cli import main
from tests.hosts.support import free_port, reported, run
from tests.support import LOOPBACK, python

pytestmark = pytest.mark.slow

FOR_EVER = 10**9


@pytest.mark.parametrize(
    "program",
    [
        f"train(steps={FOR_EVER})",
        f"import threading; threading.Thread(target=train, kwargs=dict(steps={FOR_EVER})).start()",
        f"""
        def work(rank):
            join_group(rank)
            train(cut=rank == 1, wrap=ddp, steps={FOR_EVER})
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """,
        f"""
        context = torch.multiprocessing.get_context("fork")
        jobs = [context.Process(target=train, args=(cut,), kwargs=dict(steps={FOR_EVER})) for cut in (0, 1)]
        [job.start() for job in jobs], [job.join() for job in jobs]
        """,
    ],
    ids=["one process", "a thread", "ranks", "jobs"],
)
def test_fail_fast_ends_every_process_and_reports_first(loop, tmp_path, program):
    done, report = reported(tmp_path, "--fail-fast", loop(program), timeout=60)
    assert done.returncode == 1 and [group.cause for group in report.groups] == ["detached"], (
        done.stderr
    )
    assert "--fail-fast has ended" in str(report) and done.stderr.count("Remove .detach()") == 1


def test_fail_fast_inside_torchrun(loop, tmp_path):
    script = loop(f"""
        torch.distributed.init_process_group("gloo")
        train(cut=os.environ["RANK"] == "1", wrap=ddp, steps={FOR_EVER})
    """)
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    command = ("-m", "gradwalk", "run", "--fail-fast", "--json", "report.json", script)
    done = python(*launcher, *command, cwd=tmp_path, env=LOOPBACK, check=False, timeout=120)
    assert done.returncode == 1 and '"detached"' in (tmp_path / "report.json").read_text(), (
        done.stderr
    )


def test_fail_fast_leaves_a_healthy_program_alone(loop):
    done = run("--fail-fast", loop("train(cut=False, steps=50); print('done')"))
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def test_tensorboard_gets_each_step_and_each_finding(loop, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    done, report = reported(tmp_path, "--tensorboard", "board", loop("train(steps=12)"))
    read = events.EventAccumulator(str(tmp_path / "board")).Reload()
    assert done.returncode == 0 and read.Tags()["tensors"] == ["gradwalk/detached/text_summary"]
    assert set(read.Tags()["scalars"]) == {
        "loss",
        "gradient_norm",
        "gradient_norm/body",
        "gradient_norm/head",
    }
    assert [event.step for event in read.Scalars("loss")] == list(range(1, 13))
    written = [event.value for event in read.Scalars("gradient_norm/head")]
    assert written == pytest.approx(report.history.gradient_norms["head"])


def test_tensorboard_gets_the_finding_that_ends_a_run(loop, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = "--fail-fast", "--tensorboard", "board"
    done, _ = reported(tmp_path, *options, loop(f"train(steps={FOR_EVER})"), timeout=60)
    read = events.EventAccumulator(str(tmp_path / "board")).Reload()
    assert done.returncode == 1 and len(read.Tensors("gradwalk/detached/text_summary")) == 1


def test_fail_fast_spares_a_run_whose_cut_soon_passes(script, tmp_path):
    program = script("""
        import torch
        body, head = model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 41):
            optimizer.zero_grad()
            h = body(torch.randn(8, 4))
            head(h.detach() if 15 <= step <= 20 else h).square().mean().backward()
            optimizer.step()
    """)
    done, report = reported(tmp_path, "--fail-fast", program)
    assert done.returncode == 0 and report.ok, done.stderr


def test_without_tensorboard_the_program_does_not_start(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["run", "--tensorboard", str(tmp_path / "board"), str(script("print('ran')"))]) == 2
    assert capsys.readouterr() == (
        "",
        "gradwalk: --tensorboard needs TensorBoard. Run `pip install tensorboard`.\n",
    )


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
@pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs FSDP2 on the CPU")
def test_the_history_of_ranks_is_that_of_the_whole_model(loop, tmp_path, wrap):
    script = loop(f"""
        from torch.distributed.fsdp import fully_shard as fsdp2

        def work(rank):
            join_group(rank)
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
            model = {wrap}(net)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(6):
                optimizer.zero_grad()
                model(torch.ones(4) + rank).square().sum().backward()
                whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in net.parameters()]
                if rank == 0:
                    print("norms", *(nn.utils.get_total_norm(own).item() for own in (whole, whole[2:])))
                optimizer.step()
            torch.distributed.destroy_process_group()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    done, report = reported(tmp_path, script)
    rows = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("norms")]
    total, last = ([float(each) for each in column] for column in zip(*rows))
    assert report.history.gradient_norm == pytest.approx(total, rel=1e-4)
    assert report.history.gradient_norms["1"] == pytest.approx(last, rel=1e-4)
