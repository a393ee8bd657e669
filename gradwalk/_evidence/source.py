"""What the program's source says at a place. A file is parsed once for each change to it."""

from __future__ import annotations

import ast
import collections
import dis
import functools
import gc
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from gradwalk._extension.load import C
from gradwalk._report.finding import Place

_MARK = re.compile(r"#\s*gradwalk:\s*ignore\b")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COLLECTS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
_DROPS_GRAPH = ("item", "detach", "tolist", "numpy", "float", "len")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_OTHER_CALL = "()"
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.AugAssign)


def lines_of(file: str) -> list[str]:
    linecache.checkcache(file)
    # Every exec() goes by this name, and Python 3.13 keeps the text of `python -c` under it.
    return [] if file == "<string>" else linecache.getlines(file)


class _Parsed:
    """Empty if the file cannot be read."""

    def __init__(self, lines: list[str]) -> None:
        self.lines, was_collecting = lines, gc.isenabled()
        try:
            gc.disable()  # so many new objects would bring on a collection of the whole heap
            self.tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.parse("")
        finally:
            if was_collecting:
                gc.enable()


_parsed: dict[str, _Parsed] = {}


def _parse(file: str) -> _Parsed:
    lines = lines_of(file)
    if file not in _parsed or _parsed[file].lines is not lines:
        _parsed[file] = _Parsed(lines)
    return _parsed[file]


def _nodes_on(place: Place) -> list[ast.AST]:
    """Those that cover the line, outermost first."""
    found: list[ast.AST] = [_parse(place.file).tree]
    for parent in found:
        found += _children_on(parent, place.line)
    return [node for node in found if isinstance(node, ast.stmt | ast.expr)]


def _children_on(parent: ast.AST, line: int) -> list[ast.AST]:
    """By an index, since a function may have thousands of statements, each with a cut."""
    children = _children(parent)
    if "by_line" not in vars(parent):
        by_line = vars(parent)["by_line"] = collections.defaultdict[int, list[int]](list)
        for number, node in enumerate(children):
            # One that has no lines of its own, as `arguments`, is under 0 and may cover any.
            for covered in range(getattr(node, "lineno", 0), getattr(node, "end_lineno", 0) + 1):
                by_line[covered].append(number)
    by_line = vars(parent)["by_line"]
    return [children[number] for number in sorted({*by_line[0], *by_line[line]})]


def _children(parent: ast.AST) -> list[ast.AST]:
    """Each learns its `parent`."""
    if "children" not in vars(parent):
        nodes = (node for node in ast.iter_child_nodes(parent) if node._fields or node._attributes)
        vars(parent)["children"] = list(nodes)
        for node in vars(parent)["children"]:
            vars(node)["parent"] = parent
    children: list[ast.AST] = vars(parent)["children"]
    return children


def statement_at(place: Place) -> ast.AST | None:
    """The innermost that covers the line, however many lines it has."""
    return next((node for node in reversed(_nodes_on(place)) if isinstance(node, ast.stmt)), None)


def spells(place: Place, word: str) -> bool:
    """Whether the statement names an attribute or a function with this word in it, or may."""
    statement = statement_at(place)
    if statement is None:
        return True
    parts = (part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt))
    nodes = (node for part in parts for node in ast.walk(part))
    return any(isinstance(node, ast.Attribute) and word in node.attr for node in nodes)


def nodes_at(frame: C.Frame) -> list[ast.AST]:
    """The operation that the frame was in or, where Python cannot tell, all that it may be."""
    on_line = _nodes_on(Place(frame.code.co_filename, frame.line))
    nodes = [node for node in on_line if isinstance(node, _OPERATIONS)]
    positions, index = _positions(frame.code), frame.offset // 2
    _, last, start, end = positions[index] if index < len(positions) else [None] * 4
    if end is None:
        calls = _calls(frame.code)
        names = (name if name in calls.values() else None for name in map(_name_in_calls, nodes))
        own = (n for n, name in zip(nodes, names, strict=True) if name == calls.get(frame.offset))
        return [*own] or [*nodes]
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (last, end)]
    # A method call that spans lines is placed at the method's name.
    exact = [node for node in ending if node.col_offset == start]
    return [*(exact or (node for node in ending if isinstance(node, ast.Call)))]


