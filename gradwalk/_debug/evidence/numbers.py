"""Follow a number from where it left torch to where it came back, within one function.

No hook can see a Python float being passed around, so this reads the source to learn which local
names may hold it. Beyond one function, only an equal value makes a link. See
csrc/query/number_linker.h.

An *escape* is a place where a number leaves torch, such as `item()`. An *entry* is a place where
Python data enters an op.
"""

from __future__ import annotations

import ast
import bisect
import collections
import functools
import itertools
from collections.abc import Iterator, Mapping

from gradwalk._debug.evidence import source
from gradwalk._walk.load import C

#: These functions and libraries compute results from their arguments. Others may not.
_PASS_ON = {"float", "int", "abs", "min", "max", "sum", "round", "pow", "list", "tuple", "sorted"}
_LIBRARIES = {"math", "numpy", "np", "scipy", "statistics", "torch", "F"}
_COLLECTS = ("append", "extend", "insert", "add")
_METADATA = ("shape", "size", "ndim", "dtype")
#: These limit the work of following one number, however long its function is.
_MOST_MENTIONS, _MOST_NAMES = 32, 8


class Reader:
    """Follows the numbers of one trace through the source.

    `entries` are the frames at which the trace's ops ran, by the frame's number.
    """

    def __init__(self, entries: Mapping[int, C.Frame]) -> None:
        self._by_line = collections.defaultdict[tuple[str, int], dict[int, C.Frame]](dict)
        for number, frame in entries.items():
            self._by_line[frame.code.co_filename, frame.line][number] = frame
        self._functions: dict[ast.AST, _FunctionIndex] = {}

    def link(self, escapes: Mapping[int, C.Frame]) -> dict[int, list[int]]:
        """Map each frame at which Python data entered torch to the frames at which it had left."""
        links = collections.defaultdict[int, list[int]](list)
        for number, escape in escapes.items():
            flow = self._flow(escape)
            if flow is not None:
                entries = list(flow.entries())
            else:
                # With no source to read, link all the entries that are on the same line.
                entries = list(self._by_line.get((escape.code.co_filename, escape.line), {}))
            for entry in entries:
                links[entry].append(number)
        return links

    def is_followed(self, escape: C.Frame) -> bool:
        """Return whether the source shows that the number ends up only in text or in ops."""
        flow = self._flow(escape)
        return flow is not None and flow.is_complete and not any(map(flow.leaks_at, flow.nodes))

    def _flow(self, escape: C.Frame) -> _NumberFlow | None:
        """Return where the number from an escape goes, or None if its source cannot be found."""
        start = source.nodes_at(escape)
        if not start:
            return None
        root = source.function_around(start[0])
        if root not in self._functions:
            function = self._functions[root] = _FunctionIndex(root)
            for line in function.lines:
                for number, frame in self._by_line.get((escape.code.co_filename, line), {}).items():
                    nodes = source.nodes_at(frame)
                    for node in nodes:
                        function.entries[node].append(number)
                    if len(nodes) == 1:
                        function.in_torch.update(nodes)
        return _NumberFlow(self._functions[root], start)


class _FunctionIndex:
    """The names that one function mentions, and the operations in it that ran torch's ops."""

    def __init__(self, root: ast.AST) -> None:
        nodes = sorted(source.nodes_in(root), key=_line)
        self.root, self.lines = root, set(map(_line, nodes))
        self.shared = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        #: For each operation in the source, the numbers of the frames that may have been in it.
        self.entries = collections.defaultdict[ast.AST, list[int]](list)
        #: The operations that certainly ran an op. Python 3.10 cannot always tell which did.
        self.in_torch: set[ast.AST] = set()
        self._named = [n for n in nodes if isinstance(n, ast.Name | ast.Attribute | ast.Subscript)]

    @functools.cached_property
    def mentions(self) -> dict[str, list[ast.AST]]:
        """Return the nodes that mention each name, in the order of their lines.

        A running sum, as in `total = total + y`, is left out: it tells nothing new about `total`.
        """
        found, sums = collections.defaultdict[str, list[ast.AST]](list), set()
        for node in self._named:
            match next(source.ancestors(node)):
                case ast.Assign([target], ast.BinOp(left) as value) if target is node:
                    if _name(left) == _name(node) and value not in self.entries:
                        sums |= {node, left}
            if node not in sums:
                found[_name(node)].append(node)
        return found


