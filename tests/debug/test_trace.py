import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils import swap_tensors

import gradwalk
from gradwalk import explain, trace
from tests.support import leaf


def cause(output, wanted, recorded=None):
    return explain(output, wanted, trace=recorded).findings[0].cause


def hooked_parts():
    blocks = (torch.no_grad, torch.set_grad_enabled, torch.inference_mode)
    registry = nn.modules.module
    return (
        [(block.__init__, block.__enter__, block.__exit__) for block in blocks],
        torch.utils.swap_tensors,
        len(registry._global_parameter_registration_hooks),
        len(registry._global_module_registration_hooks),
    )


@pytest.mark.parametrize("training", [True, False])
def test_tracing_changes_no_result_random_state_or_graph(training, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device)
    model, x = nn.TransformerEncoder(layer, 2).train(training), torch.rand(2, 3, 8, device=device)

    def run():
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):  # without grad, the encoder takes its fast path
            y = model(x)
        return y.tolist(), gradwalk.stats(y), torch.get_rng_state().tolist()

    with trace():
        traced = run()
    assert traced == run()


def test_no_tensor_or_module_is_kept_alive():
    gc.disable()
    try:
        with trace() as recorded:
            layer = nn.Linear(3, 3)
            h = layer(leaf())
            refs = [weakref.ref(t) for t in (h, h.untyped_storage(), layer, layer.weight)]
            h.detach().sum()
            del h, layer
            assert [ref() is None for ref in refs] == [True] * 4
    finally:
        gc.enable()
    assert recorded.ops > 0


def test_new_memory_inherits_nothing_from_the_dead_at_its_address():
    x = leaf()
    with trace():
        fresh = []
        for _ in range(200):
            x.exp()
            fresh.append(torch.frombuffer(bytearray(12), dtype=torch.float32))  # made by no op
        assert cause(torch.stack(fresh) * leaf(), x) == "dead-end"


def test_an_exception_leaves_nothing_behind():
    before = hooked_parts()
    with pytest.raises(RuntimeError, match="size"), trace() as recorded:
        torch.ones(2) + torch.ones(3)
    ops = recorded.ops
    torch.ones(2).data.tolist()
    assert recorded.ops == ops and hooked_parts() == before


def test_recording_goes_on_after_an_op_has_raised():
    x = leaf()
    with trace():
        with pytest.raises(RuntimeError):
            x + torch.ones(2)
        assert cause(x.detach() * 2, x) == "detached"


def test_traces_nest_and_may_close_in_any_order():
    x, before = leaf(), hooked_parts()
    outer, inner = trace().__enter__(), trace()
    early = x.detach()
    with inner:
        y = early * 2
        outer.__exit__()
        late = x.data * 2
    assert cause(y, x, outer) == "detached" and cause(late, x, inner) == "detached"
    assert hooked_parts() == before


def test_other_threads_are_neither_recorded_nor_disturbed():
    x, found = leaf(), []

    def work():
        found.append(cause(x.detach() * 2, x))
        with trace():
            found.append(cause(x.detach() * 2, x))

    with trace() as recorded:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert found == ["undetermined", "detached"] and recorded.ops == 0


@pytest.mark.parametrize("profiler_first", [True, False])
def test_the_profiler_sees_what_it_would_without_a_trace(profiler_first):
    cell, x = nn.LSTMCell(3, 3), leaf(1, 3)

    on_cpu = {"activities": [torch.profiler.ProfilerActivity.CPU]}

    def ops(profile):
        # On a GPU the profiler adds calls of its own, such as one cudaDeviceSynchronize at its end.
        return [event.name for event in profile.events() if event.name.startswith("aten::")]

    def profiled():
        with torch.profiler.profile(**on_cpu) as profile:
            cell(x)
        return ops(profile)

    plain = profiled()
    assert "aten::addmm" in plain  # an inner op
    if profiler_first:
        with torch.profiler.profile(**on_cpu) as profile, trace():
            cell(x), cell(x), cell(x)
        assert ops(profile) == plain * 3
    else:
        with trace():
            cell(x), cell(x)
            assert profiled() == plain
            assert cause(cell(x)[0].detach(), x) == "detached"


