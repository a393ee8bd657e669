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
    by_code = collections.defaultdict[int, list[int]](list)
    for number, frame in entries.items():
        by_code[id(frame.code)].append(number)
    for number, escape in escapes.items():
        if others := by_code.get(id(escape.code)):
            flow = _Flow(escape, {n for each in others for n in source.nodes_at(entries[each])})
            for other in others:
                if flow.enters_at(entries[other]):
                    links[other].append(number)
    return links


def is_only_printed(escape: C.Frame) -> bool:
    """Whether the source shows that the number goes into text, and nowhere else."""
    flow = _Flow(escape, set())
    return bool(flow.start) and not any(map(flow.lets_go, flow.nodes))


class _Flow:
    """`in_torch` are the operations whose results are tensors, which the trace itself follows."""

    def __init__(self, escape: C.Frame, in_torch: set[ast.AST]) -> None:
        self._escape, self.start = escape, source.nodes_at(escape)
        self._in_torch = in_torch.difference(self.start)
        self.nodes = source.function_around(self.start[0]) if self.start else []
        self._names: set[str] = set()
        while new := {name for node in self.nodes for name in self._binds(node)} - self._names:
            self._names |= new

    def enters_at(self, entry: C.Frame) -> bool:
        if not self.start:  # with no source, the line is all there is to go by
            return entry.line == self._escape.line
        return any(map(self._is_given, source.nodes_at(entry)))

    def lets_go(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name("print")):
                return False
            case ast.Call():
                return node not in self.start and self._is_given(node)
            case ast.Return() | ast.Yield() | ast.Lambda() | ast.BinOp() | ast.AugAssign():
                return self._is_given(node)
            case ast.Assign(targets, value):
                return self._holds(value) and not all(isinstance(t, ast.Name) for t in targets)
            case ast.Global(names) | ast.Nonlocal(names):
                return not self._names.isdisjoint(names)
        # A module's names are there for all its functions to read.
        return isinstance(node, ast.Module) and bool(self._names)

    def _binds(self, node: ast.AST) -> Iterator[str]:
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
                yield from map(_name, parts)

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
                return True
            case ast.Call(function):
                root = ast.unparse(function).partition(".")[0]
                passes_on = root in _PASS_ON or root in _LIBRARIES
                return self._is_given(node) if passes_on else self._holds(function)
        return self._is_given(node)


def _name(node: ast.AST) -> str:
    """`self.scale` and `stats["loss"]` are names too; `rows[i]` stands for all of `rows`."""
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        return _name(node.value)
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)
