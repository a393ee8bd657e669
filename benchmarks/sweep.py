"""Audit the default config of every class that transformers lists for a task, on the meta device.

Each verdict is checked against the engine. Name classes to print their reports instead:
python -m benchmarks.sweep LlavaForConditionalGeneration
"""

import argparse
import collections
import json
import re
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from gradwalk._debug.report.names import CannotRun, first_line
from gradwalk._models.config import audit_plan
from gradwalk._models.forward import Audited, Request, keeping
from gradwalk._models.hf import pretrained
from gradwalk._models.hf.batch import tensors_in

#: Mappings of models without a head, and of a modality that `audit` makes no batch for.
LEFT_OUT = re.compile("MODEL_FOR_(IMAGE_MAPPING|BACKBONE|TEXT_ENCODING|TIME_SERIES)")


class Outcome(NamedTuple):
    name: str
    has_config: bool = True
    error: str = ""
    report: str = ""
    causes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    checked: bool = False  # the engine could run
    wrong: tuple[str, ...] = ()
    seconds: float = 0.0


def classes() -> list[str]:
    from transformers.models.auto import modeling_auto

    names: set[str] = set()
    for title, mapping in vars(modeling_auto).items():
        if re.fullmatch("MODEL_FOR_.*_NAMES", title) and not LEFT_OUT.match(title):
            for entry in mapping.values():
                names.update([entry] if isinstance(entry, str) else entry)
    return sorted(names)


def examine(name: str, **settings: object) -> Outcome:
    import transformers

    try:
        config = getattr(transformers, name).config_class(**settings)
    except Exception as error:
        return Outcome(name, has_config=False, error=first_line(error))
    config.architectures = [name]
    try:
        audited = audit_plan(pretrained.Plan(config), Request())
    except CannotRun as error:
        return Outcome(name, error=str(error))
    except Exception as error:
        return Outcome(name, error=f"FAULT {first_line(error)}")
    report, reached = audited.report, reached_by_engine(audited)
    wrong = [
        finding.name
        for finding in report.findings
        if reached is not None
        and finding.status != ("reachable" if finding.name in reached else "unreachable")
    ]
    return Outcome(
        name,
        report=str(report),
        causes=tuple(str(group.cause) for group in report.groups),
        warnings=tuple(str(group.cause) for group in report.warnings),
        checked=reached is not None,
        wrong=tuple(wrong),
    )


def reached_by_engine(audited: Audited) -> set[str] | None:
    """The parameters that get a gradient; None if backward cannot run on the meta device."""
    named = {name: p for name, p in audited.model.named_parameters() if p.requires_grad}
    outputs = [output for output in tensors_in(audited.outputs) if output.requires_grad]
    if not outputs or not named:
        return set()
    try:
        with keeping(audited.values):
            seeds = [torch.empty_like(output) for output in outputs]
            grads = torch.autograd.grad(outputs, list(named.values()), seeds, allow_unused=True)
    except (RuntimeError, TypeError):
        return None
    return {name for name, grad in zip(named, grads, strict=True) if grad is not None}


def remarks(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [f"{'not audited' if outcome.has_config else 'no default config'}: {outcome.error}"]
    return [
        *dict.fromkeys(outcome.causes),
        *(f"warning: {cause}" for cause in dict.fromkeys(outcome.warnings)),
        *["unchecked"] * (not outcome.checked),
        *(f"WRONG {name}" for name in outcome.wrong[:3]),
    ]


def tally(outcome: Outcome) -> dict[str, bool]:
    text = " ".join(outcome.report.split())
    return {
        "classes": True,
        "with a default config": outcome.has_config,
        "whose model can be built": outcome.has_config and "be built from" not in outcome.error,
        "audited": not outcome.error,
        "checked by the engine": outcome.checked,
        "with a wrong verdict": bool(outcome.wrong),
        "on their own loss": not outcome.error and "gave no loss" not in text,
        "with a guessed value": "were guessed" in text,
        "with findings": bool(outcome.causes),
        "with warnings": bool(outcome.warnings),
        "with an undetermined cause": "undetermined" in outcome.causes,
        "with a fault in gradwalk": outcome.error.startswith("FAULT"),
    }


def main(only: tuple[str, ...] = (), results: Path | None = None) -> None:
    warnings.simplefilter("ignore")
    pretrained.quieten()
    lines = results.read_text().splitlines() if results and results.exists() else []
    stored = {outcome.name: outcome for outcome in (Outcome(**json.loads(x)) for x in lines)}
    counts: collections.Counter[str] = collections.Counter()
    print("\n### The sweep\n")
    for name in only or classes():
        if (outcome := stored.get(name)) is None:
            start = time.perf_counter()
            outcome = examine(name)._replace(seconds=time.perf_counter() - start)
            if results:
                with results.open("a") as file:
                    print(json.dumps(outcome._asdict()), file=file)
        counts.update({what: int(holds) for what, holds in tally(outcome).items()})
        if said := remarks(outcome):
            print(f"{name}: {', '.join(said)}", flush=True)
        if only:
            print(outcome.report, flush=True)
    print("", *(f"{count:>4} {what}" for what, count in counts.items()), sep="\n")
    if counts["with a wrong verdict"] or counts["with a fault in gradwalk"]:
        sys.exit(1)
    if counts["with an undetermined cause"]:
        sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*")
    parser.add_argument("--results", type=Path, help="keep each outcome here, and resume from it")
    options = parser.parse_args()
    main(tuple(options.classes), options.results)