def test_past_max_ops_reports_say_so_and_blame_nothing():
    x = leaf()
    with trace(max_ops=5) as recorded:
        y = x
        for _ in range(10):
            y = y * 2
        y = y.detach() + leaf()
    report = explain(y, x, trace=recorded)
    assert recorded.truncated and recorded.ops == 5
    assert report.findings[0].cause == "undetermined" and "max_ops" in str(report)


@pytest.mark.parametrize("where", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cuts_are_found_on_every_device(where):
    layer, x = nn.Linear(3, 3, device=where), leaf(device=where)
    with trace():
        assert cause(layer(x.data), x) == "detached"
        assert cause(layer(x).argmax(), x) == "non-differentiable"
        (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x)
        finding = explain(slope.norm(), layer.weight).findings[0]
    assert finding.cause == "no-create-graph" and "autograd.grad(layer" in finding.message


def test_swap_tensors_works_during_and_after_a_trace():
    layer = nn.Linear(3, 3)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with trace() as recorded:
            layer(torch.ones(3))
            layer.double()
            y = layer(torch.ones(3).double()).detach()
        assert cause(y, layer.weight, recorded) == "detached"
        assert layer.float().weight.dtype == torch.float32
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_tensors_from_long_ago_are_still_known():
    cell, x = nn.LSTMCell(3, 3), leaf(1, 3)
    with trace() as recorded:
        (h, c), (viewed, written, element) = (
            cell(x),
            (x.exp(), x * 2, torch._foreach_neg([x, leaf()])[0]),
        )
        view, differentiated = viewed[0], x.sin()
        slope_of = differentiated.tanh().sum()
        kept = [x * step for step in range(300)]
        written.data.copy_(kept[0])
        (slope,) = torch.autograd.grad(slope_of, x)
        outputs = [c.detach() * 2, view.data * 2, element.detach() * 2, written.detach() * 2, slope]
    inputs = [h, c, viewed, element, kept[0], kept[1], differentiated]
    causes = [finding.cause for finding in explain(outputs, inputs, trace=recorded).findings]
    assert causes == ["dead-end", *["detached"] * 4, "dead-end", "no-create-graph"]


def test_a_partial_trace_proves_no_absence():
    encoder, head, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.ones(3)
    h = encoder(x)
    with trace() as recorded:
        y = head(h.detach())
    assert cause(y, encoder.weight, recorded) == "undetermined"
    assert cause(encoder(x).detach(), encoder.weight, recorded) == "undetermined"


def test_an_output_finished_after_the_trace_is_followed_back():
    x = leaf()
    with trace() as recorded:
        y = x.detach() * leaf()
    assert cause(y.pow(2).mean(), x, recorded) == "detached"
    assert cause(torch.autograd.graph.get_gradient_edge(y), x, recorded) == "detached"


def test_misuse():
    with pytest.raises(ValueError, match="max_ops is 0"):
        trace(max_ops=0)
    with pytest.raises(TypeError, match="max_ops is of type str"):
        trace("many")
    with pytest.raises(TypeError, match="trace is of type bool"):
        explain(leaf(), leaf(), trace=True)
    with pytest.raises(ValueError, match="recorded nothing"):
        explain(leaf(), leaf(), trace=trace())
    with trace() as used:
        pass
    with pytest.raises(RuntimeError, match="records once"):
        used.__enter__()


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("make", [lambda: torch.ones(2), lambda: torch.ones(4)[:2]])
def test_swap_tensors_works_under_any_name_and_on_views(make, is_open):
    a, b, original = make(), torch.zeros(2), torch._C._swap_tensor_impl
    with trace() as recorded:
        a + b
        if is_open:
            swap_tensors(a, b)
    if not is_open:
        swap_tensors(a, b)
    assert b.all() and not a.any() and recorded.ops
    del recorded
    assert torch._C._swap_tensor_impl is original


def test_a_plain_trace_leaves_the_class_of_modules_alone():
    before = dict(vars(nn.Module))
    with trace():
        assert dict(vars(nn.Module)) == before


def test_a_patch_that_another_library_has_wrapped_is_not_used_again(monkeypatch):
    x, before = leaf(), hooked_parts()
    with monkeypatch.context() as other:
        with trace():
            ours = torch.no_grad.__enter__
            other.setattr(torch.no_grad, "__enter__", lambda block: ours(block))
        with trace():
            with torch.no_grad():
                y = x * 2
            assert cause(y, x) == "no-grad"
    with trace():
        pass
    assert hooked_parts() == before
