"""Warn of a model that has trained in train mode, and goes on training in eval mode."""

import dataclasses
import weakref

from torch import nn

from gradwalk._debug.causes.rules import suspicious
from gradwalk._debug.checks.check import BackwardPass, Check, Hooks, LogEntries, Loop, OptimizerStep
from gradwalk._debug.evidence import source
from gradwalk._debug.evidence.trace import Site
from gradwalk._debug.log.log import Warned
from gradwalk._debug.log.weight import OptimizerHandle
from gradwalk._debug.torch_ import frames, patches
from gradwalk._debug.torch_.patches import BackwardCall

#: The warning waits for this many steps, since a single step in eval mode is more likely meant.
_LEAST_STEPS = 3


@dataclasses.dataclass
class _InEval:
    """A module that eval() was called on, and that has not returned to train mode."""

    module: weakref.ref[nn.Module]
    line: tuple[str, int]  # the file and line that called eval()
    #: Each optimizer's first step after that call and a backward pass.
    first_steps: dict[OptimizerHandle, int] = dataclasses.field(default_factory=dict)
    passes: int = 0  # calls of the engine since eval()


class EvalMode(Check):
    """Finds training in eval mode.

    It listens to every pass and step only while some module is in eval mode.
    """

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trained = weakref.WeakValueDictionary[int, nn.Module]()  # seen in train mode, by id
        self._in_eval: dict[int, _InEval] = {}

    def begin(self, hooks: Hooks) -> None:
        hooks.listen(patches.after_eval, self._on_eval)

    def after_pass(self, running: BackwardPass) -> LogEntries:
        """Remember which layers have been through a backward pass in train mode."""
        if self.loop.observer and running.is_scanned:
            layers = (layer for model in running.evidence.models for layer in _layers_of(model))
            self._trained.update({id(layer): layer for layer in layers if layer.training})
        return ()

    def _on_eval(self, module: nn.Module) -> None:
        """Start to follow a module that has just been put into eval mode."""
        # Ignore a module with no children: eval() on one batch norm is the usual way to freeze
        # its statistics.
        if self._trained and module._modules:
            self._in_eval[id(module)] = _InEval(weakref.ref(module), frames.calling_line())
            self.loop.events.each_call.add(self._on_call)

    def _on_call(self, call: BackwardCall) -> None:
        """Count a call of the engine for each module that is still in eval mode."""
        self._forget_those_in_train_mode()
        for each in self._in_eval.values():
            each.passes += 1
            self.loop.events.each_step.add(self._on_step)

    def _on_step(self, step: OptimizerStep) -> LogEntries:
        """Warn of a module that an optimizer has now trained in eval mode for enough steps."""
        self._forget_those_in_train_mode()
        for key, each in list(self._in_eval.items()):
            module = each.module()
            if module is None or not each.passes:
                continue
            first = each.first_steps.setdefault(step.optimizer_handle, step.number)
            if step.number - first + 1 == _LEAST_STEPS and self._trains(module, step):
                del self._in_eval[key]
                site = Site(source.place_at(*each.line))
                warning = Warned(suspicious.left_in_eval(site, type(module).__name__))
                self.loop.log.see(first, warning)
            elif step.number - first > 10 * _LEAST_STEPS or len(each.first_steps) > 64:
                del self._in_eval[key]  # nothing trains it, as with a target network
        return ()

    def _trains(self, module: nn.Module, step: OptimizerStep) -> bool:
        """Return whether the step trains the module, whose layers have all left train mode."""
        layers = _layers_of(module)
        has_trained = any(id(layer) in self._trained for layer in layers)
        if not has_trained or any(layer.training for layer in layers):
            return False
        own = set(map(self.loop.roster.weight_of, module.parameters()))
        return any(weight.is_fed() for weight in step.bound if weight in own)

    def _forget_those_in_train_mode(self) -> None:
        """Drop the modules that are gone or back in train mode, and unsubscribe if none is left."""
        for key, each in list(self._in_eval.items()):
            module = each.module()
            if module is None or module.training:
                del self._in_eval[key]
        if not self._in_eval:
            self.loop.events.each_call.discard(self._on_call)
            self.loop.events.each_step.discard(self._on_step)


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers that compute differently in eval mode."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        or (isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0)
        or (isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and layer.dropout > 0)
    ]
