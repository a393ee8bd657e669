"""Each fix for a missing gradient is followed, and the engine must then deliver one.

A program gets a layer and a batch, and returns its output, or (output, input) if the input is not
the layer's weight. A third item is a module that has to stay alive.
"""

import copy
import ctypes
import inspect  # noqa: F401  (for the edits, as are the others that seem unused)
import math
import os
import pickle
import sysconfig

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: F401
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import gradwalk
from tests.debug.causes.fixes.editing import Fixes
from tests.support import leaf

fix = Fixes()


def run(program):
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)
    with torch.enable_grad():
        result = program(layer, torch.randn(4, 3))
    return result if isinstance(result, tuple) else (result, layer.weight, layer)


def gets_gradient(program):
    output, wanted, *_ = run(program)
    try:
        output.backward(torch.rand_like(output) + 1)
    except RuntimeError:
        return False
    return wanted.grad is not None and 1e-5 < wanted.grad.abs().max() < math.inf


def diagnose(program):
    with gradwalk.trace():
        output, wanted, *_module = run(program)
        return gradwalk.explain(output, wanted, verify=True).findings[0]


def other():
    return nn.Linear(3, 3)


def straight_through(hard, x):
    return x + (hard - x).detach()


def library(source):
    """Names whose code looks like that of an installed package."""
    scope = {"torch": torch}
    file = os.path.join(sysconfig.get_path("purelib"), "vendor", "api.py")
    exec(compile(source, file, "exec"), scope)
    return type("vendor", (), {k: staticmethod(v) for k, v in scope.items() if callable(v)})


vendor = library("""
@torch.no_grad()
def predict(model, x):
    return model(x)

def evaluate(model, x):
    with torch.no_grad():
        return model(x)

def validate(step):
    with torch.no_grad():
        return step()

def test(step):
    with torch.inference_mode():
        return step()

def features(model, x):
    return model(x).detach()

def set_up():
    torch.set_grad_enabled(False)
""")


# Frozen


@fix("Call .requires_grad_() on it before", "y = x", "y = x.requires_grad_()")
def plain_input(layer, x):
    y = x
    return layer(y), y


@fix("take it from named_parameters()", "STATE", "dict(layer.named_parameters())")
def weights_from_before_the_trace(layer, x):
    weights = STATE
    return functional_call(layer, weights, x), weights["weight"]


STATE = other().state_dict()


@fix(
    "Differentiate the float tensor", "layer(rows), ids", "rows.retain_grad() or layer(rows), rows"
)
def token_ids(layer, x):
    ids = torch.tensor([0, 1])
    rows = nn.Embedding(2, 3)(ids)
    return layer(rows), ids


@fix("Leave it out here", "layer.requires_grad_(False)", "pass")
def turned_off(layer, x):
    layer.requires_grad_(False)
    return layer(x)


@fix("module.requires_grad_(True)", "layer.requires_grad = True", "layer.requires_grad_(True)")
def flag_on_a_module(layer, x):
    layer.requires_grad_(False)
    layer.requires_grad = True
    return layer(x)


@fix("on the model's input", "h = layer(x)", "h = layer(x.requires_grad_()); h.retain_grad()")
def activation_of_a_frozen_model(layer, x):
    layer.requires_grad_(False)
    h = layer(x)
    return other()(h), h


@fix("before that first use", "y = layer(x)", "y = layer(x.requires_grad_())")
@fix("run the computation again", "return y,", "return layer(x),")
def switched_on_late(layer, x):
    y = layer(x)
    x.requires_grad_()
    return y, x


# Detached and rewrapped


@fix("Remove .detach()", ".detach()", "")
def detach(layer, x):
    return other()(layer(x).detach())


@fix("without .data", ".data", "")
def data(layer, x):
    return other()(layer(x).data)


@fix("in the place of a write into .data", "state.data.copy_(layer(x))", "state = layer(x)")
def write_into_data(layer, x):
    state = torch.zeros(4, 3)
    state.data.copy_(layer(x))
    return other()(state)


