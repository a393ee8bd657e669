"""`gradwalk run`: start a program as python would, and join it once it has imported torch."""

import argparse
import builtins
import importlib.machinery
import os
import runpy
import sys
import threading
import types
import zipfile
from typing import Any

import gradwalk
from gradwalk._debug.evidence import files
from gradwalk._debug.report.names import CannotRun
from gradwalk._debug.torch_.imports import after_import
from gradwalk._hosts import options, output, shadowing
from gradwalk._hosts.run import children, tensorboard
from gradwalk._hosts.run.folder import RunFolder
from gradwalk._hosts.run.process import Process

_PACKAGE = os.path.join(gradwalk.__path__[0], "")


class Launch:
    """A program to run in this process, which becomes the root of the run.

    The constructor checks the arguments and makes the run's folder.
    """

    def __init__(self, given: argparse.Namespace) -> None:
        # argparse hands what follows a `--` to the positional argument.
        words = [*(given.module or ()), *given.script]
        self._argv = words[1:] if words[:1] == ["--"] else words
        self._is_module = given.module is not None
        outputs = {"--json": given.json, "--html": given.html, "--record": given.record}
        if not self._argv:
            usage = "name a program: gradwalk run train.py, or gradwalk run -m package."
            hints = [f"{flag} took {path} as its file." for flag, path in outputs.items() if path]
            raise CannotRun(" ".join([usage, *hints]))
        if not self._is_module and not os.path.exists(self._argv[0]):
            raise CannotRun(f"there is no file {self._argv[0]!r}. To run a module, use -m.")
        if given.tensorboard is not None:
            tensorboard.check(given.tensorboard)
        values = [word.partition("=")[2] for word in self._argv]  # as in --config=FILE
        output.prepare_files(outputs, self._argv + values)
        folder = RunFolder.create(options.options_of(given))
        self._process = Process(folder, is_root=True)
        children.lead(str(folder.path))

    def run(self) -> int:
        """Run the program, report on it, and return gradwalk's exit code.

        If the program fails, its exception is raised again after the report.
        """
        # Importing torch first would ignore the variables that the program sets for it.
        after_import("torch", self._process.on_torch)
        try:
            self._execute()
        except SystemExit as stop:
            failed = stop.code not in (None, 0)
            if code := self._end(stop if failed else None):
                return code
            raise
        except BaseException as error:
            traceback = _without_our_frames(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            self._end(error)
            # Python sets the exit status, and need not print again.
            sys.excepthook = lambda *_: None
            raise
        return self._end(None)

    def _end(self, error: BaseException | None) -> int:
        """Wait for the program's threads, then report and return gradwalk's exit code."""
        try:
            # Python would now wait for the program's threads, and the loop may run on one.
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as interrupt:
            self._process.end(interrupt, failed=True)
            raise
        return self._process.end(error, failed=error is not None)

    def _execute(self) -> None:
        """Run the script, module, folder or zip file as `__main__`, as python would."""
        target = self._argv[0]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = list(self._argv)
        run_main: Any = runpy._run_module_as_main  # type: ignore[attr-defined]
        if self._is_module:
            _search_first(os.getcwd())
            run_main(target)
        elif os.path.isdir(target) or zipfile.is_zipfile(target):
            _search_first(os.path.abspath(target))
            run_main("__main__", alter_argv=False)
        else:
            path = os.path.abspath(target)
            _search_first(os.path.dirname(os.path.realpath(path)))
            files.keep_as_it_is(path)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    """Make `folder` the first entry of sys.path, unless Python runs with a safe path (-P)."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
        shadowing.make_way()


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """Unlink gradwalk's own frames from the traceback, and return what is left."""
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            entry.tb_next, traceback = traceback, entry
    return traceback
