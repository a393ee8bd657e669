"""A user's tests, for `pytest --gradwalk`. Without the flag, all pass but those that `raises`."""

import threading
import unittest

import pytest
import torch
from torch import nn

import gradwalk


class Net(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.body, self.head, self.cut = nn.Linear(2, 2), nn.Linear(2, 1), cut

    def forward(self, x):
        h = self.body(x)
        return self.head(h.detach() if self.cut else h).sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, optimizer=None, steps=4):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).backward()
        optimizer.step()


def write_in_place():
    h = nn.Linear(2, 2)(X).exp()
    h += 1
    h.sum().backward()


X = torch.ones(2)
OTHER_MODEL = Net(cut=True)
OTHER_OPTIMIZER = sgd(OTHER_MODEL)


def test_healthy():
    train(Net())


def test_cut():
    train(Net(cut=True))


def test_healthy_after_a_cut():
    train(Net())


def test_cut_with_no_optimizer():
    model = Net(cut=True)
    model(X).backward()


def test_cut_in_a_second_model():
    first, second = Net(), Net(cut=True)
    first(X).backward()
    second(X).backward()


def test_model_is_gone():
    Net(cut=True)(X).backward()


def test_raises_and_the_model_is_gone():
    Net()(X).detach().backward()


def test_cut_on_a_thread():
    thread = threading.Thread(target=train, args=(Net(cut=True),))
    thread.start()
    thread.join()


def test_cut_in_a_global_model():
    train(OTHER_MODEL, OTHER_OPTIMIZER, steps=1)


def test_unused_with_an_optimizer_of_its_own():
    model, spare = Net(), Net()
    first, second = sgd(model), sgd(spare)
    model(X).backward()
    first.step()
    second.step()


def test_healthy_beside_a_reference():
    model, reference = Net(), Net()
    with torch.no_grad():
        reference(X)
    model(X).backward()


def test_nan():
    model = Net()
    (model(X) * 0).sqrt().backward()


def test_no_training():
    assert Net(cut=True)(X).ndim == 0


def test_no_model():
    x = torch.ones(2, dtype=torch.double, requires_grad=True)
    x.sum().backward()
    assert torch.autograd.gradcheck(torch.sin, x)


def test_no_training_and_a_nan():
    assert Net()(X * torch.nan).isnan()


def test_raises_in_backward():
    write_in_place()


def test_raises_for_lack_of_a_graph():
    model = Net()
    model(X).detach().backward()


def test_raises_an_assertion_after_a_cut():
    model = Net(cut=True)
    model(X).backward()
    assert model.body.weight.grad is not None


def test_raises_something_else():
    train(Net())
    raise KeyError("unrelated")


def test_raises_in_a_subtest(subtests):
    with subtests.test():
        write_in_place()


def test_expects_an_error():
    with pytest.raises(RuntimeError, match="inplace"):
        write_in_place()


def test_healthy_and_expects_an_error():
    model = Net()
    loss = model(X)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_cut_and_expects_an_error():
    model = Net(cut=True)
    train(model, steps=1)
    with pytest.raises(RuntimeError, match="does not require grad"):
        model(X).detach().backward()


@pytest.mark.xfail(reason="a known cut")
def test_xfail():
    train(Net(cut=True))


def test_skips_itself():
    train(Net(cut=True))
    pytest.skip("after all")


@pytest.mark.skip(reason="at once")
def test_is_skipped():
    train(Net(cut=True))


class TestUnit(unittest.TestCase):
    def setUp(self):
        self.model = Net()

    def test_unit_healthy(self):
        train(self.model)

    def test_unit_cut(self):
        self.model.cut = True
        train(self.model)

    def test_unit_raises(self):
        write_in_place()

    def test_unit_expects_an_error(self):
        with self.assertRaises(RuntimeError):
            write_in_place()


@pytest.fixture(scope="module")
def shared():
    model = Net()
    return model, sgd(model)


@pytest.mark.parametrize("cut", [False, True, False], ids=["before", "cut", "after"])
def test_shared(shared, cut):
    shared[0].cut = cut
    train(*shared)


@pytest.fixture
def model_and_loss():
    model = Net(cut=True)
    return model, model(X)


def test_cut_in_a_fixtures_forward_pass(model_and_loss):
    model_and_loss[1].backward()


@pytest.fixture
def trained(request):
    model = Net(cut=request.param)
    optimizer = sgd(model)
    train(model, optimizer)
    return model, optimizer


@pytest.mark.parametrize("trained", [False, True], ids=["test", "fixture"], indirect=True)
def test_cut_in(trained):
    trained[0].cut = not trained[0].cut
    train(*trained)


@pytest.fixture
def broken():
    write_in_place()


def test_raises_in_a_fixture(broken):
    pass


def test_uses_audit_and_explain():
    model = Net(cut=True)
    assert gradwalk.audit(model, lambda: model(X), verify=True).groups[0].cause == "detached"
    assert gradwalk.explain(model(X), model).groups[0].cause == "undetermined"
    gradwalk.testing.assert_unreachable(model(X), model.body)


def test_uses_watch():
    model = Net()
    with gradwalk.watch(model) as watch:
        train(model)
    assert watch.report.ok


@pytest.mark.gradwalk(enabled=False)
def test_opts_out():
    train(Net(cut=True))


@pytest.mark.gradwalk(ignore="body.weight")
class TestMarked:
    @pytest.mark.gradwalk(ignore=["body.bias"])
    def test_ignores_both(self):
        train(Net(cut=True))

    def test_ignores_one(self):
        train(Net(cut=True))


def cut_late():
    model = Net()
    optimizer = sgd(model)
    train(model, optimizer)
    model.cut = True
    train(model, optimizer)


def test_late_cut():
    cut_late()


@pytest.mark.gradwalk(steps="all")
def test_late_cut_with_all_steps():
    cut_late()


def keep_graphs():
    model, losses = Net(), []
    optimizer = sgd(model)
    for _ in range(4):
        losses.append(model(X))
        losses[-1].backward()
        optimizer.step()


def test_warning():
    keep_graphs()


@pytest.mark.gradwalk(fail_on_warnings=True)
def test_warning_that_fails():
    keep_graphs()


def test_incomplete():
    first, second = nn.Linear(2, 2), Net()
    stepped, _forgotten = sgd(first), sgd(second)
    second(first(X)).backward()
    stepped.step()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("keyword", marks=pytest.mark.gradwalk(False)),
        pytest.param("skip", marks=pytest.mark.gradwalk(skip=True)),
        pytest.param("steps", marks=pytest.mark.gradwalk(steps=0)),
        pytest.param("ignore", marks=pytest.mark.gradwalk(ignore=3)),
        pytest.param("enabled", marks=pytest.mark.gradwalk(enabled="no")),
    ],
)
def test_bad_marker(name):
    pass
