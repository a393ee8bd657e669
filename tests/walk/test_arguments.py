import collections
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradwalk import path, reachable
from tests.support import leaf


@pytest.fixture
def graph():
    used, unused = leaf(), leaf()
    return used.exp(), used, unused


@dataclasses.dataclass
class Result:
    label: str
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: [None, 1.5, "text", (y,)],
        lambda y: {"a": {"b": [y]}},
        lambda y: Result("x", Result("y", y)),
        lambda y: collections.deque([y]),
        lambda y: {"a": y}.values(),
        lambda y: (t for t in [y]),
        lambda y: nn.utils.rnn.pack_sequence([y]),
        get_gradient_edge,
        lambda y: [torch.ones(2), get_gradient_edge(y)],
    ],
)
def test_outputs_in_any_container(graph, wrap):
    y, used, unused = graph
    assert reachable(wrap(y), [used, unused]) == [True, False]


def test_containers_may_be_deep_or_shared(graph):
    y, used, _ = graph
    nested = [y]
    for _ in range(5000):
        nested = [nested, nested]
    assert reachable(nested, used) is True


def test_each_form_of_inputs_has_its_form_of_answer(graph):
    y, used, unused = graph
    assert reachable(y, used) is True
    assert reachable(y, get_gradient_edge(unused)) is False
    assert reachable(y, (used, unused, used)) == [True, False, True]
    assert reachable(y, (x for x in [get_gradient_edge(used), unused])) == [True, False]
    named = {"a": used, 7: unused}
    assert reachable(y, named) == reachable(y, named.items()) == {"a": True, 7: False}
    assert reachable(y, {"a": {"b": used, "c": {0: unused}}}) == {"a.b": True, "a.c.0": False}


def test_a_module_answers_under_each_name_of_a_tied_parameter():
    shared = nn.Linear(2, 2)
    model = nn.ModuleDict({"a": shared, "b": nn.Linear(2, 2, bias=False), "c": shared})
    model.b.weight = shared.weight
    answers = reachable(model.b(torch.ones(2)), model)
    assert list(answers) == [name for name, _ in model.named_parameters(remove_duplicate=False)]
    assert [name for name, hit in answers.items() if hit] == ["a.weight", "b.weight", "c.weight"]


@pytest.mark.parametrize("collect", [list, lambda pair: dict(zip("ab", pair))])
def test_several_answers_have_no_truth_value(graph, collect):
    y, used, unused = graph
    answers = reachable(y, collect([used, unused]))
    assert answers.any() and not answers.all()
    assert pickle.loads(pickle.dumps(answers)) == answers
    with pytest.raises(TypeError, match=r"\.all\(\) or \.any\(\)"):
        bool(answers)


def cyclic(container, key):
    container[key] = container
    return container


@pytest.mark.parametrize(
    ("inputs", "error", "text"),
    [
        (lambda x: 3, TypeError, "inputs is of type int"),
        (lambda x: "weight", TypeError, "inputs is of type str"),
        (lambda x: [x, None], TypeError, r"inputs\[1\] is of type NoneType"),
        (lambda x: {"a": {"lr": 0.1}}, TypeError, r"inputs\['a.lr'\] is of type float"),
        (lambda x: [("a", x), x], TypeError, "Name all of the inputs"),
        (lambda x: [nn.Linear(1, 1)], TypeError, "named_parameters"),
        (lambda x: iter([]), ValueError, "exhausted"),
        (lambda x: {"a": {}}, ValueError, "inputs is empty"),
        (lambda x: nn.ReLU(), ValueError, "has no parameters"),
        (lambda x: {"a.b": x, "a": {"b": x}}, ValueError, "two entries named 'a.b'"),
        (lambda x: cyclic({"a": x}, "b"), ValueError, "dict that holds itself"),
        (lambda x: cyclic([x, x], 1), ValueError, "list that holds itself"),
        (lambda x: GradientEdge(x.exp().grad_fn, 1), ValueError, "out of range"),
        (lambda x: {"e": GradientEdge(x.exp().grad_fn, -1)}, ValueError, r"inputs\['e'\].*range"),
        (lambda x: GradientEdge(x.exp().grad_fn, 2**70), ValueError, "out of range"),
        (lambda x: GradientEdge(x.exp().grad_fn, "0"), TypeError, "not an int"),
        (lambda x: GradientEdge(None, 0), TypeError, "get_gradient_edge"),
    ],
)
def test_bad_inputs(graph, inputs, error, text):
    y, used, _ = graph
    with pytest.raises(error, match=text):
        reachable(y, inputs(used))


@pytest.mark.parametrize(
    ("outputs", "error", "text"),
    [
        (lambda y: y.sum().item(), TypeError, r"not loss\.item\(\)"),
        (lambda y: nn.Linear(1, 1), TypeError, "what the model returned first"),
        (lambda y: {"loss": None}, ValueError, "outputs .* holds no tensor"),
        (lambda y: cyclic([y, y], 1), ValueError, "outputs has a list that holds itself"),
        (lambda y: GradientEdge(y.grad_fn, 5), ValueError, "outputs .* out of range"),
    ],
)
def test_bad_outputs(graph, outputs, error, text):
    y, used, _ = graph
    with pytest.raises(error, match=text):
        reachable(outputs(y), used)


def test_path_takes_one_input(graph):
    y, used, _ = graph
    with pytest.raises(TypeError, match="input is of type list"):
        path(y, [used])
