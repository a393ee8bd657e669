"""Combine the logs of all the processes of a run into one report, and show and write it."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from gradwalk._debug.report import grouping, storage
from gradwalk._debug.report.content import Content
from gradwalk._debug.report.names import counted
from gradwalk._hosts import output
from gradwalk._hosts.options import Fate
from gradwalk._hosts.run.folder import RunFolder, State, Status


def jobs(statuses: Sequence[Status]) -> list[dict[int, Status]]:
    """Group the statuses into jobs, and return each job's statuses by rank.

    A job is a process by itself, or the nth process of each rank.
    """
    found: dict[object, dict[int, Status]] = {}
    seen = collections.Counter[tuple[int, int]]()
    for status in statuses:
        seen[status.size, status.rank] += 1
        found.setdefault((status.size, seen[status.size, status.rank]), {})[status.rank] = status
    return list(found.values())


def unheard_ranks(job: dict[int, Status], is_over: bool = False) -> list[int]:
    """Return the ranks of the job that have not reported.

    Once the run `is_over`, only a final report counts: one from the middle vouches for nothing.
    """
    heard = (State.ENDED,) if is_over else (State.ONGOING, State.ENDED)
    size = next(iter(job.values())).size
    return [rank for rank in range(size) if rank not in job or job[rank].state not in heard]


def combined(folder: RunFolder, statuses: Sequence[Status], fate: Fate | None) -> Content:
    """Judge the logs of all these processes, and return one report.

    `fate` is None while the program runs.
    """
    contents, missing = [], [status.fault for status in statuses if status.fault]
    for job in jobs([status for status in statuses if not status.fault]):
        unheard = unheard_ranks(job, is_over=fate is Fate.DONE)
        if unheard and fate is not Fate.FAILED_FAST:
            any_rank = next(iter(job.values()))
            who = grouping.named_ranks(unheard) if any_rank.size > 1 else f"process {any_rank.pid}"
            missing.append(
                f"No report came from {who}, which may have been killed, or have run no backward "
                "pass. Each process must run under `gradwalk run`, and end by itself."
            )
    if fate is None:
        fate = Fate.DONE
    if fate is Fate.DONE and any(status.has_died for status in statuses):
        fate = Fate.DIED
    crash = None
    reported = [status for status in statuses if status.log]
    if reported:
        # These import torch, which a run that has no log may never have done.
        from gradwalk._debug.checks import judgement
        from gradwalk._debug.log import log

        load_part = functools.cache(lambda key: log.load(folder.get(key)))
        logs = {
            s.name: dataclasses.replace(load_part(s.log[0]), of_rank=load_part(s.log[1]))
            for s in reported
        }
        for job in jobs(reported):
            by_rank = {rank: logs[job[rank].name] for rank in sorted(job)}
            contents.append(judgement.of_ranks(by_rank, folder.options.ignore))
        # Prefer the crash of a process that died, and then that of the lowest rank.
        reported.sort(key=lambda status: (not status.has_died, status.rank))
        crash = next(filter(None, (judgement.of_crash(logs[s.name]) for s in reported)), None)
        # The exit code of pytest says only that some test failed.
        runs_tests = any(log.WatchGap.RUNS_TESTS in each.gaps for each in logs.values())
        if fate is Fate.DIED and runs_tests:
            fate = Fate.DONE
    by_name = {f"process{number}": content for number, content in enumerate(contents, 1)}
    content = grouping.side_by_side(by_name) if contents else Content((), "parameter")
    content = folder.options.applied_to(content.lacking(*dict.fromkeys(missing)))
    return fate.applied_to(content, crash)


def announce(
    folder: RunFolder, content: Content, stream: output.ErrorStream, is_last: bool = True
) -> None:
    """Print whatever part of the report no process of the run has shown yet."""
    problems = [
        (g.cause, g.file, g.line, len(g.findings)) for g in content.groups + content.warnings
    ]
    had_doubts = folder.has_mark("doubts")
    # Later steps may refute almost any finding: a gradient that had stopped may come back.
    has_doubts = any(group.findings for group in content.groups)
    # With no problems, `is_last` tells the final all-clear apart from one during the run.
    is_new = folder.swap_mark("shown", repr(problems or is_last))
    new_gaps = [sentence for sentence in content.missing if folder.claim(sentence)]
    if has_doubts:
        folder.swap_mark("doubts", "")
    if is_new and had_doubts and (problems or not content.missing):
        stream.say("later steps have changed the report. This one withdraws the earlier.")
    if is_new and (problems or (folder.options.verbose and content.findings)):
        stream.show(content)
    elif new_gaps:
        stream.say(" ".join(new_gaps))
    elif is_new and not content.missing:
        notes = len(content.remarks()) - bool(content.scope)
        hint = f" --verbose shows {counted(notes, 'note')}." if notes > 0 else ""
        stream.say(f"{content.headline}. {content.scope}{hint}")


def write_files(folder: RunFolder, content: Content, stream: output.ErrorStream) -> bool:
    """Write the files that were asked for, and return whether they now hold this report."""
    options = folder.options
    if not (options.json or options.html):
        return True
    if not folder.swap_mark("written", storage.dump(content)):
        return True
    errors = output.write_files(content, options.json, options.html)
    for error in filter(folder.claim, errors):
        stream.say(error)
    if errors:
        folder.swap_mark("written", "")  # The next call will try again.
    return not errors