@fix("Take a view of the tensor", "torch.empty(0).set_(w.untyped_storage(), 0, (9,))", "w.view(9)")
def storage(layer, x):
    w = torch.randn(3, 3, requires_grad=True)
    return torch.empty(0).set_(w.untyped_storage(), 0, (9,)) * leaf(9), w


@fix("in the place of the copy that this line makes", "torch.autograd.Variable", "")
def hidden_detach(layer, x):
    return other()(torch.autograd.Variable(layer(x)))


@fix("Keep the computed tensor as it is", "nn.Parameter(layer(x))", "layer(x)")
def new_parameter(layer, x):
    return other()(nn.Parameter(layer(x)))


@fix(".to(dtype, device) converts", "torch.tensor(h, dtype=torch.float64)", "h.to(torch.float64)")
def torch_tensor(layer, x):
    h = layer(x)
    return torch.tensor(h, dtype=torch.float64) * leaf()


@fix("Join the tensors with torch.stack", "torch.tensor", "torch.stack")
def list_of_losses(layer, x):
    return torch.tensor([layer(x).sum(), layer(x).mean()]) * leaf(2)


@fix("do not switch requires_grad on here", ".detach().requires_grad_()", "")
def new_leaf(layer, x):
    return other()(layer(x).detach().requires_grad_())


# Grad mode


@fix("Move this computation out of torch.no_grad()", "with torch.no_grad():", "if True:")
def no_grad(layer, x):
    with torch.no_grad():
        h = layer(x)
    return other()(h)


@fix("Remove the decorator", "    @torch.no_grad()\n", "")
def decorator(layer, x):
    @torch.no_grad()
    def encode():
        return layer(x)

    return other()(encode())


@fix("in the place of torch.inference_mode()", "torch.inference_mode()", "torch.no_grad()")
def enable_grad_in_inference_mode(layer, x):
    with torch.inference_mode(), torch.enable_grad():
        return layer(x)


@fix("Make it outside inference mode", "torch.inference_mode()", "torch.no_grad()")
def inference_tensor(layer, x):
    with torch.inference_mode():
        offset = torch.ones(3, requires_grad=True)
    return offset.sin() + leaf(), offset


@fix(
    "restore the mode when the block ends",
    "torch.set_grad_enabled(False)\n    layer(x).sum()",
    "with torch.no_grad(): layer(x).sum()",
)
def left_off(layer, x):
    torch.set_grad_enabled(False)
    layer(x).sum()
    return layer(x)


@fix("set_grad_enabled(True) after this call", "set_up()", "set_up(); torch.set_grad_enabled(True)")
def left_off_by_a_library(layer, x):
    vendor.set_up()
    return layer(x)


@fix("Call the function without its decorators", "vendor.predict", "inspect.unwrap(vendor.predict)")
def decorated_in_a_library(layer, x):
    return vendor.predict(layer, x)


@fix("Compute it outside that call", "vendor.evaluate(layer, x)", "layer(x)")
def block_in_a_library(layer, x):
    return vendor.evaluate(layer, x)


@fix("under `with torch.enable_grad():`", "return layer", "with torch.enable_grad(): return layer")
def called_back_without_grad(layer, x):
    def step():
        return layer(x)

    return vendor.validate(step)


@fix(
    "`with torch.inference_mode(False), torch.enable_grad():`",
    "return layer(x)",
    "with torch.inference_mode(False), torch.enable_grad(): return layer(x.clone())",
)
def called_back_in_inference_mode(layer, x):
    def step():
        return layer(x)

    return vendor.test(step)


@fix(
    "`with torch.inference_mode(False):`",
    "torch.enable_grad():",
    "torch.enable_grad(), torch.inference_mode(False):",
)
def enable_grad_in_a_librarys_inference_mode(layer, x):
    def step():
        with torch.enable_grad():
            return layer(x)

    return vendor.test(step)


