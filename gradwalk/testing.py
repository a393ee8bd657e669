"""Assertions for tests, whose failure message is the diagnosis."""

from torch import nn

from gradwalk._debug.causes.decide import Diagnosis
from gradwalk._debug.evidence.case import Evidence
from gradwalk._debug.evidence.subjects import Subject, subjects_of
from gradwalk._debug.explain import explained
from gradwalk._debug.report.names import Folder, counted
from gradwalk._debug.report.report import Report
from gradwalk._debug.trace import Trace, paused, recorder_of
from gradwalk._walk.arguments import flatten_outputs, requires_grad
from gradwalk._walk.compiler import uncompiled

__all__ = ["assert_reachable", "assert_unreachable"]

__unittest = True  # unittest leaves this module's frames out of tracebacks


@uncompiled
def assert_reachable(outputs: object, inputs: object, *, trace: Trace | None = None) -> None:
    """Fail unless a gradient from `outputs` arrives at every input.

    >>> layer = torch.nn.Linear(2, 1)
    >>> gradwalk.testing.assert_reachable(layer(torch.ones(2)), layer)

    Given a module, it skips frozen parameters, and fails if none is trainable. Call it inside
    `with gradwalk.trace():`, or pass that `trace`, and the failure names the line.
    """
    __tracebackhide__ = True
    recorder, roots, subjects = recorder_of(trace), flatten_outputs(outputs), subjects_of(inputs)
    is_module = isinstance(inputs, nn.Module)
    if is_module:
        subjects = [subject for subject in subjects if requires_grad(subject.value)]
        if not subjects:
            raise AssertionError(
                f"No parameter of {type(inputs).__name__} is trainable: all are frozen. "
                "Call .requires_grad_() on those that should learn."
            )
    with paused():
        report = Report(
            explained(roots, subjects, recorder, are_parameters=is_module, honours_comments=False)
        )
    if not report.ok:
        raise AssertionError(str(report))


@uncompiled
def assert_unreachable(outputs: object, inputs: object, *, trace: Trace | None = None) -> None:
    """Fail if a gradient may arrive at any input, and show the path that leaks.

    >>> teacher = torch.nn.Linear(2, 1)
    >>> gradwalk.testing.assert_unreachable(teacher(torch.ones(2)).detach(), teacher)

    It also fails where it cannot tell, as behind a reentrant checkpoint without a trace.
    """
    __tracebackhide__ = True
    recorder, roots, subjects = recorder_of(trace), flatten_outputs(outputs), subjects_of(inputs)
    with paused():
        evidence = Evidence(roots, subjects, recorder)
        pairs = zip(subjects, Diagnosis(evidence).verdicts(), strict=True)
        leaks = [
            (subject, verdict) for subject, verdict in pairs if verdict.status != "unreachable"
        ]
    if not leaks:
        return
    first, verdict = leaks[0]
    names = Folder(s.name for s in subjects).summary([subject.name for subject, _ in leaks])
    verb = "can" if all(v.status == "reachable" for _, v in leaks) else "may"
    lines = [
        f"A gradient {verb} reach {len(leaks):,} of {counted(len(subjects), 'tensor')} that "
        f"should get none: {names}"
    ]
    path = _describe_path(evidence, first)
    if path:
        lines += [f"The shortest path from the output to {first.name}:", *path]
        lines.append("Cut it with .detach(), or compute that part under torch.no_grad().")
    else:
        lines += filter(None, (verdict.reason, *verdict.notes, verdict.fix))
    raise AssertionError("\n".join(lines))


def _describe_path(evidence: Evidence, subject: Subject) -> list[str]:
    """Return one line of text for each node on the shortest path from the output to `subject`."""
    nodes = evidence.graph.nodes_on_path([subject.value])
    # None stands for the middle of a long path, which is left out.
    shown = nodes if len(nodes) <= 16 else [*nodes[:8], None, *nodes[-7:]]
    lines = []
    for node in shown:
        op = evidence.trace.op_of(node) if node and evidence.trace else None
        place = op.site.place if op else None
        name = node.name if node else f"... {len(nodes) - 15:,} more"
        if place:
            lines.append(f"  {name:<28}{place}   {place.source}")
        else:
            lines.append(f"  {name}")
    return lines
