"""A comment, a line break, a name or code that never runs must change no verdict."""

import ast
import io
import runpy
import tokenize
import warnings

import pytest
import torch
from torch import nn

import gradwalk
from tests.debug.causes import test_cases as reports
from tests.debug.checks import test_cases as programs


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(4, 4)


X = torch.linspace(-1, 1, 32).view(8, 4)


def test_a_comment_does_not_turn_a_cast_into_a_comparison(model):
    table = nn.Embedding(10, 2)

    def plain():
        ids = model(X).abs().long()
        return table(ids).sum()

    def commented():
        ids = model(X).abs().long()  # ids, not a bool mask
        return table(ids).sum()

    assert len({gradwalk.audit(model, loss)["weight"].fix for loss in (plain, commented)}) == 1


def test_a_straight_through_estimator_may_take_two_lines(model):
    def loss():
        soft = model(X).sigmoid()
        gate = (soft > 0.5).float() + soft
        gate = gate - soft.detach()
        return model(X).square().mean() + gate.mean()

    assert not gradwalk.audit(model, loss).warnings


def test_an_idle_term_is_found_on_an_estimators_line(model):
    def loss():
        soft, size = model(X).sigmoid().mean(), model.weight.data.norm()
        return model(X).square().mean() + size + (soft - soft.detach())

    assert [warning.cause for warning in gradwalk.audit(model, loss).warnings] == ["detached"]


class Constant:
    def get_scale(self, hint):
        return 2.0


class NeverMade:
    def get_scale(self, hint):
        return hint


def test_a_class_that_is_never_made_carries_no_number(model):
    head, policy = nn.Linear(4, 1), Constant()

    def loss():
        logged = model(X).mean().item()
        return (head(X) * policy.get_scale(logged)).sum()

    assert gradwalk.audit(model, loss)["weight"].cause in ("dead-end", "undetermined")


def test_a_function_that_calls_a_kernels_backward_is_no_checkpoint(model):
    class Kernel:
        backward = staticmethod(lambda grad: grad * 2)

    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, grad):
            with torch.autograd.profiler.record_function("kernel"):
                return Kernel.backward(grad)

    spare = torch.ones(1, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not gradwalk.reachable(Doubled.apply(model(X)), spare)


def test_a_negative_base_is_not_taken_for_a_zero():
    model = nn.ParameterList([torch.tensor(2.0)])
    base = torch.tensor([-3.0, 2.0])
    [group] = gradwalk.audit(model, lambda: (base ** model[0]).sum(), verify=True).groups
    assert group.cause == "non-finite" and "negative" in group.message + group.fix


UNUSED_CLASS = """
class NeverMade(torch.autograd.Function):
    def forward(self, value):
        self.value = self.total = self.scale = value.detach().item()
        return torch.autograd.backward(self.value)
"""


class Respell(ast.NodeTransformer):
    """Renames the variables that only assignments bind, and subclasses torch's optimizers."""

    def __init__(self, tree):
        nodes = list(ast.walk(tree))
        stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        stored -= {"forward", "backward"}
        kept = {getattr(n, key, None) for n in nodes for key in ("arg", "name", "asname", "attr")}
        shared = (n.names for n in nodes if isinstance(n, ast.Global | ast.Nonlocal))
        old = sorted(name for name in stored.difference(kept, *shared) if name.islower())
        self.names = {name: f"detach_bool_{number}" for number, name in enumerate(old)}

    def visit_Name(self, node):
        return ast.Name(self.names.get(node.id, node.id), node.ctx)

    def visit_Call(self, node):
        called = ast.unparse(self.generic_visit(node).func)
        if called.rpartition(".")[0] == "torch.optim":
            node.func = ast.parse(f"type('Own', ({called},), {{}})", mode="eval").body
        return node


def rewritten(path, folder):
    """Respelt, with a line for each argument, a misleading comment on each, and dead code."""
    tree = ast.parse(path.read_text())
    text, ends, strings = ast.unparse(Respell(tree).visit(tree)), set(), 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        strings += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        if not strings and (kind == "NEWLINE" or token.string == "("):
            ends.add(token.start if kind == "NEWLINE" else token.end)
    lines = text.splitlines()
    for row, column in sorted(ends, reverse=True):
        head, rest = lines[row - 1][:column], lines[row - 1][column:]
        lines[row - 1] = f"{head}  # no .detach(), bool, .item() or no_grad\n{rest}"
    (folder / path.name).write_text("\n".join([*lines, "import torch", UNUSED_CLASS]))
    return folder / path.name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", reports.CASES, ids=lambda path: path.stem)
def test_a_rewritten_bug_report_has_the_same_cause(path, tmp_path):
    case, other = reports.load(path), reports.load(rewritten(path, tmp_path))
    assert reports.traced(other["case"]).cause == reports.traced(case["case"]).cause
    assert reports.traced(other["fixed"]).ok


@pytest.mark.parametrize("path", programs.PROGRAMS, ids=lambda path: path.stem)
def test_a_rewritten_program_has_the_same_causes(path, tmp_path, monkeypatch):
    def causes(file):
        monkeypatch.setattr("sys.argv", [str(file)])
        report = programs.report_on(path, lambda: runpy.run_path(str(file), run_name="__main__"))
        return [[group.cause for group in each] for each in (report.groups, report.warnings)]

    assert causes(rewritten(path, tmp_path)) == causes(path)
