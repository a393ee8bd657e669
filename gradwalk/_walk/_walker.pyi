"""The walker's binary. Its lists of outputs and inputs are flat; `names` only serve its errors."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from gradwalk._walk.arguments import Endpoint

_T = TypeVar("_T")

def reach(
    outputs: list[Endpoint], inputs: list[Endpoint], names: list[Any] | None, /
) -> tuple[list[bool], Literal["", "checkpoint", "stale accumulator"] | None]:
    """The answers and, if an input that requires grad was missed, what may hide it."""

def reach_each(
    roots: list[Endpoint],
    output_of_root: list[int],
    outputs: int,
    inputs: list[Endpoint],
    names: list[Any] | None,
    /,
) -> tuple[list[list[int]], tuple[str, list[bool]] | None]:
    """For each output, the inputs whose answer is not that for the output before, which for the
    first is False. If an input that requires grad was missed, also what may hide it, and
    whether each input is reached from all outputs.
    """

def are_tensors(objects: list[Any], /) -> bool: ...
def parameters_of(module: nn.Module, /) -> tuple[list[str], list[Tensor], list[type[nn.Module]]]:
    """The names and the parameters in the modules' own tables, and the classes of the modules."""

def zeros_for(output: list[Endpoint], /) -> Tensor:
    """Zeros shaped as the gradient of the one output in the list."""

class Graph:
    """A copy of the structure behind the outputs. Keeps their graph alive."""

    def __init__(self, outputs: list[Endpoint], /) -> None: ...
    def size(self) -> tuple[int, int, int]:
        """Nodes, edges and depth."""
    def ops(self) -> dict[str, int]: ...
    def has_checkpoint(self) -> bool: ...
    def custom_functions(self) -> list[Any]:
        """The `ctx` of each custom Function."""
    def ddp_sinks(self) -> list[Any]: ...
    def leaves(self) -> list[Tensor]: ...
    def path(self, input: list[Endpoint], /) -> list[tuple[str, int]]: ...
    def sparing_retained(self, run: Callable[[], _T], /) -> _T:
        """While `run` runs, a backward pass leaves the gradients of retain_grad() as they are."""
