"""One stretch of watched steps: its trace, and the passes and steps that are under way."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwalk._debug.checks.check import Check, Loop, Pass, Step, is_later_look
from gradwalk._debug.checks.gradient import CutOff, LeftBehind
from gradwalk._debug.evidence import frameworks, optimizers
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.trace import Recording
from gradwalk._debug.log.log import Arrival, PassRecord, StepRecord
from gradwalk._debug.log.weight import Bound, Holder, Weight, memory_of
from gradwalk._debug.session.defaults import DEFAULT_STEPS
from gradwalk._debug.session.finders import Discovery, Finder
from gradwalk._debug.session.passes import PassObserver, PastPass, Probed
from gradwalk._debug.session.routine import KnownPass, Routine
from gradwalk._debug.session.schedule import Schedule
from gradwalk._debug.session.steps import Misses, StepObserver
from gradwalk._debug.torch_.patches import BackwardCall, in_backward
from gradwalk._debug.trace import RollingTrace
from gradwalk._walk.arguments import find_endpoints, leaf_behind
from gradwalk._walk.load import C

#: About 200 MB. A trace that is full starts again.
_MAX_OPS = 2_000_000
#: With every step watched, it starts again at the first step after this many.
_OPS_BETWEEN_STEPS = 20_000
#: With no optimizer, at the first pass. That is done less often, since a graph may outlast a pass.
_OPS_BETWEEN_PASSES = 100_000
#: How many calls of autograd.grad are remembered between a backward pass and a step.
_MAX_GRAD_CALLS = 256


class _RunningPass(NamedTuple):
    observer: PassObserver | KnownPass  # the latter while it seems routine
    inner_steps: list[StepObserver]


class Watching:
    def __init__(
        self,
        loop: Loop,
        checks: Sequence[Check],
        finder: Finder,
        schedule: Schedule,
        shares_trace: bool,
    ) -> None:
        self._loop, self._log, self._checks, self._schedule = loop, loop.log, checks, schedule
        self._finder, self._discovery = finder, Discovery(loop, finder, schedule)
        self._misses = Misses(loop)
        self._trace = RollingTrace(_MAX_OPS, shares_trace)
        self._earlier_recorder: C.Recorder | None = None  # before the trace last started again
        self._recorder_of_last_pass: C.Recorder | None = None
        self._routine = Routine(loop, checks)
        self._passes: dict[Probed, _RunningPass] = {}
        self._steps: dict[Holder, StepObserver | StepRecord] = {}  # the latter if it is routine
        self._grad_calls = collections.deque[tuple[PassRecord, PastPass]](maxlen=_MAX_GRAD_CALLS)
        self._round_began = self._log.passes  # the pass after which optimizers last stepped

    def begin(self, is_traced: bool) -> None:
        # In a backward pass, the engine would take the trace's callback away again.
        if not in_backward():
            self._follow_this_thread()
            self._recorder_of_last_pass = self._trace.recorder if is_traced else None

    def close(self) -> None:
        self._trace.__exit__()
        self._loop.last_pass = None

    def recorders(self) -> list[C.Recorder]:
        own = [self._trace.recorder] if self._trace.has_begun else []
        return [*own, self._earlier_recorder] if self._earlier_recorder else own

    @property
    def is_between_steps(self) -> bool:
        return not self._passes and not self._steps

    @property
    def last_pass(self) -> PastPass | None:
        return self._misses.passes[-1] if self._misses.passes else None

    def add_optimizer(self, holder: Holder) -> None:
        self._discovery.needs_search = True
        self._routine.forget()
        if self._finder.owns_thread() and not in_backward():
            self._follow_this_thread()

    def _follow_this_thread(self) -> C.Recorder:
        if not self._trace.has_begun:
            self._trace.__enter__()
        self._trace.recorder.join()
        self._trace.recorder.set_sparing(self._routine.spares_forward)
        if self._log.extras.verify:
            self._trace.recorder.take_fingerprints()
        return self._trace.recorder

    # Backward passes.

    def before_pass(self, call: BackwardCall) -> Probed | None:
        """None for a pass that trains nothing of the loop's."""
        chosen = map(leaf_behind, find_endpoints(call.inputs))
        has_weight = any(isinstance(each, nn.Parameter) for each in chosen)
        if not (call.fills_grad or has_weight or frameworks.is_running_backward()):
            return None
        try:
            graph = C.GraphQuery(find_endpoints(call.outputs))
        except ValueError:  # inside a transform, which hides the graph
            return None
        was_followed = any(each in C.traces_of_thread() for each in self.recorders())
        is_ours = was_followed or self._finder.owns_thread()
        if not (is_ours or any(map(self._loop.roster.weight_of, graph.leaves()))):
            return None
        recorder = self._follow_this_thread()
        is_whole = was_followed and recorder is self._recorder_of_last_pass
        self._recorder_of_last_pass = recorder
        probed = Probed(call, graph, recorder, is_whole, self._routine.spares_backward)
        observer = None if self._grad_calls else self._routine.expect(probed)
        self._passes[probed] = _RunningPass(observer or self._observe_pass(probed, True), [])
        return probed

    def _observe_pass(self, probed: Probed, is_before: bool) -> PassObserver:
        loop, graph, recorder = self._loop, probed.graph, probed.recording.recorder
        self._log.catch_up()
        if world := frameworks.world():
            self._log.ranks = world.size
        bound = self._discovery.weights_of(graph, graph.leaves(), recorder)
        subjects, outputs = list(bound.values()), probed.outputs
        inputs = [subject.value for subject in subjects]
        about = (
            Recording(recorder, outputs, inputs) if is_before else probed.recording.about(inputs)
        )
        models, step = loop.models_of(bound), loop.roster.next_step(bound)
        evidence = Evidence(
            outputs, subjects, recorder, probed.is_whole, models, graph=graph, recording=about
        )
        running = Pass(step, bound, evidence, probed.recording, not probed.call.fills_grad)
        running.nth = self._log.passes - self._log.stepped_after + 1
        for check in self._checks if is_before else ():
            check.before_pass(running)
        return PassObserver(loop, running, probed)

    def after_pass(self, probed: Probed, error: BaseException | None) -> Holder | None:
        """Returns the last optimizer that stepped inside it."""
        (observer, inner_steps), log = self._passes.pop(probed), self._log
        probed.recording.recorder.set_passing_over_nodes(False)
        if error is not None:
            probed.cancel()
            return None
        probed.finish(self._loop.batch)
        if isinstance(observer, KnownPass):
            self._loop.read(log.steps + 1)
            self._begin_round()
            if not inner_steps and (past := self._routine.repeat_pass(probed, observer)):
                self._add_past(past)
                return None
            observer = self._observe_pass(probed, is_before=False)
        # Between two steps, the trace is read anew only at passes 1, 2, 4, 8 and so on.
        count = log.passes + 1 - max(log.stepped_after, self._schedule.passes_at_wake)
        running = observer.running
        arrivals = observer.finish(self.last_pass if count & (count - 1) else None)
        arrivals |= self._misses_with_no_step(observer.past, running.bound, arrivals)
        sightings = [each for check in self._checks for each in check.after_pass(running)]
        if log.watches_all and not running.is_tentative:
            sightings += self._late_cuts(observer.past, running.bound, arrivals)
        record = PassRecord(running.step, {w.number: a for w, a in arrivals.items()}, sightings)
        if running.is_tentative:
            self._grad_calls.append((record, observer.past))
            return None
        self._grad_calls.clear()
        self._add_pass(record, observer.past, None if inner_steps else observer)
        self._routine.spare_if_steady(probed, record)
        self._trace.recorder.set_sparing(self._routine.spares_forward)
        for step in (*inner_steps, *self._steps_not_taken(running.bound, arrivals, inner_steps)):
            self._add_step(step)
        return inner_steps[-1].step.holder if inner_steps else None

    def _begin_round(self) -> None:
        if self._log.stepped_after == self._log.passes:
            self._round_began = self._log.passes

    def _add_pass(self, record: PassRecord, past: PastPass, by: PassObserver | None = None) -> None:
        self._begin_round()
        self._log.add_pass(record)
        self._routine.add_pass(record, by)
        self._add_past(past)

    def _add_past(self, past: PastPass) -> None:
        past.number, self._loop.last_pass = self._log.passes, past.recording
        self._misses.passes.append(past)
        if not self._loop.roster.holders():
            self._start_again_after(_OPS_BETWEEN_PASSES)

    def _misses_with_no_step(
        self, past: PastPass, bound: Bound, reached: dict[Weight, Arrival]
    ) -> dict[Weight, Arrival]:
        """A weight that no step will ask about is diagnosed now, while it still exists."""
        log, count = self._log, self._log.passes + 1 - self._schedule.passes_at_wake
        new = self._discovery.take_new_weights()
        asked = self._loop.roster.everything() | bound if count & (count - 1) == 0 else new
        missed = {
            weight: subject
            for weight, subject in asked.items()
            if weight not in reached
            and not (weight.holder and log.steps and weight not in new)
            and not log.weights[weight.number].was_reached
        }
        return {w: Arrival(v.stripped()) for w, v in past.judge(missed, self._loop).items()}

    def _late_cuts(
        self, past: PastPass, bound: Bound, reached: dict[Weight, Arrival]
    ) -> list[CutOff]:
        """The same for one that passes have reached: at its second miss, and at the later looks."""
        logs, number = self._log.weights, self._log.passes + 1
        is_look = not self._log.steps and is_later_look(number)
        missed = {
            weight: subject
            for weight, subject in (self._loop.roster.everything() if is_look else bound).items()
            if not (weight.holder or weight in reached)
            and (is_look or logs[weight.number].last_pass == number - 2)
            and logs[weight.number].was_reached
        }
        verdicts = past.judge(missed, self._loop).items()
        return [CutOff(w.number, verdict.stripped()) for w, verdict in verdicts if verdict.is_cut]

    def _steps_not_taken(
        self, bound: Bound, reached: dict[Weight, Arrival], taken: list[StepObserver]
    ) -> list[StepObserver]:
        """An optimizer that steps inside backward does so only where a gradient arrives."""
        stepped = {observer.step.holder for observer in taken}
        missed = (w for w in bound if w not in reached or not reached[w].verdict.is_sound)
        holders = (
            dict.fromkeys(w.holder for w in missed if w.holder and w.holder not in stepped)
            if taken
            else {}
        )
        due = [h for h in holders if h.get() and (h.steps_in_backward or not h.steps)]
        for holder in due:
            holder.steps_in_backward = True
        return [self._observe_step(holder, holder.get(), False) for holder in due]  # type: ignore[arg-type]

    # Steps.

    def before_step(self, holder: Holder, optimizer: Optimizer, has_closure: bool) -> None:
        while self._grad_calls:
            self._add_pass(*self._grad_calls.popleft())
        if not holder.steps and not in_backward():
            self._loop.roster.match_masters(holder, optimizer)
        key = None if has_closure or in_backward() else self._routine.key_of_step(holder, optimizer)
        known = self._routine.expect_step(holder, key)
        self._steps[holder] = known or self._observe_step(holder, optimizer, has_closure, key)
        if not has_closure and self._trace.has_begun:
            self._trace.recorder.set_checking(C.Checking.EXCEPT_UPDATES)
            # torch's own optimizers only write their parameters, and the trace is told of that.
            if optimizers.is_torchs(optimizer) and not in_backward():
                self._trace.leave_thread()

    def _observe_step(
        self, holder: Holder, optimizer: Optimizer, has_closure: bool, key: object = None
    ) -> StepObserver:
        self._log.catch_up()
        bound, tensors = self._loop.roster.stepped_by(holder, optimizer)
        for earlier in {w.last_holder for w in bound if w.last_holder} - {holder}:
            self._log.see(holder.steps + 1, LeftBehind(earlier.number))
            self._schedule.excuse(earlier)
            holder.steps = holder.steps or earlier.steps
        step = Step(holder.steps + 1, holder, optimizer, bound, tensors)
        self._log.see(step.number, *(s for check in self._checks for s in check.before_step(step)))
        return StepObserver(self._loop, step, has_closure, self.last_pass, key)

    def after_step(self, holder: Holder) -> bool:
        """Returns whether it has been logged."""
        observer, log = self._steps.pop(holder, None), self._log
        if self._trace.has_begun:
            self._trace.recorder.set_checking(C.Checking.EVERYTHING)
            self._trace.return_to_thread()
        if isinstance(observer, StepRecord) and (optimizer := holder.get()):
            holder.steps, holder.stepped_after = holder.steps + 1, log.passes
            log.repeat(observer, holder.steps)
            self._end_step(holder, optimizer, observer, [])
            return True
        if not isinstance(observer, StepObserver) or observer.step.is_skipped:
            return False
        if in_backward() and self._passes:
            holder.steps_in_backward = True
            next(reversed(self._passes.values())).inner_steps.append(observer)
            return False
        if log.passes == self._schedule.passes_at_wake:  # as when a scheduler is wound forward
            log.idle_steps += 1
            return False
        if holder.stepped_after == log.passes:  # as ZeRO does, once for each group
            return False
        step = observer.step
        if observer.has_closure:  # whose passes may have found its weights
            step.bound, step.tensors = self._loop.roster.stepped_by(holder, step.optimizer)
        self._add_step(observer)
        return True

    def _add_step(self, observer: StepObserver) -> None:
        step, log = observer.step, self._log
        log.catch_up()
        holder, steps = step.holder, self._schedule.steps or 1
        logs = [log.weights[weight.number] for weight in step.bound]
        if holder.has_new_group and not all(each.outcomes for each in logs):
            for weight, own in zip(step.bound, logs, strict=True):
                weight.phase += (
                    sum(s.times for o, s in own.outcomes.items() if o.phase == weight.phase)
                    >= steps
                )
        outcomes = observer.finish(self._misses, self._round_began)
        holder.steps, holder.stepped_after, holder.has_new_group = step.number, log.passes, False
        sightings = [each for check in self._checks for each in check.after_step(step)]
        record = StepRecord(step.number, outcomes, sightings)
        log.add_step(record)
        for weight in step.bound:
            weight.last_holder = holder
        self._routine.add_step(holder, observer.key, record, step.bound)
        behind = [memory_of(s) for w, s in step.bound.items() if s.held is not step.tensors.get(w)]
        self._end_step(holder, step.optimizer, record, behind)

    def _end_step(
        self, holder: Holder, optimizer: Optimizer, record: StepRecord, behind: list[Tensor]
    ) -> None:
        """`behind` are the weights of which the optimizer holds only a copy."""
        log = self._log
        self._schedule.add_step(log, holder, optimizer, record)
        for recorder in self.recorders()[:1]:
            # Else all that had a gradient would seem to feed the next loss through its update.
            recorder.note_step([*optimizers.held_by(optimizer), *behind])
        if log.steps > DEFAULT_STEPS:
            self._start_again_after(_OPS_BETWEEN_STEPS)

    def _start_again_after(self, ops: int) -> None:
        for recorder in self.recorders()[:1]:
            if self._log.watches_all and recorder.ops() > ops and self.is_between_steps:
                self._earlier_recorder = recorder
                self._trace.restart()
                self._follow_this_thread()
