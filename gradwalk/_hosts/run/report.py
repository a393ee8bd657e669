"""One report and one exit code, from all the processes of a run."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

from gradwalk._hosts import output
from gradwalk._hosts.run.folder import Options, RunFolder, State, Status
from gradwalk._report import merging, storage
from gradwalk._report.content import Content
from gradwalk._report.finding import Cause

DIED = "the program died; gradwalk has no diagnosis for this error."
DIED_AFTER_NAN = "the program died, perhaps of the NaN."
RUNS_TESTS = (
    "`gradwalk run` takes all of pytest for one program, and does not watch each test. "
    "Run `pytest --gradwalk`, which does."
)


def jobs(statuses: Sequence[Status]) -> list[dict[int, Status]]:
    """A job is a process by itself, or the nth process of each rank. It goes by rank."""
    found: dict[object, dict[int, Status]] = {}
    seen = collections.Counter[tuple[int, int]]()
    for status in statuses:
        seen[status.size, status.rank] += 1
        found.setdefault((status.size, seen[status.size, status.rank]), {})[status.rank] = status
    return list(found.values())


def unheard_ranks(job: dict[int, Status]) -> list[int]:
    size = next(iter(job.values())).size
    return [rank for rank in range(size) if rank not in job or job[rank].state is State.WATCHING]


def combined(folder: RunFolder, statuses: Sequence[Status], has_died: bool) -> Content:
    load = functools.cache(lambda key: storage.load(folder.text(key)))
    has_died |= any(status.has_died for status in statuses)
    content = _merged(jobs(statuses), load)
    crashes = sorted((s for s in statuses if s.crash), key=lambda s: (not s.has_died, s.rank))
    return concluded(content, load(crashes[0].crash) if crashes else None, has_died)


def concluded(content: Content, crash: Content | None, has_died: bool) -> Content:
    """The report on code that is over. `crash` explains the last error of a backward pass."""
    # An error that the program caught and survived is its own business.
    if crash and (has_died or not content.findings):
        return crash
    if RUNS_TESTS in content.missing:  # its exit code says only that some test failed
        return content
    if has_died and any(group.cause is Cause.NON_FINITE for group in content.groups):
        return content.lacking(DIED_AFTER_NAN)
    return content.lacking(DIED) if has_died else content


def _merged(all_jobs: list[dict[int, Status]], load: Callable[[str], Content]) -> Content:
    contents, missing = [], []
    for job in all_jobs:
        keys = {rank: job[rank].content for rank in sorted(job)}
        if reported := {rank: load(key) for rank, key in keys.items() if key}:
            first, is_same = next(iter(reported.values())), len(set(keys.values())) == 1
            contents.append(first if is_same else merging.of_ranks(reported))
        if unheard := unheard_ranks(job):
            any_rank = next(iter(job.values()))
            who = merging.named_ranks(unheard) if any_rank.size > 1 else f"process {any_rank.pid}"
            missing.append(
                f"No report came from {who}, which may have been killed, or have run no backward "
                "pass. Each process must run under `gradwalk run`, and end by itself."
            )
    return (merging.of_jobs(contents) if contents else Content((), "parameter")).lacking(*missing)


def as_interrupted(content: Content) -> Content:
    """Ctrl-C is how many runs end, and calls for no diagnosis."""
    said = "the program was interrupted; the report covers what was watched until then."
    return dataclasses.replace(
        content, missing=tuple(said if s in (DIED, DIED_AFTER_NAN) else s for s in content.missing)
    )


def exit_code(content: Content, options: Options) -> int:
    if (options.strict and content.groups) or (options.fail_on_warnings and content.warnings):
        return 1
    return 2 if options.strict and content.missing else 0


def announce(folder: RunFolder, content: Content, stream: output.ErrorStream) -> None:
    """Show what no process of the run has shown yet."""
    problems = [
        (g.cause, g.file, g.line, len(g.findings)) for g in content.groups + content.warnings
    ]
    is_new = folder.swap_mark("shown", repr(problems or len(content.findings)))
    lacks = [sentence for sentence in content.missing if folder.claim(sentence)]
    if is_new and (problems or (content.has_remarks and content.findings)):
        stream.show(content)
    elif lacks:
        stream.say(" ".join(lacks))
    elif is_new and not content.missing:
        stream.say(f"{content.headline}. {content.scope}")


def write_files(folder: RunFolder, content: Content, stream: output.ErrorStream) -> bool:
    """Returns whether the files that were asked for hold this report."""
    options = folder.options
    if not (options.json or options.html):
        return True
    if not folder.swap_mark("written", storage.dump(content)):
        return True
    errors = output.write_files(content, options.json, options.html)
    for error in filter(folder.claim, errors):
        stream.say(error)
    if errors:
        folder.swap_mark("written", "")
    return not errors
