"""The layout that docs/architecture.md describes: each part uses only those below it."""

import ast
import graphlib
import re

from tests.support import ROOT, run_code

PACKAGE, CSRC = ROOT / "gradwalk", ROOT / "csrc"

#: A module may import from its own layer and from those after it.
LAYERS = [
    ["__main__", "callbacks", "_hosts"],
    ["_models"],
    ["testing", "_debug.audit", "_debug.memory", "_debug.watch"],
    ["_debug.session"],
    ["_debug.explain", "_debug.compare"],
    ["_debug.checks"],
    ["_debug.log"],
    ["_debug.trace"],
    ["_debug.causes"],
    ["_debug.evidence"],
    ["_debug.report"],
    ["_debug.torch_"],
    ["_debug.clock"],
    ["_walk"],
]

#: What each folder of the C++ may include, besides itself, the core and the files at the top.
MAY_INCLUDE = {
    "graph": set(),
    "tape": set(),
    "values": set(),
    "record": {"graph", "tape", "values"},
    "probe": {"graph", "values", "record"},
    "observe": {"graph", "tape", "values", "record", "probe"},
    "query": {"graph", "tape", "values", "record"},
}


def modules():
    files = PACKAGE.rglob("*.py")
    return {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in files}


def imported_names(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return names


def imports():
    files = modules()
    names = {module: imported_names(file) for module, file in files.items() if module != "__init__"}
    return {
        module: {other for other in files if f"gradwalk.{other}" in own}
        for module, own in names.items()
    }


def layer(module):
    return next(n for n, parts in enumerate(LAYERS) if module.startswith(tuple(parts)))


def test_only_audit_imports_from_a_layer_above_it():
    pairs = [(module, other) for module, others in imports().items() for other in others]
    upwards = {(a, b.partition(".")[0]) for a, b in pairs if layer(a) > layer(b)}
    assert upwards == {("_debug.audit", "_models")}


def test_the_models_are_loaded_only_to_predict_memory():
    code = """
import sys, torch, gradwalk
model = torch.nn.Linear(1, 1)
assert gradwalk.audit(model, lambda: model(torch.ones(1)), memory=True).ok
print([name for name in sys.modules if name.startswith("gradwalk._models")])
"""
    assert run_code(code, fresh=True).stdout == "[]\n"


def test_no_class_extends_the_session():
    assert not [
        m for m, file in modules().items() if re.search(r"class \w+\(.*Session", file.read_text())
    ]


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("_walk.load") < order.index("_walk.queries")


def test_reports_and_the_start_of_a_run_need_no_torch():
    names = [name for name in modules() if name.startswith("_debug.report.") and "__" not in name]
    starts = ("_hosts.run.launch", "_hosts.pytest.plugin", "_hosts.pytest.watching")
    imported = ", ".join(f"gradwalk.{name}" for name in (*names, *starts))
    assert (
        run_code(f"import sys, {imported}; print('torch' in sys.modules)", fresh=True).stdout
        == "False\n"
    )


def test_torch_is_patched_in_one_place():
    patchers = {
        module for module, others in imports().items() if "_debug.torch_.wrapping" in others
    }
    # The other two patch only the standard library.
    assert patchers == {"_debug.torch_.patches", "_debug.torch_.handoffs", "_hosts.run.process"}
    for module in patchers - {"_debug.torch_.patches"}:
        names = imported_names(modules()[module])
        assert not [name for name in names if name.partition(".")[0] == "torch"]


def test_only_the_families_of_causes_make_verdicts():
    makers = {
        module
        for module, file in modules().items()
        if re.search(r"\bVerdict\(", file.read_text(encoding="utf-8"))
    }
    outside = {module for module in makers if not module.startswith("_debug.causes.rules.")}
    assert outside == {"_debug.causes.verdict"}


def test_the_cpp_folders_include_only_those_below_them():
    assert {p.name for p in CSRC.iterdir() if p.is_dir()} == {*MAY_INCLUDE, "core", "units"}
    for folder, allowed in MAY_INCLUDE.items():
        text = "".join(file.read_text(encoding="utf-8") for file in (CSRC / folder).iterdir())
        assert set(re.findall(r'#include "\.\./(\w+)/', text)) <= allowed | {"core"}, folder


def test_the_core_depends_on_nothing_else():
    for file in (CSRC / "core").rglob("*.*"):
        assert all(path.parent == CSRC / "core" for path in included_by(file)), file
    for file in (PACKAGE / "_walk").glob("*.py"):
        assert "gradwalk._walk.load.C" not in imported_names(file), file
    code = """
import sys, torch, gradwalk
from gradwalk._walk import load
model = torch.nn.Linear(1, 1)
out = model(torch.ones(1))
assert gradwalk.reachable(out, model).all() and gradwalk.path(out, model.bias)
assert gradwalk.leaves(out) and gradwalk.stats(out) and not gradwalk.benchmark(out, model).skipped
parts = {name.split(".")[1] for name in sys.modules if name.startswith("gradwalk.")}
print(*sorted(parts), load._load.cache_info().currsize)
"""
    assert run_code(code, fresh=True).stdout == "_walk 1\n"


def included_by(file):
    names = re.findall(r'#include "(.*)"', file.read_text(encoding="utf-8"))
    return [(file.parent / name).resolve() for name in names]


def test_every_source_is_compiled_and_in_no_binary_twice():
    walker, tracer = (
        [source for unit in (folder / "units").iterdir() for source in included_by(unit)]
        for folder in (CSRC / "core", CSRC)
    )
    assert sorted(walker) == sorted((CSRC / "core").glob("*.cpp"))
    assert len(set(tracer)) == len(tracer)
    assert {*walker, *tracer} == {p for p in CSRC.rglob("*.cpp") if p.parent.name != "units"}
