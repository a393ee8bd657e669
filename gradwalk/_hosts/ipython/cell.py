"""Run the body of a cell as IPython would, and name its lines as IPython does."""

from __future__ import annotations

import ast
import linecache
import os
import re
from typing import Any

from gradwalk._report import storage
from gradwalk._report.content import Content


class Cell:
    """Not by the shell's run_cell, which would keep an error from failing the real cell."""

    def __init__(self, shell: Any, body: str) -> None:
        __tracebackhide__ = True
        self._shell, compiler = shell, shell.compile
        # The lines keep their numbers: IPython drops the magic's, and the blank ones after it.
        blanks = body[: len(body) - len(body.lstrip())].count("\n")
        source = "# %%gradwalk\n" + "\n" * blanks + shell.transform_cell(body)
        number = getattr(shell.displayhook.exec_result, "execution_count", None)
        name = compiler.cache(source, number or shell.execution_count)
        tree = shell.transform_ast(compiler.ast_parse(source, filename=name))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self._statements = compiler(tree, name, "exec")
        self._value = compiler(ast.Expression(last.value), name, "eval") if last else None

    def run(self) -> object:
        """Returns the value of the last line, for IPython to show."""
        __tracebackhide__ = True
        scopes = self._shell.user_global_ns, self._shell.user_ns
        exec(self._statements, *scopes)
        return eval(self._value, *scopes) if self._value else None


def with_cell_names(content: Content, shell: Any) -> Content:
    """With `Cell In[3]` in the place of a made-up file, such as /tmp/ipykernel_7/2954.py."""
    names: dict[str, str] = {}
    for file in list(linecache.cache):
        if label := shell.compile.format_code_name(file):
            # A sentence gives a file relative to the current folder.
            names[file] = names[file.removeprefix(os.path.join(os.getcwd(), ""))] = " ".join(label)
    if not names:
        return content
    files = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(renamed, value))
        return files.sub(lambda found: names[found[0]], value) if isinstance(value, str) else value

    return storage.from_document(renamed(storage.to_document(content)))
