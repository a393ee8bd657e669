"""Match the parameters and the modules of one record with those of another."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gradwalk._debug.compare.record import Record, RecordedModule, RecordedParameter, Table


class Match(NamedTuple):
    """One parameter or module, with its column in the tables of each record.

    A tied parameter has several matches if the other run has a separate parameter for each name.
    """

    name: str  # in the reference
    reference: int
    candidate: int


class Pair:
    """The records of a reference run and a candidate run, with their parameters matched by name.

    `names`, `parameters` (the reference's), `others` (the candidate's) and `sizes` have an element
    for each match. Throughout this package, "ours" is the reference's and "theirs" the candidate's.
    """

    def __init__(
        self,
        reference: Record,
        candidate: Record,
        rename: Mapping[str, str],
        is_ignored: Callable[[list[str]], bool],
    ) -> None:
        self.reference, self.candidate = reference, _renamed(candidate, rename, reference)
        self.matches: list[Match] = []
        #: The names of the parameters that cannot be compared, by the reason.
        self.unmatched = collections.defaultdict[str, list[str]](list)
        self.ignored: list[str] = []
        self._match_parameters(is_ignored)
        self.names = [match.name for match in self.matches]
        self.parameters = [reference.parameters[match.reference] for match in self.matches]
        self.others = [self.candidate.parameters[match.candidate] for match in self.matches]
        self.sizes = np.array([math.prod(each.shape) for each in self.parameters], np.float64)

        theirs = {module.name: number for number, module in enumerate(self.candidate.modules)}
        self._modules = [
            Match(module.name, number, theirs[module.name])
            for number, module in enumerate(reference.modules)
            if module.name in theirs
        ]
        #: Each module that has run in both, as the reference and as the candidate has it.
        self.modules: list[tuple[RecordedModule, RecordedModule]] = [
            (reference.modules[match.reference], self.candidate.modules[match.candidate])
            for match in self._modules
        ]

    def parameter_cells(self, table: str, row: int) -> tuple[Table, Table]:
        """Return both runs' cells for the matched parameters at a step, the reference's first."""
        return self._cells(table, row, self.matches)

    def module_cells(self, table: str, row: int) -> tuple[Table, Table]:
        """Return both runs' cells for the matched modules at a step, the reference's first."""
        return self._cells(table, row, self._modules)

    def _cells(self, table: str, row: int, matches: list[Match]) -> tuple[Table, Table]:
        return (
            self.reference.tables[table][row][[match.reference for match in matches]],
            self.candidate.tables[table][row][[match.candidate for match in matches]],
        )

    def _match_parameters(self, is_ignored: Callable[[list[str]], bool]) -> None:
        """Sort the parameters into `matches`, `unmatched` and `ignored`, by names and shapes."""
        columns = collections.defaultdict[str, list[int]](list)
        for column, parameter in enumerate(self.candidate.parameters):
            for name in names_of(parameter):
                columns[name].append(column)
        taken: set[int] = set()
        for own, parameter in enumerate(self.reference.parameters):
            found = dict.fromkeys(
                column for name in names_of(parameter) for column in columns[name]
            )
            taken.update(found)
            alike = [n for n in found if self.candidate.parameters[n].shape == parameter.shape]
            if is_ignored(names_of(parameter)):
                self.ignored.append(parameter.name)
            elif alike:
                self.matches += (Match(parameter.name, own, column) for column in alike)
            else:
                self.unmatched["shape" if found else "only-reference"].append(parameter.name)
        for column, parameter in enumerate(self.candidate.parameters):
            if column not in taken and not is_ignored(names_of(parameter)):
                self.unmatched["only-candidate"].append(parameter.name)

    @property
    def are_of_different_models(self) -> bool:
        """Whether so few parameters match that the records cannot be of the same model."""
        found = len(self.matches)
        # A renamed parameter is unmatched in both runs, and must not count twice.
        lost = max(len(self.unmatched.get(key, ())) for key in ("only-reference", "only-candidate"))
        reshaped = len(self.unmatched.get("shape", ()))
        if max(self.reference.ranks, self.candidate.ranks) > 1:
            # Shards that were made by hand have other shapes, and are still of the same model.
            found += reshaped
        else:
            lost += reshaped
        return found <= lost

    def likely_renaming(self) -> tuple[str, str] | None:
        """Guess a renaming `(old, new)` that would match more parameters, or return None.

        It is the commonest difference between the names of unmatched parameters whose starting
        weights are equal.
        """

        def by_values(own: Record, key: str) -> dict[bytes, str]:
            """Return the names of the unmatched parameters, by their rounded starting sketches."""
            lost, cells = set(self.unmatched.get(key, ())), own.tables["weights"][0]
            rounded = cells["values"][:, :4].astype(np.float16)
            return {
                values.tobytes(): parameter.name
                for parameter, values in zip(own.parameters, rounded, strict=True)
                if parameter.name in lost
            }

        ours = by_values(self.reference, "only-reference")
        theirs = by_values(self.candidate, "only-candidate")
        changes = collections.Counter(
            _change(theirs[key], ours[key]) for key in ours.keys() & theirs.keys()
        )
        return changes.most_common(1)[0][0] if changes else None


def names_of(parameter: RecordedParameter) -> list[str]:
    """Return all the names of a parameter. A tied one has several."""
    return [parameter.name, *parameter.aliases]


def _change(old: str, new: str) -> tuple[str, str]:
    """Return two dotted names without the leading and trailing parts that they share."""
    before, after = old.split("."), new.split(".")
    for end in (-1, 0):
        while before and after and before[end] == after[end]:
            del before[end], after[end]
    return ".".join(before), ".".join(after)


def _renamed(candidate: Record, rename: Mapping[str, str], reference: Record) -> Record:
    """Return the candidate with the reference's names. A renaming may be given either way round."""
    wanted = {name for parameter in reference.parameters for name in names_of(parameter)}
    for first, second in rename.items():
        choices = [
            _replaced(candidate, old, new, is_prefix)
            for old, new in ((first, second), (second, first))
            for is_prefix in (False, True)
        ]
        candidate = max(choices, key=lambda own: sum(p.name in wanted for p in own.parameters))
    return candidate


def _replaced(own: Record, old: str, new: str, is_prefix: bool) -> Record:
    """Return the record with `old` replaced by `new` in the names of parameters and modules.

    Only whole parts of a dotted name are replaced and, with `is_prefix`, only at its start. If
    `old` is empty, `new` is put before each name.
    """
    old, new = old.strip("."), new.strip(".")
    start = "^" if is_prefix else "(?<![^.])"
    pattern = re.compile(rf"{start}{re.escape(old)}(?![^.])" if old else "^")

    def renamed(name: str) -> str:
        return _joined(pattern.sub(lambda _: f".{new}.", name).split("."))

    parameters = [
        dataclasses.replace(each, name=renamed(each.name), aliases=list(map(renamed, each.aliases)))
        for each in own.parameters
    ]
    modules = [dataclasses.replace(each, name=renamed(each.name)) for each in own.modules]
    return dataclasses.replace(own, parameters=parameters, modules=modules)


def _joined(parts: Iterable[str]) -> str:
    """Join the parts of a name with dots, leaving out empty ones."""
    return ".".join(filter(None, parts))
