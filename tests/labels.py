"""The model-labelled comments of a whole program.

`# expect:` lists the right causes, `# as:` says whether that is a failure, a warning or either,
`# raises:` has words of the engine's error, and `# options:` has options for gradwalk.
`# <- cause` marks each statement that may be blamed.
"""

import ast
import re
from pathlib import Path


def label(path, key):
    return " ".join(re.findall(f"^# {key}: (.*)", path.read_text(), re.MULTILINE))


def assert_as_labelled(path, report, causes="", shown_as="failure"):
    lists = {"failure": report.groups, "warning": report.warnings}
    groups = lists.get(label(path, "as") or shown_as, report.groups + report.warnings)
    causes = (label(path, "expect") or causes).split()
    assert groups and all(group.cause in causes for group in groups), report
    for group in groups if "# <- cause" in path.read_text() else ():
        assert group.file and "# <- cause" in _statement(group.file, group.line), report
    return groups


def _statement(file, line):
    """The line, with all others of its statement unless that has a body."""
    text = Path(file).read_text()
    simple = (
        n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.stmt) and "body" not in n._fields
    )
    spans = ((n.lineno, n.end_lineno) for n in simple if n.lineno <= line <= n.end_lineno)
    first, last = next(spans, (line, line))
    return "".join(text.splitlines()[first - 1 : last])
