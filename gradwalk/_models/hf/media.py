"""Make up images, videos and sounds in the layouts that models take, likeliest first.

The arguments beside the pixels tell the layouts apart: a model with `image_grid_thw` takes a flat
list of patches, for one. Where they do not, the caller tries each.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from gradwalk._models.hf import text
from gradwalk._models.hf.form import Arguments, Form

_PIXELS = ("pixel_values", "pixel_values_images", "image_pixel_values", "image")
_CHANNELS = ("num_channels", "in_channels", "in_chans", "num_input_channels")
_GRID = 8  # patches along a side, where the model leaves that open


def images(form: Form) -> Iterator[Arguments]:
    """Yield the arguments for a batch of images, in each layout that the model may take."""
    rows, channels, patch = form.rows, _channels(form), _patch(form)
    name = next((name for name in _PIXELS if form.takes(name)), None)
    if form.takes("flattened_patches"):  # Each patch begins with its row and column.
        width = form.vision.size("patch_embed_hidden_size", default=channels * patch**2)
        for count in (_GRID**2, form.vision.size("max_num_patches", default=4096)):
            yield {"flattened_patches": form.full(1, rows, count, 2 + width, dtype=form.dtype)}
    elif form.takes("image_patches"):
        yield {"image_patches": form.noise(rows, _GRID, channels * patch**2)}
    if name is None:
        return
    if form.takes("image_grid_thw"):
        yield from _patch_lists(form, name, "image", frames=1)
    elif form.takes("target_sizes"):
        yield _patch_strip(form, name, "target_sizes")
    elif form.takes("image_position_ids"):
        yield from _placed_patches(form, name, "image_position_ids")
    elif form.takes("spatial_shapes"):
        yield {
            name: form.noise(rows, _GRID**2, channels * patch**2),
            "spatial_shapes": form.each_row([_GRID, _GRID]),
            "pixel_attention_mask": form.full(1, rows, _GRID**2),
        }
    else:
        for size in _sizes(form):
            for layout in _whole_images(form, name, channels, size):
                yield layout | _prompts(form, size)
        if form.takes("input_ids"):  # bare patches, one for each of two placeholders
            yield {name: form.noise(2 * rows, channels * patch**2)}


def videos(form: Form) -> Iterator[Arguments]:
    """Yield the arguments for a batch of videos, in each layout that the model may take."""
    name = "pixel_values_videos"
    if not form.takes(name):
        return
    if form.takes("video_grid_thw"):
        yield from _patch_lists(form, name, "video", frames=1)
    elif form.takes("target_sizes_videos"):
        yield _patch_strip(form, name, "target_sizes_videos")
    elif form.takes("video_position_ids"):
        for layout in _placed_patches(form, name, "video_position_ids"):
            yield layout | form.taken(num_frames_per_video=form.full(1, form.rows))
    else:
        frames = form.vision.size("num_frames", "frames_per_clip", default=2)
        yield {name: form.noise(form.rows, frames, _channels(form), *_sizes(form)[0])}


def _channels(form: Form) -> int:
    return form.vision.size(*_CHANNELS, default=3)


def _patch(form: Form) -> int:
    """Return the side of a patch, in pixels."""
    return form.vision.size("patch_size", "spatial_patch_size", default=16)


def _patch_widths(form: Form) -> list[int]:
    """Return the input width of the first linear patch embedding, in a list that may be empty.

    Configs have many names for what makes up a patch, but the layer that reads one knows.
    """
    return [
        module.in_features
        for name, module in form.model.named_modules()
        if "patch_embed" in name and isinstance(module, torch.nn.Linear)
    ][:1]


def _sizes(form: Form) -> list[tuple[int, int]]:
    """Return the heights and widths of the images to try, with the config's own first.

    Detectors pick hundreds of queries, and so need a large image.
    """
    sizes: list[tuple[Any, Any]] = []
    for size in form.vision.all("image_size", "img_size", "input_size", "resolution")[:2]:
        sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
        if not isinstance(sides, list | tuple):
            sides = [sides]
        if all(isinstance(side, int) and side > 0 for side in sides):
            sizes.append((sides[-2:][0], sides[-1]))
    ratios = form.vision.get("scaled_images_ratios")  # the smallest copy must hold one patch
    pyramid = []
    if ratios:
        side = int(form.config.patch_size / min(ratios))
        pyramid.append((side, side))
    line = [(48, 320)] if form.does("TextRecognition") else []
    return list(dict.fromkeys([*sizes, *line, (224, 224), (512, 512), (768, 768), *pyramid]))


def _whole_images(
    form: Form, name: str, channels: int, size: tuple[int, int]
) -> Iterator[Arguments]:
    """Yield the layouts in which images of this size are given whole or as tiles."""
    rows, image = form.rows, (channels, *size)
    sizes = form.taken(image_sizes=form.each_row(size))
    if form.takes("aspect_ratio_ids"):
        tiles = form.vision.size("max_num_tiles", default=4)
        yield {
            name: form.noise(rows, 1, tiles, *image),
            "aspect_ratio_ids": form.full(1, rows, 1),
            "aspect_ratio_mask": form.full(1, rows, 1, tiles),
        }
    elif sizes and (pinpoints := form.vision.get("image_grid_pinpoints")):
        # The whole image, and then its tiles at one of the resolutions that the config lists.
        tiles = 1 + math.prod(pinpoints[0]) // math.prod(size)
        yield {name: form.noise(rows, tiles, *image), "image_sizes": form.each_row(pinpoints[0])}
    elif form.takes("high_res_pixel_values"):
        side = max(size for size in form.vision.all("image_size") if isinstance(size, int))
        high = form.noise(rows, channels, side, side)
        yield {name: form.noise(rows, *image), "high_res_pixel_values": high}
    else:
        frames = form.vision.size("num_frames", default=0)
        if frames:
            yield {name: form.noise(rows, frames, *image)}
        yield {name: form.noise(rows, *image)}
        if sizes:
            yield {name: form.noise(rows, *image)} | sizes
        # Several images in each sample: a pair to match, tiles, or frames.
        yield {name: form.noise(rows, 2 if form.does("Matching") else 1, *image)} | sizes
        if form.takes("pixel_attention_mask"):
            present = form.full(True, rows, 1, dtype=torch.bool)
            yield {name: form.noise(rows, 1, *image), "pixel_attention_mask": present}


def _prompts(form: Form, size: tuple[int, int]) -> Arguments:
    """Return the prompts, such as points or masks, that the model takes with an image.

    Each has parameters that nothing else uses.
    """
    rows, (height, width) = form.rows, size
    prompts = form.taken(prompt_depth=form.noise(rows, 1, height, width))
    if form.takes("task_inputs"):  # the task in words, and a text for each query that has one
        queries = form.vision.size("num_queries", default=1)
        texts = queries - form.vision.size("text_encoder_n_ctx", default=0)
        length = form.vision.size("max_seq_len", default=1)
        prompts["task_inputs"] = form.full(1, rows, form.vision.size("task_seq_len", default=1))
        if form.vision.get("is_training"):
            prompts["text_inputs"] = form.full(1, rows, texts, length)
    if form.takes("classes_input_ids"):  # one class, and the task, in words
        ones = form.full(1, rows, _GRID)
        for kind in ("classes", "tasks"):
            prompts |= {f"{kind}_input_ids": ones, f"{kind}_attention_mask": ones}
        prompts["classes_structure"] = form.full(1, rows)
    if form.takes("input_points"):
        side = form.vision.size("image_embedding_size", default=height // _patch(form)) * 4
        prompts |= form.taken(
            input_points=form.each_row([[[1.0, 1.0], [2.0, 2.0]]], form.dtype),
            input_labels=form.each_row([[0, 1]]),
            input_boxes=form.each_row([[1.0, 1.0, 8.0, 8.0]], form.dtype),
            input_masks=form.noise(rows, 1, side, side),
        )
    if form.takes("codebook_pixel_values"):
        # A codebook shrinks each side by a factor of 8, which must give the patches' grid.
        side = 8 * height // _patch(form)
        prompts["codebook_pixel_values"] = form.noise(rows, _channels(form), side, side)
    if form.takes("bool_masked_pos") and any(
        "mask_token" in name for name, _ in form.model.named_parameters()
    ):
        frames = form.vision.size("num_frames", default=1)
        depth = frames // form.vision.size("tubelet_size", default=1)
        count = depth * (height // _patch(form)) * (width // _patch(form))
        prompts["bool_masked_pos"] = form.each_row([i % 2 == 0 for i in range(count)])
    return prompts


def _patch_lists(form: Form, name: str, kind: str, frames: int) -> Iterator[Arguments]:
    """Yield the layouts in which all the patches form one flat list, beside their grid's size."""
    channels, patch = _channels(form), _patch(form)
    merge = form.vision.size("spatial_merge_size", "merge_size", default=2)
    depth = form.vision.size("temporal_patch_size", default=1)
    side = math.lcm(_GRID, merge)
    count = form.rows * frames * side**2
    grid = form.taken(
        **{
            f"{kind}_grid_thw": form.each_row([frames, side, side]),
            f"{kind}_merge_sizes": form.full(merge, form.rows),
        }
    )
    widths = [*_patch_widths(form), channels * depth * patch**2, channels * patch**2]
    squares = [
        (count, channels, patch, patch),
        (count, merge * patch, merge * patch, channels),
    ]
    for shape in dict.fromkeys([*((count, width) for width in widths), *squares]):
        yield {name: form.noise(*shape)} | grid


