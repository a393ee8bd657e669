"""Run the trace of a watch, and judge in full the passes and steps that the clock has chosen."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from gradwalk._debug.causes.verdict import REACHED
from gradwalk._debug.checks.check import BackwardPass, Check, Loop, OptimizerStep
from gradwalk._debug.checks.gradient import CutOff, LeftBehind
from gradwalk._debug.clock import DEFAULT_STEPS, is_milestone
from gradwalk._debug.evidence import frameworks, optimizers
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.log.log import Condition, Grad, PassRecord, Received, Streak
from gradwalk._debug.log.weight import Bound, OptimizerHandle, Weight
from gradwalk._debug.session.finders import Discovery, Finder
from gradwalk._debug.session.passes import PassObserver, PastPass, Probed
from gradwalk._debug.session.steps import Misses, StepObserver
from gradwalk._debug.torch_.batch import may_read_devices
from gradwalk._debug.torch_.patches import BackwardCall, in_backward
from gradwalk._debug.trace import RollingTrace
from gradwalk._walk.arguments import find_endpoints, leaf_behind
from gradwalk._walk.load import C

#: A trace starts again when it has this many ops, which take about 200 MB.
_MAX_OPS = 2_000_000
#: Between looks, the trace starts again at the first step after this many ops.
_OPS_BETWEEN_STEPS = 20_000
#: With no optimizer, it starts again at the first pass after this many ops. The number is larger,
#: since a graph may outlast a pass.
_OPS_BETWEEN_PASSES = 100_000
#: How many calls of autograd.grad are remembered between a backward pass and a step.
_MAX_GRAD_CALLS = 256
#: Past this many, the lines that have run are forgotten.
_MOST_LINES = 100_000


class _RunningPass(NamedTuple):
    """A traced backward pass that is under way, with the steps taken inside it."""

    observer: PassObserver | None  # None unless it is judged in full
    inner_steps: list[StepObserver]


class Tracing:
    """Owns the trace of a Session, and writes the passes and steps that it covers into the log."""

    def __init__(
        self, loop: Loop, checks: Sequence[Check], finder: Finder, shares_trace: bool
    ) -> None:
        assert loop.observer is not None
        self._loop, self._log, self._checks = loop, loop.log, checks
        self._observer, self._clock = loop.observer, loop.clock
        self.finder, self._shares_trace = finder, shares_trace
        self._discovery, self._misses = Discovery(loop), Misses(loop)
        self.is_on = False
        self._trace: RollingTrace | None = None
        self._earlier_recorder: C.Recorder | None = None  # before the trace last started again
        self._recorder_of_last_pass: C.Recorder | None = None
        self._passes: dict[Probed, _RunningPass] = {}
        self._steps: dict[OptimizerHandle, StepObserver] = {}
        self._grad_calls = collections.deque[tuple[PassRecord, PastPass]](maxlen=_MAX_GRAD_CALLS)
        self._round_began = 0  # the pass after which optimizers last stepped
        self._lines: set[int] = set()  # the source lines that have run, under any trace
        # A recorder, and how many of its lines are already in `_lines`.
        self._lines_read: tuple[C.Recorder | None, int] = None, 0
        self._may_spare = self._has_all_grads = False  # see Note [Sparing a device]
        self._traced_steps = collections.deque[int](maxlen=2)
        # These count passes as the observer does.
        self._judged_passes = collections.deque[int](maxlen=_MAX_GRAD_CALLS)
        self.observed_since = 0  # the pass that the step before the present one followed

    # Switching the trace on and off.

    def switch_on(self, is_at_start: bool = False) -> None:
        """Open a new trace. `is_at_start` says that no forward pass can have begun yet."""
        self.is_on, self._trace = True, RollingTrace(_MAX_OPS, self._shares_trace)
        self._discovery.on_new_trace()
        # In a backward pass, the engine would take the trace's callback away again.
        if not in_backward():
            recorder = self._follow_this_thread()
            # Later in a run, part of the next forward pass may have come before the switch.
            self._recorder_of_last_pass = recorder if is_at_start else None

    def switch_off(self) -> None:
        """Close the trace, and drop everything that refers to it."""
        if self._trace:
            self._trace.__exit__()
        self.is_on, self._trace, self._lines_read = False, None, (None, 0)
        self._earlier_recorder = self._recorder_of_last_pass = self._loop.last_pass = None
        self._misses = Misses(self._loop)
        self._grad_calls.clear()

    def recorders(self) -> list[C.Recorder]:
        """Return the current recorder, and then the one from before the last restart, if any."""
        recorders = []
        if self._trace and self._trace.has_begun:
            recorders.append(self._trace.recorder)
        if self._earlier_recorder:
            recorders.append(self._earlier_recorder)
        return recorders

    def follows_this_thread(self) -> bool:
        """Return whether the trace records the calling thread."""
        return self.is_on and any(each in C.traces_of_thread() for each in self.recorders())

    def has_seen_step(self, step: int) -> bool:
        """Return whether the latest traced passes led up to this step."""
        return self.is_on and step in self._traced_steps

    @property
    def is_between_steps(self) -> bool:
        """Whether no traced pass and no judged step is under way."""
        return not self._passes and not self._steps

    @property
    def last_pass(self) -> PastPass | None:
        """The latest pass that the present trace has seen, if any."""
        return self._misses.passes[-1] if self._misses.passes else None

    def on_new_weights(self) -> None:
        """Ask for a new search for models, and trace this thread if it is the loop's."""
        self._discovery.needs_search = True
        if self.is_on and self.finder.owns_thread() and not in_backward():
            self._follow_this_thread()

    def discover(self) -> None:
        """Search for new models without a traced pass, as after an optimizer has been made."""
        if self._discovery.needs_search:
            self._discovery.search(self.finder, [], [])

    def _follow_this_thread(self) -> C.Recorder:
        """Make the trace record the calling thread, and return its recorder."""
        assert self._trace is not None
        if not self._trace.has_begun:
            self._trace.__enter__()
        self._trace.recorder.join()
        self._trace.recorder.set_sparing(self._may_spare and not self._clock.is_judging)
        if self._log.extras.verify:
            self._trace.recorder.take_fingerprints()
        return self._trace.recorder

    def _start_again_after(self, ops: int) -> None:
        """Restart the trace if it has more than `ops` ops, and nothing is being judged."""
        is_idle = self.is_between_steps and not self._clock.is_judging
        if self._trace and self._trace.has_begun and is_idle and self._trace.recorder.ops() > ops:
            self._earlier_recorder = self._trace.recorder
            self._trace.restart()
            self._follow_this_thread()

    # Backward passes.

    def before_pass(self, call: BackwardCall) -> Probed | None:
        """Prepare to watch a traced backward pass, and return what `after_pass` needs.

        Return None for a pass that trains nothing of the loop's.
        """
        inputs = find_endpoints(call.inputs) if call.inputs else ()
        has_weight = any(isinstance(leaf_behind(each), nn.Parameter) for each in inputs)
        if not (call.fills_grad or has_weight or frameworks.is_running_backward()):
            return None
        try:
            outputs = find_endpoints(call.outputs)
            graph = C.GraphQuery(outputs)
        except ValueError:  # inside a transform, which hides the graph
            return None
        was_followed = self.follows_this_thread()
        is_ours = was_followed or self.finder.owns_thread()
        if not (is_ours or any(map(self._loop.roster.weight_of, graph.leaves()))):
            return None
        recorder = self._follow_this_thread()
        is_whole = was_followed and recorder is self._recorder_of_last_pass
        self._recorder_of_last_pass = recorder
        if self._has_new_lines(recorder):
            self._clock.notice("new lines")
        is_judged = self._clock.is_judging or self._log.extras.verify
        may_spare = self._may_spare and self._has_all_grads and not is_judged
        probed = Probed(call, outputs, graph, recorder, is_whole, may_spare)
        observer = self._observe_pass(probed, is_before=True) if is_judged else None
        # Ops inside backward are skipped only if there is no recomputation and no hook. Should one
        # of those go wrong, its ops are what tells why.
        if not is_judged and probed.probe and not probed.probe.has_inner_hooks():
            has_recomputed = any(each.has_recomputed() for each in self.recorders())
            recorder.set_passing_over_nodes(not has_recomputed)
        self._passes[probed] = _RunningPass(observer, [])
        return probed

    def _has_new_lines(self, recorder: C.Recorder) -> bool:
        """Return whether the recorder has seen a source line that has not run before."""
        start = self._lines_read[1] if self._lines_read[0] is recorder else 0
        found = recorder.lines(start)
        self._lines_read = recorder, start + len(found)
        if self._lines.issuperset(found):
            return False
        if len(self._lines) > _MOST_LINES:
            self._lines.clear()
        self._lines.update(found)
        return True

    def _observe_pass(self, probed: Probed, is_before: bool) -> PassObserver:
        """Find the weights of a pass, and set it up to be judged in full.

        `is_before` is False if the engine has already run, and then the checks get no
        `before_pass`.
        """
        loop, graph, recorder = self._loop, probed.graph, probed.recording.recorder
        if world := frameworks.world():
            self._log.ranks = world.size
        bound = self._discovery.weights_of(self.finder, graph, recorder)
        self._forget_stepped(bound)
        subjects, outputs = list(bound.values()), probed.outputs
        inputs = [subject.value for subject in subjects]
        if is_before:
            about = Recording(recorder, outputs, inputs)
        else:
            about = probed.recording.about(inputs)
        models, step = loop.models_of(bound), loop.roster.next_step(bound)
        evidence = Evidence(
            outputs, subjects, recorder, probed.is_whole, models, graph=graph, recording=about
        )
        running = BackwardPass(step, bound, evidence, probed.recording, not probed.call.fills_grad)
        nth = self._log.passes - self._log.stepped_after + 1
        running.is_scanned = nth <= 8 or is_milestone(nth)
        self._judged_passes.append(self._observer.passes())
        if is_before:
            for check in self._checks:
                check.before_pass(running)
        return PassObserver(loop, running, probed)

    def _forget_stepped(self, bound: Bound) -> None:
        """Drop what judged passes brought to weights, if a step that was not judged has used it."""
        for weight in bound:
            weight_log, handle = self._log.weights[weight.number], weight.optimizer_handle
            if handle and weight_log.outcomes and weight_log.last_pass <= handle.stepped_after:
                weight_log.since_step, weight_log.stepped_after = None, handle.stepped_after

    def after_pass(self, probed: Probed, error: BaseException | None) -> None:
        """Log a traced pass. One that had a harmful NaN or Inf is judged in full after all.

        A call of autograd.grad is held back, and counts only if a step follows it.
        """
        (observer, inner_steps), log = self._passes.pop(probed), self._log
        probed.recording.recorder.set_passing_over_nodes(False)
        if error is not None:
            return probed.cancel()
        probed.finish(self._loop.batch)
        self._traced_steps.append(self._loop.step)
        if observer is None:
            self._loop.read(self._loop.step)
            if not probed.fills_all or probed.is_harmless():
                past = PastPass(0, probed.recording, probed.is_whole, None, {})
                self._add_pass(PassRecord(self._loop.step, {}), past)
                return
            self._clock.notice("non-finite", is_urgent=self._may_spare)
            observer = self._observe_pass(probed, is_before=False)
        # Between two steps, the trace is read anew only at passes 1, 2, 4, 8 and so on.
        count = log.passes + 1 - log.stepped_after
        running = observer.running
        self._traced_steps.append(running.step)
        is_power_of_two = not count & (count - 1)
        arrivals = observer.finish(None if is_power_of_two else self.last_pass)
        arrivals |= self._misses_with_no_step(observer.past, running.bound, arrivals)
        entries = [each for check in self._checks for each in check.after_pass(running)]
        self._observer.explain_pass()
        if running.is_tentative:
            record = PassRecord(running.step, {w.number: a for w, a in arrivals.items()}, entries)
            self._grad_calls.append((record, observer.past))
            self._clock.after_pass()
            return
        entries += self._late_cuts(observer.past, arrivals)
        self._grad_calls.clear()
        self._may_spare = probed.is_finite_and_moderate
        self._has_all_grads = C.has_all_grads(probed.graph)
        record = PassRecord(running.step, {w.number: a for w, a in arrivals.items()}, entries)
        self._add_pass(record, observer.past)
        for step in (*inner_steps, *self._steps_not_taken(running.bound, arrivals, inner_steps)):
            self._add_step(step)

    def _add_pass(self, record: PassRecord, past: PastPass) -> None:
        """Write a pass into the log, keep it for later questions, and tell the clock."""
        log = self._log
        if log.stepped_after == log.passes:
            self._round_began = log.passes
        log.add_pass(record)
        past.number, self._loop.last_pass = log.passes, past.recording
        self._misses.passes.append(past)
        self._clock.after_pass()
        if not log.steps and not self._loop.roster.optimizers():
            self._start_again_after(_OPS_BETWEEN_PASSES)

    def _misses_with_no_step(
        self, past: PastPass, bound: Bound, reached: dict[Weight, Received]
    ) -> dict[Weight, Received]:
        """Diagnose the missed weights that no step will ask about, while they still exist."""
        log, new = self._log, self._discovery.take_new_weights()
        count = log.passes + 1 - log.stepped_after
        is_power_of_two = not count & (count - 1)
        is_due = is_power_of_two and self._clock.is_due("misses with no step")
        asked = (self._loop.roster.everything() | bound) if is_due else new
        missed = {
            weight: subject
            for weight, subject in asked.items()
            if weight not in reached
            and not (weight.optimizer_handle and log.steps and weight not in new)
            and not log.weights[weight.number].was_reached
        }
        verdicts = past.judge(missed, self._loop)
        return {weight: Received(verdict.stripped()) for weight, verdict in verdicts.items()}

    def _late_cuts(self, past: PastPass, reached: dict[Weight, Received]) -> list[CutOff]:
        """Find the cuts before weights that no optimizer holds, and that passes no longer reach.

        No step will ask about such a weight, and `_misses_with_no_step` leaves it out because
        earlier passes have reached it.
        """
        idle = {
            weight
            for weight in self._loop.roster.unheld()
            if weight not in reached
            and _lacks_gradient(weight)
            and not _is_superseded(weight, reached)
        }
        verdicts = past.judge(self._loop.roster.binding(idle), self._loop).items()
        return [CutOff(w.number, verdict.stripped()) for w, verdict in verdicts if verdict.is_cut]

    def _steps_not_taken(
        self, bound: Bound, reached: dict[Weight, Received], taken: list[StepObserver]
    ) -> list[StepObserver]:
        """Return observers for the steps inside backward that this pass failed to trigger.

        An optimizer that steps inside backward does so only where a gradient arrives, so its missed
        weights would otherwise never be judged.
        """
        if not taken:
            return []
        stepped, number = {each.step.optimizer_handle for each in taken}, taken[0].step.number
        missed = (w for w in bound if w not in reached or not reached[w].verdict.is_sound)
        handles = dict.fromkeys(
            w.optimizer_handle
            for w in missed
            if w.optimizer_handle and w.optimizer_handle not in stepped
        )
        observers = []
        for handle in handles:
            optimizer = handle.get()
            if optimizer and (handle.steps_in_backward or not handle.steps):
                handle.steps_in_backward = True
                step = OptimizerStep(number, handle, optimizer, self._loop.roster)
                observers.append(self._observe_step(step, has_closure=False))
        return observers

    # Steps.

    def judge_step(self, step: OptimizerStep, has_closure: bool) -> None:
        """Start to judge a step in full. Call this before the optimizer steps."""
        if in_backward() and not any(each.observer for each in self._passes.values()):
            return
        while self._grad_calls:
            self._add_pass(*self._grad_calls.popleft())
        if not in_backward():
            if self._log.passes and not self.is_on:
                self.discover()
            if not step.optimizer_handle.steps:
                self._loop.roster.match_masters(step.optimizer_handle, step.optimizer)
        self._steps[step.optimizer_handle] = self._observe_step(step, has_closure)

    def _observe_step(self, step: OptimizerStep, has_closure: bool) -> StepObserver:
        """Note any optimizer that this one replaces, call the checks, and return an observer."""
        last_handles = {w.last_optimizer_handle for w in step.bound if w.last_optimizer_handle}
        for earlier in last_handles - {step.optimizer_handle}:
            self._log.see(step.number, LeftBehind(earlier.number))
            self._clock.excuse(earlier)
        self._forget_stepped(step.bound)
        self._loop.roster.note_masters(
            step.optimizer_handle, step.optimizer, step.bound, step.tensors
        )
        entries = [entry for check in self._checks for entry in check.before_step(step)]
        self._log.see(step.number, *entries)
        return StepObserver(self._loop, step, has_closure, self.last_pass)

    def before_update(self, optimizer: Optimizer) -> None:
        """Make the trace cheaper for the ops of the optimizer's update, until `after_step`."""
        if self._trace and self._trace.has_begun:
            self._trace.recorder.set_checking(C.Checking.EXCEPT_UPDATES)
            # torch's own optimizers only write their parameters, and the trace is told of that.
            if optimizers.is_torchs(optimizer) and not in_backward():
                self._trace.leave_thread()

    def after_step(
        self, optimizer: Optimizer, handle: OptimizerHandle | None, number: int | None
    ) -> bool:
        """Finish a traced step. Return False if the caller must count it in the log and clock.

        `number` is the step's number from the C++ observer, or None if that did not count the step.
        """
        log = self._log
        observer = self._steps.pop(handle, None) if handle else None
        if self._trace and self._trace.has_begun:
            self._trace.recorder.set_checking(C.Checking.EVERYTHING)
            self._trace.return_to_thread()
        if not number:
            return True
        if not (handle and observer):
            self._note_update(optimizer)
            return False
        if observer.has_closure:  # the closure's passes may have found the optimizer's weights
            while self._grad_calls:
                self._add_pass(*self._grad_calls.popleft())
            observer.step = OptimizerStep(
                number, handle, optimizer, self._loop.roster, observer.step.is_skipped
            )
        if self.last_pass or handle.stepped_after == log.passes:
            self._observer.catch_up(may_read_devices())
            self._observer.explain_step()
        if observer.step.is_skipped:
            return True
        if in_backward() and self._passes:
            handle.steps_in_backward = True
            latest_pass = next(reversed(self._passes.values()))
            latest_pass.inner_steps.append(observer)
        elif handle.stepped_after != log.passes:  # ZeRO steps once for each group
            self._add_step(observer)
        return True

    def _add_step(self, observer: StepObserver) -> None:
        """Write a judged step into the log, with what the checks saw, and tell the clock."""
        step, log, handle = observer.step, self._log, observer.step.optimizer_handle
        self._add_unjudged_arrivals(step.bound)
        outcomes = observer.finish(self._misses, self._round_began)
        handle.steps, handle.stepped_after = step.number, log.passes
        entries = [each for check in self._checks for each in check.after_step(step)]
        log.add_step(step.number, outcomes)
        log.see(step.number, *entries)
        for weight in step.bound:
            weight.last_optimizer_handle = handle
        # FSDP1's weights may share one timeline. Only the graph shows if a cut one comes back.
        if any(each.is_shared and each.arrival.verdict.is_cut for each in outcomes.values()):
            self._observer.forget_other_graphs()
        self._clock.after_step(handle, step.number)
        self._note_update(step.optimizer)

    def _add_unjudged_arrivals(self, bound: Bound) -> None:
        """Give each weight what the observer saw of the passes that were not judged."""
        for weight in bound:
            timeline, weight_log = weight.timeline, self._log.weights[weight.number]
            if not timeline or timeline.last_pass <= self.observed_since:
                continue
            is_known = weight_log.since_step and weight_log.since_step.verdict.is_sound
            if not is_known and timeline.last_pass not in self._judged_passes:
                weight_log.since_step = Received(REACHED, Grad.UNREAD)

    def _note_update(self, optimizer: Optimizer) -> None:
        """Tell the trace which tensors the optimizer has updated.

        Otherwise everything that had a gradient would seem to feed the next loss.
        """
        for recorder in self.recorders()[:1]:
            recorder.note_step([*optimizers.held_by(optimizer)])
            handle = self._loop.roster.handle_of(optimizer)
            if handle and handle.copied:
                recorder.note_step(C.tensors_of(handle.copied))
            recorder.set_sparing(self._may_spare and not self._clock.is_judging)
        if self._log.steps > DEFAULT_STEPS:
            self._start_again_after(_OPS_BETWEEN_STEPS)


def _lacks_gradient(weight: Weight) -> bool:
    """Return whether the latest passes have missed the weight, or have brought it only zeros."""
    streaks = weight.streaks()
    return any(streaks.get(each, Streak()).length for each in (Condition.IDLE, Condition.EMPTY))


def _is_superseded(weight: Weight, reached: Collection[Weight]) -> bool:
    """Return whether the program has moved on to a model that began where this weight ended."""
    last = weight.timeline.last_pass if weight.timeline else 0
    return bool(reached) and all(
        other.model is not weight.model and other.timeline and other.timeline.first_pass > last
        for other in reached
    )
