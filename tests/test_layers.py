"""Imports run one way."""

import ast
import graphlib

from tests.support import ROOT

#: A module may import from its own layer and from those after it.
LAYERS = [
    ["__main__", "_commands"],
    ["testing", "_audit", "_benchmark", "_explain", "_queries", "_watch"],
    ["_program", "_ranks", "_trace"],
    ["_diagnosis"],
    ["_arguments", "_engine"],
    ["_torch"],
    ["_build", "_native", "_recipe"],
    ["_report"],
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}


def imports():
    package = ROOT / "gradwalk"
    files = {
        ".".join(p.relative_to(package).with_suffix("").parts): p for p in package.rglob("*.py")
    }
    found = {}
    for module, file in files.items():
        names = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        found[module] = {other for other in files if f"gradwalk.{other}" in names}
    del found["__init__"]
    return found


def test_no_module_imports_from_a_layer_above_it():
    def layer(module):
        return LAYER_OF[module.partition(".")[0]]

    pairs = [(module, other) for module, others in imports().items() for other in others]
    assert pairs and [(a, b) for a, b in pairs if layer(a) > layer(b)] == []


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("_native") < order.index("_queries")
