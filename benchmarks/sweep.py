"""Audit transformers' default config of every causal and masked language model, on the meta device.

Each verdict is checked against the engine. Name model types to print their reports instead:
python -m benchmarks.sweep deepseek_v32
"""

import collections
import sys
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradwalk
from gradwalk._commands.audit import audit_plan
from gradwalk._models import pretrained
from gradwalk._report.errors import first_line


class Outcome(NamedTuple):
    report: gradwalk.Report | None = None
    error: str = ""
    checked: bool = False  # the engine could run
    wrong: tuple[str, ...] = ()


def models() -> list[tuple[str, str]]:
    from transformers.models.auto import modeling_auto as auto

    causal = [(name, "causal-lm") for name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    return causal + [(name, "masked-lm") for name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES]


def examine(model_type: str, task: str) -> Outcome:
    from transformers import AutoConfig

    reached: set[str] = set()
    ran = []

    def ask_engine(model: nn.Module, loss: Tensor) -> None:
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        try:
            grads = torch.autograd.grad(
                loss, list(named.values()), torch.ones_like(loss), allow_unused=True
            )
        except (RuntimeError, TypeError):  # a backward without a meta kernel
            return
        reached.update(name for name, grad in zip(named, grads, strict=True) if grad is not None)
        ran.append(True)

    try:
        report = audit_plan(
            pretrained.Plan(AutoConfig.for_model(model_type), task), [], inspect=ask_engine
        )
    except Exception as error:
        return Outcome(error=first_line(error))
    wrong = [
        f.name
        for f in report.findings
        if ran and f.status != ("reachable" if f.name in reached else "unreachable")
    ]
    return Outcome(report, checked=bool(ran), wrong=tuple(wrong))


def main(only: tuple[str, ...] = ()) -> None:
    warnings.simplefilter("ignore")
    pretrained.quieten()
    counts: collections.Counter[str] = collections.Counter()
    print("\n### The sweep\n")
    for model_type, task in models():
        if only and model_type not in only:
            continue
        report, error, checked, wrong = examine(model_type, task)
        counts["configs"] += 1
        if report is None:
            print(f"{model_type} {task}: not audited: {error}", flush=True)
            continue
        guessed = "were guessed" in str(report)
        counts["audited"] += 1
        counts["with a guessed value"] += guessed
        counts["checked by the engine"] += checked
        counts["with a wrong verdict"] += bool(wrong)
        counts["with findings"] += not report.ok
        counts["with an undetermined cause"] += any(
            f.cause == "undetermined" for f in report.findings
        )
        causes = [f"{group.cause} ({len(group.findings)})" for group in report.groups]
        remarks = [
            *causes,
            *["guessed"] * guessed,
            *["unchecked"] * (not checked),
            *(f"WRONG {n}" for n in wrong[:3]),
        ]
        if only or remarks:
            print(f"{model_type} {task}: {report if only else ', '.join(remarks)}", flush=True)
    print("", *(f"{count:>4} {what}" for what, count in counts.items()), sep="\n")
    if counts["with a wrong verdict"] or counts["with an undetermined cause"]:
        sys.exit(1)


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
