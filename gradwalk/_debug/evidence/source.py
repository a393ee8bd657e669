"""Read what the program's source says at a place. A file is parsed once for each change to it."""

from __future__ import annotations

import ast
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import executing

from gradwalk._debug.evidence.files import lines_of
from gradwalk._debug.report.finding import Place
from gradwalk._walk.load import C

_MARK = re.compile(r"#\s*gradwalk:\s*ignore\b")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COLLECTS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
_DROPS_GRAPH = ("item", "detach", "tolist", "numpy", "float", "len")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, ast.AugAssign)


class _Source(executing.Source):
    """A parsed file, in which each node knows its `parent`."""

    _parsed: ClassVar[dict[str, tuple[list[str], _Source]]] = {}

    @classmethod
    def for_filename(cls, filename: Any, *_: Any, **__: Any) -> _Source:
        """Return the parsed file. Unlike the base class, take constant time if it is unchanged."""
        lines = lines_of(filename)
        if filename not in cls._parsed or cls._parsed[filename][0] is not lines:
            cls._parsed[filename] = lines, cls(filename, lines)
        return cls._parsed[filename][1]


def _nodes_on(place: Place) -> list[ast.AST]:
    """Return the statements and expressions that cover the line, outermost first."""
    found: list[ast.AST] = []
    for statement in _Source.for_filename(place.file).statements_at_line(place.line):
        found += [*reversed(list(ancestors(statement))), statement]
        found += (
            node
            for node in _expressions_of(statement)
            if node.lineno <= place.line <= (node.end_lineno or 0)
        )
    return [node for node in dict.fromkeys(found) if not isinstance(node, ast.Module)]


def _expressions_of(statement: ast.AST) -> list[ast.expr]:
    """Return a statement's expressions, leaving out those of the statements inside it."""
    nodes = [statement]
    for node in nodes:
        nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt))
    return [node for node in nodes if isinstance(node, ast.expr)]


def statement_at(place: Place) -> ast.AST | None:
    """Return the innermost statement that covers the line, however many lines it has."""
    return next((node for node in reversed(_nodes_on(place)) if isinstance(node, ast.stmt)), None)


def mentions(place: Place, word: str) -> bool:
    """Return whether the statement names an attribute or method that contains `word`.

    Return True if the source cannot be read, since it then may.
    """
    statement = statement_at(place)
    if statement is None:
        return True
    nodes = _expressions_of(statement)
    return any(isinstance(node, ast.Attribute) and word in node.attr for node in nodes)


def nodes_at(frame: C.Frame) -> list[ast.AST]:
    """Return the operation that the frame was in or, if Python cannot tell, all on its line."""
    as_frame: Any = types.SimpleNamespace(
        f_code=frame.code, f_lasti=frame.offset, f_lineno=frame.line, f_globals={}
    )
    if node := _Source.executing(as_frame).node:
        return [node] if isinstance(node, _OPERATIONS) else []
    on_line = _nodes_on(Place(frame.code.co_filename, frame.line))
    return [node for node in on_line if isinstance(node, _OPERATIONS)]


def ancestors(node: ast.AST, up_to: ast.AST | None = None) -> Iterator[ast.AST]:
    """Yield the nodes around `node`, innermost first, stopping after `up_to`.

    The node must come from this module, as through `nodes_at`, so that it knows its parent.
    """
    while "parent" in vars(node) and node is not up_to:
        node = vars(node)["parent"]
        yield node


def function_around(node: ast.AST) -> ast.AST:
    """Return the innermost function around a node, or else the module."""
    return next(each for each in ancestors(node) if isinstance(each, (*_FUNCTIONS, ast.Module)))


def nodes_in(function: ast.AST) -> list[ast.AST]:
    """Return all the nodes of a function, leaving out its inner functions."""
    nodes = [function]
    for each in nodes:
        nodes += (n for n in ast.iter_child_nodes(each) if not isinstance(n, _FUNCTIONS))
    return nodes


def _text(file: str, line: int) -> str:
    """Return the text of a line, or an empty string if it cannot be read."""
    return "".join(lines_of(file)[line - 1 : line])


def place_at(file: str, line: int, function: str = "") -> Place:
    """Return the Place of a line, with its text and a short name for its function."""
    function = function.rpartition("<locals>.")[2]
    source = _text(file, line).strip()[:200]
    return Place(file, line, "" if function.startswith("<") else function, source)


