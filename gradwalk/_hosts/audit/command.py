"""`gradwalk audit`: from the options to the printed report."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import warnings

import torch

from gradwalk._extension.load import extension
from gradwalk._hf import adapters, configs, functions, pretrained
from gradwalk._hosts import output
from gradwalk._hosts.audit.config import audit_plan
from gradwalk._hosts.audit.forward import Request
from gradwalk._hosts.audit.function import audit_function
from gradwalk._report.errors import CannotRun


def audit_command(options: argparse.Namespace) -> int:
    dtype = getattr(torch, options.dtype) if options.dtype else None
    extension()
    with output.progress() as say, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        request = Request(tuple(options.ignore), options.memory, options.batch, options.tokens, say)
        if functions.is_function(options.model):
            _refuse_flags_for_configs(options)
            report = audit_function(options.model, options.weights, dtype, request).report
        else:
            say(f"Reading the config of {options.model}")
            report = audit_plan(_plan(options, dtype), request).report
    errors = output.write_files(report._content, options.json, options.html)
    output.show(report._content, sys.stdout)
    if errors:
        raise CannotRun(" ".join(errors))
    return 0 if report.ok and not (options.fail_on_warnings and report.warnings) else 1


def _refuse_flags_for_configs(options: argparse.Namespace) -> None:
    for flag in ("task", "lora", "checkpointing"):
        if getattr(options, flag):
            raise CannotRun(
                f"--{flag} is for a Hugging Face config. Leave it out, and set the model up in "
                f"{options.model}."
            )


def _plan(options: argparse.Namespace, dtype: torch.dtype | None) -> pretrained.Plan:
    adapter = adapters.find(options.model)
    if adapter and options.lora:
        raise CannotRun(f"{options.model} is an adapter already. Leave --lora out.")
    for package in ("transformers", *(["peft"] if options.lora or adapter else [])):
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
            raise CannotRun(f"the adapter's base model could not be read: {error}") from error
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
