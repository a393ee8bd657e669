"""Count a model as its quantization_config stores it, without the packages that would.

A quantized weight keeps its shape and dtype, since models and peft read those. It is frozen, and
marked with its true size.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwalk._debug.report.names import CannotRun
from gradwalk._models.hf import configs


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's layers: the members of its outermost ModuleLists and Sequentials.

    A member that is itself only a list of layers gives its own members.
    """
    if isinstance(model, nn.ModuleList | nn.Sequential):
        layers: list[nn.Module] = []
        for member in model.children():
            if _is_a_stack(member):
                layers += layers_of(member)
            else:
                layers.append(member)
        return layers
    return [layer for child in model.children() for layer in layers_of(child)]


def _is_a_stack(module: nn.Module) -> bool:
    """Return whether the module is a list of layers that are all of one class.

    A Sequential of different modules is one block.
    """
    kinds = {type(child) for child in module.children()}
    return isinstance(module, nn.ModuleList | nn.Sequential) and len(kinds) == 1


Settings = dict[str, Any]


class Scheme(NamedTuple):
    """How a method of quantization stores weights, and which modules it applies to."""

    name: str
    size: Callable[[int, int], int]  # the bytes of a matrix, by its outputs and its inputs
    skipped: list[str]  # patterns for the modules that stay as they are
    #: The start of the names of the classes whose stacked experts it quantizes; None for none.
    experts: str | None = ""
    keeps_input: bool = False  # whether a layer saves its input for backward
    #: Unless this is None, only the layers under this module are quantized. "" means the decoder.
    only_under: str | None = None


def take_scheme(config: Any) -> Scheme | None:
    """Remove the quantization_config from the config, and return its scheme, if it has one."""
    found = [vars(part).pop("quantization_config", None) for _, part in list(configs.parts(config))]
    settings = next(filter(None, found), None)
    if settings is None:
        return None
    if hasattr(settings, "to_dict"):
        settings = settings.to_dict()
    try:
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = settings.get("quant_method")
        if not method:
            method = "bitsandbytes" if is_bitsandbytes else None
        if method not in _METHODS:
            raise ValueError(f"its quant_method is {method!r}, not one of {', '.join(_METHODS)}")
        if unknown := [key for key in _NOT_COUNTED if settings.get(key)]:
            raise ValueError(f"it sets {unknown[0]}")
        scheme = _METHODS[method](settings)
        for pattern in scheme.skipped:
            re.compile(pattern)
        return scheme
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise CannotRun(
            f"--memory cannot count this quantization_config: {error}. Remove it from the config "
            "to count the model unquantized, or leave --memory out."
        ) from error


def _bitsandbytes(settings: Settings) -> Scheme:
    """Return the scheme for bitsandbytes, in 8 or 4 bits."""
    skipped = list(settings.get("llm_int8_skip_modules") or [])
    if settings.get("load_in_8bit"):  # a float32 scale for each row
        name = "bitsandbytes, 8 bits"
        return Scheme(name, lambda rows, n: rows * (n + 4), skipped, None, keeps_input=True)
    if not settings.get("load_in_4bit"):
        raise ValueError("it sets neither load_in_4bit nor load_in_8bit")

    def size(outputs: int, inputs: int) -> int:
        blocks = math.ceil(outputs * inputs / 64)
        is_nested = settings.get("bnb_4bit_use_double_quant")
        scales = blocks + 4 * math.ceil(blocks / 256) if is_nested else 4 * blocks
        return math.ceil(outputs * inputs / 2) + scales

    return Scheme("bitsandbytes, 4 bits", size, skipped, None)


def _in_groups(name: str, index: int, settings: Settings) -> Scheme:
    """Return the scheme for GPTQ or AWQ, which quantize the inputs of a matrix in groups.

    Each group has a float16 scale and a packed zero point. Each input takes `index` more bytes.
    """
    bits = settings.get("bits", settings.get("w_bit"))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    if bits not in (2, 3, 4, 8) or not isinstance(group, int) or not (group > 0 or group == -1):
        raise ValueError(f"it has bits of {bits!r} and a group_size of {group!r}")

    def size(outputs: int, inputs: int) -> int:
        groups = 1 if group == -1 else math.ceil(inputs / group)
        return int(outputs * ((inputs + groups) * bits + 16 * groups) // 8 + index * inputs)

    skipped = list(settings.get("modules_to_not_convert") or [])
    if listed := settings.get("modules_in_block_to_quantize"):
        endings = "|".join(re.escape(name) for names in listed for name in names)
        skipped.append(f"^(?!.*(?:{endings})$).*")
    only_under = (settings.get("block_name_to_quantize") or "") if name == "GPTQ" else None
    experts = None if name == "AWQ" else ""
    return Scheme(f"{name}, {bits} bits", size, skipped, experts, only_under=only_under)


def _fp8(settings: Settings) -> Scheme:
    """Return the scheme for FP8, which has a float32 scale for each block, row or matrix."""
    expert_dtype = settings.get("expert_dtype", "fp8")
    if expert_dtype != "fp8":
        raise ValueError(f"its expert_dtype is {expert_dtype!r}")
    block = settings.get("weight_block_size", (128, 128))
    if block and (len(block) != 2 or min(block) < 1):
        raise ValueError(f"its weight_block_size is {block!r}")

    def size(outputs: int, inputs: int) -> int:
        if settings["quant_method"] == "fbgemm_fp8":
            return outputs * (inputs + 4)
        scales = math.ceil(outputs / block[0]) * math.ceil(inputs / block[1]) if block else 1
        return outputs * inputs + 4 * scales

    skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    experts = "Llama4" if settings["quant_method"] == "fbgemm_fp8" else ""
    return Scheme("FP8", size, list(skipped), experts)


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "bitsandbytes": _bitsandbytes,
    "gptq": functools.partial(_in_groups, "GPTQ", 4),
    "awq": functools.partial(_in_groups, "AWQ", 0),
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
}
#: Settings that change what is stored, in ways that are not followed here.
_NOT_COUNTED = (
    "dynamic",
    "lm_head",
    "modules_to_convert",
    "dequantize",
    "llm_int8_has_fp16_weight",
)