@fix("call your own version of features()", "vendor.features(layer, x)", "layer(x)")
def detach_in_a_library(layer, x):
    return other()(vendor.features(layer, x))


@fix("Call the model itself", "drawn.logits[0]", "model(drawn.sequences).logits")
def generate(layer, x):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    drawn = model.generate(torch.tensor([[1, 2]]), **options)
    return drawn.logits[0], model.transformer.ln_f.weight


@fix(
    "Write the update out of place",
    "torch.optim.SGD([inner.weight], lr=0.1).step()\n    return inner(x)",
    "return functional_call(inner, {'weight': inner.weight - 0.1 * inner.weight.grad}, x)",
)
def inner_optimizer(layer, x):
    inner = other()
    loss = (inner(x) * layer(x)).sum()
    [inner.weight.grad] = torch.autograd.grad(loss, inner.weight, create_graph=True)
    torch.optim.SGD([inner.weight], lr=0.1).step()
    return inner(x)


# torch's own helpers


@fix("Pass create_graph=True to autograd.grad()", "sum(), x)", "sum(), x, create_graph=True)")
def gradient_penalty(layer, x):
    return torch.autograd.grad(layer(x.requires_grad_()).tanh().sum(), x)[0] * leaf()


@fix("create_graph=True to jacobian()", ", x)\n    return", ", x, create_graph=True)\n    return")
def jacobian(layer, x):
    slopes = torch.autograd.functional.jacobian(lambda z: layer(z).tanh(), x)
    return slopes * leaf()


@fix("state_dict(keep_vars=True)", "state_dict()", "state_dict(keep_vars=True)")
@fix("dict(model.named_parameters())", "layer.state_dict()", "dict(layer.named_parameters())")
def state_dict(layer, x):
    return other()(x @ layer.state_dict()["weight"])


@fix(
    "Stack the models' own parameters",
    'torch.func.stack_module_state(models)[0]["weight"]',
    "torch.stack([model.weight for model in models])",
)
def ensemble(layer, x):
    models = [layer, other()]
    return x @ torch.func.stack_module_state(models)[0]["weight"]


@fix(
    "Split the vector into a dict of views",
    "nn.utils.vector_to_parameters(vector, layer.parameters())\n    return layer(x)",
    "return functional_call(layer, {'weight': vector[:9].view(3, 3), 'bias': vector[9:]}, x)",
)
def vector_to_parameters(layer, x):
    vector = leaf(12)
    nn.utils.vector_to_parameters(vector, layer.parameters())
    return layer(x), vector


@fix("F.embedding(indices, tensor)", "nn.Embedding.from_pretrained(h)(ids)", "F.embedding(ids, h)")
def embedding_from_pretrained(layer, x):
    h, ids = layer(x), torch.tensor([0, 1])
    return other()(nn.Embedding.from_pretrained(h)(ids))


@fix("Use as_nested_tensor()", ".nested_tensor", ".as_nested_tensor")
def nested_tensor(layer, x):
    h = layer(x)
    return torch.nested.nested_tensor([h, h[:2]], layout=torch.jagged).values()


@fix("Do that step with ordinary ops", "nn.init.constant_(h, mean)", "mean.expand(3)")
def initialiser(layer, x):
    h, mean = torch.empty(3), layer(x).sum()
    return nn.init.constant_(h, mean) * leaf()


# No derivative


@fix("Call rsample()", ".sample()", ".rsample()")
def sample(layer, x):
    return other()(Normal(layer(x), 1).sample())


@fix("Put its log_prob(sample)", "action * leaf(4)", "policy.log_prob(action)")
@fix("F.gumbel_softmax", "action * leaf(4)", "F.gumbel_softmax(policy.logits, hard=True)")
def discrete_sample(layer, x):
    policy = Categorical(logits=layer(x))
    action = policy.sample()
    return action * leaf(4)


@fix("torch.sigmoid(k * (a - b))", "(layer(x) > 0.5).float()", "torch.sigmoid(5 * (layer(x) - .5))")
def comparison(layer, x):
    return other()((layer(x) > 0.5).float())


