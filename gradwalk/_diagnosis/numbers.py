"""Follow numbers through Python, from where they left torch to where they may have come back.

No hook sees a float change hands, so this reads the source. It tracks which variables, attributes,
container slots and return values may hold something computed from an `.item()` or its like. The
result is an inference, and the findings that rest on it say so.
"""

from __future__ import annotations

import ast
import collections
import itertools
import linecache
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import NamedTuple, TypeAlias

#: For each escape that a value may depend on, the keys under which it holds it; () is "directly".
Taint: TypeAlias = frozenset[tuple[int, tuple[object, ...]]]
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

CLEAN: Taint = frozenset()
ANY = "*"

_ESCAPES = {"item", "tolist", "numpy", "float", "int", "bool", "array", "asarray"}
_COLLECTS = {"append", "appendleft", "add", "insert", "put", "setdefault"}
_MERGES = {"extend", "update"}
_FORGETS = {
    "print",
    "str",
    "repr",
    "format",
    "len",
    "isinstance",
    "shape",
    "dtype",
    "device",
    "ndim",
}
_PASSES = {"list", "tuple", "dict", "sorted", "reversed", "copy", "deepcopy", "values"}


class Frame(NamedTuple):
    code: CodeType
    offset: int
    line: int
    is_users: bool


def link(
    escapes: Mapping[int, Frame], entries: Mapping[int, Frame]
) -> tuple[dict[int, list[int]], bool]:
    """For each entry, the escapes that may feed it; and whether the user's files could be read."""
    frames = [*escapes.values(), *(frame for frame in entries.values() if frame.is_users)]
    files = {name: _File(name) for name in {frame.code.co_filename for frame in frames}}
    reader = _Reader([file.tree for file in files.values()])
    for number, frame in escapes.items():
        nodes, is_exact = files[frame.code.co_filename].nodes_at(frame)
        for node in nodes:
            if is_exact or (isinstance(node, ast.Call) and _name(node.func) in _ESCAPES):
                reader.seeds[node] |= {(number, ())}
    try:
        reader.run()
    except RecursionError:  # generated code, nested beyond reason
        return {}, False

    links = {}
    for number, frame in entries.items():
        file = files.get(frame.code.co_filename)
        if file and file.is_readable:
            sources = {e for node in file.nodes_at(frame)[0] for e, _ in reader.operands[node]}
        else:
            sources = {
                e
                for e, left in escapes.items()
                if (left.code, left.line) == (frame.code, frame.line)
            }
        if sources:
            links[number] = sorted(sources)
    return links, all(files[frame.code.co_filename].is_readable for frame in escapes.values())


def source_lines(file: str) -> list[str]:
    # Every exec() goes by this name, and Python 3.13 keeps the text of `python -c` under it.
    return [] if file == "<string>" else linecache.getlines(file)


