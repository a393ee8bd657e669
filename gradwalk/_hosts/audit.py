"""The `gradwalk audit` command, from its parsed options to the printed report."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import sys
import warnings
from collections.abc import Iterator

import torch

from gradwalk._debug.report.names import CannotRun
from gradwalk._hosts import output
from gradwalk._models import forward
from gradwalk._models.config import audit_plan
from gradwalk._models.forward import Request, audit_function
from gradwalk._models.hf import configs, pretrained
from gradwalk._models.plan import Setup, with_plan
from gradwalk._walk.load import extension


def audit_command(options: argparse.Namespace) -> int:
    """Audit the model and print the report. Return 0 if it passes, and 1 if it does not."""
    dtype = getattr(torch, options.dtype) if options.dtype else None
    autocast = getattr(torch, options.autocast) if options.autocast else None
    setup = _setup(options)
    inputs = [options.model, options.model.rpartition(":")[0]]
    output.prepare_files({"--json": options.json, "--html": options.html}, filter(None, inputs))
    extension()
    with output.progress() as say, warnings.catch_warnings(), _without_collection(options):
        warnings.simplefilter("ignore")
        request = Request(
            tuple(options.ignore), options.memory, options.batch, options.tokens, say, autocast
        )
        if forward.is_function(options.model):
            _refuse_flags_for_configs(options)
            audited = audit_function(options.model, options.weights, dtype, request)
        else:
            say(f"Reading the config of {options.model}")
            audited = audit_plan(_plan(options, dtype), request)
        report = with_plan(audited, setup, options.gpu_memory, say) if setup else audited.report
    errors = output.write_files(report._content, options.json, options.html)
    output.show(report._content, sys.stdout)
    if errors:
        raise CannotRun(" ".join(errors))
    if not report.ok or (options.fail_on_warnings and report.warnings):
        return 1
    return 0


@contextlib.contextmanager
def _without_collection(options: argparse.Namespace) -> Iterator[None]:
    """Turn the garbage collector off while memory is measured on the meta device.

    The peak then does not depend on when Python collects cycles. It is faster too.
    """
    with contextlib.ExitStack() as stack:
        if options.memory and not options.weights and gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _setup(options: argparse.Namespace) -> Setup | None:
    """Return the training setup to plan memory for, or None if no option asks for a plan."""
    given = {name: value for name in Setup._fields if (value := getattr(options, name))}
    if given:
        flag = next(iter(given))
    elif options.gpu_memory:
        flag = "gpu-memory"
    else:
        return None
    if not options.memory:
        raise CannotRun(f"--{flag} is for a plan of the memory. Add --memory.")
    if options.weights:
        raise CannotRun(f"--{flag} is for a plan, which needs no weights. Leave --weights out.")
    if options.shard not in (None, "none") and not options.gpus:
        raise CannotRun(f"--shard {options.shard} needs the number of GPUs. Add --gpus N.")
    return Setup(**given)


def _refuse_flags_for_configs(options: argparse.Namespace) -> None:
    """Raise CannotRun if a flag was given that applies only to a Hugging Face config."""
    for flag in ("task", "lora", "checkpointing", "base"):
        if getattr(options, flag):
            raise CannotRun(
                f"--{flag} is for a Hugging Face config. Leave it out, and set the model up in "
                f"{options.model}."
            )


def _plan(options: argparse.Namespace, dtype: torch.dtype | None) -> pretrained.Plan:
    """Read the config and any adapter, and return the plan for building the model."""
    adapter = pretrained.find(options.model, options.base)
    if options.base and not adapter:
        raise CannotRun(f"--base is for an adapter, and {options.model} is none. Leave it out.")
    if adapter and options.lora:
        raise CannotRun(f"{options.model} is an adapter already. Leave --lora out.")
    packages = ["transformers"]
    if options.lora or adapter:
        packages.append("peft")
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise CannotRun(
                f"this needs {package}, from the `models` extra. Run: pip install {package}"
            )
    pretrained.quieten()
    source = adapter.base if adapter else options.model
    try:
        config = configs.load_config(source, options.trust_remote_code)
    except CannotRun as error:
        if adapter:
            remedy = "Check --base." if options.base else "If it has moved, pass --base MODEL."
            raise CannotRun(
                f"the adapter's base model could not be read: {error} {remedy}"
            ) from error
        raise
    return pretrained.Plan(
        config,
        options.task,
        options.lora,
        options.checkpointing,
        source if options.weights else None,
        options.trust_remote_code,
        adapter,
        dtype,
    )
