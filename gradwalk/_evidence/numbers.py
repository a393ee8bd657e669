"""Follow a number from where it left torch to where it came back, within one function.

No hook sees a float change hands. This reads which local names it may be in; beyond that, only an
equal value makes a link. See csrc/query/number_linker.h.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterator, Mapping

from gradwalk._evidence import source
from gradwalk._extension.load import C

#: What these return is made from their arguments. Of any other function that is unknown.
_PASS_ON = {"float", "int", "abs", "min", "max", "sum", "round", "pow", "list", "tuple", "sorted"}
_LIBRARIES = {"math", "numpy", "np", "scipy", "statistics", "torch", "F"}
_COLLECTS = ("append", "extend", "insert", "add")
_METADATA = ("shape", "size", "ndim", "dtype")


def link(escapes: Mapping[int, C.Frame], entries: Mapping[int, C.Frame]) -> dict[int, list[int]]:
    """For each frame at which Python data entered torch, those at which it had left."""
    links = collections.defaultdict[int, list[int]](list)
    by_file = collections.defaultdict[str, dict[int, C.Frame]](dict)
    for number, frame in entries.items():
        by_file[frame.code.co_filename][number] = frame
    for number, escape in escapes.items():
        if others := by_file.get(escape.code.co_filename):
            for other in _Flow(escape, others).entries():
                links[other].append(number)
    return links


def is_followed(escape: C.Frame, entries: Mapping[int, C.Frame]) -> bool:
    """Whether the source shows all that becomes of the number: it goes into text, or into ops."""
    flow = _Flow(escape, {n: f for n, f in entries.items() if f.code is escape.code})
    return bool(flow.start) and not any(map(flow.lets_go, flow.nodes))


class _Flow:
    """The names that one number may be in. `entries` are frames of its file at which ops ran."""

    def __init__(self, escape: C.Frame, entries: Mapping[int, C.Frame]) -> None:
        self.start = source.nodes_at(escape)
        self.nodes = source.function_around(self.start[0]) if self.start else []
        own = set(self.nodes)
        lines = {getattr(node, "lineno", 0) for node in own} | {escape.line}
        near = {number: frame for number, frame in entries.items() if frame.line in lines}
        self._entries = {n: own.intersection(source.nodes_at(frame)) for n, frame in near.items()}
        # The results of these are tensors, which the trace itself follows.
        self._in_torch = set[ast.AST]().union(*self._entries.values()).difference(self.start)
        self._names: dict[str, int] = {}  # with the last line that puts the number there
        for _ in self.nodes:  # until no name is new
            found = {name: line for node in self.nodes for name, line in self._binds(node)}
            if found == self._names:
                break
            self._names = found

    def entries(self) -> list[int]:
        """With no source, all that are on the same line."""
        return [
            n for n, ops in self._entries.items() if not self.start or any(map(self._is_given, ops))
        ]

    def lets_go(self, node: ast.AST) -> bool:
        match None if node in self._in_torch else node:
            case ast.Call(ast.Name("print")):
                return False
            case ast.Call():
                return not self._holds(node) and self._is_given(node)
            case ast.Return() | ast.Yield() | ast.AugAssign(ast.Attribute() | ast.Subscript()):
                return self._is_given(node)
            case ast.Assign(targets, value):
                return self._holds(value) and not all(isinstance(t, ast.Name) for t in targets)
            case ast.Global(names) | ast.Nonlocal(names):
                return not self._names.keys().isdisjoint(names)
        # A module's names are there for all its functions to read.
        return isinstance(node, ast.Module) and bool(self._names)

    def _binds(self, node: ast.AST) -> Iterator[tuple[str, int]]:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign(targets, value):
                pairs = [(target, value) for target in targets]
            case ast.AugAssign(target, _, value) if node not in self._in_torch:
                pairs = [(target, value)]
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                pairs = [(target, value)]
            case ast.For(target, value) | ast.comprehension(target, value):
                pairs = [(target, value)]
            case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _COLLECTS:
                pairs = [] if node in self._in_torch else [(target, value)]
            case _:
                return
        for target, value in pairs:
            if self._holds(value):
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from ((_name(part), part.lineno) for part in parts)

    def _is_given(self, operation: ast.AST) -> bool:
        return any(map(self._holds, ast.iter_child_nodes(operation)))

    def _holds(self, node: ast.AST) -> bool:
        if node in self.start or node in self._in_torch:
            return node in self.start
        match node:
            case ast.JoinedStr():
                return False
            case ast.Attribute(_, attribute) if attribute in _METADATA:
                return False
            case ast.Name() | ast.Attribute() | ast.Subscript() if _name(node) in self._names:
                return not self._is_overwritten(node)
            case ast.Call(function):
                root = ast.unparse(function).partition(".")[0]
                passes_on = root in _PASS_ON or root in _LIBRARIES
                return self._is_given(node) if passes_on else self._holds(function)
        return self._is_given(node)

    def _is_overwritten(self, use: ast.expr) -> bool:
        """By a plain assignment between the number's and this use, which is sure to have run."""
        name, around = _name(use), set(source.ancestors(use))
        return any(
            isinstance(node, ast.Assign)
            and name in map(_name, node.targets)
            and self._names[name] < node.lineno < use.lineno
            and next(source.ancestors(node)) in around
            for node in self.nodes
        )


def _name(node: ast.AST) -> str:
    """`self.scale` and `stats["loss"]` are names too; `rows[i]` stands for all of `rows`."""
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        return _name(node.value)
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)
