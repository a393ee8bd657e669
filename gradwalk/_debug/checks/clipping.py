"""Warn of gradients that are clipped with their loss scale, or by the norm of one rank's part."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from gradwalk._debug.causes.rules import updates
from gradwalk._debug.checks.check import Check, Hooks, Loop, OptimizerStep
from gradwalk._debug.evidence import placement
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import LogEntry, Warned
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.batch import may_read_devices

#: A program may multiply its clipping limit by the loss scale. A limit below this share of the
#: scale shows that it has not.
_LEAST_LIMIT = 0.01


class Clipping(Check):
    """Examines calls that clip gradients.

    Each line that clips is examined the 1st, 2nd, 3rd, 4th, 6th time that it runs, and so on.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._scaler: weakref.ref[GradScaler] | None = None
        #: The line and the limit of a clip that came before unscale_(), by the optimizer's id.
        self._suspects: dict[int, tuple[Site, float]] = {}

    def begin(self, hooks: Hooks) -> None:
        hooks.listen(patches.after_scaling, self._note_scaler)
        hooks.listen(patches.before_clipping, self._before_clipping)

    def _note_scaler(self, scaler: GradScaler) -> None:
        """Remember the latest loss scaler that is enabled."""
        if scaler.is_enabled():
            self._scaler = weakref.ref(scaler)

    def _before_clipping(
        self, parameters: list[Tensor], limit: object, is_by_norm: bool
    ) -> Iterator[LogEntry]:
        """Note a clip of gradients that may still be scaled, and warn of a clip by a local norm."""
        loop = self.loop
        scaler = self._scaler() if self._scaler else None
        if not (scaler or loop.log.ranks > 1) or not isinstance(limit, float | int):
            return
        if limit == torch.inf or not loop.clock.is_due(("clip", frames.calling_line())):
            return
        weight = next(filter(None, map(loop.roster.weight_of, parameters)), None)
        handle = weight.optimizer_handle if weight else None
        optimizer = handle.get() if handle else None
        if scaler and optimizer:
            state = scaler._per_optimizer_states.get(id(optimizer), {})
            if state.get("stage") is not OptState.UNSCALED:
                self._suspects[id(optimizer)] = Site.of_user(), limit
                loop.events.each_step.add(self._before_step)
        if is_by_norm and loop.log.ranks > 1:
            models = loop.roster.models().values()
            is_shard = any(placement.is_plain_shard(p, m) for p in parameters[:1] for m in models)
            if is_shard or loop.log.stage:
                yield Warned(updates.clipped_by_own_norm(Site.of_user(), not is_shard))

    def _before_step(self, step: OptimizerStep) -> Iterator[LogEntry]:
        """Warn if the gradients of this step were clipped while they were still scaled.

        Only a step that the scaler takes shows that the program has not unscaled by hand.
        """
        suspect = self._suspects.pop(id(step.optimizer), None)
        if not self._suspects:
            self.loop.events.each_step.discard(self._before_step)
        scaler = self._scaler() if self._scaler else None
        if suspect and scaler and frames.is_called_by_scaler() and may_read_devices():
            site, limit = suspect
            scale = scaler.get_scale()
            if limit < _LEAST_LIMIT * scale and scale > 1:
                yield Warned(updates.clipped_with_scale(site, scale))
