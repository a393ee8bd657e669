"""Make up token ids, the arguments that go with them, and the labels that give a loss."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradwalk._debug.report.names import CannotRun
from gradwalk._models.hf import configs
from gradwalk._models.hf.form import Arguments, Form

_TOKENS = 32
_KINDS = {"image": 1, "video": 2, "audio": 3}  # as `mm_token_type_ids` numbers them
_REGIONS = 4  # of an image, for models that take a detector's features


def placeholder(form: Form, kind: str) -> int | None:
    """Return the id that stands in the text for one vector of an image, a video or a sound."""
    names = (f"{kind}_token_id", f"{kind}_token_index", f"{kind}_patch_id")
    return next((token for token in form.text.all(*names) if isinstance(token, int)), None)


def set_missing_tokens(form: Form) -> None:
    """Set the special token ids that the config leaves out.

    A training script would take them from its tokenizer.
    """
    for _, config in configs.parts(form.config):
        for name in ("pad_token_id", "decoder_start_token_id"):
            if getattr(config, name, None) is None:
                setattr(config, name, 0)
        for kind, number in _KINDS.items():
            if getattr(config, f"{kind}_token_id", 0) is None and placeholder(form, kind) is None:
                setattr(config, f"{kind}_token_id", 2 + number)


def words(form: Form, length: int) -> list[int]:
    """Return `length` token ids, of which none is a special token."""
    special = {
        value
        for _, config in configs.parts(form.config)
        for name, value in vars(config).items()
        if "token" in name and isinstance(value, int)
    }
    sizes = [size for size in form.text.all("vocab_size") if isinstance(size, int) and size > 0]
    ordinary = [token for token in range(min([*sizes, 256])) if token not in special] or [0]
    # Count down from the highest ordinary id, and start again if they run out.
    return [ordinary[-1 - i % len(ordinary)] for i in range(length)]


def codebooks(form: Form) -> int:
    """Return how many rows of ids make one sample, if each codebook has a head, or else 0."""
    heads = (getattr(module, "lm_heads", ()) for module in (form.model, *form.model.children()))
    return max(map(len, heads)) if form.text.get("num_codebooks") else 0


def usual_length(form: Form) -> int:
    """Return the number of tokens in a sample when --tokens is not given."""
    if grid := form.text.get("axial_pos_shape"):  # in training, the text must fill it
        return int(math.prod(grid))
    positions = form.text.size("max_position_embeddings", default=0)
    length = max(_TOKENS, form.experts)
    return min(length, positions // 2) if positions > 1 else length  # Some skip a few positions.


def texts(form: Form, tokens: int | None, slots: Mapping[str, int], plain: bool) -> Arguments:
    """Return the token ids for forward, and the arguments that go with them.

    `slots` counts each row's placeholders by modality. `plain` leaves out all that is optional.
    """
    arguments: Arguments = {}
    length = tokens or usual_length(form)
    if form.takes("decoder_input_ids"):
        arguments["decoder_input_ids"] = form.each_row(words(form, length))
        if delays := form.text.get("delay_pattern"):  # an id for each channel, at each step
            arguments["decoder_input_ids"] = form.full(1, form.rows, length, len(delays))
        elif codebooks(form):
            arguments["decoder_input_ids"] = arguments["decoder_input_ids"].repeat(
                codebooks(form), 1
            )
    if not form.takes("input_ids"):
        return arguments
    row, kinds = _row(form, tokens, slots)
    choices = form.does("MultipleChoice")
    ids = form.each_row([row, row] if choices else row)
    if codebooks(form) and not arguments:
        return {"input_ids": ids.repeat(codebooks(form), 1)}
    arguments = {"input_ids": ids} | arguments | _required(form, ids)
    marks = form.each_row([kinds, kinds] if choices else kinds)
    if slots:
        arguments |= form.taken(mm_token_type_ids=marks, moe_mm_token_type_ids=marks)
    if not plain:
        arguments |= _optional(form, ids)
        if slots:
            arguments |= form.taken(token_type_ids=(marks == _KINDS["image"]).long())
    return arguments


def _row(form: Form, tokens: int | None, slots: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """Return one row of ids, and the number of the modality that each stands for."""
    row, kinds = list[int](), list[int]()
    for kind, count in slots.items():
        word = words(form, 1)[0]
        start = form.text.get(f"{kind}_start_token_id", "vision_start_token_id", default=word)
        end = form.text.get(f"{kind}_end_token_id", "vision_end_token_id", default=word)
        if kind == "audio":
            start = end = word
        row += [start, *[placeholder(form, kind) or 0] * count, end]
        kinds += [0, *[_KINDS[kind]] * count, 0]
    if tokens and row and len(row) + 2 > tokens:
        raise CannotRun(
            f"--tokens {tokens} leaves no room for text beside the {' and '.join(slots)}. Pass "
            f"{len(row) + 2} or more."
        )
    text_length = tokens - len(row) if tokens else usual_length(form)
    row += words(form, text_length)
    end = form.text.get("eos_token_id")
    if form.does("SequenceClassification") and form.takes("decoder_input_ids") and end is not None:
        row[-1] = end[0] if isinstance(end, list) else end  # the head reads the state there
    return row, kinds + [0] * (len(row) - len(kinds))


def _required(form: Form, ids: Tensor) -> Arguments:
    """Return the inputs for modalities besides pixels and sound, such as layout and entities."""
    lead, arguments = ids.shape[:-1], Arguments()
    if form.takes("bbox"):
        corners = form.text.get("dim_bbox")  # where given, the corners are fractions of the page
        if corners:
            arguments["bbox"] = form.noise(*ids.shape, corners)
        else:
            arguments["bbox"] = form.full(1, *ids.shape, 4)
    if form.takes("visual_feats"):
        arguments["visual_feats"] = form.noise(*lead, _REGIONS, form.text.get("visual_feat_dim"))
        arguments["visual_pos"] = form.noise(*lead, _REGIONS, form.text.get("visual_pos_dim"))
    if form.takes("visual_embeds") and (width := form.text.get("visual_embedding_dim")):
        arguments["visual_embeds"] = form.noise(*lead, _REGIONS, width)
        arguments |= form.taken(visual_attention_mask=form.full(1, *lead, _REGIONS))
    if form.takes("speaker_embeddings") and (width := form.text.get("speaker_embedding_dim")):
        arguments["speaker_embeddings"] = form.noise(*lead, width)
    if form.takes("entity_ids"):
        arguments["entity_ids"] = form.full(1, *lead, 2)
        arguments["entity_position_ids"] = form.full(1, *lead, 2, 2)
        arguments["entity_attention_mask"] = form.full(1, *lead, 2)
    short = form.each_row(words(form, usual_length(form)))
    return arguments | form.taken(
        qformer_input_ids=short,
        input_ids_masked=ids,
        question_positions=form.full(1, form.rows, 1) if form.does("PreTraining") else None,
        protein_input_ids=short,
        protein_attention_mask=torch.ones_like(short),
        lang_ids=form.full(0, form.rows),
    )


def _optional(form: Form, ids: Tensor) -> Arguments:
    """Return the optional inputs that a tokenizer would add.

    Several of them have parameters that nothing else uses.
    """
    zeros, ones = torch.zeros_like(ids), torch.ones_like(ids)
    first = zeros.clone()
    first[..., 0] = 1
    types = form.text.get("type_vocab_sizes")
    if form.takes("target_mapping") and form.does("LMHead"):  # every position is predicted
        mapping = {"target_mapping": form.noise(*ids.shape, ids.shape[-1])}
    else:
        mapping = {}
    return mapping | form.taken(
        attention_mask=ones,
        token_type_ids=form.full(0, *ids.shape, len(types)) if types else zeros,
        global_attention_mask=first,
        input_shape_ids=ones,
        input_pronunciation_ids=ones,
        langs=zeros,
    )


_ONE_FOR_EACH_SAMPLE = ("Classification", "MultipleChoice", "NextSentence", "XVector")
_SENTENCE_LABELS = ("next_sentence_label", "sentence_order_label", "matched_label")
_TRANSCRIPT = 4  # tokens; CTC needs fewer of them than it has frames


def likeliest(form: Form, inputs: Arguments) -> Arguments:
    """Return the targets for the task that the class is named after, if it takes any."""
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
    """Return `labels` in the shape that the model's task needs, or None if that is unknown."""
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
    if ids is not None and codebooks(form):
        return ids.view(rows, codebooks(form), -1).transpose(1, 2).clone()
    if ids is not None:  # a transducer's decoder reads a blank before the labels
        return (ids[:, 1:] if form.does("RNNT", "TDT") else ids).clone()
    if form.does("CTC", "Generation"):
        return form.each_row(words(form, _TRANSCRIPT))
    return None