class _NumberFlow:
    """The names that may hold one number, and the syntax `nodes` that it may be part of."""

    def __init__(self, function: _FunctionIndex, start: list[ast.AST]) -> None:
        self._function, self.start, self.is_complete = function, start, True
        self._names: dict[str, int] = {}  # for each name, the last line that stores the number
        self.nodes: dict[ast.AST, None] = dict.fromkeys(function.shared)
        queue = list(start)
        for node in queue:
            for around in (node, *source.ancestors(node, up_to=function.root)):
                self.nodes[around] = None
                for name, line in list(self._binds(around)):
                    if name not in self._names:
                        queue += self._mentions(name, line)
                    self._names[name] = max(line, self._names.get(name, 0))
            if len(queue) > _MOST_MENTIONS * _MOST_NAMES:
                self.is_complete = False
                break

    def _mentions(self, name: str, line: int) -> list[ast.AST]:
        """Return the mentions of a name from this line on, wrapping round as a loop does.

        If there are too many to return, mark the flow as incomplete.
        """
        every = self._function.mentions[name]
        self.is_complete &= len(every) <= _MOST_MENTIONS
        first = bisect.bisect_left(every, line, key=_line)
        return [*every[first : first + _MOST_MENTIONS], *every[:first]][:_MOST_MENTIONS]

    def _is_in_torch(self, node: ast.AST) -> bool:
        """Return whether the node's result is a tensor, which the trace itself follows."""
        return node in self._function.in_torch and node not in self.start

    def entries(self) -> set[int]:
        """Return the numbers of the frames at which an op may have been given the number."""
        entries = self._function.entries
        return {n for op in self.nodes if op in entries and self._is_given(op) for n in entries[op]}

    def leaks_at(self, node: ast.AST) -> bool:
        """Return whether the number may leave the function at this node, and be lost to view."""
        match None if self._is_in_torch(node) else node:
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
        # Any function of a module can read the names at its top level.
        return isinstance(node, ast.Module) and bool(self._names)

    def _binds(self, node: ast.AST) -> Iterator[tuple[str, int]]:
        """Yield each name in which this node stores the number, with the name's line."""
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign(targets, value):
                pairs = [(target, value) for target in targets]
            case ast.AugAssign(target, _, value) if not self._is_in_torch(node):
                pairs = [(target, value)]
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                pairs = [(target, value)]
            case ast.For(target, value) | ast.comprehension(target, value):
                pairs = [(target, value)]
            case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _COLLECTS:
                pairs = [] if self._is_in_torch(node) else [(target, value)]
            case _:
                return
        for target, value in pairs:
            if self._holds(value):
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from ((_name(part), part.lineno) for part in parts)

    def _is_given(self, operation: ast.AST) -> bool:
        """Return whether an operand or an argument of the operation may hold the number."""
        return any(map(self._holds, ast.iter_child_nodes(operation)))

    def _holds(self, node: ast.AST) -> bool:
        """Return whether the node's value may be the number, or be computed from it."""
        if node in self.start:
            return True
        if self._is_in_torch(node):
            return False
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
        """Return whether a plain assignment is sure to have replaced the number before `use`."""
        name, around = _name(use), set(source.ancestors(use))
        every = self._function.mentions[name]
        first = bisect.bisect_right(every, self._names[name], key=_line)
        for mention in every[first : first + _MOST_MENTIONS]:
            statement, block = itertools.islice(source.ancestors(mention), 2)
            is_target = isinstance(statement, ast.Assign) and mention in statement.targets
            if is_target and _line(mention) < use.lineno and block in around:
                return True
        return False


def _line(node: ast.AST) -> int:
    return getattr(node, "lineno", 0)


def _name(node: ast.AST) -> str:
    """Return the name under which an expression keeps a value.

    `self.scale` and `stats["loss"]` are names too, and `rows[i]` stands for all of `rows`.
    """
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        return _name(node.value)
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)