def _patch_strip(form: Form, name: str, sizes: str) -> Arguments:
    """Return the layout in which all the patches lie side by side in one wide image."""
    patch = _patch(form)
    return {
        name: form.noise(1, _channels(form), patch, form.rows * _GRID**2 * patch),
        sizes: form.each_row([_GRID, _GRID], torch.int32),
    }


def _placed_patches(form: Form, name: str, positions: str) -> Iterator[Arguments]:
    """Yield the layouts in which each flattened patch comes with its x and y position."""
    pooling = form.vision.size("pooling_kernel_size", default=1)
    side = 2 * pooling
    places = form.each_row([[x, y] for y in range(side) for x in range(side)])
    for patch in dict.fromkeys([_patch(form), _patch(form) * pooling]):
        yield {name: form.noise(form.rows, side**2, _channels(form) * patch**2), positions: places}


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
    """Yield the arguments for a batch of sounds, in each layout that the model may take."""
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
    """Yield a waveform together with a spectrogram that has one frame for each of its hops."""
    hop = form.audio.size("hop_length", default=320)
    features = form.noise(form.rows, _FRAMES, form.audio.size(*_BINS, default=80))
    yield {"input_values": form.noise(form.rows, 1, _FRAMES * hop), "input_features": features}


def _spectrograms(form: Form, name: str) -> Iterator[Arguments]:
    """Yield spectrograms with each likely number of bins, and each order of the axes."""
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
    """Return the input width of the model's first layer in a list, unless that width is 1.

    Frames may be stacked, so that the first layer reads a multiple of the config's bins.
    """
    first = next(module for module in form.model.modules() if list(module.parameters(False)))
    width = getattr(first, "in_features", None) or getattr(first, "in_channels", 1)
    return [width] if width > 1 else []


def _masked(form: Form, sound: Arguments, length: int) -> Iterator[Arguments]:
    """Yield the sound with a mask that hides nothing, if the model takes one, and then without.

    If the model also takes text, `attention_mask` belongs to the text.
    """
    names = list(_MASKS)
    if not form.takes("input_ids"):
        names.append("attention_mask")
    name = next((name for name in names if form.takes(name)), None)
    if name:
        dtype = torch.bool if name == "input_features_mask" else torch.long
        yield sound | {name: form.full(1, form.rows, length, dtype=dtype)}
    yield sound
