"""Process groups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class World(NamedTuple):
    """This process's place in the default process group, and the key-value store behind that."""

    rank: int
    size: int
    store: Any


def world() -> World | None:
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        return None
    if distributed.get_backend() == "fake":  # its other ranks do not exist
        return None
    store = distributed.distributed_c10d._get_default_store()
    return World(distributed.get_rank(), distributed.get_world_size(), store)


def check_group(group: object) -> None:
    distributed = torch.distributed
    if group is not None and not (
        distributed.is_available() and isinstance(group, distributed.ProcessGroup)
    ):
        raise TypeError(
            f"process_group is of type {type(group).__name__}. Pass a group that this rank is in, "
            "such as torch.distributed.group.WORLD, or None."
        )


def from_all_ranks(on_this_rank: Callable[[], str], group: Any) -> dict[int, str]:
    """A rank that fails still takes part, so that the others raise and do not hang."""
    distributed, failure, sent = torch.distributed, None, ""
    try:
        sent = on_this_rank()
    except Exception as error:
        failure = error
    received: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(received, (distributed.get_rank(), sent, repr(failure)), group)
    if failure is not None:
        raise failure
    for rank, text, error_text in received:
        if not text:
            raise RuntimeError(f"The audit failed on rank {rank}: {error_text}")
    return {rank: text for rank, text, _ in received}
