"""Which of an optimizer's tensors are copies of which weights. Ask before its first step."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from torch import Tensor

from gradwalk._extension.load import C
from gradwalk._torch.batch import Batch
from gradwalk._weights.weight import Bound, Weight, memory_of


def by_values(masters: Sequence[Tensor], unheld: Bound) -> dict[int, Weight]:
    """By the master's id. Weights with equal values, as norms have at first, are taken in order."""
    tensors = {weight: memory_of(subject) for weight, subject in unheld.items()}
    dtypes = collections.defaultdict(set)
    for tensor in tensors.values():
        dtypes[tensor.shape].add(tensor.dtype)
    batch = Batch()
    of_weights = batch.add(C.Checksums([*tensors.values()]))
    of_masters = [
        (master, dtype, batch.add(C.Checksums([master.detach().to(dtype)])))
        for master in masters
        for dtype in dtypes[master.shape]
    ]
    batch.read()
    alike = collections.defaultdict[object, list[Weight]](list)
    for (weight, tensor), checksum in zip(tensors.items(), of_weights.results, strict=True):
        if checksum is not None:
            alike[tensor.shape, tensor.dtype, checksum].append(weight)
    found, last = {}, -1
    for master, dtype, checksums in of_masters:
        if equal := alike[master.shape, dtype, checksums.results[0]]:
            weight = next((each for each in equal if each.number > last), equal[0])
            equal.remove(weight)
            found[id(master)], last = weight, weight.number
    return found


def by_size(masters: Sequence[Tensor], unheld: Bound) -> list[Weight]:
    """The weights, of all the models or of one, that these flat tensors have exactly room for."""
    room = sum(master.numel() for master in masters if master.dim() == 1)
    by_model = collections.defaultdict(list)
    for weight in unheld:
        by_model[weight.model].append(weight)
    choices = (list(unheld), *by_model.values())
    return next((them for them in choices if sum(unheld[w].values for w in them) == room), [])