def is_marked_as_meant(place: Place | None) -> bool:
    """Return whether the line has a comment that tells gradwalk to ignore it."""
    return place is not None and bool(_MARK.search(_text(place.file, place.line)))


def condition_at(place: Place) -> str | None:
    """Return the condition that must hold for a line to run, as text.

    It comes from the innermost `if` around the line that tests an argument of the function, or an
    attribute of one, and calls nothing. It is negated for a line under `else`.
    """

    def covers_line(nodes: list[ast.stmt]) -> bool:
        return any(node.lineno <= place.line <= (node.end_lineno or 0) for node in nodes)

    found, arguments = None, set[str]()
    for node in _nodes_on(place):
        if isinstance(node, ast.FunctionDef) and covers_line(node.body):
            arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        elif isinstance(node, ast.If) and covers_line(node.body + node.orelse):
            parts = list(ast.walk(node.test))
            is_plain = not any(isinstance(part, ast.Call) for part in parts)
            if is_plain and any(getattr(part, "id", None) in arguments for part in parts):
                test = node.test if covers_line(node.body) else ast.UnaryOp(ast.Not(), node.test)
                found = ast.unparse(test)
    return found


def block_around(place: Place, word: str) -> Place | None:
    """Return the outermost `with` around a line whose head has this word in it."""
    for node in _nodes_on(place):
        if isinstance(node, ast.With) and any(word in ast.unparse(item) for item in node.items):
            return place_at(place.file, node.lineno, _scope_of(node))
    return None


class Writing(NamedTuple):
    """How a line of source expresses an in-place write."""

    target: str
    out_of_place: str | None = None  # the same statement, making a new tensor


def writing_at(place: Place, op: str) -> Writing | None:
    """Return how a line writes in place, or None unless exactly one write can be by this op."""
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


def stores_its_argument(place: Place) -> bool:
    """Return whether a line only copies one of its function's arguments into a target.

    The target must mention an argument other than `self`, and the function must not be `forward`.
    """
    statement = statement_at(place)
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, "copy_"), [ast.Name(value), *_])):
            pass
        case ast.Assign([ast.Subscript() as target], ast.Name(value)):
            pass
        case _:
            return False
    function = function_around(statement)
    if not isinstance(function, ast.FunctionDef) or function.name == "forward":
        return False
    arguments = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    return value in arguments and not (arguments - {"self"}).isdisjoint(names)


def other_registration(place: Place) -> Place | None:
    """Return another line that registers as a Parameter the attribute which this line assigns."""
    statement, tree = statement_at(place), _Source.for_filename(place.file).tree
    if not (tree and isinstance(statement, ast.Assign)):
        return None
    names = {target.attr for target in statement.targets if isinstance(target, ast.Attribute)}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Attribute(attr=name)], ast.Call(maker)) if node is not statement:
                is_registered = _name(maker, of_container=False) == "Parameter"
            case ast.Call(ast.Attribute(attr="register_parameter"), [ast.Constant(str(name)), *_]):
                is_registered = True
            case _:
                continue
        if is_registered and name in names:
            return place_at(place.file, node.lineno, _scope_of(node))
    return None


def places_that_add_to(name: str, files: Iterable[str]) -> list[Place]:
    """Return the statements that may put a tensor with a graph into a container of this name."""
    trees = {file: _Source.for_filename(file).tree for file in files}
    places = []
    for file, tree in trees.items():
        if not tree:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.stmt | ast.expr) and _adds_to(node, name):
                places.append(place_at(file, node.lineno, _scope_of(node)))
    return places


def _scope_of(node: ast.AST) -> str:
    """Return the dotted name of the classes and functions around a node."""
    scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    return ".".join(reversed([each.name for each in ancestors(node) if isinstance(each, scopes)]))


def _adds_to(node: ast.AST, name: str) -> bool:
    """Return whether the node adds a value to `name` without first dropping its graph."""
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
    """Return the last identifier of a name or an attribute, or else an empty string.

    With `of_container`, subscripts and method calls are stripped first: both `self.history["loss"]`
    and `self.history.setdefault("loss", [])` give "history".
    """
    while of_container and isinstance(node, ast.Subscript | ast.Call):
        if isinstance(node, ast.Subscript):
            node = node.value
        else:
            node = getattr(node.func, "value", node.func)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")