def apply(scheme: Scheme, model: Any) -> str:
    """Freeze and mark the weights that the scheme quantizes, and return a note for the report."""
    count = 0
    for module in _candidates(scheme, model):
        for weight in module.parameters(recurse=False):
            if weight.dim() == 2 and _is_linear(module):
                is_transposed = not isinstance(module, nn.Linear)
                shape = weight.shape[::-1] if is_transposed else weight.shape
                weight.stored_bytes = scheme.size(*shape)  # type: ignore[attr-defined]
                if type(module).forward is nn.Linear.forward or is_transposed:
                    module.forward = functools.partial(
                        _linear, module, is_transposed, scheme.keeps_input
                    )
            elif _has_quantized_experts(scheme, module, weight):
                weight.stored_bytes = len(weight) * scheme.size(*weight.shape[1:])  # type: ignore[attr-defined]
            else:
                continue
            weight.requires_grad_(False)
            count += weight.numel()
    share = count / sum(parameter.numel() for parameter in model.parameters())
    return (
        f"As its quantization_config says, {share:.0%} of the model's values are counted as "
        f"{scheme.name}, and are frozen. To train those, remove it from the config."
    )


def stored_bytes(tensor: Tensor) -> int:
    """Return the size that the tensor was marked with, or else its ordinary size."""
    return getattr(tensor, "stored_bytes", tensor.nbytes)


def _candidates(scheme: Scheme, model: Any) -> Iterator[nn.Module]:
    """Return the modules that neither the scheme nor transformers keeps from being quantized."""
    from transformers.quantizers.base import get_keys_to_not_convert

    skipped = [
        *scheme.skipped,
        *get_keys_to_not_convert(model),
        *(model._keep_in_fp32_modules or ()),
    ]
    pattern = re.compile("|".join(rf"(?:^|\.)(?:{each})(?:\.|$)" for each in skipped))
    allowed = set(model.modules())
    if scheme.only_under is not None:
        top = model.get_submodule(scheme.only_under) if scheme.only_under else model.get_decoder()
        allowed = {module for layer in layers_of(top) for module in layer.modules()}
    return (m for name, m in model.named_modules() if m in allowed and not pattern.search(name))


def _is_linear(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, nn.Linear | Conv1D)


def _has_quantized_experts(scheme: Scheme, module: nn.Module, weight: Tensor) -> bool:
    """Return whether the weight is a stack of experts' matrices that the scheme quantizes."""
    if scheme.experts is None or not type(module).__name__.startswith(scheme.experts):
        return False
    return weight.dim() == 3 and len(weight) == getattr(module, "num_experts", None)


def count_rest_in_float32(model: nn.Module) -> str:
    """Count what peft's prepare_model_for_kbit_training casts, and return a note for the report."""
    for weight in model.parameters():
        if not hasattr(weight, "stored_bytes"):
            weight.stored_bytes = 4 * weight.numel()  # type: ignore[attr-defined]
    return (
        "The weights that are not quantized are counted in float32, to which peft's "
        "prepare_model_for_kbit_training casts them."
    )


class _KeepInput(torch.autograd.Function):
    """An identity that saves its input for backward, as an 8-bit bitsandbytes layer does."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _linear(module: Any, is_transposed: bool, keeps_input: bool, input: Tensor) -> Tensor:
    """Run a linear layer with the memory use of a quantized one.

    Such a layer keeps no unpacked weight for backward. Each pass unpacks it for a moment.
    """
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    if keeps_input:
        input = _KeepInput.apply(input)  # type: ignore[no-untyped-call]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda unpacked: unpacked.shape,  # the weight is frozen, so only it is saved
        lambda shape: torch.empty(shape, dtype=dtype, device="meta"),
    ):
        weight = module.weight.to(dtype, copy=True)
        return nn.functional.linear(input, weight.t() if is_transposed else weight, module.bias)
