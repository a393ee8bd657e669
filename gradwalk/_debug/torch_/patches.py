"""Every patch of torch's Python side. Each is undone when its block ends.

docs/limits.md lists them, together with those of csrc/record/tensor_hooks.cpp. A function whose
first argument is `original` is installed with `wrapped`, and is handed what it replaces.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import _named_member_accessor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwalk._debug.torch_ import frames, regions
from gradwalk._debug.torch_.imports import after_import
from gradwalk._debug.torch_.objects import child
from gradwalk._debug.torch_.wrapping import AfterCalls, Listeners, Shared, wrapped
from gradwalk._walk.compiler import never_compile, uncompiled
from gradwalk._walk.load import C
from gradwalk._walk.parameters import named_parameters

# The patches that are in place while a trace is open.


def _turns_grad_off(block: Any) -> bool:
    """Return whether this is a no_grad, set_grad_enabled(False) or inference_mode block."""
    return not getattr(block, "mode", False) or isinstance(block, torch.inference_mode)


def _enter_block(original: Any, block: Any) -> Any:
    """Enter a grad-mode block, and tell the traces if it turns grad mode off."""
    was_on = block.prev if isinstance(block, torch.set_grad_enabled) else torch.is_grad_enabled()
    result = original(block)
    if _turns_grad_off(block):
        C.note_no_grad_block(+1)
        if was_on and not torch.is_grad_enabled():
            user = sys._getframe(2)  # past the wrapper that calls this
            frames.call_from_decorator(user, functools.partial(C.note_grad_mode_off, False))
    return result


def _exit_block(original: Any, block: Any, *exception: object) -> Any:
    """Leave a grad-mode block, and tell the traces if it was one that turns grad mode off."""
    if _turns_grad_off(block):
        C.note_no_grad_block(-1)
    return original(block, *exception)


def _set_grad_enabled(original: Any, setter: Any, mode: bool) -> None:
    """Tell the traces when set_grad_enabled(False) turns grad mode off, even with no `with`."""
    original(setter, mode)
    if setter.prev and not mode:
        C.note_grad_mode_off(True)


def _note_swap(module: nn.Module, old: object, new: object) -> None:
    """Tell the traces that the tensor `new` has replaced `old` among a module's parameters."""
    if torch.compiler.is_dynamo_compiling():  # a call into the extension would break the graph
        return
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
        C.note_swap(old, new, module)


def _swap_member(
    original: Any, module: nn.Module, name: str, new: Tensor, *rest: Any, **more: Any
) -> Any:
    """Note the parameters that torch swaps into a module, as functional_call does."""
    old = original(module, name, new, *rest, **more)
    if torch.compiler.is_dynamo_compiling():
        _keep_noting_swaps()
    elif name in module._parameters:
        _note_swap(module, old, new)
    return old


_swaps_noted = Shared(lambda: wrapped(_named_member_accessor, "swap_tensor", _swap_member))


def _keep_noting_swaps() -> bool:
    """Leave the patch of `swap_tensor` in place for good.

    Code that was compiled through the patch is guarded on it, and would otherwise be compiled
    again.
    """
    _swaps_noted.__enter__()
    return True


# Make Dynamo run this function and not compile it. torch.compiler.assume_constant_result does
# the same, but would import Dynamo.
vars(_keep_noting_swaps)["_dynamo_marked_constant"] = True


def _register_parameter(module: nn.Module, name: str, new: Tensor | None) -> None:
    """Note a swap when a parameter is registered under a name that already has one."""
    _note_swap(module, module._parameters.get(name), new)


def _register_module(module: nn.Module, name: str, new: nn.Module | None) -> None:
    """Note a swap for each parameter that is lost when a child module is replaced."""
    old = child(module, name)
    if old is None or new is None or old is new:
        return
    fresh = dict(zip(*named_parameters(new), strict=True))
    kept = set(map(id, fresh.values()))
    for inner, parameter in zip(*named_parameters(old), strict=True):
        if id(parameter) not in kept:
            _note_swap(module, parameter, fresh.get(inner))


def _replicate(original: Any, module: nn.Module) -> Any:
    """Tell the traces which module a replica made by nn.DataParallel stands for."""
    replica = original(module)
    C.note_replica(replica, module)
    return replica


@contextlib.contextmanager
def _replicas_noted() -> Iterator[None]:
    """Tell the traces of the replicas that nn.DataParallel makes during the block.

    nn.Module is patched only once `replicate` runs. Changing that class makes Python forget where
    the attributes of every module are, which slows the next forward pass.
    """
    home = sys.modules["torch.nn.parallel.replicate"]
    with contextlib.ExitStack() as stack:
        pending = [wrapped(nn.Module, "_replicate_for_data_parallel", _replicate)]

        def patch_modules() -> None:
            with contextlib.suppress(IndexError):
                stack.enter_context(pending.pop())

        def check(original: Any, *args: Any, **kwargs: Any) -> Any:
            patch_modules()
            return original(*args, **kwargs)

        if hasattr(home, "_replicatable_module"):  # the first thing that `replicate` calls
            stack.enter_context(wrapped(home, "_replicatable_module", check))
        else:
            patch_modules()
        yield


