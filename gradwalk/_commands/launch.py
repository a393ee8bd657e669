"""`gradwalk run`: start a program as python would, and join it once it has imported torch."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import importlib.machinery
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from gradwalk._commands.output import CannotRun, first_line

if TYPE_CHECKING:
    from gradwalk._commands.supervisor import Supervisor

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Launch:
    def __init__(self, options: argparse.Namespace) -> None:
        # argparse hands what follows a `--` to the positional argument.
        words = [*(options.module or ()), *options.script]
        self._argv = words[1:] if words[:1] == ["--"] else words
        self._options, self._is_module = options, options.module is not None
        self._supervisor: Supervisor | None = None
        self._imported_torch = False
        if not self._argv:
            raise CannotRun("name a program: gradwalk run train.py, or gradwalk run -m package.")
        if not self._is_module and not os.path.exists(self._argv[0]):
            raise CannotRun(f"there is no file {self._argv[0]!r}. To run a module, use -m.")
        for name in ("json", "html"):  # the program may change folder
            if path := getattr(options, name):
                setattr(options, name, os.path.abspath(path))

    def run(self) -> int:
        _after_importing("torch", self._join)
        try:
            self._execute()
        except SystemExit as stop:
            if self._finish() and stop.code in (None, 0):
                return 1
            raise
        except BaseException as error:
            traceback = _without_our_frames(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            self._finish(error)
            # Python sets the exit status, and need not print again.
            sys.excepthook = lambda *_: None
            raise
        return int(self._finish())

    def _execute(self) -> None:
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
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))

    def _join(self) -> None:
        self._imported_torch = True
        with _contained():
            from gradwalk._commands.supervisor import Supervisor

            self._supervisor = Supervisor(self._options).__enter__()

    def _finish(self, error: BaseException | None = None) -> bool:
        """Whether the exit code should say that there were findings."""
        if self._supervisor is None:
            if error is None and not self._imported_torch:
                print(
                    "gradwalk: nothing was audited, since the program never imported torch",
                    file=sys.stderr,
                )
            return False
        with _contained():
            self._supervisor.finish(error)
        return bool(self._options.strict and self._supervisor.has_findings)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(
            f"gradwalk: not watching, after a fault of its own: {first_line(error)}",
            file=sys.stderr,
        )


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            entry.tb_next, traceback = traceback, entry
    return traceback


def _after_importing(name: str, action: Callable[[], None]) -> None:
    """Importing torch first would ignore the variables that the program sets for it."""
    if name in sys.modules:
        return action()

    class Finder:
        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> Any:
            if wanted != name:
                return None
            specs = (
                finder.find_spec(name, path, target)
                for finder in sys.meta_path
                if finder is not self
            )
            spec: Any = next(filter(None, specs), None)
            if spec is not None and spec.loader is not None:
                execute = spec.loader.exec_module

                def exec_module(module: types.ModuleType) -> None:
                    execute(module)
                    if module.__name__ == name and self in sys.meta_path:
                        sys.meta_path.remove(self)
                        action()

                spec.loader.exec_module = exec_module
            return spec

    sys.meta_path.insert(0, Finder())