@fix("Use the scores and not the indices", "argmax(1).float()", "softmax(1) @ torch.arange(3.0)")
def argmax(layer, x):
    return (layer(x).argmax(1).float()) * leaf(4)


@fix(
    "Mix the rows", "table(logits.argmax(1))", "F.gumbel_softmax(logits, hard=True) @ table.weight"
)
def argmax_into_an_embedding(layer, x):
    logits, table = layer(x), nn.Embedding(3, 2)
    return table(logits.argmax(1))


@fix(
    "interpolate between the two nearest rows",
    "table(place.long())",
    "table(place.long()).lerp(table(place.long() + 1), place.frac()[..., None])",
)
def cast_to_indices(layer, x):
    place, table = layer(x).sigmoid() * 3, nn.Embedding(5, 2)
    return table(place.long())


@fix("class probabilities as its target", "scores[:, 0].long()", "scores")
def cast_to_targets(layer, x):
    scores = layer(x).softmax(1)
    return F.cross_entropy(other()(x), scores[:, 0].long())


@fix("`x + (x.round() - x).detach()`", "h.long().float()", "h + (h.round() - h).detach()")
def cast(layer, x):
    h = layer(x) * 10
    return other()(h.long().float())


@fix(
    "Use a smooth op in its place", "torch.bucketize(h, edges)", "(h[..., None] - edges).sigmoid()"
)
def bucketize(layer, x):
    h, edges = layer(x), torch.tensor([0.0, 0.5])
    return torch.bucketize(h, edges) * leaf(1)


@fix("Use .coalesce().values()", "._values()", ".coalesce().values()")
def sparse_values(layer, x):
    return torch.sparse_coo_tensor(torch.arange(4)[None], layer(x)[:, 0])._values() * leaf(4)


@fix(
    "torch.fake_quantize_per_tensor_affine()",
    "torch.quantize_per_tensor(layer(x), 0.1, 0, torch.qint8).dequantize()",
    "torch.fake_quantize_per_tensor_affine(layer(x), 0.1, 0, -128, 127)",
)
def quantised(layer, x):
    if not hasattr(torch, "quantize_per_tensor"):
        pytest.skip("this torch has no quantised tensors")
    return other()(torch.quantize_per_tensor(layer(x), 0.1, 0, torch.qint8).dequantize())


@fix(
    "torch.library.register_autograd",
    "# no formula",
    "torch.library.register_autograd(name, backward)",
)
def operator_without_a_formula(layer, x):
    def backward(ctx, grad):
        return 2 * grad

    name = f"gradwalk_fixes::double{len(OPERATORS)}"
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, "cpu", lambda h: torch.from_numpy(h.detach().numpy() * 2))
    OPERATORS.append(getattr(torch.ops.gradwalk_fixes, name.partition("::")[2]))
    # no formula
    return OPERATORS[-1](layer(x))


OPERATORS = []


# Leaving torch


@fix("Compute with the tensor itself", ".item()", "")
def item(layer, x):
    scale = layer(x).norm().item()
    return other()(x) * scale


@fix("Compute with torch's functions", "math.sqrt", "torch.sqrt")
def conversion(layer, x):
    return other()(x) * math.sqrt(layer(x).square().sum())


@fix("Do this computation with torch's ops", "np.tanh(h.detach().numpy())", "torch.tanh(h)")
def numpy(layer, x):
    h = layer(x)
    return other()(torch.as_tensor(np.tanh(h.detach().numpy())))


@fix("what is stored and loaded has no history", "pickle.loads(sent)", "h.clone()")
def pickled(layer, x):
    h = layer(x)
    sent = pickle.dumps(h)
    return other()(pickle.loads(sent))


@fix("ops that take a tensor there", "torch.full((3,), h.detach())", "h.expand(3)")
def number_argument(layer, x):
    h = layer(x).sum()
    return torch.full((3,), h.detach()) * leaf()


