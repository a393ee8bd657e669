"""The extension lists a module's parameters as torch does, whatever the module is like."""

import collections
import gc
import sys
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gradwalk import reachable
from gradwalk._walk.parameters import named_parameters


def weight():
    return nn.Parameter(torch.ones(1))


def assert_as_torch(model):
    names, parameters = named_parameters(model)
    expected = model.named_parameters(remove_duplicate=False)
    assert list(zip(names, map(id, parameters))) == [(name, id(p)) for name, p in expected]


def shared():
    layer = nn.Linear(1, 1)
    model = nn.Sequential(layer, nn.Sequential(layer, nn.Linear(1, 1)), layer)
    model.tied = layer.weight
    return model


def with_gaps():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU(), nn.Linear(1, 1), nn.Linear(1, 1))
    model.add_module("absent", None)
    del model[2].weight, model[0]
    return model


def reordered():
    model = nn.Linear(1, 1)
    model._parameters = collections.OrderedDict(model._parameters)
    model._parameters.move_to_end("weight")
    return model


def with_odd_names():
    names = ("größe", "重み", "\U0001f600", "\ud800", "a\0b", type("Name", (str,), {})("sub"))
    return nn.ModuleDict({name: nn.ParameterDict({name: weight()}) for name in names})


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # newer releases deprecate it
        return torch.jit.script(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))


class Slotted(nn.Linear):
    __slots__ = ("extra",)


class HidesItsChildren(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield prefix, self


class RenamesItsParameters(nn.Linear):
    def named_parameters(self, *args, **kwargs):
        return ((name.upper(), p) for name, p in super().named_parameters(*args, **kwargs))


class SkipsAMember(nn.Linear):
    def _named_members(self, *args, **kwargs):
        return list(super()._named_members(*args, **kwargs))[1:]


class TableIsAProperty(nn.Module):
    table = {"other": weight()}  # noqa: RUF012
    _parameters = property(lambda self: self.table, lambda self, value: None)

    def __init__(self):
        super().__init__()
        vars(self)["_parameters"] = {"shadowed": weight()}


class Intercepts(nn.Sequential):
    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        return dict(list(found.items())[:1]) if name == "_modules" else found


class Proxy(nn.Module):
    def __init__(self, inner):
        vars(self)["inner"] = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def intercepting():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model.__class__ = Intercepts
    return model


MODELS = {
    "shared": shared,
    "gaps": with_gaps,
    "reordered": reordered,
    "odd names": with_odd_names,
    "scripted": scripted,
    "empty": nn.ReLU,
    "lazy": lambda: nn.LazyLinear(1),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "wide": lambda: nn.ModuleList(shared() for _ in range(150)),
    "slots": lambda: Slotted(1, 1),
    "named_modules": lambda: HidesItsChildren(nn.Linear(1, 1)),
    "named_parameters": lambda: RenamesItsParameters(1, 1),
    "_named_members": lambda: SkipsAMember(1, 1),
    "property": TableIsAProperty,
    "__getattribute__": intercepting,
    "proxy": lambda: Proxy(shared()),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_list_is_torchs_at_the_top_and_inside(make):
    assert_as_torch(make())
    assert_as_torch(nn.Sequential(nn.Linear(1, 1), make(), nn.Linear(1, 1)))


@settings(deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 99), max_size=3)), max_size=9))
def test_the_list_is_torchs_for_any_sharing(plan):
    modules = [nn.Linear(1, 1)]
    for parameters, children in plan:
        module = nn.ModuleList(modules[child % len(modules)] for child in children)
        for number in range(parameters):
            module.register_parameter(f"p{number}", weight())
        modules.append(module)
    assert_as_torch(modules[-1])


@pytest.mark.parametrize("other", [nn.ReLU, HidesItsChildren])
def test_a_module_that_holds_its_parent_is_listed_once(other):
    model = nn.Sequential(nn.Linear(1, 1), other())
    model[0].parent, model[0].itself = model, model[0]
    assert named_parameters(model)[0] == ["0.weight", "0.bias"]


def test_nesting_may_be_deeper_than_python_can_recurse():
    model = inner = nn.Linear(1, 1, bias=False)
    depth = sys.getrecursionlimit() + 10
    for _ in range(depth):
        model = nn.Sequential(model)
    assert reachable(inner.weight.sum(), model) == {"0." * depth + "weight": True}


def test_a_broken_module_raises_as_in_torch():
    model = nn.Sequential(nn.Linear(1, 1))
    for member in (3, nn.Module.__new__(nn.Module)):
        model._modules["broken"] = member
        with pytest.raises(AttributeError):
            named_parameters(model)


def test_nothing_is_kept_alive():
    gc.disable()
    try:
        model = shared()
        refs = [weakref.ref(each) for each in (model, model[0], model[0].weight)]
        named_parameters(model)
        del model
        assert [ref() for ref in refs] == [None] * 3
    finally:
        gc.enable()
