import gc
import random
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwalk
from gradwalk import HiddenGraphWarning, Step, leaves, path, reachable, stats
from tests.support import ROOT, engine_reaches, leaf, python, run_code


def test_outputs_of_one_node_are_told_apart():
    rows = leaf(3, 2).unbind()
    y = rows[1].sum()
    assert reachable(y, rows) == engine_reaches(y, rows) == [False, True, False]
    assert path(y, rows[1]) == (Step("SumBackward0", 0), Step("UnbindBackward0", 1))
    assert path(y, rows[0]) is None


def test_a_tensor_reaches_itself_only_if_it_requires_grad():
    x, plain = leaf(), torch.ones(2)
    assert reachable(x, x) and not reachable(plain, plain)
    assert path(x, x) == (Step("AccumulateGrad", 0),)
    assert [t is x for t in leaves(x)] == [True]
    assert leaves(plain) == [] and stats(plain).nodes == 0


def test_a_leaf_frozen_after_the_forward_is_not_reached():
    x = leaf()
    y = x.exp()
    x.requires_grad_(False)
    assert not reachable(y, x) and leaves(y) == []


def test_path_is_a_shortest_one():
    x = leaf()
    y = x.exp().sin().cos() + x.tanh()
    assert [step.op for step in path(y, x)] == ["AddBackward0", "TanhBackward0", "AccumulateGrad"]


def test_stats_of_a_diamond():
    x = leaf()
    h = x.exp()
    found = stats(h.sin().sin() * h)
    assert (found.nodes, found.edges, found.depth) == (5, 5, 4)
    assert found.ops["SinBackward0"] == 2 and sum(found.ops.values()) == 5


@pytest.mark.parametrize("uses", [2, 7, 8, 9, 300])
def test_nodes_with_many_owners(uses):
    xs = [leaf() for _ in range(200)]
    shared = [x.exp() for x in xs]
    y = torch.stack([h.sin() for _ in range(uses) for h in shared[:-1]]).sum()
    del shared
    assert reachable(y, xs) == engine_reaches(y, xs)


def test_a_reentrant_checkpoint_warns_only_with_a_false():
    layer, x = nn.Linear(3, 3), leaf()
    y = checkpoint(layer, x, use_reentrant=True)
    assert reachable(y, x)
    with pytest.warns(HiddenGraphWarning, match="use_reentrant=False") as caught:
        assert not reachable(y, layer).any()
    assert caught[0].filename == __file__
    assert reachable(checkpoint(layer, x, use_reentrant=False), layer).all()


def test_pruning_does_not_skip_a_checkpoint_that_captured_a_deep_tensor():
    w = leaf()
    deep = w.exp().sin().cos().tanh().sin()
    y = checkpoint(lambda x: x * deep, leaf(), use_reentrant=True).sum()
    with pytest.warns(HiddenGraphWarning):
        assert not reachable(y, deep)
    y.backward()
    assert w.grad is not None


def test_a_query_changes_nothing():
    model, x, calls = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), leaf(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: calls.append("unpack") or t
    ):
        y = model(x)
    y.retain_grad()
    y.register_hook(lambda grad: calls.append("hook"))
    random_state = torch.get_rng_state()
    with torch.profiler.profile() as profile:
        reachable(y, model), leaves(y), path(y, x), stats(y)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
    assert not calls and torch.equal(random_state, torch.get_rng_state())
    assert all(t.grad is None and t.requires_grad for t in [x, y, *model.parameters()])
    y.sum().backward()
    assert x.grad is not None and "hook" in calls


def test_a_query_keeps_nothing_alive():
    x = leaf()
    y = x.exp()
    reachable(y, x), leaves(y), path(y, x), stats(y)
    alive = weakref.ref(x)
    gc.disable()
    try:
        del x, y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_million_nodes_are_walked_and_then_freed():
    result = run_code("""
        import torch, gradwalk
        x = torch.ones(1, requires_grad=True)
        y = x
        for _ in range(1_000_000):
            y = y.neg()
        assert gradwalk.reachable(y, [x, torch.ones(1, requires_grad=True)]) == [True, False]
        assert gradwalk.stats(y).depth == 1_000_000 == len(gradwalk.path(y, x)) - 1
        del y
        print("freed")
    """)
    assert result.stdout == "freed\n"


