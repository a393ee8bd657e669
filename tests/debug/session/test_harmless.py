"""A watch neither crashes nor changes a valid program, and leaves no stale all-clear."""

import asyncio
import gc
import importlib
import json
import signal
import sys
import textwrap
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

import gradwalk
from tests.support import HAS_FSDP2, LOOPBACK, python

HEAD = "import os, signal, sys, threading, time, torch, gradwalk\nfrom torch import nn\n"


def run(tmp_path, body, *flags, watched=True):
    script = tmp_path / "train.py"
    script.write_text(HEAD + textwrap.dedent(body))
    tool = ["-m", "gradwalk", "run", *flags] if watched else []
    return python(*tool, script, env=LOOPBACK | {"OMP_NUM_THREADS": "1"}, check=False)


def train(model, loss, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.slow
def test_threads_that_each_train_their_own_model_do_not_segfault(tmp_path):
    """After one thread's pass, another's may be writing .grad."""
    done = run(
        tmp_path,
        """
        def work(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(400):
                optimizer.zero_grad()
                model(torch.ones(4)).square().sum().backward()
                optimizer.step()
        for _ in range(3):
            models = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))) for _ in range(4)]
            threads = [threading.Thread(target=work, args=[model]) for model in models]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        """,
        "--steps=all",
    )
    assert done.returncode == 0


@pytest.mark.slow
def test_threads_that_run_backward_through_one_graph_do_not_segfault(tmp_path):
    """Another thread's pass may be running the nodes that a probe would be put on."""
    done = run(
        tmp_path,
        """
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        def task(shared):
            for _ in range(60):
                shared.sum().backward(retain_graph=True)
        for _ in range(3):
            shared = model(torch.ones(4096, 4))
            for _ in range(20):
                shared = shared.sin()
            threads = [threading.Thread(target=task, args=[shared]) for _ in range(4)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            optimizer.step()
        """,
    )
    assert done.returncode == 0


def test_a_masked_tensor_still_runs_backward_under_a_watch():
    """It refuses most ops."""
    model = nn.ParameterList([torch.ones(3)])
    mask = torch.tensor([True, False, True])
    torch.masked.as_masked_tensor(model[0], mask).exp().sum().backward()  # works unwatched
    model.zero_grad()
    with gradwalk.watch(model):
        torch.masked.as_masked_tensor(model[0], mask).exp().sum().backward()
    assert model[0].grad is not None


def test_a_layer_can_be_pruned_after_autograd_grad():
    """The graph of that call would hold the weight's old accumulator."""

    def prune_and_train(model):
        x = torch.ones(4)
        [slope] = torch.autograd.grad(model(x).sum(), [model.weight])
        model.weight.data = model.weight.data[slope.abs().sum(1).topk(2).indices]
        train(model, lambda: model(x).sum())

    prune_and_train(nn.Linear(4, 4, bias=False))  # works unwatched
    model = nn.Linear(4, 4, bias=False)
    with gradwalk.watch(model):
        prune_and_train(model)


def test_the_error_of_a_signal_handler_reaches_the_program():
    """A handler runs wherever the main thread is, and that may be inside one of the hooks."""

    class Preempted(Exception):
        pass

    fired = []

    def handler(*_):
        fired.append(True)
        raise Preempted

    model, lost = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    before = signal.signal(signal.SIGVTALRM, handler)
    gc.disable()  # Python drops an error that is raised in a callback of the collector
    try:
        for attempt in range(20):
            fired.clear()
            # torch itself leaves grad mode off if the error comes at the very end of a step.
            with torch.enable_grad(), gradwalk.watch(model, optimizer, steps=None) as w:
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01 + attempt / 1000)
                    while not fired:
                        model(torch.ones(4)).sum().backward()
                        optimizer.step()
                    lost.append(str(w.report)[:80])
                except Preempted:
                    pass
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not lost, f"{len(lost)} of 20 were swallowed: {lost[0]}"


