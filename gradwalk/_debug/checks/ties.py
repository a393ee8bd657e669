"""Warn if what was one Parameter under two names has become two, and both train."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from gradwalk._debug.causes.rules import updates
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, Loop, OptimizerStep
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import LogEntry, Warned
from gradwalk._debug.torch_ import patches

#: Past this many, the slots of modules that are gone are forgotten.
_MOST_SLOTS = 100_000


class _ParameterSlot(NamedTuple):
    """A name under which a module keeps a parameter."""

    module: weakref.ref[nn.Module]
    module_id: int
    name: str

    @classmethod
    def of(cls, module: nn.Module, name: str) -> "_ParameterSlot":
        return cls(weakref.ref(module), id(module), name)

    def parameter(self) -> Tensor | None:
        """Return the parameter that is in this slot now, or None if it or the module is gone."""
        module = self.module()
        return None if module is None else module._parameters.get(self.name)


@dataclasses.dataclass
class _Tie:
    """Two slots that once held the same Parameter."""

    slots: tuple[_ParameterSlot, _ParameterSlot]
    parted_at: Site | None = None  # the line that made them differ; None while they are tied


class LostTies(Check):
    """Follows tied parameters through registrations, and conversions such as Module.to()."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        #: Where each parameter was last registered, by its id.
        self._slots: dict[int, _ParameterSlot] = {}
        #: The ties of each slot, by its module's id and its name. That key is `slot[1:]`.
        self._ties: dict[tuple[int, str], list[_Tie]] = {}

    def begin(self, hooks: Hooks) -> None:
        hooks.listen(patches.before_registration, self._before_registration)
        hooks.listen(patches.after_conversion, self._after_conversion)
        for model in self.loop.roster.models().values():
            self._find_ties(model)

    def _find_ties(self, model: nn.Module) -> None:
        """Record the model's ties, which may have been made before the watch began."""
        for module in model.modules():
            for name, parameter in list(module._parameters.items()):
                self._note_slot(_ParameterSlot.of(module, name), parameter)

    def _note_slot(self, slot: _ParameterSlot, parameter: Tensor | None) -> None:
        """Record that the slot holds the parameter, and a tie if another slot holds it too."""
        if parameter is None:
            return
        other = self._slots.get(id(parameter))
        if other and other[1:] != slot[1:] and other.parameter() is parameter:
            known = self._ties.get(slot[1:], ())
            if not any(each[1:] == other[1:] for tie in known for each in tie.slots):
                tie = _Tie((other, slot))
                for each in tie.slots:
                    self._ties.setdefault(each[1:], []).append(tie)
        if len(self._slots) > _MOST_SLOTS:
            self._slots = {
                key: each for key, each in self._slots.items() if each.module() is not None
            }
            self._ties = {key: ties for key, ties in self._ties.items() if _are_alive(ties)}
        self._slots[id(parameter)] = slot

    def _before_registration(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        self._note_slot(_ParameterSlot.of(module, name), parameter)
        self._note_parting((id(module), name), parameter)

    def _after_conversion(self, module: nn.Module) -> None:
        for name, parameter in list(module._parameters.items()):
            self._note_slot(_ParameterSlot.of(module, name), parameter)
            self._note_parting((id(module), name), parameter)

    def _note_parting(self, key: tuple[int, str], parameter: Tensor | None) -> None:
        """Record the line at which a slot's new parameter breaks a tie, or that it restores one."""
        for tie in self._ties.get(key, ()):
            other = next(slot for slot in tie.slots if slot[1:] != key)
            if other.parameter() is parameter:
                tie.parted_at = None
            else:
                tie.parted_at = tie.parted_at or Site.of_user()

    def after_pass(self, running: BackwardPass) -> Iterator[LogEntry]:
        """Record the ties of the models that the passes of the first step reach."""
        if self.loop.observer and running.step == 1 and running.is_scanned:
            for model in running.evidence.models:
                self._find_ties(model)
        yield from ()

    def after_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        """Warn of each broken tie whose two weights are in one model and are both trained."""
        parted = {id(tie): tie for ties in self._ties.values() for tie in ties if tie.parted_at}
        for tie in parted.values():
            first, second = (self.loop.roster.weight_of(slot.parameter()) for slot in tie.slots)
            if not (first and second and first is not second and first.model is second.model):
                continue
            both_train = all(each.optimizer_handle and each.is_fed() for each in (first, second))
            if tie.parted_at and both_train:
                identities = self.loop.log.identities([first.number, second.number])
                names = [identity.name for identity in identities]
                yield Warned(updates.lost_tie(names, tie.parted_at))


def _are_alive(ties: list[_Tie]) -> bool:
    """Return whether both modules of any of these ties still exist."""
    return any(all(slot.module() is not None for slot in tie.slots) for tie in ties)
