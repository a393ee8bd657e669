"""Broken programs in many shapes. The causes are model-labelled; the engine checks each status.

A program gets a layer and a batch, and returns its output, or (output, input) if the input is not
the layer's weight. `# <-` marks the line to blame.
"""

import copy
import ctypes
import inspect
import io
import linecache
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import gradwalk
from tests.debug.causes import helpers
from tests.support import leaf

PROGRAMS = []


def program(cause, says=""):
    def register(function):
        PROGRAMS.append(pytest.param(function, cause, says, id=function.__name__))
        return function

    return register


def other():
    return nn.Linear(3, 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("verify", [False, True])
def check(function, cause, says, verify):
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    with gradwalk.trace() as trace:
        result = function(layer, x)
    output, wanted = result if isinstance(result, tuple) else (result, layer.weight)
    finding = gradwalk.explain(output, wanted, trace=trace, verify=verify).findings[0]

    assert finding.cause == cause, finding.message
    assert says in f"{finding.message} {finding.fix}"
    if cause != "unused" and (finding.line or "# <-" in inspect.getsource(function)):
        assert "# <-" in linecache.getline(finding.file or "", finding.line or 0), finding.message

    if wanted.requires_grad and not wanted.is_leaf:
        wanted.retain_grad()
    wanted.grad = None
    if output.requires_grad:
        output.backward(torch.randn_like(output))
    assert finding.status == ("unreachable" if wanted.grad is None else "reachable")
    assert cause != "zero-gradient" or not wanted.grad.any()


# Helpers, loops and decoys


@program("detached", "Remove .detach()")
def helper_in_another_file(layer, x):
    return helpers.as_features(layer(x)) * leaf(12)


@program("no-grad", "decorated")
def decorated_helper(layer, x):
    return other()(helpers.embed(layer, x))


@program("detached")
def one_step_of_a_loop(layer, x):
    h, cell, history = layer(x), other(), []
    for step in range(6):
        history.append(h.detach().clone())
        if step == 3:
            h = h.detach()  # <-
        h = cell(h).tanh()
    return h


@program("detached")
def harmless_cuts_come_first(layer, x):
    h = layer(x)
    h = h - h.max().detach()
    h = h * (h > -1)
    h = h + (h.round() - h).detach()
    return other()(h.detach())  # <-


@program("detached", "second cut follows: non-differentiable")
def two_cuts_in_a_row(layer, x):
    h = layer(x).detach()  # <-
    picked = h.argmax(1)
    return nn.Embedding(3, 2)(picked)


@program("detached")
def gan_with_an_optimizer_step_between(layer, x):
    critic, fake = other(), layer(x)
    optimizer = torch.optim.Adam(critic.parameters())
    critic(fake.detach()).mean().backward()
    optimizer.step()
    return critic(fake.detach())  # <-


@program("detached")
def addresses_are_reused(layer, x):
    h = layer(x)
    for _ in range(500):
        h.detach().sum()
        torch.ones(4, 3).add(1)
    return other()(h.data)  # <-


# In-place writes and views


@program("detached")
def written_into_a_slice_and_read_through_an_older_view(layer, x):
    table = torch.zeros(5, 3)
    flat = table.view(-1)
    table[1:] = layer(x).detach()  # <-
    return flat * leaf(15)


@program("detached", "alias")
def written_through_data(layer, x):
    state = torch.zeros(4, 3)
    state.data.copy_(layer(x))  # <-
    return other()(state)


@program("detached")
def assigned_to_data(layer, x):
    head = other()
    head.weight.data = layer.weight * 2  # <-
    return head(x)


@program("detached")
def detached_in_place(layer, x):
    h = layer(x)
    h.detach_()  # <-
    return other()(h)


@program("dead-end")
def buffer_overwritten_before_use(layer, x):
    scratch = torch.zeros(4, 3)
    h = layer(x)  # <-
    scratch.copy_(h.detach())
    scratch[:] = x
    return other()(scratch)


@program("derived-input", "in place")
def changed_after_its_use(layer, x):
    h = layer(x)
    y = h.sum()
    h.relu_()  # <-
    return y, h


@program("dead-end")
def foreach_keeps_elements_apart(layer, x):
    h = layer(x)
    _, kept = torch._foreach_mul([h, other()(x)], 2.0)  # <-
    return kept


# Grad mode


@program("no-grad", "inference_mode")
def inference_mode(layer, x):
    with torch.inference_mode():
        h = layer(x)  # <-
    return other()(h.clone())


@program("no-grad")
def bare_switch_that_was_undone(layer, x):
    torch.set_grad_enabled(False)
    h = layer(x)  # <-
    torch.set_grad_enabled(True)
    return other()(h)


@program("no-grad")
def switch_as_a_block(layer, x):
    with torch.set_grad_enabled(False):
        return layer(x)  # <-


@program("no-grad")
def view_made_without_grad(layer, x):
    with torch.no_grad():
        transposed = layer.weight.t()  # <-
    return x @ transposed


@program("no-grad")
def inner_update_in_place(layer, x):
    rate = leaf(1)
    with torch.no_grad():
        layer.weight -= rate * 0.1  # <-
    return layer(x), rate


@program("enabled-late")
def unfrozen_after_the_forward(layer, x):
    layer.requires_grad_(False)
    y = other()(layer(x))
    layer.weight.requires_grad = True  # <-
    return y


# New leaves and discrete values


@program("rewrapped", "torch.stack")
def list_of_losses_with_requires_grad(layer, x):
    parts = [layer(x).sum(), layer(x).mean()]
    return torch.tensor(parts, requires_grad=True).sum()  # <-


@program("rewrapped", "retain_grad")
def detach_then_requires_grad(layer, x):
    return other()(layer(x).clone().detach().requires_grad_())  # <-


@program("rewrapped")
def old_style_variable(layer, x):
    return torch.autograd.Variable(layer(x).sum(), requires_grad=True)  # <-


@program("non-differentiable", "integer")
def integer_cast(layer, x):
    return (layer(x) * 10).long().float() * leaf()  # <-


@program("non-differentiable", "log_prob")
def discrete_sample(layer, x):
    policy = torch.distributions.Categorical(logits=layer(x))
    return nn.Embedding(3, 2)(policy.sample())  # <-


@program("non-differentiable", "indices")
def argmax_as_a_python_index(layer, x):
    best = layer(x)[0].argmax()  # <-
    index = int(best)
    return leaf()[index]


# Numbers that leave torch


@program("left-torch", "inferred")
def number_changed_on_other_lines(layer, x):
    h = layer(x)
    logged = h.mean().item()
    spread = h.std().item()  # <-
    weight = math.exp(-spread)
    weight = min(weight, 10) + 1
    print(logged)
    return other()(x) * weight


@program("undetermined", "cannot be traced")
def number_through_two_helpers(layer, x):
    return helpers.rescale(other()(x), helpers.magnitude(layer(x)))


@program("undetermined", "cannot be traced")
def number_kept_in_an_object(layer, x):
    meter = helpers.Meter()
    for row in x:
        meter.update(layer(row).sum().item())  # <-
    return other()(x) + meter.mean(4)


@program("undetermined", "cannot be traced")
def number_out_of_one_module_and_into_another(layer, x):
    class Size(nn.Module):
        def forward(self, h):
            return h.norm().item()  # <-

    class Scale(nn.Module):
        def forward(self, h, factor):
            return h * factor

    measure = Size()
    return Scale()(other()(x), measure(layer(x)) + 1)


@program("left-torch")
def method_chain_across_lines(layer, x):
    array = (
        layer(x)
        .detach()
        .numpy()  # <-
    )  # fmt: skip
    return other()(torch.tensor(array + 1))


@program("left-torch", "kernel")
def kernel_outside_torch(layer, x):
    h, result = layer(x), torch.empty(4, 3)
    ctypes.memmove(result.data_ptr(), h.data_ptr(), 48)  # <-
    return other()(result)


@program("left-torch", "autograd.Function")
def kernel_adds_into_zeros_through_a_view(layer, x):
    h, result = layer(x).contiguous(), torch.zeros(2, 4, 3)
    source = h.data_ptr()  # <-
    target = result[1].data_ptr()
    ctypes.memmove(target, source, 48)
    return other()(result.sum(0))


@program("left-torch", "kernel")
def kernel_is_given_a_detached_tensor(layer, x):
    h, result = layer(x), x.new_empty(4, 3)
    helpers.launch(h.detach(), result)  # <-
    return other()(result)


@program("undetermined", "kernel")
def kernel_on_addresses_that_were_never_seen_taken(layer, x):
    h, result = layer(x), torch.empty(4, 3)
    ctypes.memmove(result.untyped_storage().data_ptr(), h.untyped_storage().data_ptr(), 48)
    return other()(result)


@program("unused")
def addresses_are_only_compared(layer, x):
    assert layer.weight.data_ptr() != x.data_ptr()
    head, seen = other(), set()
    for parameter in (layer.weight, head.weight):
        seen.add(parameter.data_ptr())
    return head(x)


@program("dead-end")
def kernel_whose_result_is_dropped(layer, x):
    h = layer(x)  # <-
    ctypes.memmove(torch.empty(4, 3).data_ptr(), h.data_ptr(), 0)
    return other()(x)


@program("left-torch", "kernel")
def array_interface_of_another_library(layer, x):
    array = helpers.as_array(layer(x).detach())  # <-
    return other()(torch.from_numpy(array * 2))


@program("left-torch", "kernel")
def new_memory_from_another_library(layer, x):
    """As CuPy's result is, which torch takes over without an op."""
    array = helpers.as_array(layer(x).detach())  # <-
    return other()(torch.frombuffer(array * 2, dtype=torch.float32).view(4, 3))


@program("left-torch")
def numbers_collected_in_a_list(layer, x):
    scores = []
    for row in x:
        scores.append(float(layer(row).sum()))  # <-
    return torch.tensor(scores).mean() + leaf()


@program("left-torch", "autograd.Function")
def numpy_round_trip(layer, x):
    array = layer(x).detach().cpu().numpy()  # <-
    array = np.sort(array, axis=0) * 2
    return other()(torch.from_numpy(array))


@program("left-torch")
def the_same_number_was_also_logged(layer, x):
    size = layer(x).norm()
    before = size.item()
    scale = size.item()  # <-
    after = size.item()
    print(before, after)
    return leaf() * scale


@program("left-torch", "reads as a Python number")
def tensor_where_torch_takes_a_number(layer, x):
    return torch.full((3,), layer(x).sum().detach()) * leaf()  # <-


@program("undetermined", "cannot be traced")
def logged_beside_the_loss(layer, x):
    def step():
        auxiliary = layer(x).pow(2).mean()
        return {"loss": other()(x).sum(), "auxiliary": auxiliary.item()}  # <-

    result, accumulation = step(), 4
    return result["loss"] / accumulation


@program("dead-end")
def variable_reused_after_logging(layer, x):
    h = layer(x)  # <-
    value = h.mean().item()
    print(value)
    value = 0.5
    return other()(x) * value


@program("unused")
def only_its_norm_is_logged(layer, x):
    print(layer.weight.norm().item())
    return other()(x)


@program("unused")
def only_its_shape_is_read(layer, x):
    return other()(x.type_as(layer.weight)) + torch.zeros_like(layer.weight).sum()


# Other tensors in its place


@program("rewrapped", "takes its place in the module")
def functional_call_on_detached_copies(layer, x):
    fast = {name: p.detach().requires_grad_() for name, p in layer.named_parameters()}  # <-
    return functional_call(layer, fast, x)


@program("detached")
def functional_call_is_sound_and_the_cut_is_later(layer, x):
    fast = {name: p * 0.9 for name, p in layer.named_parameters()}
    h = functional_call(layer, fast, x)
    return other()(h.detach())  # <-


@program("replaced")
def parameter_assigned_anew(layer, x):
    old = layer.weight
    layer.weight = nn.Parameter(torch.eye(3))  # <-
    return layer(x), old


@program("replaced", "deepcopy")
def trained_on_a_copy(layer, x):
    return copy.deepcopy(layer)(x)  # <-


@program("replaced", "load_state_dict")
def weights_loaded_into_another_module(layer, x):
    twin = other()
    twin.load_state_dict(layer.state_dict())  # <-
    return twin(x)


@program("replaced", "deepcopy")
def input_copied_with_deepcopy(layer, x):
    wanted = leaf()
    return layer(copy.deepcopy(wanted)), wanted  # <-


@program("enabled-late")
def viewed_before_it_required_grad(layer, x):
    flat = x.view(12)
    x.requires_grad_()  # <-
    return flat * leaf(12), x


@program("derived-input", "join")
def joined_after_the_forward(layer, x):
    a, b = leaf(), leaf()
    y = layer(a + b)
    return y, torch.cat([a, b])  # <-


@program("derived-input")
def new_leaf_made_after_the_forward(layer, x):
    y = layer(x)
    return y, x.clone().requires_grad_()  # <-


# Functions and checkpoints


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return torch.from_numpy(h.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@program("detached")
def a_sound_function_comes_before_the_cut(layer, x):
    h = ThroughNumpy.apply(layer(x))
    return other()(h.detach())  # <-


@program(None, "reentrant checkpoint")
def hidden_in_a_reentrant_checkpoint(layer, x):
    return checkpoint(lambda h: layer(h).relu_(), leaf(4, 3), use_reentrant=True)


@program(None)
def hidden_in_nested_checkpoints(layer, x):
    def outer(h):
        return checkpoint(layer, h.tanh(), use_reentrant=True) * 2

    return checkpoint(outer, leaf(4, 3), use_reentrant=True)


@program("detached")
def cut_inside_a_reentrant_checkpoint(layer, x):
    def block(h):
        return h + layer(h).detach()  # <-

    return checkpoint(block, leaf(4, 3), use_reentrant=True)


@program("no-grad")
def no_grad_inside_a_reentrant_checkpoint(layer, x):
    def block(h):
        with torch.no_grad():
            gate = layer(h)  # <-
        return h * gate

    return checkpoint(block, leaf(4, 3), use_reentrant=True)


@program("detached")
def checkpoint_has_an_edge_but_cuts_its_argument(layer, x):
    head = other()
    return checkpoint(lambda h: head(h.detach()), layer(x), use_reentrant=True)  # <-


@program("zero-gradient", "into zeros")
def checkpoint_turns_a_cut_into_zeros(layer, x):
    head, h = other(), checkpoint(layer, leaf(4, 3), use_reentrant=True)
    return checkpoint(lambda h: head(h.detach()), h, use_reentrant=True)  # <-


@program("reentrant-checkpoint", "not returned")
def auxiliary_loss_leaks_out_of_a_checkpoint(layer, x):
    stash = []

    def block(h):
        stash.append(layer(h).sum())
        return h * 2

    return checkpoint(block, leaf(4, 3), use_reentrant=True).sum() + stash[0]  # <-


@program("unused")
def unused_beside_a_reentrant_checkpoint(layer, x):
    return checkpoint(other(), leaf(4, 3), use_reentrant=True)


@program("detached")
def cut_inside_a_non_reentrant_checkpoint(layer, x):
    head = other()
    return checkpoint(lambda h: head(layer(h).detach()), x, use_reentrant=False)  # <-


@program("no-create-graph")
def gradient_penalty_through_a_convolution(layer, x):
    conv, image = nn.Conv1d(4, 2, 1), leaf(1, 4, 3)
    (slope,) = torch.autograd.grad(F.gelu(conv(image)).sum(), image)  # <-
    return slope.norm() * leaf(), conv.weight


@program("zero-gradient", "zero everywhere")
def floor_division(layer, x):
    return torch.div(layer(x), 2, rounding_mode="floor")  # <-


@program("zero-gradient", "randn_like")
def normal_with_a_learned_mean(layer, x):
    return torch.normal(layer(x), 1.0)  # <-


# Values that travel by their memory


@program("replaced", ".clone()")
def weights_deep_copied_outside_a_module(layer, x):
    weights = {"w": layer.weight.data.clone().requires_grad_()}
    fast = copy.deepcopy(weights)  # <-
    return x @ fast["w"], weights["w"]


@program("replaced")
def weight_from_before_the_trace_deep_copied(layer, x):
    return x @ copy.deepcopy(layer.weight)  # <-


@program("replaced")
def shallow_copy(layer, x):
    return x @ copy.copy(layer.weight)  # <-


@program("detached", "storage")
def tensor_set_on_anothers_storage(layer, x):
    w = torch.randn(3, 3, requires_grad=True)
    alias = torch.empty(0).set_(w.untyped_storage(), 0, (3, 3))  # <-
    return layer(alias), w


@program("undetermined", "cannot be traced")
def features_saved_and_loaded(layer, x):
    file = io.BytesIO()
    torch.save(layer(x), file)  # <-
    file.seek(0)
    return other()(torch.load(file))


@program("left-torch")
def features_pickled(layer, x):
    sent = pickle.dumps({"h": layer(x)})  # <-
    return other()(pickle.loads(sent)["h"])


@program("undetermined")
def result_saved_and_other_data_loaded(layer, x):
    log, data = io.BytesIO(), io.BytesIO()
    torch.save(x, data)
    h = layer(x)
    torch.save(h, log)  # <-
    data.seek(0)
    return other()(torch.load(data))


@program("left-torch", "autograd.Function")
def through_dlpack(layer, x):
    array = np.from_dlpack(layer(x).detach())  # <-
    return other()(torch.from_dlpack(np.tanh(array)))


# Ways side by side, and cuts that the line does not spell out


@program("no-grad", "Another way is cut too: detached")
def target_under_no_grad_and_prediction_detached(layer, x):
    with torch.no_grad():
        target = layer(x + 1)  # <-
    return F.mse_loss(layer(x).detach(), target)


@program("non-differentiable", "Another way is cut too: detached")
def mask_beside_a_detach(layer, x):
    h = layer(x)
    keep = h.norm(dim=1) > 0  # <-
    return other()(h.detach())[keep]


@program("detached")
def detached_after_a_step_that_it_took_part_in(layer, x):
    critic = other()
    critic(layer(x)).sum().backward()
    torch.optim.SGD(critic.parameters()).step()
    return critic(layer(x).detach())  # <-


@program("no-create-graph", "create_graph=True to jacobian()")
def functional_jacobian(layer, x):
    return torch.autograd.functional.jacobian(lambda z: layer(z).tanh(), x)  # <-


@program("left-torch", "conversion to a Python number")
def root_taken_with_math(layer, x):
    scale = math.sqrt(layer(x).square().sum())  # <-
    return other()(x) * scale


@program("no-grad", "as_nested_tensor")
def rows_joined_with_nested_tensor(layer, x):
    h = layer(x)
    return torch.nested.nested_tensor([h, h[:2]], layout=torch.jagged).values()  # <-


# torch's own layers, and real libraries


@program("detached")
def lstm_state_detached_between_chunks(layer, x):
    lstm = nn.LSTM(3, 3)
    _, state = lstm(layer(x))
    state = tuple(part.detach() for part in state)  # <-
    return lstm(x, state)[0]


@program("non-differentiable")
def transformer_mask_from_a_learned_score(layer, x):
    encoder = nn.TransformerEncoderLayer(3, 1, 4, dropout=0.0)
    hidden = layer(x)[:, 0] > 100  # <-
    return encoder(x, src_key_padding_mask=hidden)


@program("dead-end", "BertPooler.forward")
def berts_pooler(layer, x):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes))
    result = model(torch.tensor([[1, 2]]))  # <-
    return result.last_hidden_state, model.pooler.dense.weight


@program("no-grad", "Call the model itself on what generate() returned")
def soft_prompt_through_generate(layer, x):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=3, n_layer=1, n_head=1)
    model, prompt = transformers.GPT2LMHeadModel(config), layer(x)[None]
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(inputs_embeds=prompt, **options).logits[0]  # <-


test_program = pytest.mark.parametrize(("function", "cause", "says"), PROGRAMS)(check)