class _File:
    def __init__(self, name: str) -> None:
        try:
            self.tree = ast.parse("".join(source_lines(name)))
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.parse("")
        self.is_readable = bool(self.tree.body)
        self._by_line = collections.defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript | ast.AugAssign):
                for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                    self._by_line[line].append(node)

    def nodes_at(self, frame: Frame) -> tuple[list[ast.AST], bool]:
        """The operation that the frame was in or, where Python cannot tell, all on its line."""
        nodes = self._by_line[frame.line]
        positions = getattr(frame.code, "co_positions", lambda: ())()
        _, last, start, end = next(itertools.islice(positions, frame.offset // 2, None), [None] * 4)
        if end is None:
            return list(nodes), False
        ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (last, end)]
        # A method call that spans lines is placed at the method's name.
        exact = [node for node in ending if node.col_offset == start]
        return [*(exact or (node for node in ending if isinstance(node, ast.Call)))], True


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Call):
        return f"{_name(node.func)}()"
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _key(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else ANY


def _union(taints: Iterable[Taint]) -> Taint:
    return CLEAN.union(*taints)


def _flat(taint: Taint) -> Taint:
    return frozenset((escape, ()) for escape, _ in taint)


def _under(key: object, taint: Taint) -> Taint:
    return frozenset((escape, (key, *keys)[:3]) for escape, keys in taint)


def _at(key: object, taint: Taint) -> Taint:
    return frozenset(
        (e, keys[1:]) for e, keys in taint if not keys or ANY in (key, keys[0]) or key == keys[0]
    )


class _Scope:
    def __init__(self, node: Function | ast.Module, parent: _Scope | None) -> None:
        self.node, self.parent = node, parent
        self.now: dict[str, Taint] = {}  # at the statement being read
        self.ever: dict[str, Taint] = collections.defaultdict(
            frozenset
        )  # as inner functions see it
        self.given: dict[str, Taint] = collections.defaultdict(frozenset)  # by callers and closures
        self.outer: set[str] = set()  # declared global or nonlocal


class _Reader:
    """Reads every function, over and over until nothing new is learnt. Names link across files."""

    def __init__(self, trees: list[ast.Module]) -> None:
        self.seeds: dict[ast.AST, Taint] = collections.defaultdict(frozenset)
        self.operands: dict[ast.AST, Taint] = collections.defaultdict(frozenset)
        self._attributes: dict[str, Taint] = collections.defaultdict(frozenset)
        self._returns: dict[_Scope, Taint] = collections.defaultdict(frozenset)
        self._functions: dict[str, list[_Scope]] = collections.defaultdict(list)
        self._scopes = [_Scope(tree, None) for tree in trees]
        instances: list[tuple[str, str]] = []  # a variable or attribute, and a class it may hold
        for scope in self._scopes:
            queue: list[tuple[ast.AST, str]] = [(node, "") for node in scope.node.body]
            for node, owner in queue:
                if isinstance(node, Function):
                    self._scopes.append(_Scope(node, scope))
                    name = owner if node.name == "__init__" else node.name
                    self._functions[name].append(self._scopes[-1])
                    if node.name in ("forward", "__call__"):
                        self._functions[f"{owner}()"].append(self._scopes[-1])
                elif isinstance(node, ast.Assign):
                    made = [
                        _name(call.func)
                        for call in ast.walk(node.value)
                        if isinstance(call, ast.Call)
                    ]
                    instances += [(_name(target), kind) for target in node.targets for kind in made]
                elif not isinstance(node, ast.expr):
                    owner = node.name if isinstance(node, ast.ClassDef) else owner
                    queue += [(child, owner) for child in ast.iter_child_nodes(node)]
        for name, kind in set(instances):
            if name and f"{kind}()" in self._functions:
                self._functions[name] += self._functions[f"{kind}()"]

    def run(self) -> None:
        for _ in range(8):
            self._learnt = False
            for scope in self._scopes:
                self._scope = scope
                arguments = ast.walk(scope.node.args) if isinstance(scope.node, Function) else ()
                scope.now = {a.arg: CLEAN for a in arguments if isinstance(a, ast.arg)}
                self._block(scope.node.body, certain=True)
            if not self._learnt:
                break

    def _add(
        self, table: dict[str, Taint] | dict[_Scope, Taint], key: object, taint: Taint
    ) -> None:
        if not taint <= table[key]:  # type: ignore[index]
            table[key] |= taint  # type: ignore[index]
            self._learnt = True

    def _block(self, body: list[ast.stmt], certain: bool) -> None:
        for statement in body:
            self._statement(statement, certain)

    def _statement(self, node: ast.AST, certain: bool) -> None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                pass
            case ast.Global(names) | ast.Nonlocal(names):
                self._scope.outer.update(names)
            case ast.Assign(targets, value):
                taint = self._value(value)
                for target in targets:
                    self._assign(target, taint, certain)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value), certain)
            case ast.AugAssign(target, _, value):
                taint = self._value(value) | self._value(target)
                self.operands[node] |= taint
                self._assign(target, taint, False)
            case ast.Return(ast.expr() as value):
                self._add(self._returns, self._scope, self._value(value))
            case ast.For() | ast.While():
                before = dict(self._scope.now)
                for _ in range(2):  # the second time with what the first left behind
                    if isinstance(node, ast.For):
                        self._assign(node.target, _at(ANY, self._value(node.iter)), certain)
                    self._block(node.body, certain)
                for name, taint in before.items():
                    self._scope.now[name] |= taint
                self._block(node.orelse, False)
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._value(child)
                    else:
                        self._statement(child, certain and isinstance(node, ast.With))

    def _assign(self, target: ast.AST, taint: Taint, replaces: bool) -> None:
        scope = self._scope
        match target:
            case ast.Name(name) if name in scope.outer or (
                not replaces and name not in scope.now and scope.parent and self._owner(name)
            ):
                owner = self._owner(name) or self._scopes[0]
                self._add(owner.given, name, taint)
                scope.now[name] = scope.now.get(name, CLEAN) | taint
            case ast.Name(name):
                scope.now[name] = taint if replaces else scope.now.get(name, CLEAN) | taint
                self._add(scope.ever, name, taint)
            case ast.Tuple(elements) | ast.List(elements):
                starred = any(isinstance(element, ast.Starred) for element in elements)
                for index, element in enumerate(elements):
                    self._assign(element, _at(ANY if starred else index, taint), replaces)
            case ast.Starred(inner):
                self._assign(inner, taint, replaces)
            case ast.Attribute(_, attribute):
                self._add(self._attributes, attribute, taint)
            case ast.Subscript(container, index):
                self.operands[target] |= taint | self._value(index)
                self._assign(container, _under(_key(index), taint), False)

    def _owner(self, name: str) -> _Scope | None:
        scope = self._scope.parent
        while scope and name not in scope.now:
            scope = scope.parent
        return scope

    def _value(self, node: ast.AST) -> Taint:
        scope = self._scope
        match node:
            case ast.Name(name):
                if name in scope.now and name not in scope.outer:
                    return scope.now[name] | scope.given[name]
                owner = self._owner(name) or scope
                return owner.ever[name] | owner.given[name]
            case ast.Attribute(value, attribute):
                taint = _at(attribute, self._value(value)) | self._attributes[attribute]
                return CLEAN if attribute in _FORGETS else taint
            case ast.Tuple(elements) | ast.List(elements):
                return _union(_under(i, self._value(e)) for i, e in enumerate(elements))
            case ast.Dict(keys, values):
                return _union(
                    _under(_key(k), self._value(v)) for k, v in zip(keys, values, strict=True)
                )
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                for loop in node.generators:
                    self._assign(loop.target, _at(ANY, self._value(loop.iter)), True)
                return _under(
                    ANY, self._value(node.value if isinstance(node, ast.DictComp) else node.elt)
                )
            case ast.NamedExpr(target, value):
                self._assign(target, taint := self._value(value), False)
                return taint
            case ast.Yield(ast.expr() as value):
                self._add(self._returns, scope, _under(ANY, self._value(value)))
                return CLEAN
            case ast.JoinedStr():
                return CLEAN
            case ast.IfExp(_, body, orelse):
                return self._value(body) | self._value(orelse)
            case ast.Subscript(value, ast.Slice() as index):
                taint = _under(ANY, _at(ANY, self._value(value))) | _flat(self._value(index))
            case ast.Subscript(value, index):
                taint = _at(_key(index), self._value(value)) | _flat(self._value(index))
            case ast.Call():
                return self._call(node) | self.seeds[node]
            case _:
                taint = _flat(_union(map(self._value, ast.iter_child_nodes(node))))
        self.operands[node] |= taint
        return taint | self.seeds[node]

    def _call(self, node: ast.Call) -> Taint:
        name = _name(node.func)
        receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
        held = self._value(receiver or node.func)
        positional = [self._value(argument) for argument in node.args]
        keywords = [(keyword.arg or ANY, self._value(keyword.value)) for keyword in node.keywords]
        by_key = _union(_under(key, taint) for key, taint in keywords)
        arguments = _union(positional) | by_key
        self.operands[node] |= arguments | held

        if receiver is not None and name in _COLLECTS | _MERGES:
            self._assign(
                receiver, _under(ANY, arguments) if name in _COLLECTS else arguments, False
            )
        for callee in self._functions.get(name, ()):
            assert isinstance(callee.node, Function)
            signature = callee.node.args
            names = [
                a.arg
                for a in (*signature.posonlyargs, *signature.args)
                if a.arg not in ("self", "cls")
            ]
            for key, taint in (*zip(names, positional, strict=False), *keywords):
                self._add(callee.given, key, taint)
        if name in _FORGETS:
            return CLEAN
        if (
            name[:1].isupper()
            and name.isidentifier()
            and name not in ("Tensor", "FloatTensor", "Variable", "Parameter")
        ):
            return _under(ANY, _union(positional)) | by_key  # a record of some kind
        if name in self._functions and _name(receiver or node.func) not in (
            "torch",
            "F",
            "np",
            "math",
        ):
            return _union(self._returns[callee] for callee in self._functions[name]) | _at(
                name, held
            )
        if name in ("get", "pop") and node.args:
            return _at(_key(node.args[0]), held)
        return arguments | held if name in _PASSES else _flat(arguments | held)