@fix("Launch the kernel from the forward", "other()(launch(", "other()(Kernel.apply(")
def kernel(layer, x):
    def launch(h):
        result = torch.empty_like(h)
        ctypes.memmove(result.data_ptr(), h.data_ptr(), h.nbytes)
        return result

    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: launch(h))
        backward = staticmethod(lambda ctx, grad: grad)

    return other()(launch(layer(x)))


# Functions and checkpoints


@fix("Return a gradient for this argument", "(grad, None)", "(grad, grad)")
def backward_returns_none(layer, x):
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, grad: (grad, None))

    return Add.apply(other()(x), layer(x))


@fix("Return this argument's true gradient", "grad * 0", "grad * 2")
def backward_returns_zeros(layer, x):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h * 2)
        backward = staticmethod(lambda ctx, grad: grad * 0)

    return Double.apply(layer(x))


@fix("not marked as non-differentiable", "ctx.mark_non_differentiable(y)", "pass")
def marked_result(layer, x):
    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            y = h * 2
            ctx.mark_non_differentiable(y)
            return y

        backward = staticmethod(lambda ctx, grad: grad * 2)

    return other()(Marked.apply(layer(x)))


@fix(
    "Pass the tensor to Shift.apply() too",
    *("ctx, h:", "ctx, h, bias:", "h + layer.bias", "h + bias"),
    *(
        "grad: grad",
        "grad: (grad, grad.sum(0))",
        "apply(other()(x)",
        "apply(other()(x), layer.bias",
    ),
)
def captured_by_a_function(layer, x):
    class Shift(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h + layer.bias)
        backward = staticmethod(lambda ctx, grad: grad)

    return Shift.apply(other()(x)), layer.bias


@fix(
    "return it from forward as a tensor of its own",
    *("return h + 1", "return h + 1, kept[0]", "grad: grad", "grad, more: grad + 2 * more"),
    *("Leaky.apply(layer(x))", "_, kept[0] = Leaky.apply(layer(x))"),
)
def leaked_from_a_function(layer, x):
    kept = []

    class Leaky(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            kept.append(h * 2)
            return h + 1

        backward = staticmethod(lambda ctx, grad: grad)

    Leaky.apply(layer(x))
    return other()(kept[0])


@fix("Pass use_reentrant=False.", "use_reentrant=True", "use_reentrant=False")
def reentrant_checkpoint(layer, x):
    return other()(checkpoint(layer, x, use_reentrant=True))


@fix("Call model.gradient_checkpointing_enable(", ": True}", ": False}")
def checkpoints_of_transformers(layer, x):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=3, n_layer=1, n_head=1, use_cache=False)
    model = transformers.GPT2Model(config)
    model.wpe.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    return model(inputs_embeds=x[None]).last_hidden_state, model.h[0].mlp.c_fc.weight


# Another tensor in its place


@fix("Ask about the new tensor", "), old", "), layer.weight")
def assigned_anew(layer, x):
    old = layer.weight
    layer.weight = nn.Parameter(torch.eye(3))
    return layer(x), old


@fix("Differentiate the tensors that were passed in", "layer.weight", "given['weight']")
def functional_call_on_other_weights(layer, x):
    given = {"weight": leaf(3, 3)}
    return functional_call(layer, given, x), layer.weight


@fix("Read the weights from the module's attributes", "self.kept[0])", "self.weight)")
def cached_weights(layer, x):
    class Cached(nn.Linear):
        def forward(self, h):
            return F.linear(h, self.kept[0])

    cached, given = Cached(3, 3), leaf(3, 3)
    cached.kept = [cached.weight]
    return functional_call(cached, {"weight": given}, x), given


@fix(
    "run the original with torch.func.functional_call",
    "copy.deepcopy(layer)(x)",
    "functional_call(layer, {n: p.clone() for n, p in layer.named_parameters()}, x)",
)
def deepcopy(layer, x):
    return copy.deepcopy(layer)(x)


