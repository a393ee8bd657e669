"""A trace follows the threads that it hands work to, and the engine's, and no others."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing.pool
import queue
import threading

import pytest
import torch
from torch import nn

import gradwalk
from gradwalk import audit, explain, trace, watch
from gradwalk._debug.session.finders import Everywhere
from gradwalk._debug.watch import Watch
from gradwalk._walk.load import C
from tests.support import assert_agrees_with_backward, blamed_lines, failures, leaf


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.spare = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        return self.head(self.encoder(x).tanh().detach())


CUT = "return self.head(self.encoder(x).tanh().detach())"
BROKEN = {
    **dict.fromkeys(["encoder.weight", "encoder.bias"], "detached"),
    **dict.fromkeys(["spare.weight", "spare.bias"], "unused"),
}


@contextlib.contextmanager
def new_thread():
    def run(task):
        results = []
        thread = threading.Thread(target=lambda: results.append(task()))
        thread.start()
        thread.join()
        return results[0]

    yield run


@contextlib.contextmanager
def thread_of_a_thread():
    with new_thread() as run:
        yield lambda task: run(lambda: run(task))


@contextlib.contextmanager
def executor():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda task: pool.submit(task).result()


@contextlib.contextmanager
def thread_pool():
    with multiprocessing.pool.ThreadPool(2) as pool:
        yield lambda task: pool.map(lambda _: task(), [0])[0]


@contextlib.contextmanager
def event_loop():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(asyncio.to_thread(int))
        yield lambda task: loop.run_until_complete(asyncio.to_thread(task))


@contextlib.contextmanager
def worker(kind=queue.Queue):
    tasks, results = kind(), kind()
    thread = threading.Thread(
        target=lambda: [results.put(task()) for task in iter(tasks.get, None)]
    )
    thread.start()
    try:
        yield lambda task: tasks.put(task) or results.get(timeout=60)
    finally:
        tasks.put(None)
        thread.join()


@pytest.fixture(params=[new_thread, thread_of_a_thread, executor, thread_pool, event_loop, worker])
def elsewhere(request):
    """Runs a task on another thread. Where there is a pool, its threads exist already."""
    with request.param() as run:
        yield run


def test_work_that_is_handed_over_gets_its_cause_and_line(elsewhere, device):
    model, x = Net().to(device), torch.ones(2, 3).to(device)

    def loss():
        return elsewhere(lambda: model(x)).sum()

    report = audit(model, loss)
    assert failures(report) == BROKEN and blamed_lines(report) == [CUT]
    assert_agrees_with_backward(report, model, loss())


def test_a_result_that_a_worker_drops_is_a_dead_end(elsewhere):
    model, x = Net(), torch.ones(3)
    report = audit(model, lambda: (elsewhere(lambda: model.spare(x) is None), model(x))[1])
    assert report["spare.weight"].cause == "dead-end"


def test_nothing_is_left_on_a_worker(elsewhere):
    with trace():
        assert elsewhere(C.has_callback)
    elsewhere(lambda: torch.ones(1))
    assert not elsewhere(C.has_callback) and not C.has_callback()


def test_a_thread_that_is_not_followed_gives_no_wrong_cause():
    model = Net()
    with worker(queue.SimpleQueue) as run:
        report = audit(model, lambda: run(lambda: model(torch.ones(3))).sum())
    assert set(failures(report).values()) == {"undetermined"}


def test_an_unrelated_thread_stays_out_even_in_a_shared_pool():
    model, x = Net(), torch.ones(3)
    begin, done = threading.Event(), threading.Event()

    def evaluate():
        begin.wait()
        for _ in range(100):
            model.spare(x), pool.submit(model.spare, x).result()
        done.set()

    unrelated = threading.Thread(target=evaluate)
    unrelated.start()
    with concurrent.futures.ThreadPoolExecutor(1) as pool, trace(max_ops=50) as recorded:
        h = pool.submit(model, x).result()  # starts the pool's thread under the trace
        begin.set()
        assert done.wait(60)
        y = pool.submit(torch.sum, h).result()
    unrelated.join()
    assert not recorded.truncated and failures(audit(model, y, trace=recorded)) == BROKEN


def test_many_workers_at_once_keep_their_modes_and_nodes_apart():
    layers, together = [nn.Linear(3, 3) for _ in range(4)], threading.Barrier(4)

    def work(index):
        together.wait()
        with torch.set_grad_enabled(index != 0):
            h = layers[index](torch.ones(3))
        first = h
        for step in range(300):  # long enough for the first results to be evicted
            h = (h.sign() if (index, step) == (1, 150) else h) * 0.5
        return first.detach() if index == 2 else h

    with concurrent.futures.ThreadPoolExecutor(4) as pool, trace():
        y = sum(pool.map(work, range(4)))
        report = explain(y, [layer.bias for layer in layers])
    assert [f.cause for f in report.findings] == ["no-grad", "zero-gradient", "detached", None]
    assert "h.sign()" in report.findings[1].message


def test_queries_while_workers_record_and_the_trace_closes():
    layer, stop = nn.Linear(3, 3), threading.Event()

    def work():
        while not stop.is_set():
            nn.Parameter(layer(torch.ones(3)).add_(1)).data.tolist()

    for _ in range(10):
        stop.clear()
        threads = [threading.Thread(target=work) for _ in range(2)]
        try:
            with trace() as recorded:
                for thread in threads:
                    thread.start()
                x = leaf()
                y = x.detach() * 2
                assert explain(y, x).findings[0].cause == "detached"
            assert explain(y, x, trace=recorded).findings[0].cause == "detached"
        finally:
            stop.set()
            for thread in threads:
                thread.join()


def test_a_query_leaves_the_trace_as_it_was():
    x, late = leaf(), torch.ones(3)
    with trace() as recorded:
        y = (x.detach() * late).sum()
    before = explain(y, late, trace=recorded)
    late.requires_grad_()
    assert explain(y, late, trace=recorded).findings[0].cause == "enabled-late"
    late.requires_grad_(False)
    assert explain(y, late, trace=recorded) == before


def test_the_standard_library_is_put_back():
    def parts():
        pools = concurrent.futures.ThreadPoolExecutor.submit, multiprocessing.pool.Pool.imap
        return threading.Thread.start, queue.Queue._put, queue.LifoQueue._get, *pools

    before = parts()
    with trace():
        assert not set(before) & set(parts())
    assert parts() == before


# The engine's device threads.


def test_backward_on_a_device_thread_is_recorded(accelerator):
    layer, x, threads = nn.Linear(3, 3, device=accelerator), leaf(device=accelerator), []
    with trace():
        h = layer(x).tanh()
        h.register_hook(lambda _: threads.append(threading.current_thread()))
        (slope,) = torch.autograd.grad(h.sum(), x)
        report = explain(slope.norm(), layer.weight)
    assert threads != [threading.current_thread()] and report.groups[0].cause == "no-create-graph"
    assert blamed_lines(report) == ["(slope,) = torch.autograd.grad(h.sum(), x)"]


def test_backward_that_a_worker_starts_is_recorded(device):
    layer, x = nn.Linear(3, 3, device=device), leaf(device=device)
    with executor() as run, trace():
        y = layer(x).tanh().sum()
        (slope,) = run(lambda: torch.autograd.grad(y, x))
        report = explain(slope.norm(), layer.weight)
    assert blamed_lines(report) == ["(slope,) = run(lambda: torch.autograd.grad(y, x))"]


def test_gradwalks_own_backward_pass_is_not_recorded(device):
    x = leaf(device=device)
    with trace(max_ops=10) as recorded:
        y = x.exp().sin().sum()
        assert all(explain(y, x, verify=True).ok for _ in range(10))
    assert not recorded.truncated


def test_a_trace_inside_a_hook_on_a_device_thread(device):
    x, found = leaf(device=device), []

    def hook(grad):
        with torch.enable_grad(), trace():
            found.append(explain(x.detach() * 2, x).findings[0].cause)

    with trace():
        h = x.exp()
        h.register_hook(hook)
        h.sum().backward()
    assert found == ["detached"] and not C.has_callback()


def test_a_trace_that_closes_inside_backward_leaves_no_callback(device):
    x, opened = leaf(device=device), trace().__enter__()
    h = x.exp()
    h.register_hook(lambda _: opened.__exit__())
    h.sum().backward()
    torch.ones(1)
    assert not C.has_callback()


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("broken", [False, True])
def test_optimizers_that_step_inside_backward(device, broken, given):
    model, x = Net().to(device), torch.ones(2, 3).to(device)
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
    before = {name: p.detach().clone() for name, p in model.named_parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    with watch(model, list(optimizers.values()) if given else None) as w:
        for index in range(6):
            assert C.has_callback() == (index < 3)
            (model(x) if broken else model.head(model.spare(model.encoder(x)))).sum().backward()
    unchanged = {name for name, p in model.named_parameters() if torch.equal(p, before[name])}
    assert failures(w.report) == (BROKEN if broken else {}) and set(failures(w.report)) == unchanged
    assert w.report.complete and "Watched 6 optimizer steps" in str(w.report)
    assert blamed_lines(w.report) == [CUT] * broken


def test_a_watched_loop_may_run_on_any_thread(elsewhere):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        for _ in range(4):
            model(torch.ones(3)).sum().backward()
            optimizer.step()

    with watch(model, optimizer) as w:
        elsewhere(train)
    assert failures(w.report) == BROKEN and not C.has_callback()


def test_another_threads_loop_is_not_counted():
    model, other = Net(), nn.Linear(3, 3)
    optimizers = [torch.optim.SGD(each.parameters()) for each in (model, other)]

    def train(each, optimizer):
        for _ in range(5):
            each(torch.ones(3)).sum().backward()
            optimizer.step()

    with worker(queue.SimpleQueue) as run, watch(model) as w:
        run(lambda: train(other, optimizers[1]))
        assert not w.report.findings
        train(model, optimizers[0])
    assert failures(w.report) == BROKEN


# nn.DataParallel, with both replicas on one device.


def parallel(model, device):
    return nn.DataParallel(model.to(device), device_ids=[0, 0])


def without_gradient(model):
    return {n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()}


def test_replicas_are_reported_under_the_models_names(accelerator):
    model, x = parallel(Net(), accelerator), torch.rand(4, 3).to(accelerator)
    report = audit(model, lambda: model(x).sum())
    assert failures(report) == BROKEN and blamed_lines(report) == [CUT]
    assert "was not called" in report["spare.bias"].message and "zeros" in str(report)
    assert "Function" not in report["head.bias"].message
    assert failures(audit(model, lambda: model(x).sum(), verify=True)) == BROKEN
    assert set(failures(audit(model, model(x).sum()))) == set(BROKEN)
    loss = model(x).sum()
    assert_agrees_with_backward(report, model.module, loss)
    assert without_gradient(model.module) == set(BROKEN)


def test_replicas_in_a_watched_loop(accelerator):
    model, x = parallel(Net(), accelerator), torch.rand(4, 3).to(accelerator)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer) as w:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    assert failures(w.report) == BROKEN and blamed_lines(w.report) == [CUT]


def test_one_replica_suffices_and_frozen_ones_feed_nothing(accelerator):
    class Routed(Net):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(3))
            self.encoder.requires_grad_(False)

        def forward(self, x):
            return (self.head if x.sum() > 0 else self.spare)(self.encoder(x))

    model = parallel(Routed(), accelerator)
    x = torch.tensor([[1.0] * 3, [-1.0] * 3]).to(accelerator)
    report = audit(model, lambda: model(x).sum())
    assert failures(report) == {"gain": "unused"} and "owns it ran" in report["gain"].message
    model(x).sum().backward()
    assert without_gradient(model.module) == {"gain", "encoder.weight", "encoder.bias"}


def test_a_function_of_the_users_named_broadcast_is_not_routed():
    class Broadcast(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b, a - b

        @staticmethod
        def backward(ctx, total, difference):
            return total + difference, total - difference

    a, b = leaf(), leaf()
    assert gradwalk.explain(Broadcast.apply(a, b)[0], [a, b]).ok


def run_together(work, arguments):
    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        list(pool.map(work, arguments))


def test_threads_that_each_train_a_model_under_one_watch():
    def work(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()

    models = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
    with Watch(Everywhere(), None) as watch:
        run_together(work, models)
    assert watch.report.ok and len(watch.report.findings) == 8, watch.report


def test_threads_that_run_backward_through_one_watched_graph():
    def work(shared):
        for _ in range(10):
            shared.sum().backward(retain_graph=True)

    model = nn.Linear(4, 4)
    with Watch(Everywhere(), None) as watch:
        run_together(work, [model(torch.ones(512, 4)).clone().clone()] * 4)
    assert model.bias.grad.tolist() == [40 * 512] * 4 and watch.report.ok
