"""The C++ extension. Its lists of outputs and inputs are flat; `names` only serve its errors."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from gradwalk._arguments import Endpoint

def reach(
    outputs: list[Endpoint], inputs: list[Endpoint], names: list[Any] | None, /
) -> tuple[list[bool], Literal["checkpoint", "accumulator", "nothing"] | None]:
    """The answers and, if an input that requires grad was missed, what may hide it."""

def zeros_for(output: list[Endpoint], /) -> Tensor:
    """Zeros shaped as the gradient of the one output in the list."""

class NodeInfo:
    name: str
    sequence_nr: int
    thread_id: int
    has_derivative: bool

class Facts:
    """What the graph alone proves about one input."""

    wants_gradient: bool
    fed: bool  # .backward() hands it a tensor
    live: bool  # ... by a path on which no op always gives zeros
    open: bool  # ... by a path with no reentrant checkpoint
    stale: bool  # ... through an accumulator that the leaf has let go of
    used_elsewhere: bool  # it is a leaf of some other live graph
    maker: NodeInfo | None  # its grad_fn
    dropper: NodeInfo | None  # passed nothing on
    zeroer: NodeInfo | None  # passed zeros on
    opaque: NodeInfo | None  # a custom Function or compiled region, if every path has one
    raiser: NodeInfo | None  # would make the engine raise
    source: Tensor | tuple[list[int], str] | None  # used in its place: a leaf, or (shape, op)

class Graph:
    """A copy of the structure behind the outputs. Keeps their graph alive."""

    def __init__(self, outputs: list[Endpoint], /) -> None: ...
    def size(self) -> tuple[int, int, int]:
        """Nodes, edges and depth."""
    def ops(self) -> dict[str, int]: ...
    def has_checkpoint(self) -> bool: ...
    def leaves(self) -> list[Tensor]: ...
    def path(self, input: list[Endpoint], /) -> list[tuple[str, int]]: ...
    def facts(self, inputs: list[Endpoint], names: list[Any] | None, /) -> list[Facts]: ...
    def trained_by(
        self, term_of_output: Sequence[int], terms: int, inputs: list[Endpoint], /
    ) -> list[list[int]]:
        """For each term, the inputs to which it can send a gradient other than zeros."""

class Rehearsal:
    """Until `finish`, backward passes over the graph leave retained gradients alone."""

    def __init__(self, graph: Graph, watch: bool, /) -> None: ...
    def finish(self) -> None: ...
    def blame(self, inputs: list[Endpoint], /) -> list[tuple[NodeInfo | None, bool]]:
        """After a watched pass: where each input's gradient ended, and whether only for now."""
