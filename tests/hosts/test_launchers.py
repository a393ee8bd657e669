"""However the processes that train are started, there is one report and one exit code."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from gradwalk._hosts.options import Options
from gradwalk._hosts.run.folder import RunFolder, Status, StoreExchange
from tests.hosts.support import free_port, reported, run
from tests.support import LOOPBACK, ROOT, blamed_lines, failures, python

pytestmark = pytest.mark.slow

BODY = {"body.weight": "detached", "body.bias": "detached"}
RANK_1_CUTS = """
    torch.distributed.init_process_group("gloo")
    train(torch.distributed.get_rank() == 1, ddp)
    torch.distributed.destroy_process_group()
"""


def assert_one_report_of_the_cut(result, report, code=1):
    assert failures(report) == BODY and report.complete, result.stderr
    assert ["# <-" in line for line in blamed_lines(report)] == [True]
    assert (result.returncode, result.stderr.count("gradwalk: ")) == (code, 1), result.stderr


def torchrun(*options):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address, *options]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_started_by_multiprocessing(loop, tmp_path, method):
    program = loop(f"""
        def work(rank):
            join_group(rank)
            train(rank == 1, ddp)
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
    """)
    result, report = reported(tmp_path, "--strict", program)
    assert_one_report_of_the_cut(result, report)
    assert "Reached on rank 0, but not on rank 1" in report["body.bias"].message


def test_torchrun_as_the_program(loop, tmp_path):
    assert_one_report_of_the_cut(*reported(tmp_path, "--strict", *torchrun(), loop(RANK_1_CUTS)))


def test_accelerate_as_the_program(loop, tmp_path):
    pytest.importorskip("accelerate")
    program = loop("""
        from accelerate import Accelerator
        train(wrap=Accelerator().prepare)
    """)
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    env = {"HF_HOME": str(tmp_path)}
    assert_one_report_of_the_cut(*reported(tmp_path, "--strict", *launcher, program, env=env))


@pytest.mark.parametrize("cut", [[], ["--cut"]], ids=["healthy", "cut"])
def test_lightning_starts_a_rank_and_rewords_the_error(tmp_path, cut):
    pytest.importorskip("lightning")
    program = Path(__file__).with_name("programs") / "with_lightning.py"
    result, report = reported(tmp_path, "--strict", program, "--ddp", *cut)
    assert failures(report) == (BODY if cut else {}), result.stderr
    assert report.ok == (result.returncode == 0) == (not cut)
    assert result.stderr.count("gradwalk: ") == 1, result.stderr
    assert ("ddp_find_unused_parameters_true" in result.stderr) == bool(cut)


def test_hydra_turns_the_error_into_an_exit(script, tmp_path):
    pytest.importorskip("hydra")
    program = script("""
        import hydra, torch

        @hydra.main(version_base=None)
        def main(config):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters())
            model(torch.ones(2)).detach().sum().backward()  # <-

        main()
    """)
    result, report = reported(tmp_path, program)
    assert result.returncode == 1 and "HYDRA_FULL_ERROR" in result.stderr
    assert set(failures(report).values()) == {"detached"} and "# <-" in blamed_lines(report)[0]


@pytest.mark.parametrize(
    "restart",
    [
        "os.execv(sys.executable, [sys.executable, *sys.argv, 'again'])",
        "sys.exit(__import__('subprocess').call([sys.executable, *sys.argv, 'again']))",
    ],
    ids=["exec", "subprocess"],
)
def test_a_script_that_starts_itself_again(loop, tmp_path, restart):
    program = loop(f"train() if 'again' in sys.argv else {restart}")
    assert_one_report_of_the_cut(*reported(tmp_path, "--strict", program))


def test_two_processes_with_a_model_each_are_not_merged(loop, tmp_path):
    program = loop("""
        if __name__ == "__main__":
            for cut in (True, False):
                child = torch.multiprocessing.get_context("fork").Process(target=train, args=[cut])
                child.start()
                child.join()
    """)
    _, report = reported(tmp_path, program)
    assert len(report.findings) == 8
    assert failures(report) == {f"process1.{name}": cause for name, cause in BODY.items()}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_data_loader_workers_are_not_watched(loop, tmp_path, method):
    program = loop(f"""
        class Attacked(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                train(steps=1)
                return bool(getattr(sys.modules.get("gradwalk._debug.trace"), "_open", None))

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                Attacked(), num_workers=1, multiprocessing_context="{method}"
            )
            print(any(loader))
            train(cut=False)
    """)
    result, report = reported(tmp_path, program)
    assert result.stdout == "False\n" and report.ok and len(report.findings) == 4


def test_a_rank_that_is_killed_is_missed(loop, tmp_path):
    program = loop("""
        def work(rank):
            join_group(rank)
            train(cut=False, steps=1 if rank else 5)
            if rank:
                os.kill(os.getpid(), 9)

        context = torch.multiprocessing.get_context("fork")
        ranks = [context.Process(target=work, args=[rank]) for rank in range(2)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """)
    result, report = reported(tmp_path, "--strict", program)
    assert result.returncode == 2 and not report.complete and not report.ok
    assert "rank 1" in result.stderr and "All " not in result.stderr


@pytest.mark.parametrize("ending", ["pass", "raise ValueError"])
def test_a_report_is_not_left_to_a_rank_0_that_runs_no_backward(loop, tmp_path, ending):
    program = loop(f"""
        def work(rank):
            join_group(rank)
            if rank:
                train()
                {ending}
            torch.distributed.barrier()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    result, report = reported(tmp_path, "--strict", program)
    assert failures(report) == BODY and not report.complete
    assert result.returncode == 1 and "rank 0" in result.stderr


def test_ranks_that_only_the_process_group_knows_of(loop, tmp_path):
    """As under srun: each has a `gradwalk run` of its own, and no RANK in its environment."""
    program = loop("""
        join_group(rank := int(sys.argv[1]))
        train(rank == 1, ddp)
    """)
    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(run, program, 1, cwd=tmp_path)
        assert_one_report_of_the_cut(*reported(tmp_path, "--strict", program, 0))
    assert other.result().returncode == 0 and "gradwalk" not in other.result().stderr


@pytest.mark.parametrize("inside", [False, True], ids=["run-torchrun", "torchrun-run"])
def test_after_a_restart_only_the_last_attempt_counts(loop, tmp_path, inside):
    program = loop("""
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        shared = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store = torch.distributed.PrefixStore(attempt, shared)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        train(attempt == "0" and rank == 1, ddp)
        torch.distributed.barrier()
        sys.exit(3 if attempt == "0" else 0)
    """)
    launcher, ours = torchrun("--max-restarts=1"), ["-m", "gradwalk", "run", "--json=r.json"]
    command = [*launcher, *ours] if inside else [*ours, *launcher]
    python(*command, program, cwd=tmp_path, env=LOOPBACK)
    assert json.loads((tmp_path / "r.json").read_text())["ok"]


@pytest.fixture
def folders():
    """Give the run folders of two machines."""
    made = [RunFolder.create(Options(3, [], None, None, False, False)) for _ in range(2)]
    yield made
    for folder in made:
        folder.remove()


@pytest.fixture
def stores():
    """Give rank 0's end of a store, and another rank's."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return server, dist.TCPStore("127.0.0.1", server.port)


def send_as_rank_1(exchange, folder, client, log):
    exchange.send(client, Status("one", 1, 0.0, rank=1, size=2, log=[folder.put(log)]))
    client.num_keys()  # a set does not wait for the server, and this does


def test_a_report_larger_than_the_store_takes_at_once(folders, stores):
    server, client = stores
    log = random.Random(0).randbytes(9 << 20)
    send_as_rank_1(StoreExchange(folders[1]), folders[1], client, log)
    assert StoreExchange(folders[0]).receive(server, [1], attempt=0)
    assert folders[0].get(folders[0].statuses()[0].log[0]) == log
    client.set("the program's", "own")
    assert server.get("the program's") == b"own"


def test_old_reports_do_not_pile_up_in_the_store(folders, stores):
    server, client = stores
    sender, counts = StoreExchange(folders[1]), []
    for number in range(10):
        send_as_rank_1(sender, folders[1], client, f"log {number}".encode())
        counts.append(server.num_keys())
    assert counts[-1] == counts[1]
    assert StoreExchange(folders[0]).receive(server, [1], attempt=0)
    assert folders[0].get(folders[0].statuses()[0].log[0]) == b"log 9"


def test_a_report_from_before_a_restart_is_not_received(folders, stores):
    server, client = stores
    StoreExchange(folders[0]).listen(server)
    send_as_rank_1(StoreExchange(folders[1]), folders[1], client, b"before")
    restarted = StoreExchange(folders[0])
    restarted.listen(server)
    assert not restarted.receive(server, [1], attempt=1)
    send_as_rank_1(StoreExchange(folders[1]), folders[1], client, b"after")
    assert restarted.receive(server, [1], attempt=1)
    assert folders[0].get(folders[0].statuses()[0].log[0]) == b"after"


def test_a_child_keeps_its_own_sitecustomize_and_imports_no_torch(script, tmp_path):
    script("import sys; sys.marked = True", "site/sitecustomize.py")
    program = script("""
        import subprocess, sys
        code = "import sys; print(sys.marked, 'torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", code])
    """)
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    assert run(program, env={"PYTHONPATH": path}, fresh=True).stdout == "True False\n"
