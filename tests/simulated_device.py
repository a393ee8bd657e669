"""A device named "sim", whose backward pass runs on a thread of the engine's, as a GPU's does.

Its tensors wrap CPU tensors. Registering it makes it the accelerator of the whole process, so the
tests that use it run in a process of their own: `python -m pytest --simulated-device`.
"""

import collections
import contextlib

import torch
from torch.nn.parallel import comm
from torch.utils import backend_registration as backends
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

NAME = "sim"
IS_SUPPORTED = hasattr(backends, "_setup_privateuseone_for_python_backend")

_libraries = []
_counts = collections.Counter()
#: These only allocate, or only give another view of the same memory.
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "_has_compatible")


@contextlib.contextmanager
def counting():
    """Gives the "kernels" of the block, and its "waits" for the device."""
    _counts.clear()
    counts = collections.Counter()
    yield counts
    counts.update(_counts)


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=f"{NAME}:0", **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run_on_cpu(op, *args, **(kwargs or {}))

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{NAME}({self.held})"


def _run_on_cpu(op, *args, **kwargs):
    target = kwargs.get("device")
    held_args, held_kwargs = tree_map_only(SimTensor, lambda t: t.held, (args, kwargs))
    if target is not None:
        held_kwargs["device"] = torch.device("cpu")
    result = op(*held_args, **held_kwargs)
    _counts["kernels"] += not (op.is_view or op.__name__.startswith(_LAUNCH_NOTHING))
    is_to_host = target is not None and target.type == "cpu"
    is_copy_to_host = op is torch.ops.aten.copy_.default and not isinstance(args[0], SimTensor)
    is_blocking = not (kwargs.get("non_blocking") or (is_copy_to_host and args[-1] is True))
    _counts["waits"] += (is_to_host or is_copy_to_host) and is_blocking
    _counts["waits"] += torch.Tag.data_dependent_output in op.tags
    if is_to_host:
        return result
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        return None if result is None else kwargs.get("out", args[0])
    if op is torch.ops.aten._pack_padded_sequence.default:  # batch sizes stay on the CPU
        return SimTensor(result[0]), result[1]
    wrapped = tree_map_only(torch.Tensor, SimTensor, result)
    return return_and_correct_aliasing(op, args, kwargs, wrapped)


def _gates(gates, bias, count):
    return (gates if bias is None else gates + bias).chunk(count, 1)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    pairs = zip(_gates(from_input, input_bias, 4), _gates(from_state, state_bias, 4))
    admit, forget, candidate, emit = (a + b for a, b in pairs)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.detach()


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    x, h = _gates(from_input, input_bias, 3), _gates(from_state, state_bias, 3)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    return (1 - keep) * (x[2] + reset * h[2]).tanh() + keep * state, state.detach()


class _Backend(backends._DummyBackendModule if IS_SUPPORTED else object):
    Stream, current_stream, stream = (
        staticmethod(getattr(torch.cpu, name)) for name in ("Stream", "current_stream", "stream")
    )

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _broadcast(tensors, devices):
    """As CUDA's: the first device keeps its tensors, and the others get pieces of one buffer."""
    packed = torch.cat([tensor.flatten() for tensor in tensors] or [torch.empty(0)])
    sizes = [tensor.numel() for tensor in tensors]

    def copies():
        pieces = packed.clone().split(sizes) if sizes else ()
        return [piece.view_as(tensor).data for piece, tensor in zip(pieces, tensors)]

    return [list(tensors), *(copies() for _ in devices[1:])]


class _Stream(contextlib.nullcontext):
    def is_capturing(self):
        return False


def _support_data_parallel():
    """torch has these collectives for CUDA only. The rest of nn.DataParallel is the real one."""
    comm.broadcast_coalesced = _broadcast
    comm.reduce_add_coalesced = lambda grads, device: tuple(map(sum, zip(*grads)))
    comm.scatter = lambda tensor, devices, sizes, dim, streams: tuple(
        tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    )
    comm.gather = lambda tensors, dim, device: torch.cat(tensors, dim)
    torch.accelerator.current_stream = lambda device=None: _Stream()
    torch.accelerator.device_index = lambda device: contextlib.nullcontext()


def register():
    backends._setup_privateuseone_for_python_backend(NAME, _Backend())
    anything, aten, autocast = (
        torch.library.Library(space, "IMPL") for space in ("_", "aten", "_")
    )
    anything.fallback(_run_on_cpu, "PrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    _libraries.extend((anything, aten, autocast))
    _support_data_parallel()
