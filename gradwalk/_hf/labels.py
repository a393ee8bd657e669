"""The targets that make a model compute its own loss, likeliest first."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from gradwalk._hf import text
from gradwalk._hf.form import Arguments, Form

_ONE_FOR_EACH_SAMPLE = ("Classification", "MultipleChoice", "NextSentence", "XVector")
_SENTENCE_LABELS = ("next_sentence_label", "sentence_order_label", "matched_label")
_TRANSCRIPT = 4  # tokens; CTC needs fewer of them than it has frames


def likeliest(form: Form, inputs: Arguments) -> Arguments:
    """The targets for the task that the class is named after; none if it takes none."""
    rows = form.rows
    if form.takes("start_positions"):
        questions = inputs.get("question_positions")
        place = form.full(1, rows) if questions is None else questions
        return {"start_positions": place, "end_positions": place}
    if form.takes("mask_labels") and "pixel_values" in inputs:
        size = inputs["pixel_values"].shape[-2:]
        return {
            "mask_labels": [form.full(1, 1, *size, dtype=form.dtype) for _ in range(rows)],
            "class_labels": [form.full(0, 1) for _ in range(rows)],
        }
    targets = form.taken(return_loss=True, **dict.fromkeys(_SENTENCE_LABELS, form.full(0, rows)))
    if form.takes("labels") and (labels := _labels(form, inputs)) is not None:
        targets["labels"] = labels
    if form.takes("spectrogram_labels"):  # one frame for each token
        shape, bins = inputs["input_ids"].shape, form.audio.size("num_mel_bins", default=80)
        targets |= form.taken(
            spectrogram_labels=form.noise(*shape, bins),
            duration_labels=form.full(1, *shape),
            pitch_labels=form.noise(*shape, 1),
            energy_labels=form.noise(*shape, 1),
        )
    targets |= form.taken(mlm_labels=inputs.get("input_ids"), itm_labels=form.full(1, rows))
    for name in form.arguments:  # other views of the text, for a contrastive term
        if re.fullmatch("(attack|labels)_input_.*ids", name):
            targets[name] = inputs["input_ids"]
    if form.takes("obj_labels"):
        targets |= _region_labels(form, inputs["visual_feats"])
    if form.takes("entity_labels"):
        targets["entity_labels"] = inputs["entity_ids"]
    return targets


def _labels(form: Form, inputs: Arguments) -> Tensor | list[Arguments] | None:
    rows, pixels = form.rows, inputs.get("pixel_values")
    ids: Tensor | None = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if pixels is not None and form.does("SemanticSegmentation"):
        return form.full(0, rows, *pixels.shape[-2:])
    if pixels is not None and form.does("Detection", "Segmentation"):
        return [_objects(form, pixels) for _ in range(rows)]
    if form.does("TokenClassification") and ids is not None:
        return torch.zeros_like(inputs.get("input_ids", ids))
    if form.does(*_ONE_FOR_EACH_SAMPLE):
        classes, problem = form.config.num_labels, getattr(form.config, "problem_type", None)
        if problem in ("multi_label_classification", "regression"):
            return form.full(0, rows, classes, dtype=form.dtype)
        is_score = classes == 1 and not form.does("MultipleChoice", "NextSentence")
        return form.full(0, rows, dtype=form.dtype if is_score else torch.long)
    if form.takes("decoder_input_values"):
        return form.noise(rows, _TRANSCRIPT, form.audio.size("num_mel_bins", default=80))
    if ids is not None and form.text.get("delay_pattern"):
        return ids.transpose(1, 2).flatten(0, 1).clone()
    if ids is not None and text.codebooks(form):
        return ids.view(rows, text.codebooks(form), -1).transpose(1, 2).clone()
    if ids is not None:  # a transducer's decoder reads a blank before the labels
        return (ids[:, 1:] if form.does("RNNT", "TDT") else ids).clone()
    return form.each_row(text.words(form, _TRANSCRIPT)) if form.does("CTC", "Generation") else None


def _region_labels(form: Form, features: Tensor) -> Arguments:
    """Each region's class, attribute and features, with a confidence; and a question's answer."""
    classes, confidence = form.full(0, *features.shape[:2]), form.noise(*features.shape[:2])
    targets = {"obj": classes, "attr": classes, "feat": features}
    regions = {name: (target, confidence) for name, target in targets.items()}
    return form.taken(obj_labels=regions, ans=form.full(0, form.rows))


def _objects(form: Form, pixels: Tensor) -> Arguments:
    objects = {
        "class_labels": form.full(0, 1),
        "boxes": form.tensor([[0.5, 0.5, 0.25, 0.25]], form.dtype),
    }
    if form.does("Segmentation"):
        objects["masks"] = form.full(1, 1, *pixels.shape[-2:], dtype=form.dtype)
    return objects


def fitted(form: Form, logits: torch.Size | None, tried: Arguments) -> Iterator[Arguments]:
    """Labels for logits of this shape: a class for each vector, or else a value for each logit."""
    if form.takes("labels") and logits is None:
        yield tried | {"labels": form.full(0, form.rows)}
    elif form.takes("labels") and logits is not None:
        yield tried | {"labels": form.full(0, *logits[:-1])}
        yield tried | {"labels": form.full(0, *logits, dtype=form.dtype)}
