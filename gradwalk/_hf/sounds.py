"""The ways in which models take sound, likeliest first."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gradwalk._hf import text
from gradwalk._hf.form import Arguments, Form

_BINS = (
    "feature_projection_input_dim",
    "num_mel_bins",
    "input_feat_per_channel",
    "input_feat_size",
    "feature_size",
    "input_dim",
    "input_size",
    "n_mels",
    "num_chroma",
)
_MASKS = ("input_features_mask", "feature_attention_mask", "input_values_mask", "padding_mask")
_FRAMES = 400
_SAMPLES = 48_000  # a multiple of the usual strides


def sounds(form: Form) -> Iterator[Arguments]:
    if form.needs("input_features") and form.needs("input_values"):
        yield from _wave_and_spectrogram(form)
    for name in ("input_features", "audio_input_features"):
        if form.takes(name):
            yield from _spectrograms(form, name)
    if form.takes("audio_input_ids"):  # sound that a codec has made tokens of
        codebooks = form.audio.size("num_codebooks", "n_mel_bins", *_BINS, default=1)
        yield {"audio_input_ids": form.full(1, form.rows, 2, codebooks)} | form.taken(
            audio_input_ids_mask=form.full(True, form.rows, 2, dtype=torch.bool)
        )
    if form.takes("input_values"):
        if form.audio.get("num_mel_bins") and (frames := form.audio.get("max_length")):
            yield {"input_values": form.noise(form.rows, frames, form.audio.get("num_mel_bins"))}
        channels = form.audio.size("audio_channels", default=1)
        for shape in ((_SAMPLES,), (channels, _SAMPLES)):
            wave = {"input_values": form.noise(form.rows, *shape)}
            yield from _masked(form, wave, _SAMPLES)


def _wave_and_spectrogram(form: Form) -> Iterator[Arguments]:
    """Both of the same sound, with a frame for each hop."""
    hop = form.audio.size("hop_length", default=320)
    features = form.noise(form.rows, _FRAMES, form.audio.size(*_BINS, default=80))
    yield {"input_values": form.noise(form.rows, 1, _FRAMES * hop), "input_features": features}


def _spectrograms(form: Form, name: str) -> Iterator[Arguments]:
    rows = form.rows
    sizes = [size for size in form.audio.all(*_BINS) if isinstance(size, int)]
    # An encoder with a fixed window takes two frames for each of its positions.
    window = 2 * form.audio.size("max_source_positions", default=_FRAMES // 2)
    for bins in dict.fromkeys([*sizes[:2], *_input_widths(form), 128, 80]):
        if form.takes("is_longer"):
            longer = form.full(True, rows, 1, dtype=torch.bool)
            channels = 4 if form.audio.get("enable_fusion") else 1
            yield {name: form.noise(rows, channels, _FRAMES, bins), "is_longer": longer}
        yield from _masked(form, {name: form.noise(rows, bins, window)}, window)
        yield from _masked(form, {name: form.noise(rows, _FRAMES, bins)}, _FRAMES)
        if step := form.audio.get("audio_length_per_tok"):  # the sound runs beside the text
            yield {name: form.noise(rows, bins, step * text.usual_length(form))}


def _input_widths(form: Form) -> list[int]:
    """Frames may be stacked, so that the first layer reads a multiple of the config's bins."""
    first = next(module for module in form.model.modules() if list(module.parameters(False)))
    width = getattr(first, "in_features", None) or getattr(first, "in_channels", 1)
    return [width] if width > 1 else []


def _masked(form: Form, sound: Arguments, length: int) -> Iterator[Arguments]:
    """With a mask that hides nothing, and without. Beside text, `attention_mask` is the text's."""
    names = (*_MASKS, *(() if form.takes("input_ids") else ("attention_mask",)))
    if name := next((name for name in names if form.takes(name)), None):
        dtype = torch.bool if name == "input_features_mask" else torch.long
        yield sound | {name: form.full(1, form.rows, length, dtype=dtype)}
    yield sound
