"""gradwalk runs inside other people's training processes, and must not be able to hurt them."""

import concurrent.futures
import gc
import itertools
import os
import statistics
import sys
import threading

import pytest
import torch
from torch import nn

import gradwalk
from gradwalk import audit, explain, reachable
from gradwalk._debug import trace
from tests.support import leaf, run_code


def test_queries_while_another_thread_runs_backward_and_drops_the_graph():
    used, unused, done = leaf(), leaf(), threading.Event()
    latest = [used.exp()]

    def query():
        answers = set()
        while not done.is_set() or not answers:
            answers.add((*reachable(latest[0], [used, unused]), len(gradwalk.leaves(latest[0]))))
        return answers

    with concurrent.futures.ThreadPoolExecutor() as pool:
        queries = [pool.submit(query) for _ in range(3)]
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            for _ in range(5):
                y = used
                for _ in range(2500):
                    y = y.sin() + y
                latest[0] = y
                y.sum().backward()
        finally:
            done.set()
            sys.setswitchinterval(interval)
        assert [future.result() for future in queries] == [{(True, False, 1)}] * 3


def test_many_threads_trace_at_once():
    def work(_):
        layer = nn.Linear(3, 3)
        return {
            audit(layer, lambda: layer(leaf()).data * leaf()).groups[0].cause for _ in range(40)
        }

    forward = nn.parallel.DistributedDataParallel.forward
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{"detached"}] * 4
    assert nn.parallel.DistributedDataParallel.forward is forward


def test_queries_from_inside_a_backward_hook():
    x, unused, seen = leaf(), leaf(), []
    h = x.exp()
    y = h.sum()

    def hook(grad):
        with torch.enable_grad(), gradwalk.trace():
            seen.extend([*reachable(y, [x, unused]), explain(x.detach() * 2, x).findings[0].cause])

    h.register_hook(hook)
    y.backward()
    assert seen == [True, False, "detached"] and x.grad is not None


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with torch.no_grad():
            return torch.full((3,), float(index)).data * 2, len(trace._open)


@pytest.mark.filterwarnings("ignore")
def test_forked_dataloader_workers_do_not_record():
    layer = nn.Linear(3, 3)
    loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=2, multiprocessing_context="fork")
    with gradwalk.trace():
        batches = list(loader)
        y = sum(layer(rows).detach() for rows, _ in batches)
        assert explain(y, layer).groups[0].cause == "detached"
    assert not any(open_in_worker.any() for _, open_in_worker in batches)


@pytest.mark.parametrize(
    "work", ["with gradwalk.trace(): forward()", "gradwalk.audit(model, forward)"]
)
@pytest.mark.slow
def test_ctrl_c(work):
    result = run_code(f"""
        import os, signal, threading, torch, gradwalk
        from gradwalk._debug.trace import _open
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        model, enter = torch.nn.Linear(1, 1), torch.no_grad.__enter__
        def forward():
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                model(torch.ones(1)).data.tolist()
        for _ in range(5):
            try:
                {work}
            except KeyboardInterrupt:
                assert not _open and torch.no_grad.__enter__ is enter
        print(gradwalk.audit(model, lambda: model(torch.ones(1)).detach()).groups[0].cause)
    """)
    assert result.stdout == "detached\n"


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("t = threading.Thread(target=begin); t.start(); t.join()", 0),
    ],
)
@pytest.mark.slow
def test_the_interpreter_exits_inside_a_trace(ending, code):
    program = f"""
        import sys, threading, torch, gradwalk
        class Late:
            def __del__(self, x=torch.ones(1)):
                (x + x).data.tolist()
        def begin():
            gradwalk.trace().__enter__()
            return torch.nn.Linear(1, 1)(torch.ones(1))
        kept = begin(), Late()
        {ending}
    """
    result = run_code(program, check=False, fresh=True)
    assert (result.returncode, result.stderr) == (code, "")


@pytest.mark.skipif(sys.platform != "linux", reason="calls glibc")
@pytest.mark.slow
def test_a_thread_that_traced_is_still_ending_when_the_interpreter_exits():
    result = run_code(
        """
        import atexit, ctypes
        atexit._clear()
        atexit.register(ctypes.PyDLL(None).usleep, 600_000)  # holds the GIL into the shutdown
        import threading, torch, gradwalk
        def begin():
            gradwalk.trace().__enter__()
            libc = ctypes.CDLL(None)  # join() returns before a thread's C++ destructors have run
            libc.__cxa_thread_atexit_impl(libc.usleep, ctypes.c_void_p(300_000), libc.usleep)
        thread = threading.Thread(target=begin)
        thread.start()
        thread.join()
    """,
        fresh=True,
    )
    assert result.stderr == ""


@pytest.mark.slow
def test_the_interpreter_exits_while_daemon_threads_query():
    result = run_code(
        """
        import threading, torch, gradwalk
        y, unused = (torch.ones(1, requires_grad=True) for _ in range(2))
        for _ in range(20_000):
            y = y.neg()
        started = threading.Barrier(3)
        def repeat(query, *arguments):
            query(*arguments)
            started.wait()
            while True:
                query(*arguments)
        for job in ((gradwalk.reachable, y, unused), (gradwalk.stats, y)):
            threading.Thread(target=repeat, args=job, daemon=True).start()
        started.wait()
    """,
        fresh=True,
    )
    assert result.stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
@pytest.mark.slow
def test_ten_thousand_rounds_leave_memory_flat_and_no_tensor_alive():
    from benchmarks.measure import resident

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    def rounds(count):
        for _ in range(count):
            with gradwalk.trace() as trace:
                loss = model[1](model[0](torch.ones(3)).detach()).sum()
            assert not audit(model, loss, trace=trace).ok
            loss.backward()
        del loss, trace
        gc.collect()
        return resident(), sum(type(found) is torch.Tensor for found in gc.get_objects())

    rounds(3_000)
    memory, tensors = zip(*(rounds(1_000) for _ in range(7)), strict=True)
    assert tensors[-1] <= tensors[0]
    # A leak shows in every window. One of the interpreter's tables may grow by megabytes in one.
    growth = [after - before for before, after in itertools.pairwise(memory)]
    assert statistics.median(growth) < 100_000, growth