def _region_labels(form: Form, features: Tensor) -> Arguments:
    """Return the targets for a model that takes a detector's regions.

    They are each region's class, attribute and features, with a confidence, and a question's
    answer.
    """
    classes, confidence = form.full(0, *features.shape[:2]), form.noise(*features.shape[:2])
    targets = {"obj": classes, "attr": classes, "feat": features}
    regions = {name: (target, confidence) for name, target in targets.items()}
    return form.taken(obj_labels=regions, ans=form.full(0, form.rows))


def _objects(form: Form, pixels: Tensor) -> Arguments:
    """Return the labels for an image with one object: its class, its box and perhaps its mask."""
    objects = {
        "class_labels": form.full(0, 1),
        "boxes": form.tensor([[0.5, 0.5, 0.25, 0.25]], form.dtype),
    }
    if form.does("Segmentation"):
        objects["masks"] = form.full(1, 1, *pixels.shape[-2:], dtype=form.dtype)
    return objects


def fitted(form: Form, logits: torch.Size | None, tried: Arguments) -> Iterator[Arguments]:
    """Yield the targets in `tried` with other labels, which fit logits of this shape.

    The first have a class for each vector, and the second a value for each logit. Without logits,
    there is one class for each sample.
    """
    if form.takes("labels") and logits is None:
        yield tried | {"labels": form.full(0, form.rows)}
    elif form.takes("labels") and logits is not None:
        yield tried | {"labels": form.full(0, *logits[:-1])}
        yield tried | {"labels": form.full(0, *logits, dtype=form.dtype)}
