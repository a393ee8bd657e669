"""Follow a number from where it left torch to where it came back, within one function.

No hook sees a float change hands. This reads which local names it may be in; beyond that, only an
equal value makes a link. See csrc/query/number_linker.h.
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

#: What these return is made from their arguments. Of any other function that is unknown.
_PASS_ON = {"float", "int", "abs", "min", "max", "sum", "round", "pow", "list", "tuple", "sorted"}
_LIBRARIES = {"math", "numpy", "np", "scipy", "statistics", "torch", "F"}
_COLLECTS = ("append", "extend", "insert", "add")
_METADATA = ("shape", "size", "ndim", "dtype")
#: These bound the reading of one number, however long its function is.
_MOST_MENTIONS, _MOST_NAMES = 32, 8


class Reader:
    """For one trace. `entries` are the frames at which its ops ran, by number."""

    def __init__(self, entries: Mapping[int, C.Frame]) -> None:
        self._by_line = collections.defaultdict[tuple[str, int], dict[int, C.Frame]](dict)
        for number, frame in entries.items():
            self._by_line[frame.code.co_filename, frame.line][number] = frame
        self._functions: dict[ast.AST, _Function] = {}

    def link(self, escapes: Mapping[int, C.Frame]) -> dict[int, list[int]]:
        """For each frame at which Python data entered torch, those at which it had left."""
        links = collections.defaultdict[int, list[int]](list)
        for number, escape in escapes.items():
            flow = self._flow(escape)
            # With no source, all that are on the same line.
            on_line = self._by_line.get((escape.code.co_filename, escape.line), {})
            for entry in flow.entries() if flow else on_line:
                links[entry].append(number)
        return links

    def is_followed(self, escape: C.Frame) -> bool:
        """Whether the source shows all that becomes of the number: it goes into text or ops."""
        flow = self._flow(escape)
        return flow is not None and flow.is_whole and not any(map(flow.lets_go, flow.nodes))

    def _flow(self, escape: C.Frame) -> _Flow | None:
        if not (start := source.nodes_at(escape)):
            return None
        root = source.function_around(start[0])
        if root not in self._functions:
            function = self._functions[root] = _Function(root)
            for line in function.lines:
                for number, frame in self._by_line.get((escape.code.co_filename, line), {}).items():
                    for node in (nodes := source.nodes_at(frame)):
                        function.entries[node].append(number)
                    if len(nodes) == 1:
                        function.in_torch.update(nodes)
        return _Flow(self._functions[root], start)


class _Function:
    def __init__(self, root: ast.AST) -> None:
        nodes = sorted(source.nodes_in(root), key=_line)
        self.root, self.lines = root, set(map(_line, nodes))
        self.shared = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
        self.entries = collections.defaultdict[ast.AST, list[int]](list)  # frames, by operation
        self.in_torch: set[ast.AST] = set()  # those for certain, which Python 3.10 may not tell
        self._named = [n for n in nodes if isinstance(n, ast.Name | ast.Attribute | ast.Subscript)]

    @functools.cached_property
    def mentions(self) -> dict[str, list[ast.AST]]:
        """By line. A sum that goes on, as in `total = total + y`, is no news of `total`."""
        found, sums = collections.defaultdict[str, list[ast.AST]](list), set()
        for node in self._named:
            match next(source.ancestors(node)):
                case ast.Assign([target], ast.BinOp(left) as value) if target is node:
                    is_sum = _name(left) == _name(node) and value not in self.entries
                    sums |= {node, left} if is_sum else set()
            if node not in sums:
                found[_name(node)].append(node)
        return found


class _Flow:
    """The names that one number may be in, and the `nodes` that it may be part of."""

    def __init__(self, function: _Function, start: list[ast.AST]) -> None:
        self._function, self.start, self.is_whole = function, start, True
        self._names: dict[str, int] = {}  # with the last line that puts the number there
        self.nodes: dict[ast.AST, None] = dict.fromkeys(function.shared)
        queue = list(start)
        for node in queue:
            for around in (node, *source.ancestors(node, up_to=function.root)):
                self.nodes[around] = None
                for name, line in list(self._binds(around)):
                    queue += () if name in self._names else self._mentions(name, line)
                    self._names[name] = max(line, self._names.get(name, 0))
            if len(queue) > _MOST_MENTIONS * _MOST_NAMES:
                self.is_whole = False
                break

    def _mentions(self, name: str, line: int) -> list[ast.AST]:
        """The next ones, going round as a loop does."""
        every = self._function.mentions[name]
        self.is_whole &= len(every) <= _MOST_MENTIONS
        first = bisect.bisect_left(every, line, key=_line)
        return [*every[first : first + _MOST_MENTIONS], *every[:first]][:_MOST_MENTIONS]

    def _is_in_torch(self, node: ast.AST) -> bool:
        """Its result is a tensor, which the trace itself follows."""
        return node in self._function.in_torch and node not in self.start

    def entries(self) -> set[int]:
        entries = self._function.entries
        return {n for op in self.nodes if op in entries and self._is_given(op) for n in entries[op]}

    def lets_go(self, node: ast.AST) -> bool:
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
        # A module's names are there for all its functions to read.
        return isinstance(node, ast.Module) and bool(self._names)

    def _binds(self, node: ast.AST) -> Iterator[tuple[str, int]]:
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
        return any(map(self._holds, ast.iter_child_nodes(operation)))

    def _holds(self, node: ast.AST) -> bool:
        if node in self.start or self._is_in_torch(node):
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
    """`self.scale` and `stats["loss"]` are names too; `rows[i]` stands for all of `rows`."""
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        return _name(node.value)
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)