@functools.lru_cache(maxsize=16)
def _calls(code: CodeType) -> dict[int, str]:
    """The method called at each offset, for Python 3.10, which has no columns."""
    begun, called = [], {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_METHOD":
            begun.append(instruction.argval)
        elif instruction.opname == "CALL_METHOD" and begun:
            called[instruction.offset] = begun.pop()
        elif instruction.opname in ("CALL_FUNCTION", "CALL_FUNCTION_KW"):
            called[instruction.offset] = _OTHER_CALL
    return called


def _name_in_calls(node: ast.AST) -> str | None:
    """Python 3.10 calls a method as such only with no keywords, and unpacks by other opcodes."""
    if not isinstance(node, ast.Call):
        return None
    unpacks = any(isinstance(argument, ast.Starred) for argument in node.args)
    if unpacks or any(keyword.arg is None for keyword in node.keywords):
        return None
    return _OTHER_CALL if node.keywords else getattr(node.func, "attr", _OTHER_CALL)


@functools.lru_cache(maxsize=16)
def _positions(code: object) -> list[tuple[int | None, ...]]:
    return list(getattr(code, "co_positions", list)())


def ancestors(node: ast.AST, up_to: ast.AST | None = None) -> Iterator[ast.AST]:
    """For a node that `nodes_at` has led to."""
    while "parent" in vars(node) and node is not up_to:
        yield (node := vars(node)["parent"])


def function_around(node: ast.AST) -> ast.AST:
    """Or else the module."""
    return next(each for each in ancestors(node) if isinstance(each, (*_FUNCTIONS, ast.Module)))


def nodes_in(function: ast.AST) -> list[ast.AST]:
    """Without its inner functions."""
    nodes = [function]
    for each in nodes:
        nodes += (n for n in _children(each) if not isinstance(n, _FUNCTIONS))
    return nodes


def _text(file: str, line: int) -> str:
    return "".join(lines_of(file)[line - 1 : line])


def place_at(file: str, line: int, function: str = "") -> Place:
    function = function.rpartition("<locals>.")[2]
    source = _text(file, line).strip()[:200]
    return Place(file, line, "" if function.startswith("<") else function, source)


def is_marked_as_meant(place: Place | None) -> bool:
    return place is not None and bool(_MARK.search(_text(place.file, place.line)))


def condition_at(place: Place) -> str | None:
    """The innermost `if` around a line that tests an argument or an attribute, as it must hold."""

    def holds(nodes: list[ast.stmt]) -> bool:
        return any(node.lineno <= place.line <= (node.end_lineno or 0) for node in nodes)

    found, settings = None, set[str]()
    for node in _nodes_on(place):
        if isinstance(node, ast.FunctionDef) and holds(node.body):
            settings = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        elif isinstance(node, ast.If) and holds(node.body + node.orelse):
            parts = list(ast.walk(node.test))
            is_plain = not any(isinstance(part, ast.Call) for part in parts)
            if is_plain and any(getattr(part, "id", None) in settings for part in parts):
                test = node.test if holds(node.body) else ast.UnaryOp(ast.Not(), node.test)
                found = ast.unparse(test)
    return found


class Writing(NamedTuple):
    """How a line spells a write in place."""

    target: str
    out_of_place: str | None = None  # the same statement, making a new tensor


def writing_at(place: Place, op: str) -> Writing | None:
    """None unless exactly one thing on the line can be a write by this op."""
    found = []
    for node in _nodes_on(place):
        match node:
            case ast.AugAssign(ast.Subscript(target), _, _) | ast.Assign([ast.Subscript(target)]):
                found.append(Writing(ast.unparse(target)))
            case ast.AugAssign(target, operator, value) if type(operator) in _OPERATORS:
                whole = ast.unparse(ast.BinOp(target, operator, value))
                found.append(Writing(ast.unparse(target), f"{ast.unparse(target)} = {whole}"))
            case ast.Call(ast.Attribute(ast.Name() | ast.Attribute() as target, name)) if (
                name == op
            ):
                if ast.unparse(target) not in ("torch", "F"):
                    found.append(Writing(ast.unparse(target)))
    return found[0] if len(found) == 1 else None


def places_that_add_to(name: str, files: Iterable[str]) -> list[Place]:
    """The statements that put something with a graph into a container of this name."""
    return [
        place_at(file, node.lineno, function)
        for file in files
        for node, function in _with_functions(_parse(file).tree)
        if isinstance(node, ast.stmt | ast.expr) and _adds_to(node, name)
    ]


def _with_functions(tree: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    queue = [(tree, "")]
    for node, scope in queue:
        yield node, scope
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            scope = f"{scope}.{node.name}".lstrip(".")
        queue += [(child, scope) for child in ast.iter_child_nodes(node)]


def _adds_to(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(container, method), [*_, value]) if method in _COLLECTS:
            pass
        case ast.Assign([ast.Subscript(container)], value) | ast.AugAssign(container, _, value):
            pass
        case ast.Assign([container], ast.BinOp(left) as value) if _name(left) == _name(container):
            pass
        case _:
            return False
    drops_graph = isinstance(value, ast.Call) and _name(value.func, False) in _DROPS_GRAPH
    return _name(container) == name and not drops_graph


def _name(node: ast.AST, of_container: bool = True) -> str:
    """`self.history["loss"]` is "history", and so is `self.history.setdefault("loss", [])`."""
    while of_container and isinstance(node, ast.Subscript | ast.Call):
        node = (
            node.value
            if isinstance(node, ast.Subscript)
            else getattr(node.func, "value", node.func)
        )
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")
