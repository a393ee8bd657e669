"""Modules and tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor


def named_parameters(module: nn.Module) -> tuple[list[str], list[Tensor]]:
    """What `named_parameters(remove_duplicate=False)` gives, without its nested generators."""
    kind = type(module)
    if kind.named_parameters is not nn.Module.named_parameters:
        try:
            pairs = list(module.named_parameters(remove_duplicate=False))
        except TypeError:  # an override from before that argument
            pairs = list(module.named_parameters())
        return [name for name, _ in pairs], [parameter for _, parameter in pairs]

    names: list[str] = []
    parameters: list[Tensor] = []
    ancestors: set[int] = set()

    def visit(owner: nn.Module, prefix: str) -> None:
        for name, parameter in owner._parameters.items():
            if parameter is not None:
                names.append(prefix + name)
                parameters.append(parameter)
        if owner._modules:
            ancestors.add(id(owner))  # a module may keep its parent as an attribute
            for name, child in owner._modules.items():
                if child is not None and id(child) not in ancestors:
                    visit(child, f"{prefix}{name}.")
            ancestors.remove(id(owner))

    visit(module, "")
    return names, parameters


def lacks_values(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def registered(module: nn.Module) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """The module's own parameters and children."""
    for name, member in (*module._parameters.items(), *module._modules.items()):
        if member is not None:
            yield name, member


def unregistered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a module keeps as plain attributes, alone or in lists, dicts and layers."""
    skipped = vars(nn.Module()).keys() - {"_buffers"}
    queue = [(name, value) for name, value in vars(module).items() if name not in skipped]
    seen = {id(module)}
    for name, value in queue:
        if isinstance(value, Tensor):
            yield name.removeprefix("_buffers."), value
        elif id(value) not in seen and len(queue) < 100_000:
            seen.add(id(value))
            if isinstance(value, nn.Module):
                queue += [(f"{name}.{key}", member) for key, member in registered(value)]
            elif isinstance(value, dict):
                queue += [(f"{name}.{key}", member) for key, member in value.items()]
            elif isinstance(value, list | tuple):
                queue += [(f"{name}.{key}", member) for key, member in enumerate(value)]


def own_name(model: nn.Module, name: str) -> str:
    """A parameter's name without the parts that DDP, FSDP, compile and checkpoint wrappers add."""
    parts = []
    owner: object = model
    for part in name.split("."):
        is_parallel = isinstance(owner, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if part not in _WRAPPER_PARTS and not (is_parallel and part == "module"):
            parts.append(part)
        children = getattr(owner, "_modules", {})
        owner = children.get(part)
    return ".".join(parts)


_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to buffers, whether in place or by assignment."""
    tables = [(module._buffers, dict(module._buffers.items())) for module in model.modules()]
    saved = [
        (buffer, buffer.detach().clone())
        for buffer in model.buffers()
        if not nn.parameter.is_lazy(buffer) and not lacks_values(buffer)
    ]
    try:
        yield
    finally:
        for table, before in tables:
            for name, buffer in before.items():
                table[name] = buffer
        for buffer, copy in saved:
            # Through .data, which leaves the version alone: an earlier graph may have saved it.
            with torch.inference_mode(buffer.is_inference()):
                if buffer.shape != copy.shape:
                    buffer.data = copy
                elif buffer.layout == torch.strided and 0 not in buffer.stride():
                    buffer.data.copy_(copy)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled functions and modules as they were written."""
    if "torch._dynamo" not in sys.modules:
        yield
    else:
        with torch.compiler.set_stance("force_eager"):
            yield
