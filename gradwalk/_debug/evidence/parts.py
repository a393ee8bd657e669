"""Work out where this rank's values lie within a whole sharded tensor. See also placement.py."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from gradwalk._debug.evidence import placement
from gradwalk._debug.evidence.subjects import Subject
from gradwalk._walk.load import C

#: Positions along one dimension of the whole tensor. Both kinds can be keys of a cache.
Indices: TypeAlias = range | tuple[int, ...]


class Block(NamedTuple):
    """Values that span some positions of each dimension, as a DTensor's or a plain tensor's do."""

    values: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    indices: tuple[Indices, ...]
    #: For a partial sum, which of the addends this is, and how many there are.
    addend: tuple[int, int] = 0, 1
    is_averaged: bool = False  # the whole is the mean of the addends, and not their sum


class Stretch(NamedTuple):
    """Consecutive elements of the flattened tensor, as FSDP1 and ZeRO hold them."""

    values: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    start: int


Part: TypeAlias = Block | Stretch


def block_of(tensor: Any) -> Block | None:
    """Return this rank's values of a tensor, with their positions in the whole.

    Return None if the values cannot be read harmlessly, or if their positions are unknown.
    """
    values = _readable(tensor)
    if values is None:
        return None
    if not placement.is_dtensor(tensor):
        return Block(values, tuple(values.shape), tuple(map(range, values.shape)))
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    layout = _layout(shape, tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    if layout is None or tuple(map(len, layout[0])) != values.shape:
        return None
    return Block(values, shape, *layout)


def _readable(tensor: Tensor) -> Tensor | None:
    """Return this rank's values as a plain dense tensor, or None if reading is not harmless."""
    is_plain = not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    if is_plain and tensor.layout != torch.strided:
        return tensor.detach().to_dense()
    if is_plain and not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.detach()
    local: Any = getattr(tensor, "_local_tensor", tensor)
    if type(local).__name__ == "AsyncCollectiveTensor":  # it may not have been written yet
        return _readable(local.elem) if local.completed else None
    values = C.local_values(tensor)
    return None if values is None else values.detach()


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: tuple[int, ...],
    placements: Sequence[Any],
    mesh: Sequence[int],
    coordinate: Sequence[int],
) -> tuple[tuple[Indices, ...], tuple[int, int], bool] | None:
    """Return the last three fields of a DTensor's Block, or None for unknown placements."""
    positions = [torch.arange(size, device="cpu") for size in shape]
    addend, addends, reductions = 0, 1, set()
    for each, ranks, rank in zip(placements, mesh, coordinate, strict=True):
        if each.is_partial():
            addend, addends = addend * ranks + rank, addends * ranks
            reductions.add(each.reduce_op)
        elif hasattr(each, "_split_tensor") and hasattr(each, "dim"):
            # torch's own way to split the values also splits their positions.
            along = positions[each.dim].view(*[1] * each.dim, -1)
            shards, _ = each._split_tensor(along, ranks, with_padding=False)
            positions[each.dim] = shards[rank].flatten()
        elif not each.is_replicate():
            return None
    if not (reductions <= {"sum"} or reductions == {"avg"}):
        return None
    indices = tuple(_as_indices(own.tolist()) for own in positions)
    return indices, (addend, addends), "avg" in reductions


def _as_indices(positions: list[int]) -> Indices:
    """Return the positions as a range if they are consecutive, or else as a tuple."""
    consecutive = range(positions[0], positions[-1] + 1) if positions else range(0)
    return consecutive if list(consecutive) == positions else tuple(positions)


class Slot(NamedTuple):
    """Where a parameter is kept: in a tensor of its own, or in a stretch of a flat one."""

    tensor: Tensor
    shape: tuple[int, ...]  # of the whole parameter
    #: For a flat tensor: where the stretch begins in it, where in the parameter, and its length.
    stretch: tuple[int, int, int] | None = None

    def part_of(self, tensor: Tensor) -> Part | None:
        """Return the parameter's part of the slot's tensor, or of that tensor's gradient."""
        block = block_of(tensor)
        if block is None or self.stretch is None:
            return block
        offset, start, length = self.stretch
        if block.values.numel() < offset + length:
            return None
        return Stretch(block.values.flatten()[offset : offset + length], self.shape, start)


def slots_in(model: nn.Module, subjects: Sequence[Subject]) -> list[Slot]:
    """Return where each of these parameters of the model keeps its values on this rank."""
    members = (each for flat in placement.fsdp1_parameters(model).values() for each in flat)
    flattened = {name: member for member in members for name in member.names}
    slots = []
    for subject in subjects:
        held = subject.held
        assert isinstance(held, Tensor)
        member = next((flattened[name] for name in subject.names if name in flattened), None)
        if member is not None and member.in_flat is not None:
            slots.append(_in_fsdp1(held, *member.in_flat))
        elif (share := placement.share_of(held)) is not None:
            slots.append(_in_zero3(held, share, 0))
        else:
            slots.append(Slot(held, tuple(held.shape)))
    return slots


def _in_fsdp1(held: Tensor, flat: Any, index: int) -> Slot:
    """Return the slot of the parameter at `index` in an FSDP1 flat parameter."""
    shape, shard = tuple(flat._shapes[index]), flat._shard_param_infos[index]
    if not shard.in_shard:
        return Slot(held, shape, (0, 0, 0))
    offset = shard.offset_in_shard if held is flat else 0
    return Slot(held, shape, (offset, shard.intra_param_start_idx, shard.numel_in_shard))


def _in_zero3(parameter: Any, storage: Tensor, offset: int) -> Slot:
    """Return the slot of a ZeRO-3 parameter whose share begins at `offset` in `storage`.

    Each rank has an equal share of the parameter, which is padded at its end.
    """
    shape, size = tuple(parameter.ds_shape), parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    return Slot(storage, shape, (offset, start, max(0, min(size, math.prod(shape) - start))))


def slot_of_zero_master(parameter: Any, stepped: Sequence[Tensor]) -> Slot | None:
    """Return where ZeRO keeps a parameter's master, if that is in one of the tensors `stepped`."""
    attributes = C.attributes_of(parameter)
    wrapper = attributes.get("_z3_optimizer")
    if wrapper is not None:
        group, offset, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
        flat = wrapper.fp32_partitioned_groups_flat[group]
        return _in_zero3(parameter, flat, offset) if any(flat is t for t in stepped) else None
    fragment = attributes.get("_hp_mapping")
    if fragment is None:
        return None
    inside, whole = fragment.hp_fragment_address, fragment.lp_fragment_address
    memory = fragment.hp_fragment.untyped_storage()
    flat = next((tensor for tensor in stepped if tensor.untyped_storage() is memory), None)
    if flat is None:
        return None
    return Slot(flat, tuple(parameter.shape), (inside.start, whole.start, whole.numel))


def has_zero_master(parameter: object) -> bool:
    """Return whether ZeRO says where a parameter's master lies, even if only on other ranks."""
    return not {"_z3_optimizer", "_hp_mapping"}.isdisjoint(C.attributes_of(parameter))
