"""Follow a fix by editing a program's source, as its reader would."""

import dataclasses
import inspect
import itertools
import linecache
from collections.abc import Callable

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Fix:
    program: Callable
    says: str  # words of the printed fix
    edits: tuple[str, ...]  # old text, new text, and so on

    def __str__(self):
        return f"{self.program.__name__}: {self.says}"

    def followed(self):
        lines, _ = inspect.getsourcelines(self.program)
        head, *body = itertools.dropwhile(lambda line: not line.startswith("def "), lines)
        source = "".join(body)
        for old, new in zip(self.edits[::2], self.edits[1::2], strict=True):
            assert old in source, old
            source = source.replace(old, new)
        source = head + source
        file = f"<edited-{next(_numbers)}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        scope = dict(self.program.__globals__)
        exec(compile(source, file, "exec"), scope)
        return scope[self.program.__name__]


class Fixes(list):
    """A decorator that collects. A program has one for each alternative that its fix offers."""

    def __call__(self, says, *edits):
        def register(program):
            self.append(Fix(program, says, edits))
            return program

        return register
