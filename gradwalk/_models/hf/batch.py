"""Made-up inputs for a Hugging Face model, with something in every modality that it takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwalk._models.hf import text
from gradwalk._models.hf.form import Arguments, Form, arguments_of
from gradwalk._models.hf.media import images, sounds, videos

_MEDIA = {"image": images, "video": videos, "audio": sounds}
_MOST_COMBINATIONS = 24
#: This matches switches, caches, masks, and what the model works out from its other inputs.
_NOT_DATA = re.compile(
    "^(output|return|use|vision_feature|interpolate)_|cache|past_|_mask$|_outputs$|inputs_embeds$"
    "|position_ids$|_sizes$"
)


class Medium(NamedTuple):
    """The made-up arguments for one modality: images, videos or audio."""

    kind: str
    arguments: Arguments
    slots: int = 0  # placeholders in each row of the text


class BatchRecipe(NamedTuple):
    """One choice of media and of the style of text, from which a batch can be made."""

    media: tuple[Medium, ...]
    plain: bool  # the text has no mask, nor anything else that is optional
    left_out: tuple[str, ...] = ()  # modalities that the model takes, and this batch lacks

    def arguments(self, form: Form, tokens: int | None) -> Arguments:
        """Make the batch, as keyword arguments for forward. It has no labels yet."""
        slots = {medium.kind: medium.slots for medium in self.media if medium.slots}
        arguments = text.texts(form, tokens, slots, self.plain)
        for medium in self.media:
            arguments |= medium.arguments
        if self.media and "input_ids" in arguments:
            arguments |= _cross_attention(form, arguments["input_ids"])
        return arguments | form.taken(use_cache=False)

    def corrected(self, form: Form, error: Exception) -> BatchRecipe | None:
        """Return the recipe with as many placeholders as the model's error asks for.

        Return None if the error is about something else, or asks for the number that was given.
        """
        match = re.search(r"(\w+) features and .*tokens: \d+, features:? +(\d+)", str(error))
        for i, medium in enumerate(self.media):
            if match and medium.slots and match[1].lower() == medium.kind:
                changed = medium._replace(slots=int(match[2]) // form.rows)
                media = (*self.media[:i], changed, *self.media[i + 1 :])
                return self._replace(media=media) if changed.slots != medium.slots else None
        return None


def candidates(form: Form, plain: bool) -> Iterator[BatchRecipe]:
    """Yield the recipes to try: first those with every modality, and then those with fewer."""
    text.set_missing_tokens(form)
    options: dict[str, list[Medium]] = {}
    for kind in _MEDIA:
        if found := _options(form, kind):
            options[kind] = found
    styles = (plain, not plain) if form.takes("input_ids") else (plain,)
    fewest = 0 if form.takes("input_ids") else 1
    for count in range(len(options), min(fewest, len(options)) - 1, -1):
        for kinds in itertools.combinations(options, count):
            left_out = tuple(kind for kind in options if kind not in kinds)
            combinations = list(itertools.product(*(options[kind] for kind in kinds)))
            for style, media in itertools.product(styles, combinations[:_MOST_COMBINATIONS]):
                yield BatchRecipe(media, style, left_out)


def _options(form: Form, kind: str) -> list[Medium]:
    """Return the inputs to try for one modality, each with its number of placeholders."""
    layouts = list(_MEDIA[kind](form))
    if not layouts or not _has_tower(form, kind):
        return []
    if not form.takes("input_ids") or text.placeholder(form, kind) is None:
        return [Medium(kind, layout) for layout in layouts]
    for layout in layouts:
        if vectors := _vectors(form, kind, layout):
            return [Medium(kind, layout, vectors // form.rows)]
    # Some models look for a run of placeholders. The model's error then says how many it wants.
    return [Medium(kind, layout, 2) for layout in layouts]


def _has_tower(form: Form, kind: str) -> bool:
    """Return whether the model may have an encoder for this modality.

    A family may share one forward among models with a tower and models without.
    """
    name = "audio_config" if kind == "audio" else "vision_config"
    # Only an explicit None rules the encoder out. A config may have no such attribute at all.
    return getattr(form.config, name, True) is not None


def _vectors(form: Form, kind: str, layout: Arguments) -> int | None:
    """Return how many vectors the model's encoder makes of this input, or None if it cannot."""
    name = f"get_{kind}_features"
    for owner in (form.model.base_model, form.model):
        encode = getattr(owner, name, None)
        if encode is None:
            continue
        others = list(arguments_of(encode))[1:]
        value = next(iter(layout.values()))
        try:
            with torch.no_grad():
                result = encode(value, **{key: layout[key] for key in others if key in layout})
            features = getattr(result, "pooler_output", result)
            return sum(part.shape[:-1].numel() for part in tensors_in(features))
        except Exception:  # the layout is wrong; if all are, the forward pass will say why
            return None
    return None


def _cross_attention(form: Form, ids: Tensor) -> Arguments:
    """Return the masks for a model whose text attends to an image with no placeholders for it."""
    if form.takes("cross_attention_mask") and form.takes("aspect_ratio_mask"):
        tiles = form.vision.size("max_num_tiles", default=4)
        return {"cross_attention_mask": form.full(1, *ids.shape, 1, tiles)}
    if form.takes("perceiver_embeddings"):
        return form.taken(image_attention_mask=form.full(1, *ids.shape, 1))
    if form.takes("image_embeds_position_mask"):
        count = form.text.size("latent_query_num", default=0)
        places = [1 <= i <= count for i in range(ids.shape[1])]
        return {"image_embeds_position_mask": form.each_row(places, torch.long)}
    return {}


def counterparts(arguments: Arguments) -> list[Arguments]:
    """Return further batches, for the parameters that stand in for a prompt that is not given."""
    if "input_masks" not in arguments:
        return []
    return [{k: v for k, v in arguments.items() if k not in ("input_masks", "input_boxes")}]


def resized(arguments: Arguments, rows: int, wanted: int) -> Arguments:
    """Turn a batch of `rows` samples into one of `wanted` copies of its first sample."""

    def copies(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim() and len(value) % rows == 0:
            return value[: len(value) // rows].repeat(wanted, *[1] * (value.dim() - 1))
        if isinstance(value, list) and len(value) % rows == 0:
            return value[: len(value) // rows] * wanted
        return value

    made = {id(value): copies(value) for value in arguments.values()}  # labels may be the ids
    return {name: made[id(value)] for name, value in arguments.items()}


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a value, looking inside dicts, lists and tuples."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, Tensor) else []


def not_given(form: Form, arguments: Arguments) -> list[str]:
    """Return the names of forward's arguments that were left out and may carry data."""
    unset = [name for name, p in form.arguments.items() if p.default is None]
    return [name for name in unset if name not in arguments and not _NOT_DATA.search(name)]


def described(arguments: Arguments) -> str:
    """List the arguments that hold tensors, with their shapes, for the report."""
    return ", ".join(
        f"{name} {list(value.shape)}" if isinstance(value, Tensor) else name
        for name, value in arguments.items()
        if tensors_in(value)
    )