def test_make_fx_records_the_same_step_under_a_watch():
    def code(model):
        return make_fx(lambda x: model(x).sum().backward())(torch.ones(4)).code

    plain, model = code(nn.Linear(4, 1)), nn.Linear(4, 1)
    with gradwalk.watch(model):
        watched = code(model)
    assert "aten.any" not in watched and watched == plain


@pytest.mark.slow
def test_a_preempted_run_leaves_no_all_clear_after_a_nan(tmp_path):
    """With every step watched, news is given only at steps 3, 6, 12, 24, 48, 96 and so on."""
    report = tmp_path / "report.json"
    done = run(
        tmp_path,
        """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 91):
            optimizer.zero_grad()
            (model(torch.ones(4)).sum() * (torch.nan if step == 50 else 1)).backward()
            optimizer.step()
        assert model.weight.isnan().all()
        os.kill(os.getpid(), signal.SIGTERM)
        """,
        "--steps=all",
        f"--json={report}",
    )
    assert done.returncode == -signal.SIGTERM
    assert not (report.exists() and json.loads(report.read_text())["ok"]), done.stderr


@pytest.mark.slow
def test_a_killed_run_does_not_leave_the_last_runs_all_clear(tmp_path):
    model, report = nn.Linear(4, 1), tmp_path / "report.json"
    report.write_text(gradwalk.audit(model, lambda: model(torch.ones(4))).to_json())
    run(
        tmp_path,
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model[1](model[0](torch.ones(4)).detach()).backward()
        optimizer.step()
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        """,
        f"--json={report}",
    )
    assert not (report.exists() and json.loads(report.read_text())["ok"])


def test_an_ignore_comment_that_was_removed_no_longer_counts(tmp_path, monkeypatch):
    """As with %autoreload."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = "def loss(model, x):\n    return model[1](model[0](x).detach()){}\n"
    file, model = tmp_path / "edited_net.py", nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    file.write_text(code.format("  # gradwalk: ignore"))
    net = importlib.import_module("edited_net")
    assert gradwalk.audit(model, lambda: net.loss(model, torch.ones(2))).ok
    file.write_text(code.format(""))
    importlib.reload(net)
    assert not gradwalk.audit(model, lambda: net.loss(model, torch.ones(2))).ok


def test_a_loop_beside_an_asyncio_task_is_watched():
    model = nn.Linear(4, 1)

    async def main():
        heartbeat = asyncio.create_task(asyncio.sleep(0))
        with gradwalk.watch(model) as w:
            train(model, lambda: model(torch.ones(4)).sum())
        await heartbeat
        return w.report

    report = asyncio.run(main())
    assert report.ok, str(report)


@pytest.mark.slow
def test_a_healthy_search_over_many_models_passes_strict(tmp_path):
    done = run(
        tmp_path,
        """
        for _ in range(1030):
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters())
            model(torch.ones(2)).backward()
            optimizer.step()
        """,
        "--strict",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_sparse_csr_weight_is_not_made_dense(tmp_path):
    done = run(
        tmp_path,
        """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        n = 10_000  # with as many values: 40 kB, or 400 MB when dense
        rows, columns = torch.arange(n + 1), torch.arange(n)
        weight = torch.sparse_csr_tensor(rows, columns, torch.ones(n), (n, n))
        model = nn.ParameterList([weight])
        with gradwalk.watch(model):
            before = peak()
            torch.sparse.mm(model[0], torch.ones(n, 2), "sum").sum().backward()
        print(peak() - before)
        """,
        watched=False,
    )
    assert int(done.stdout) < 50


def test_a_watch_keeps_no_activations_of_earlier_autograd_grad_calls():
    model, batches = nn.Linear(4, 4), []

    def slope():
        batch = torch.ones(8, 4)
        batches.append(weakref.ref(batch.untyped_storage()))
        return torch.autograd.grad(model(batch).sum(), model.weight, retain_graph=True)

    with gradwalk.watch(model):
        for _ in range(6):
            slope()
        gc.collect()
        alive = sum(batch() is not None for batch in batches)
    assert alive == 0


def test_a_compiled_backward_can_free_its_incoming_gradient():
    """CUDA graph trees raise if an input that died at recording is alive at a replay."""
    made, alive = [], []

    def boxed(graph, is_backward):
        def run(args):
            results = graph(*args)
            args.clear()
            if is_backward:
                alive.extend(not ref.expired() for ref in made)
                made[:] = [StorageWeakRef(r.untyped_storage()) for r in results if r is not None]
            return results

        run._boxed_call = True
        return run

    backend = aot_autograd(
        fw_compiler=lambda graph, _: boxed(graph, False),
        bw_compiler=lambda graph, _: boxed(graph, True),
    )
    model = nn.Linear(4, 4)
    first = torch.compile(lambda x: model(x).sin(), backend=backend)
    second = torch.compile(lambda h: h.cos().sum(), backend=backend)

    def step():
        made.clear()
        second(first(torch.rand(4))).backward()

    step()
    if alive == [True]:
        pytest.skip("this torch keeps it anyway")
    with gradwalk.watch(model):
        step()
    assert alive == [False, False]


def test_a_report_with_failed_findings_is_not_ok_without_its_groups():
    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    stored = json.loads(gradwalk.audit(model, lambda: model[0](torch.ones(2))).to_json())
    assert stored["ok"] is False
    try:
        report = gradwalk.Report.from_json(json.dumps(stored | {"groups": []}))
    except ValueError:
        return
    assert not report.ok


def test_a_report_with_a_count_of_the_wrong_type_is_refused_or_prints():
    model = nn.Linear(2, 1)
    stored = json.loads(gradwalk.audit(model, lambda: model(torch.ones(2))).to_json())
    stored["findings"][0]["detail"]["values"] = None
    try:
        report = gradwalk.Report.from_json(json.dumps(stored))
    except ValueError:
        return
    assert str(report) and report.to_html()


RANKS = """
import datetime, socket, torch._dynamo, torch.distributed as dist
def join(rank, port):
    address, wait = f"tcp://127.0.0.1:{port}", datetime.timedelta(seconds=25)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2, timeout=wait)
%s
if __name__ == "__main__":
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(work, (port,), nprocs=2, start_method="fork")
"""


@pytest.mark.slow
def test_ranks_can_make_a_second_process_group(tmp_path):
    """A store that is kept would hold rank 0's server open, with the first group's keys."""
    work = """
def work(rank, port):
    for fold in range(3):
        time.sleep(0.3 + rank / 2)
        join(rank, port)
        if rank == 0:
            assert not dist.distributed_c10d._get_default_store().check(["mark"])
            dist.distributed_c10d._get_default_store().set("mark", "1")
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()
"""
    assert run(tmp_path, RANKS % work, watched=False).returncode == 0
    done = run(tmp_path, RANKS % work)
    assert done.returncode == 0, done.stderr[-600:]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_FSDP2, reason="needs FSDP2 on the CPU")
def test_the_memory_of_an_fsdp2_model_is_counted_without_a_crash(tmp_path):
    work = """
def work(rank, port):
    from torch.distributed.fsdp import fully_shard
    join(rank, port)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    for part in (model[0], model[2], model):
        fully_shard(part)
    report = gradwalk.audit(model, lambda: model(torch.ones(8, 4)).sum(), memory=True)
    assert report.ok and report.memory.total > 0, report
    dist.barrier()
    dist.destroy_process_group()
"""
    done = run(tmp_path, RANKS % work, watched=False)
    assert done.returncode == 0, done.stderr[-600:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("memory", [False, True])
def test_tensor_subclasses_are_only_read(memory):
    """These are for the sanitizers too, since C++ takes them apart through Python."""
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(TwoTensor(torch.rand(4, 4), torch.rand(4, 4)))

    def loss():
        return model(TwoTensor(torch.ones(2, 4), torch.ones(2, 4))).sin().sum()

    [expected] = torch.autograd.grad(loss(), model.weight)
    assert gradwalk.audit(model, loss, memory=memory).ok
    with gradwalk.watch(model) as watch:
        loss().backward()
    assert torch.equal(model.weight.grad.a, expected.a) and watch.report.ok