def test_a_long_walk_lets_other_threads_run():
    y = x = leaf()
    for _ in range(50_000):
        y = y.neg()
    reachable(y, x)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if the GIL is handed over
    try:
        other.start()
        go.set()
        assert any(reachable(y, x) and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_every_public_name_resolves():
    assert all(hasattr(gradwalk, name) for name in gradwalk.__all__)
    assert set(gradwalk.__all__) <= set(dir(gradwalk))


@pytest.mark.network
def test_the_bert_example_names_the_pooler():
    pytest.importorskip("transformers")
    printed = python(ROOT / "examples" / "bert_pooler.py", timeout=600).stdout
    assert printed.split() == ["pooler.dense.weight", "pooler.dense.bias"]


@pytest.mark.parametrize("width", [95, 96, 97, 192, 5000])
def test_a_level_may_be_wider_than_a_batch_of_the_walk(width):
    leaves = [leaf(1) for _ in range(width)]
    rows = torch.stack([x.neg() * (x if i % 3 else 2) for i, x in enumerate(leaves)]).unbind()
    outputs, unused = [row.exp() for row in rows[1:]], leaf(1)
    answers = gradwalk.reachable(outputs, [unused, *rows, *leaves, *leaves])
    assert answers == [False, False] + [True] * (3 * width - 1)
    assert gradwalk.reachable(outputs, leaves).all()


@pytest.mark.parametrize("width", [97, 400])
def test_paths_that_wait_while_others_are_followed_are_not_lost(width):
    pick = random.Random(width).randrange
    leaves, level = [], [leaf(1) for _ in range(width)]
    for _ in range(100):
        for at in (pick(width) for _ in range(10)):
            leaves.append(leaf(1))
            level[at] = level[at] * level[pick(width)] * leaves[-1]
        cut = pick(width)
        level = [(h.detach() if at == cut else h).sin() for at, h in enumerate(level)]
    output = torch.cat(level).sum()
    answers = gradwalk.reachable(output, leaves)
    grads = torch.autograd.grad(output, leaves, allow_unused=True)
    assert answers == [grad is not None for grad in grads]
    assert set(answers) == {True, False}


@pytest.mark.parametrize("count", [1, 64, 129, 1100])
def test_each_of_many_outputs_of_a_random_graph(count):
    random.seed(count)
    inputs = [leaf() for _ in range(20)]
    tensors = list(inputs)
    for _ in range(count):
        first, second = random.choice(tensors), random.choice(inputs)
        tensors.append((first.detach() if random.random() < 0.2 else first) + second)
    outputs = tensors[-count:]
    assert reachable(outputs, inputs, each=True) == [engine_reaches(y, inputs) for y in outputs]


def test_the_forms_of_the_answers_for_each_output():
    layer, x = nn.Linear(3, 1), leaf()
    terms = {"task": layer(x), "decay": [layer.weight.norm(), torch.ones(1)], "none": torch.ones(1)}
    answers = reachable(terms, layer, each=True)
    assert answers == {name: reachable(term, layer) for name, term in terms.items()}
    assert answers.any() and not answers.all() and answers["task"].all()
    assert reachable(iter(terms.values()), x, each=True) == [True, False, False]
    for ambiguous in (answers, answers["task"]):
        with pytest.raises(TypeError, match="ambiguous"):
            bool(ambiguous)


@pytest.mark.parametrize(
    "outputs, each, says",
    [
        (torch.ones(2), True, "each=True needs several"),
        ([], True, "outputs is empty"),
        ({"loss": 0.5}, True, r"outputs\['loss'\]"),
        ([torch.ones(2)], "yes", "each is of type str"),
    ],
)
def test_bad_outputs_for_each(outputs, each, says):
    with pytest.raises((TypeError, ValueError), match=says):
        reachable(outputs, leaf(), each=each)


def test_each_warns_of_a_reentrant_checkpoint_at_the_callers_line():
    layer = nn.Linear(3, 1)
    with pytest.warns(HiddenGraphWarning) as caught:
        reachable([checkpoint(layer, leaf(), use_reentrant=True)], layer, each=True)
    assert [warning.filename for warning in caught] == [__file__]


def test_leaves_by_name_print_briefly():
    model, x = nn.Sequential(*(nn.Linear(30, 30) for _ in range(100))), leaf(30)
    model[1].weight = model[0].weight
    named = leaves(model(x), model)
    assert named.pop("<leaf 0>") is x
    assert {name: id(each) for name, each in named.items()} == {
        name: id(p) for name, p in model.named_parameters()
    }
    assert len(repr(named)) < 400 and len(repr(leaves(model(x)))) < 400
    with pytest.raises(TypeError, match="model is of type list"):
        leaves(x, [x])


def test_each_skips_what_holds_no_tensor_in_a_mapping():
    x = torch.ones(1, requires_grad=True)
    outputs = {"loss": x * 2, "cache": object(), "attentions": None}
    assert gradwalk.reachable(outputs, x, each=True) == {"loss": True}
    with pytest.raises(TypeError, match=r"not loss\.item"):
        gradwalk.reachable(outputs | {"penalty": 0.5}, x, each=True)