@fix("Use the out-of-place form", "h.relu_()", "z = h.relu(); h.retain_grad()")
def changed_after_use(layer, x):
    h = layer(x)
    y = h.sum()
    h.relu_()
    return y, h


@fix("Differentiate the whole tensor", "y, x[:, 0]", "y, x")
def sliced_afterwards(layer, x):
    y = layer(x.requires_grad_())
    return y, x[:, 0]


@fix("Differentiate the parts", "torch.cat([a, b])", "a")
def joined_afterwards(layer, x):
    a, b = leaf(), leaf()
    return layer(a + b), torch.cat([a, b])


@fix(
    "Make this tensor before the forward pass",
    *("y = layer(a + b)", "both = torch.cat([a, b]).requires_grad_(); y = layer(both.view(2, 3))"),
    *("y, torch.cat([a, b]).requires_grad_()", "y, both"),
)
def joined_afterwards_from_constants(layer, x):
    a, b = torch.rand(3), torch.rand(3)
    y = layer(a + b)
    return y, torch.cat([a, b]).requires_grad_()


@fix("Differentiate the original and apply", "y, x.flatten()", "y, x")
def flattened_afterwards(layer, x):
    y = layer(x.requires_grad_())
    return y, x.flatten()


@fix("Call .retain_grad() on it before backward", "h = layer(x)", "h = layer(x); h.retain_grad()")
def non_leaf(layer, x):
    h = layer(x)
    return h.tanh(), h


@fix("convert before wrapping", "(torch.ones(3)).double()", "(torch.ones(3).double())")
def moved_after_wrapping(layer, x):
    gain = nn.Parameter(torch.ones(3)).double()
    return x * gain, gain


# No part in the output


@fix("Add the result to the loss", "return main", "return main + extra")
def dead_end(layer, x):
    main, extra = other()(x).sum(), layer(x).sum()  # noqa: F841
    return main


@fix(
    "ask about the tensor that the output does use",
    "r.weight\n",
    "r.parametrizations.weight.original\n",
)
def parametrized_weight(layer, x):
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    return layer(x), layer.weight


@fix("non-linearity such as tanh", "layer(x).sum()", "layer(x).tanh().sum()")
def second_derivative_of_a_linear_map(layer, x):
    x.requires_grad_()
    return torch.autograd.grad(layer(x).sum(), x, create_graph=True)[0], x


@fix("Add a term on the result's own value", "return slope,", "return slope + y,")
def bias_under_a_gradient_penalty(layer, x):
    y = layer(x.requires_grad_()).sum()
    [slope] = torch.autograd.grad(y, x, create_graph=True)
    return slope, layer.bias


@fix("Use it in that module's forward", "super().forward(h)", "super().forward(h) * self.gain")
def never_read(layer, x):
    class Scaled(nn.Linear):
        def forward(self, h):
            return super().forward(h)

    scaled = Scaled(3, 3)
    scaled.gain = nn.Parameter(torch.ones(3))
    return scaled(x), scaled.gain, scaled


@fix("Call the module", "return self.body(h)", "return self.head(self.body(h))")
def never_called(layer, x):
    class Net(nn.ModuleDict):
        def forward(self, h):
            return self.body(h)

    net = Net({"body": other(), "head": layer})
    return net(x), layer.weight, net


@fix("Check that the code which uses it runs", "if False", "if True")
def never_used(layer, x):
    gain = leaf()
    return layer(x) * (gain if False else 1), gain


@fix(
    "with torch.nn.utils.parametrize",
    "attention.out_proj.adapter = adapter",
    "parametrize.register_parametrization(attention.out_proj, 'weight', adapter)",
)
def adapter_on_out_proj(layer, x):
    attention, adapter = nn.MultiheadAttention(3, 1), layer
    attention.out_proj.adapter = adapter
    return attention(x, x, x)[0], adapter.weight, attention


# Zeros


@fix("pass the gradient straight through", "h.sign()", "straight_through(h.sign(), h)")
@fix("Use a smooth stand-in", "sign", "tanh")
def sign(layer, x):
    h = layer(x)
    return h.sign()