_capturing: set[int] = set()  # the ids of the CUDA graphs that are being captured


def _begin_capture(original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
    """Begin the capture of a CUDA graph, and ban gradwalk's kernels during it.

    Such a kernel would become part of the graph, which would run it at every replay.
    """
    original(graph, *args, **kwargs)
    _capturing.add(id(graph))
    C.ban_kernels(True)


def _end_capture(original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
    """End the capture of a CUDA graph, and lift the ban if no other is being captured."""
    _capturing.discard(id(graph))
    C.ban_kernels(bool(_capturing))
    original(graph, *args, **kwargs)


@contextlib.contextmanager
def _captures_noted() -> Iterator[None]:
    """Keep gradwalk's kernels out of the CUDA graphs that are captured during the block."""
    graphs = torch.cuda.CUDAGraph
    with (
        wrapped(graphs, "capture_begin", _begin_capture),
        wrapped(graphs, "capture_end", _end_capture),
    ):
        yield
    _capturing.clear()
    C.ban_kernels(False)


kept_out_of_captures = Shared(_captures_noted)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Tell the traces of grad mode, swapped parameters, compiled regions and CUDA graphs."""
    registry = nn.modules.module
    never_compile(_register_parameter.__code__, _register_module.__code__, _note_swap.__code__)
    never_compile(frames.call_from_decorator.__code__, frames.is_torchs_decorator.__code__)
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        for block in (torch.no_grad, torch.set_grad_enabled, torch.inference_mode):
            patch(wrapped(block, "__enter__", _enter_block))
            patch(wrapped(block, "__exit__", _exit_block))
        patch(wrapped(torch.set_grad_enabled, "__init__", _set_grad_enabled))
        patch(kept_out_of_captures)
        patch(_swaps_noted)
        patch(_replicas_noted())
        patch(registry.register_module_parameter_registration_hook(_register_parameter))
        patch(registry.register_module_module_registration_hook(_register_module))
        stack.callback(after_import("torch._dynamo", lambda: patch(_regions_intercepted())))
        yield


@contextlib.contextmanager
def _regions_intercepted() -> Iterator[None]:
    """Intercept the calls of compiled regions, whether compiled before or during the block.

    Dynamo's code calls each region through a global variable. Nothing is guarded on that variable,
    so it can be replaced.
    """
    dynamo: Any = sys.modules["torch._dynamo"]
    replaced: list[tuple[dict[str, Any], str]] = []

    def intercept(scope: dict[str, Any], name: str, graph: object = None) -> None:
        if name.startswith("__compiled_fn") and callable(scope.get(name)):
            scope[name] = regions.intercepting(scope[name], graph)
            replaced.append((scope, name))

    def compile_graph(original: Any, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        output.gradwalk_graph = graph
        return original(output, graph, *args, **kwargs)

    def install(original: Any, output: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        result = original(output, name, *args, **kwargs)
        intercept(output.global_scope, name, vars(output).pop("gradwalk_graph", None))
        return result

    with contextlib.ExitStack() as stack:
        # If this torch lacks any of these, its regions stay opaque, and cuts in them undetermined.
        with contextlib.suppress(AttributeError):
            output_graph = dynamo.output_graph.OutputGraph
            stack.enter_context(wrapped(output_graph, "call_user_compiler", compile_graph))
            stack.enter_context(wrapped(output_graph, "install_global_unsafe", install))
            for installed in list(dynamo.utils.CleanupManager.instance.values.values()):
                for variable in installed:
                    intercept(variable.scope, variable.name)
        try:
            yield
        finally:
            for scope, name in replaced:
                if name in scope:
                    scope[name] = regions.intercepted(scope[name])


# The patch that is in place while a trace exists, open or closed, and while a loop is watched.


def _swap_tensors(original: Any, first: Tensor, second: Tensor) -> None:
    """Swap two tensors, with gradwalk's own references to them out of the way."""
    C.swap_unobserved(first, second, lambda: C.swap_unpinned(first, second, original))


swaps_allowed = Shared(lambda: wrapped(torch._C, "_swap_tensor_impl", _swap_tensors))


# The patches that are in place while a loop is watched.


class BackwardCall(NamedTuple):
    """The arguments of one call of the autograd engine."""

    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    fills_grad: bool  # it is backward(), and not autograd.grad()


#: A function to call after a backward pass, with its error or None.
Ending: TypeAlias = Callable[[BaseException | None], None]

#: The type of the events at the end of this section. Use one as `with event(listener):`.
Patch: TypeAlias = Listeners

_ENGINE_ARGUMENTS = (
    "tensors",
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)


def in_backward() -> bool:
    """Return whether this thread is running part of a backward pass."""
    return torch._C._current_graph_task_id() != -1


@uncompiled
def _before_engine(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Ending:
    """Tell the listeners of a call of the engine, and return the function to call after it."""
    given = dict(zip(_ENGINE_ARGUMENTS, args, strict=False)) | (kwargs or {})
    call = BackwardCall(
        given.get("tensors", ()), given.get("inputs", ()), bool(given.get("accumulate_grad"))
    )
    # Do not copy the list: a listener may add another, which should hear of this very pass.
    endings = [ending for listener in around_backward.listeners if (ending := listener(call))]

    def after_engine(error: BaseException | None) -> None:
        for ending in endings:
            ending(error)

    return after_engine


def _hook_engine() -> contextlib.AbstractContextManager[None]:
    """Return the patch behind `around_backward`."""
    never_compile(*(c for c in _before_engine.__wrapped__.__code__.co_consts if inspect.iscode(c)))  # type: ignore[attr-defined]
    return _listening(C.listen_to_engine, _before_engine)


@contextlib.contextmanager
def _listening(listen: Callable[[Any], None], listener: object) -> Iterator[None]:
    """Register a listener with the extension during the block."""
    listen(listener)
    try:
        yield
    finally:
        listen(None)


def _hook_grads() -> contextlib.AbstractContextManager[None]:
    """Return the patch behind `after_empty_grad`."""
    return _listening(C.listen_to_empty_grads, after_empty_grad.tell)


@contextlib.contextmanager
def _hook_functions() -> Iterator[None]:
    """Patch autograd.Function.apply to fire `before_functions`."""
    function = torch.autograd.Function
    original = inspect.getattr_static(function, "apply")

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            before_functions.tell(kind, args, kwargs)
        return original.__get__(None, kind)(*args, **kwargs)

    function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        function.apply = original  # type: ignore[method-assign]


_inside_train = threading.local()


def _train(original: Any, self: nn.Module, mode: bool = True) -> Any:
    """Call nn.Module.train, and fire `after_eval` if the module leaves training mode."""
    # train() calls itself for each child, and only the outermost call is of interest.
    if mode or torch.compiler.is_dynamo_compiling() or hasattr(_inside_train, "call"):
        return original(self, mode)
    was_training, _inside_train.call = vars(self).get("training"), True
    try:
        result = original(self, mode)
    finally:
        del _inside_train.call
    if was_training:
        after_eval.tell(self)
    return result


@contextlib.contextmanager
def _hook_clipping() -> Iterator[None]:
    """Patch gradient clipping to fire `before_clipping`.

    clip_grad_norm_ may have been imported by name, so the patch is on a helper that it calls.
    """

    def clip(is_by_norm: bool) -> Callable[..., Any]:
        def around(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
                limit = args[0] if args else kwargs.get("clip_value")
                before_clipping.tell(parameters, limit, is_by_norm)
            return original(parameters, *args, **kwargs)

        return around

    with (
        wrapped(nn.utils.clip_grad, "_clip_grads_with_norm_", clip(is_by_norm=True)),
        wrapped(nn.utils, "clip_grad_value_", clip(is_by_norm=False)),
    ):
        yield


def _hook_registration() -> contextlib.AbstractContextManager[object]:
    """Return the patch behind `before_registration`."""

    def tell(module: nn.Module, name: str, parameter: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling():
            before_registration.tell(module, name, parameter)

    never_compile(tell.__code__)
    return nn.modules.module.register_module_parameter_registration_hook(tell)


#: Fires before gradients are clipped, with the parameters, the limit, and whether the limit is
#: on their norm and not on each value.
before_clipping = Listeners(_hook_clipping)
#: Fires before a Parameter is registered, with the module, the name and the Parameter.
before_registration = Listeners(_hook_registration)
#: Fires when a module has been cast, moved or given new memory.
after_conversion = AfterCalls(nn.Module, "_apply")
#: Fires when a GradScaler has scaled a loss.
after_scaling = AfterCalls(torch.amp.GradScaler, "scale")
#: Fires with a BackwardCall before each backward pass that is not part of another, on any thread.
#: If the listener returns an Ending, that is called after the pass, with the error if there is one.
around_backward = Listeners(_hook_engine)
#: Fires with a tensor whose .grad was read and found to be None; see csrc/record/tensor_hooks.h.
after_empty_grad = Listeners(_hook_grads)
#: Fires before an autograd.Function's `apply`, with the class, the arguments and the keywords.
before_functions = Listeners(_hook_functions)
#: Fires when an optimizer is given parameters: as it is made, or later.
after_new_group = AfterCalls(Optimizer, "add_param_group")
#: Fires when a module is put into eval mode, other than by its parent.
after_eval = Listeners(lambda: wrapped(nn.Module, "train", _train))
#: Fires when DDP is asked for a block in which it averages no gradients.
after_no_sync = AfterCalls(DistributedDataParallel, "no_sync")


def before_group_ends(notify: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `notify` just before the default process group ends, while its store still exists."""

    def update(original: Any, group: object) -> None:
        if group is None:
            notify()
        original(group)

    if not torch.distributed.is_available():
        return contextlib.nullcontext()
    return wrapped(torch.distributed.distributed_c10d, "_update_default_pg", update)


@contextlib.contextmanager
def around_steps(before: Callable[..., Any] | None, after: Callable[..., None]) -> Iterator[None]:
    """Call `before` and `after` around each step of any optimizer during the block.

    Do not leave the block from inside a step: torch is then iterating over the hooks.
    """
    first = register_optimizer_step_pre_hook(before) if before else contextlib.nullcontext()
    with first, register_optimizer_step_post_hook(after):
        yield


# The patches that are in place while a run is recorded.

#: Fires when a GradScaler has ended a step, whether it was taken or skipped.
after_scaler_update = AfterCalls(torch.amp.GradScaler, "update")


@contextlib.contextmanager
def _hook_total_norm() -> Iterator[None]:
    """Patch clipping by norm to fire `with_total_norm`."""

    def clip(
        original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            with_total_norm.tell(max_norm, total_norm)
        return original(parameters, max_norm, total_norm, *args, **kwargs)

    with (
        wrapped(nn.utils.clip_grad, "_clip_grads_with_norm_", clip),
        wrapped(nn.utils, "clip_grads_with_norm_", clip),
    ):
        yield


#: Fires before gradients are clipped, with the limit and their norm.
with_total_norm = Listeners(_hook_total_norm)


@contextlib.contextmanager
def around_modules(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Call `before` and `after` around each module call outside compiled code.

    `after` is called even if the module raises.
    """
    registry = nn.modules.module

    def before_call(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            before(module, args)

    def after_call(module: nn.Module, args: Any, *rest: Any) -> None:
        if not torch.compiler.is_compiling():
            after(module, args, *(rest if len(rest) == 2 else ({}, None)))

    def has_other_hooks(original: Any) -> bool:
        """Return whether there are global module hooks other than gradwalk's.

        torch.compile warns of global hooks, and the program knows nothing about gradwalk's.
        """
        kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
        hooks = (hook for kind in kinds for hook in getattr(registry, f"_global_{kind}").values())
        return any(getattr(hook, "__module__", "") != __name__ for hook in hooks)

    never_compile(before_call.__code__, after_call.__code__)
    with contextlib.ExitStack() as stack:
        stack.enter_context(registry.register_module_forward_pre_hook(before_call))
        handle = registry.register_module_forward_hook(
            after_call, with_kwargs=True, always_call=True
        )
        stack.enter_context(handle)
        stack.callback(registry._global_forward_hooks_with_kwargs.pop, handle.id, None)
        if hasattr(registry, "_has_any_global_hook"):
            stack.enter_context(wrapped(registry, "_has_any_global_hook", has_other_hooks))
        yield


# The patches that are in place while an audit runs the model.


def _autocast_init(original: Any, block: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    """Treat autocast for the meta device as autocast for the CPU.

    Libraries write `torch.autocast(x.device.type)`, which torch refuses for the meta device.
    """
    original(block, "cpu" if device_type == "meta" else device_type, *args, **kwargs)


autocast_on_meta = Shared(lambda: wrapped(torch.autocast, "__init__", _autocast_init))

_bypassing: list[int] = []  # the ids of the threads that are inside `ddp_bypassed`


def _ddp_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run DDP's forward or, on a thread that bypasses DDP, only the wrapped module."""
    if threading.get_ident() not in _bypassing:
        return original(ddp, *args, **kwargs)
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    # What is compiled now is kept for training, so the compiler must know that DDP is around it.
    with ddp._inside_ddp_forward():
        return ddp.module(*args, **kwargs)


_ddp = Shared(lambda: wrapped(DistributedDataParallel, "forward", _ddp_forward))


@contextlib.contextmanager
def ddp_bypassed() -> Iterator[None]:
    """Make DDP only call its module on this thread, during the block.

    It then neither talks to other ranks nor waits for a backward pass.
    """
    with _ddp:
        _bypassing.append(threading.get_ident())
        try:
            yield
        finally:
            _bypassing.remove(threading.get_ident())
