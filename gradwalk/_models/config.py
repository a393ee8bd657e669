"""Audit a Hugging Face model, on the first made-up batch that it accepts."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import re
from collections.abc import Callable, Mapping

import torch

from gradwalk._debug.report.names import CannotRun, first_line
from gradwalk._debug.report.report import Report
from gradwalk._models.forward import (
    Audited,
    ForwardFailed,
    Measured,
    Request,
    audit_pass,
    keeping,
    needs_values,
    noting,
)
from gradwalk._models.hf import batch, pretrained, quantization, text
from gradwalk._models.hf.form import Arguments, Form
from gradwalk._models.hf.pretrained import Plan
from gradwalk._models.meta_values import MetaValues
from gradwalk._models.peak import Passes

_OWN_BATCH = "Pass FILE.py:FUNCTION, with a batch of your own."
_ABOUT_INPUTS = re.compile("features and .*tokens")
_NO_LOSS = re.compile("not support training")  # After this error, no other labels would do.
_ABOUT_DTYPES = re.compile("bfloat16|same dtype|scalar type", re.IGNORECASE)


class _NeedsFloat32(Exception):
    """The model does not run in bfloat16, which nobody asked for."""


def audit_plan(plan: Plan, request: Request) -> Audited:
    """Build the model and audit it. If it refuses the default bfloat16, try again in float32."""
    try:
        return _BatchSearch(plan, request).run()
    except _NeedsFloat32:
        return _BatchSearch(plan._replace(dtype=torch.float32), request).run()


class _BatchSearch:
    """A model built from a plan, and the search for a made-up batch that it accepts."""

    def __init__(self, plan: Plan, request: Request) -> None:
        self._plan, self._request = plan, request
        self._values = None if plan.weights else MetaValues()
        request.say(
            "Loading the weights" if plan.weights else "Building the model on the meta device"
        )
        self._notes: list[str] = []
        with keeping(self._values):
            self._model = pretrained.build(plan, self._notes.append, quantize=request.memory)
        self._form = Form(self._model, request.rows)
        self._logits: torch.Size | None = None
        self._has_loss = False

    def run(self) -> Audited:
        """Return the audit of the first batch that the model accepts, or raise CannotRun."""
        form = self._form
        if self._request.tokens and not form.takes("input_ids", "decoder_input_ids"):
            raise CannotRun(f"{form.name} takes no tokens. Leave --tokens out.")
        with keeping(self._values):
            if self._values:
                self._values.forget(self._model.parameters())
            candidates = list(batch.candidates(form, plain=self._request.memory))
        errors: list[Exception] = []
        for inputs in candidates:
            try:
                audited = self._with_placeholders(inputs)
            except ForwardFailed as failure:
                errors.append(failure.error)
                continue
            if inputs.left_out:
                kinds = " or ".join(inputs.left_out)
                self._check_nothing_is_unused(audited, kinds, errors[0])
                content = audited.report._content.noting(f"It took no made-up {kinds}.")
                return audited._replace(report=Report(content))
            return audited
        if needs_values(errors[0], self._values):
            raise CannotRun(
                f"the forward pass needs real values; try --weights. ({first_line(errors[0])})"
            ) from errors[0]
        raise CannotRun(
            f"{form.name} failed on every made-up batch. {_OWN_BATCH} ({first_line(errors[0])})"
        ) from errors[0]

    def _check_nothing_is_unused(self, audited: Audited, missing: str, error: Exception) -> None:
        """Raise CannotRun if parameters are unused in a batch that lacks the `missing` input.

        What only the missing input would use must not be reported as a fault of the model.
        """
        problem = f"{self._form.name} took no made-up {missing}"
        if any(group.cause == "unused" for group in audited.report.groups):
            raise CannotRun(
                f"{problem}, so a part of it cannot be judged. {_OWN_BATCH} ({first_line(error)})"
            ) from error

    def _with_placeholders(self, inputs: batch.BatchRecipe) -> Audited:
        """Audit this batch, correcting its counts of placeholders from the model's errors."""
        for _ in inputs.media:
            try:
                return self._with_targets(inputs)
            except ForwardFailed as failure:
                corrected = inputs.corrected(self._form, failure.error)
                if corrected is None:
                    raise
                inputs = corrected
        return self._with_targets(inputs)

    def _with_targets(self, inputs: batch.BatchRecipe) -> Audited:
        """Audit this batch with the first labels that the model accepts, or else with none."""
        with keeping(self._values):
            arguments = inputs.arguments(self._form, self._request.tokens)
            targets = text.likeliest(self._form, arguments)
        try:
            return self._noted(self._attempt(arguments | targets), arguments | targets)
        except ForwardFailed as failure:
            if not targets or _ABOUT_INPUTS.search(str(failure)):
                raise
            refusal = failure.error
        # If it runs without targets then they were at fault, and its logits show what would fit.
        bare = self._noted(self._attempt(arguments), arguments, refusal)
        with keeping(self._values):
            others = list(text.fitted(self._form, self._logits, targets))
        if isinstance(refusal, NotImplementedError | ImportError) or _NO_LOSS.search(str(refusal)):
            return bare
        for other in others:
            try:
                return self._noted(self._attempt(arguments | other), arguments | other)
            except ForwardFailed:
                continue
        self._check_nothing_is_unused(bare, "labels", refusal)
        return bare

    def _attempt(self, arguments: Arguments) -> Audited:
        """Audit one forward pass on these arguments. Raise ForwardFailed if the model raises."""
        compute = functools.partial(self._compute, self._model, arguments)
        try:
            audited = audit_pass(self._model, compute, self._values, self._request)
        except ForwardFailed as failure:
            if self._values and not self._plan.dtype and _ABOUT_DTYPES.search(str(failure)):
                raise _NeedsFloat32 from failure
            raise
        if not self._request.memory:
            return audited
        return _with_stored_weights(audited)._replace(
            rows=self._form.rows,
            at_batch=functools.partial(self._at_batch, arguments),
            variants=functools.partial(self._variants, arguments),
        )

    def _compute(self, model: torch.nn.Module, arguments: Arguments) -> object:
        """Run the model, and return its loss or, if it gives none, its floating-point outputs."""
        result = model(**arguments)
        entries = result if isinstance(result, Mapping) else {}
        self._logits = getattr(entries.get("logits"), "shape", None)
        self._has_loss = isinstance(entries.get("loss"), torch.Tensor)
        if self._has_loss:
            return entries["loss"]  # Only the loss, so that the logits are freed as in training.
        results = [result, *(model(**other) for other in batch.counterparts(arguments))]
        return [tensor for tensor in batch.tensors_in(results) if tensor.is_floating_point()]

    def _measured(self, model: torch.nn.Module, arguments: Arguments) -> Measured:
        """Run a forward and a backward pass, and return the model with its memory profile."""
        compute = functools.partial(self._compute, model, arguments)
        return model, Passes(model, compute, self._values, self._request.autocast).run()

    def _at_batch(self, arguments: Arguments, rows: int) -> Measured:
        """Measure the memory again, with the batch resized to `rows` samples."""
        with keeping(self._values):
            arguments = batch.resized(arguments, self._form.rows, rows)
        return self._measured(self._model, arguments)

    def _variants(self, arguments: Arguments) -> dict[str, Callable[[], Measured]]:
        """Return functions that measure the model with checkpointing or LoRA, by their flags."""
        plan, plans = self._plan, {}
        if not plan.checkpointing and self._form.model.supports_gradient_checkpointing:
            plans["--checkpointing"] = plan._replace(checkpointing=True)
        if not (plan.lora or plan.adapter) and importlib.util.find_spec("peft"):
            targets = pretrained.usual_targets(self._form.model)
            plans[f"--lora {targets}"] = plan._replace(lora=targets)

        def measured(plan: Plan) -> Measured:
            with keeping(self._values):
                model = pretrained.build(plan, quantize=True)
                text.set_missing_tokens(Form(model, None))
            if self._values:
                self._values.forget(model.parameters())
            return self._measured(model, arguments)

        return {flags: functools.partial(measured, plan) for flags, plan in plans.items()}

    def _noted(
        self, audited: Audited, arguments: Arguments, refusal: Exception | None = None
    ) -> Audited:
        """Return the audit with notes on the model and the batch.

        `refusal` is the error that the model raised when it was given labels, if any.
        """
        where = "with its weights" if self._plan.weights else "on the meta device"
        notes = [
            f"{self._form.name}, {where}, in {str(self._form.dtype).removeprefix('torch.')}, in "
            f"training mode. The made-up batch held {batch.described(arguments)}. What needs "
            "other inputs shows as unused."
        ]
        others = batch.not_given(self._form, arguments)
        if others and any(group.cause == "unused" for group in audited.report.groups):
            notes.append(
                f"It was not given {', '.join(others)}. If your training passes one of these, "
                "audit FILE.py:FUNCTION with such a batch."
            )
        if not self._has_loss:
            reason = f" It refused the made-up labels. ({first_line(refusal)})" if refusal else ""
            notes.append(f"It gave no loss, so all its outputs stood in for one.{reason}")
        return noting(audited, *self._notes, *notes)


def _with_stored_weights(audited: Audited) -> Audited:
    """Return the audit with each quantized weight counted at its stored size.

    A quantized weight takes less than the tensor that stands for it.
    """
    content = audited.report._content
    assert content.memory is not None
    saved_bytes = sum(p.nbytes - quantization.stored_bytes(p) for p in audited.model.parameters())
    memory = dataclasses.replace(content.memory, weights=content.memory.weights - saved_bytes)
    return audited._replace(report=Report(dataclasses.replace(content, memory=memory)))