@fix("Take the softmax over all the scores", "[:, :1].softmax(1)", ".softmax(1)[:, :1]")
@fix("use torch.sigmoid", "softmax(1)", "sigmoid()")
def softmax_of_one(layer, x):
    return layer(x)[:, :1].softmax(1)


@fix("binary_cross_entropy_with_logits", "F.cross_entropy", "F.binary_cross_entropy_with_logits")
def cross_entropy_of_one_logit(layer, x):
    return F.cross_entropy(layer(x)[:, :1], torch.ones(4, 1))


@fix("Leave the norm out", "nn.LayerNorm(1)", "")
@fix("take it over more than one element", "(1)(layer(x)[:, :1])", "(3)(layer(x))")
def layer_norm_of_one(layer, x):
    return nn.LayerNorm(1)(layer(x)[:, :1])


@fix("take it over more than one element", "GroupNorm(3", "GroupNorm(1")
def group_norm_of_one(layer, x):
    # In float32, the rounding noise of some CPUs is large enough to pass for a gradient.
    return nn.GroupNorm(3, 3).double()(layer(x).double())


@fix('Pass mode="bilinear"', "nearest", "bilinear")
def nearest_neighbour(layer, x):
    grid = layer(x)[None, None, :, :2].tanh()
    return F.grid_sample(torch.rand(1, 1, 5, 5), grid, mode="nearest", align_corners=True)


@fix("Check the index", "[0]", "[-1]")
def wrong_part_of_a_stack(layer, x):
    states = torch.stack([other()(x), layer(x)], 1)
    return states.transpose(0, 1)[0].tanh()


@fix("Draw the noise apart", "torch.normal(mean, std)", "mean + std * torch.randn_like(std)")
def normal(layer, x):
    mean, std = layer(x), torch.ones(4, 3)
    return torch.normal(mean, std)


@fix("Write into another one, or add to it", "copy_", "add_")
def overwritten(layer, x):
    return layer(x).copy_(other()(x))


@fix("Start one of the factors", "nn.init.zeros_(up.weight)", "pass")
def both_factors_zero(layer, x):
    up = nn.Linear(3, 3, bias=False)
    nn.init.zeros_(up.weight)
    nn.init.zeros_(layer.weight)
    return up(F.linear(x, layer.weight))


@fix("they may be saturated, clamped", " - 100", "")
def dead_relu(layer, x):
    return (layer(x) - 100).relu()


@fix("Look for a hook on the tensor", "layer.weight.register_hook(torch.zeros_like)", "pass")
def zeroing_hook(layer, x):
    layer.weight.register_hook(torch.zeros_like)
    return layer(x)


@fix("Detach one of the two uses", "keepdim=True)", "keepdim=True).detach()")
@fix("take that over more than one element", "topk(1)", "topk(2)")
def gate_divided_by_its_sum(layer, x):
    gate = layer(x).softmax(1).topk(1).values
    return gate / gate.sum(1, keepdim=True)


@fix("Detach one of the uses that undo each other", "- h", "- h.detach()")
def added_and_subtracted(layer, x):
    h = layer(x)
    return (other()(x) + h) - h


@fix(
    "Scale the loss with torch.amp.GradScaler",
    *("return loss", "return torch.amp.GradScaler('cpu').scale(loss)"),
)
def underflow(layer, x):
    with torch.autocast("cpu", torch.float16):
        loss = layer(x).float().sum() * 1e-9
    return loss


# Several cuts in a row


@fix(
    "Remove .detach(). Then, at test_cuts.py",
    *(".detach()", "", "(h > 0).float()", "torch.sigmoid(5 * h)"),
)
def two_cuts(layer, x):
    h = layer(x).detach()
    return other()((h > 0).float())


@fix(
    "Move this computation out of torch.no_grad(). Then, at",
    *("with torch.no_grad():", "if True:", ".data", "", ".item()", ""),
)
def three_cuts(layer, x):
    with torch.no_grad():
        h = layer(x)
    size = h.data.norm()
    scale = size.item()
    return other()(x) * scale


