"""Run the body of a cell under a watch, and name its lines as IPython does."""

import ast
import linecache
import os
import re
import time
from typing import Any

from IPython.display import display

from gradwalk._debug.checks import judgement
from gradwalk._debug.report import storage
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.report import Report
from gradwalk._debug.session.session import Listener
from gradwalk._hosts.block import WatchedBlock
from gradwalk._hosts.options import Fate, Options


class Cell:
    """The compiled body of a cell.

    It is not run by the shell's run_cell, which would keep an error from failing the real cell.
    """

    def __init__(self, shell: Any, body: str) -> None:
        __tracebackhide__ = True
        self._shell, compiler = shell, shell.compile
        # The lines keep their numbers: IPython drops the magic's, and the blank ones after it.
        blanks = body[: len(body) - len(body.lstrip())].count("\n")
        source = "# %%gradwalk\n" + "\n" * blanks + shell.transform_cell(body)
        number = getattr(shell.displayhook.exec_result, "execution_count", None)
        name = compiler.cache(source, number or shell.execution_count)
        tree = shell.transform_ast(compiler.ast_parse(source, filename=name))
        # A final expression is compiled by itself, so that its value can be shown.
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self._statements = compiler(tree, name, "exec")
        self._value = compiler(ast.Expression(last.value), name, "eval") if last else None

    def run(self) -> object:
        """Run the body, and return the value of its last line for IPython to show."""
        __tracebackhide__ = True
        scopes = self._shell.user_global_ns, self._shell.user_ns
        exec(self._statements, *scopes)
        return eval(self._value, *scopes) if self._value else None


def with_cell_names(content: Content, shell: Any) -> Content:
    """Return the report with names such as `Cell In[3]` in the place of made-up files.

    IPython compiles each cell under a file name such as /tmp/ipykernel_7/2954.py.
    """
    names: dict[str, str] = {}
    for file in list(linecache.cache):
        if label := shell.compile.format_code_name(file):
            # The report's sentences name a file by its path from the current folder.
            names[file] = names[file.removeprefix(os.path.join(os.getcwd(), ""))] = " ".join(label)
    if not names:
        return content
    files = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def renamed(value: Any) -> Any:
        """Replace the file names in every string of a JSON value."""
        if isinstance(value, dict):
            return {key: renamed(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(renamed, value))
        return files.sub(lambda found: names[found[0]], value) if isinstance(value, str) else value

    return storage.from_document(renamed(storage.to_document(content)))


#: A cell that trains on for this long is shown its problems without waiting for its end.
_SECONDS_BEFORE_PREVIEW = 5.0


class CellWatch(Listener):
    """A watch on one cell, which displays its report in the notebook."""

    def __init__(self, shell: Any, options: Options) -> None:
        self._block, self._options = WatchedBlock(options, self, shares_trace=True), options
        self.session = self._block.session
        self._shell = shell
        self._preview: Any = None  # IPython's display handle, once a preview is shown
        self._wait = _SECONDS_BEFORE_PREVIEW
        self._next_preview = time.monotonic() + self._wait

    def begin(self) -> None:
        self._block.begin()

    def on_step(self) -> None:
        """Show a preview of the report, once, if a long-running cell has problems.

        The wait doubles each time that the log is judged.
        """
        if self._preview or time.monotonic() < self._next_preview:
            return
        if self.session.clock.is_judging:
            return
        self.session.update_log()
        log = self.session.log
        self._wait *= 2
        self._next_preview = time.monotonic() + self._wait
        content = self._options.applied_to(judgement.of_loop(log, self._options.ignore))
        if content.groups or content.warnings:
            self._preview = display(Report(with_cell_names(content, self._shell)), display_id=True)

    def report_on(self, error: BaseException | None) -> Content:
        """End the watch, and show and return the report. `error` is what the cell raised."""
        if isinstance(error, SystemExit) and error.code in (None, 0):
            error = None
        found, crash = self._block.finish(error)
        content = with_cell_names(Fate.after(error).applied_to(found, crash), self._shell)
        # The preview is emptied, not updated: the cell may have cleared its output since. It stays
        # beside the diagnosis of an error, which says nothing of the steps before.
        if self._preview and not crash:
            self._preview.update({"text/plain": ""}, raw=True)
        # If the cell raised before it began to train, its traceback is enough.
        if error is None or self.session.log.passes or self._block.has_fault or content.groups:
            display(Report(content))
        return content
