"""Where edges and the engine disagree, and what gradwalk says there. docs/limits.md lists them.

FSDP and DDP are in distributed_program.py, and reentrant checkpoints in test_queries.py.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import HiddenGraphWarning, explain, leaves, path, reachable, stats
from tests.support import engine_reaches, leaf, run_code


def agrees(outputs, inputs):
    answers = reachable(outputs, inputs)
    assert answers == engine_reaches(outputs, inputs)
    return list(answers)


def verified(output, wanted):
    return explain(output, wanted, verify=True).findings[0]


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize(
    "convert", [nn.Module.double, lambda m: setattr(m.weight, "data", m.weight.data.double())]
)
def test_a_new_dtype_after_the_forward(convert):
    layer = nn.Linear(3, 1)
    y = layer(torch.ones(3))
    convert(layer)
    with pytest.warns(HiddenGraphWarning, match="dtype"):
        assert agrees(y, [layer.weight]) == [False]
    assert explain(y, layer.weight).findings[0].status == "reachable"
    y.backward()
    assert layer.weight.grad is not None


def test_foreach_is_routed_by_element():
    a, b = [leaf() for _ in range(2)], [leaf() for _ in range(2)]
    y = torch._foreach_mul(a, b)[1]
    assert agrees(y, a + b) == [False, True, False, True]
    assert {id(t) for t in leaves(y)} == {id(a[1]), id(b[1])} and path(y, a[0]) is None


def test_a_function_makes_zeros_of_what_routing_drops():
    x = leaf()
    y = torch._foreach_exp([Doubles.apply(x), leaf()])[1]
    assert agrees(y, [x]) == [True] and path(y, x)
    assert explain(y, x).findings[0].cause == verified(y, x).cause == "zero-gradient"


def test_outputs_without_a_derivative():
    x = leaf(2, 2)
    sign, size = torch.linalg.slogdet(x)
    _, mean, _ = torch.native_group_norm(x[None], None, None, 1, 2, 2, 1, 1e-5)
    for output in (sign, mean, torch.linalg.vector_norm(x, 0)):
        agrees(output, [x])
    assert agrees(size, [x]) == [True] and not reachable(sign, x)
    assert "slogdet" in explain(sign, x).findings[0].message.lower()


@pytest.mark.filterwarnings("ignore:.*autograd kernel")
def test_an_operator_without_autograd():
    with torch.library._scoped_library("gradwalk_test", "DEF") as library:
        library.define("opaque(Tensor x) -> Tensor")
        library.impl("opaque", lambda x: x.detach() * 2, "CPU")
        x = leaf()
        with gradwalk.trace():
            y = torch.ops.gradwalk_test.opaque(x)
            finding = explain(y, x).findings[0]
        assert agrees(y, [x]) == [False]
    assert "WarnNotImplemented" in finding.message and "opaque(x)" in finding.message


def test_double_backward_of_a_convolution_is_settled_by_verify():
    x, weight = leaf(1, 1, 3), leaf(1, 1, 2)
    (slope,) = torch.autograd.grad(F.conv1d(x, weight).sum(), x, create_graph=True)
    assert reachable(slope, x) and engine_reaches(slope, [x]) == [False]
    assert verified(slope, x).status == "unreachable"


def test_a_hook_that_drops_the_gradient_is_settled_by_verify():
    x = leaf()
    h = x.exp()
    h.grad_fn.register_hook(lambda grad_inputs, grad_outputs: (None,))
    assert reachable(h.sum(), x) and verified(h.sum(), x).status == "unreachable"


def test_a_compiled_region_hides_a_detach():
    a, b = leaf(), leaf()
    y = torch.compile(lambda a, b: a * b.detach(), backend="aot_eager")(a, b)
    assert reachable(y, b) and "compiled region" in explain(y, b).findings[0].message
    finding = verified(y, b)
    assert not finding.ok or "Not verified" in finding.message
    y.sum().backward()


def test_a_backward_hook_turns_none_into_zeros():
    class First(nn.Module):
        def forward(self, a, b):
            return a * b.detach()

    module, a, b = First(), leaf(), leaf()
    module.register_full_backward_hook(lambda *_: None)
    with gradwalk.trace():
        y = module(a, b)
        assert agrees(y, [b]) == [True]
        finding = verified(y, b)
    assert finding.cause == "zero-gradient" and "b.detach()" in finding.message


def freed(x):
    y = x.exp().sum()
    y.backward()
    return y


def second_order_of_once_differentiable(x):
    return torch.autograd.grad(Doubles.apply(x).pow(2).sum(), x, create_graph=True)[0] * x


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x // 2,
        lambda x: torch.heaviside(x, torch.ones(1)),
        freed,
        lambda x: x.exp().add_(1),
    ],
)
def test_where_the_engine_raises_the_edges_decide(forward):
    x = leaf()
    y = forward(x)
    assert reachable(y, x) and "Not verified" in verified(y, x).message
    with pytest.raises(RuntimeError):
        torch.autograd.grad(y.sum(), x)


def test_an_error_node_is_named():
    x = leaf()
    y = second_order_of_once_differentiable(x)
    [stub] = [t for t in leaves(y) if t is not x]
    assert reachable(y, x) and "Error node" in explain(y, stub).findings[0].message


def test_no_saved_tensor_is_unpacked():
    calls, x = [], leaf()
    y = checkpoint(lambda t: calls.append(1) or t.exp().sin(), x, use_reentrant=False)
    assert reachable(y, x) and stats(y) and explain(y, x) and calls == [1]


def test_views_whose_base_changed():
    base, added = leaf(2, 2).clone(), leaf()
    view, (row, _) = base[0], base.unbind()
    base += added.sum()
    with torch.inference_mode():
        assert reachable(view, added)
    assert engine_reaches(view, [added]) == [True]
    with pytest.raises(ValueError, match=r"inputs\['row'\] is a view .* Clone it"):
        reachable(base, {"row": row})


class Tagged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Tagged.calls += 1
        return super().__torch_function__(func, types, args, kwargs)


KINDS = {
    "subclass": (lambda: torch.rand(3).as_subclass(Tagged), torch.exp),
    "sparse": (lambda: torch.eye(3).to_sparse(), lambda x: x * 2),
    "csr": (lambda: torch.eye(3).to_sparse_csr(), lambda x: x.to_dense()),
    "complex": (lambda: torch.rand(3, dtype=torch.cfloat), lambda x: x.conj() * x),
    "nested": (lambda: torch.nested.nested_tensor([torch.rand(2), torch.rand(3)]), torch.relu),
    "jagged": (
        lambda: torch.nested.nested_tensor(
            [torch.rand(2, 2), torch.rand(3, 2)], layout=torch.jagged
        ),
        torch.sin,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_tensor(kind):
    make, forward = KINDS[kind]
    used, cut = make().requires_grad_(), make().requires_grad_()
    with gradwalk.trace() as trace:
        outputs = [forward(used), forward(cut.detach())]
    calls = Tagged.calls
    assert reachable(outputs, [used, cut]).count(True) == 1 and Tagged.calls == calls
    assert agrees(outputs, [used, cut]) == [True, False]
    report = explain(outputs, [used, cut], trace=trace, verify=True)
    assert [finding.cause for finding in report.findings] == [None, "detached"]


def test_inside_vmap_there_is_an_error_and_outside_an_answer():
    x = leaf(2, 3)
    with pytest.raises(ValueError, match="vmap"):
        torch.vmap(lambda row: reachable(row.exp(), row))(x)
    assert agrees(torch.vmap(torch.exp)(x), [x]) == [True]
    with gradwalk.trace():
        finding = explain(torch.vmap(lambda row: row.detach() * 2)(x), x).findings[0]
    assert finding.cause in ("detached", "undetermined")


def test_inside_func_grad():
    outside = leaf()

    def loss(a, b):
        y = (a * outside).sum() + b.detach().sum()
        assert reachable(y, [a, b]) == [True, False]
        with pytest.raises(ValueError, match="outside the running torch"):
            reachable(y, outside)
        return y

    assert torch.func.grad(loss, (0, 1))(torch.ones(3), torch.ones(3))[1].sum() == 0


def test_inside_inference_mode():
    x = leaf()
    y = x.exp()
    with torch.inference_mode():
        assert reachable(y, x) and not reachable(x.exp(), x) and verified(y, x).verified


@pytest.mark.filterwarnings("ignore")
def test_inside_compiled_code():
    @torch.compile(backend="eager")
    def step(a, b):
        y = a.exp() + b.detach()
        return list(reachable(y, [a, b]))

    assert step(leaf(), leaf()) == [True, False]


def test_cudnn_batch_norm_and_attention_on_meta():
    x, weight, bias = leaf(2, 3, 4, 4, device="meta"), leaf(device="meta"), leaf(device="meta")
    y = torch.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]
    assert "CudnnBatchNormBackward0" in stats(y).ops and reachable(y, [x, weight, bias]).all()
    q, k, v = (leaf(1, 2, 4, 8, device="meta", dtype=torch.half) for _ in range(3))
    y = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v.detach())[0]
    assert reachable(y, [q, k, v]) == [True, True, False]


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_fake_cuda_tensors():
    program = """
        import torch, gradwalk
        from torch._subclasses.fake_tensor import FakeTensorMode
        with FakeTensorMode():
            a, b = (torch.empty(3, 3, device="cuda", requires_grad=True) for _ in range(2))
            print((a @ a).device.type, flush=True)
            with gradwalk.trace() as trace:
                y = (a @ a).detach() @ b
        print(gradwalk.reachable(y, [a, b]), gradwalk.explain(y, a, trace=trace).groups[0].cause)
    """
    result = run_code(program, check=False)
    if not result.stdout and "CUDA" in result.stderr:
        pytest.skip("without a driver, this torch aborts before gradwalk is called")
    assert result.stdout == "cuda\n[False, True] detached\n", result.stderr