@fix(
    "pass the gradient straight through it", "h.detach().round()", "straight_through(h.round(), h)"
)
def detach_before_rounding(layer, x):
    h = layer(x)
    return other()(h.detach().round())


@fix("Remove .detach()", ".detach()", "", "copy.deepcopy", "torch.clone")
def copy_of_a_detached_tensor(layer, x):
    return copy.deepcopy(layer(x).detach()) * leaf()


@fix(
    "compute it with ops of its own",
    "torch.native_layer_norm(h, [3], None, None, 1e-5)[1]",
    "h.mean(1)",
)
def statistics_of_a_norm(layer, x):
    h = layer(x)
    return torch.native_layer_norm(h, [3], None, None, 1e-5)[1] * leaf(1)


@fix("Wrap that kernel in a custom", "other()(launch(", "other()(Kernel.apply(")
def kernel_on_storages(layer, x):
    def launch(h):
        result = torch.empty_like(h)
        ctypes.memmove(result.untyped_storage().data_ptr(), h.untyped_storage().data_ptr(), 48)
        return result

    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: launch(h))
        backward = staticmethod(lambda ctx, grad: grad)

    return other()(launch(layer(x)))


# Nodes that raise


@fix("sdpa_kernel(SDPBackend.MATH)", "out = F", "with sdpa_kernel(SDPBackend.MATH): out = F")
def attention_twice(layer, x):
    q = layer(x)[None, None]
    out = F.scaled_dot_product_attention(q, q, q)
    return torch.autograd.grad(out.square().sum(), q, create_graph=True)[0]


@fix("Compute the distances with plain ops", "torch.cdist(a, x)", "(a[:, None] - x).norm(dim=-1)")
def cdist_twice(layer, x):
    if torch.__version__ >= (2, 14):
        pytest.skip("this torch has the second derivative")
    a = layer(x)
    return torch.autograd.grad(torch.cdist(a, x).sum(), a, create_graph=True)[0]


@fix(
    "Use nn.Embedding, and sum", 'F.embedding_bag(ids, h, mode="sum")', "F.embedding(ids, h).sum(1)"
)
def embedding_bag_twice(layer, x):
    h, ids = layer(x), torch.tensor([[0, 1]])
    bags = F.embedding_bag(ids, h, mode="sum")
    return torch.autograd.grad(bags.square().sum(), h, create_graph=True)[0]


@fix("Use the form that is not in place", "asinh_", "asinh")
def asinh_in_place(layer, x):
    return layer(x).asinh_()


@fix(
    "Take the indices from a detached tensor",
    "h.unique()",
    "h.new_zeros(12).scatter(0, h.detach().unique(return_inverse=True)[1], h)",
)
def unique(layer, x):
    h = layer(x).flatten()
    return h.unique()


@fix("Its derivative would be zero", "h // 2", "(q := h / 2) + (q.floor() - q).detach()")
def floor_divide(layer, x):
    h = layer(x)
    return h // 2


@fix("Use torch.linalg.qr", "torch.geqrf", "torch.linalg.qr")
def geqrf(layer, x):
    return torch.geqrf(layer(x))[0]


@fix("or detach that op's inputs", "igamma(h, h)", "igamma(h.detach(), h)")
def igamma(layer, x):
    h = layer(x).exp()
    return torch.igamma(h, h)


@fix("drop the decorator", "        @torch.autograd.function.once_differentiable\n", "")
def once_differentiable(layer, x):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h * 2)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * 2

    h = layer(x)
    return torch.autograd.grad(Double.apply(h).square().sum(), h, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", fix, ids=str)
def test_the_fix_brings_a_gradient(case):
    assert not gets_gradient(case.program)
    finding = diagnose(case.program)
    assert case.says in (finding.fix or ""), finding
    followed = case.followed()
    assert gets_gradient(followed)
    assert diagnose(followed).ok
