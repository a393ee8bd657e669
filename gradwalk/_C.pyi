"""The tracer's binary. Its lists of outputs and inputs are flat; `names` only serve its errors.

Compare the members of its enums with `==`: they are not singletons.
"""

import enum
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch import Tensor, nn

from gradwalk._walk.arguments import Endpoint

_T = TypeVar("_T")

# csrc/graph: the autograd graph.

class Rearrangement(enum.Enum):
    """See csrc/core/rearranging.h."""

    NONE = ...
    PART = ...
    JOIN = ...
    WHOLE = ...

class FunctionRole(enum.Enum):
    """See csrc/core/function_role.h."""

    CUSTOM = ...
    REENTRANT = ...
    COMPILED = ...
    DDP_SINK = ...
    BACKWARD_HOOK = ...
    FSDP_HOOK = ...
    REPLICATE = ...
    TRANSFER = ...

def rearrangement_of(op: str, /) -> Rearrangement: ...

class NodeInfo:
    name: str  # as type(grad_fn).__name__, such as "SignBackward0"
    sequence_nr: int  # these two tell it from every other node
    thread_id: int
    has_derivative: bool
    routes_by_element: bool  # each output's gradient goes to its own argument alone
    rearrangement: Rearrangement
    role: FunctionRole | None  # only for a torch.autograd.Function

class UsedSource:
    """The tensor that the outputs use in an input's place."""

    leaf: Tensor | None
    shape: list[int]  # these two only if it is no leaf
    node: str

class GraphFacts:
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
    withholder: NodeInfo | None  # was seen to hand on None or zeros, on some of the paths
    source: UsedSource | None

class GraphQuery:
    """A copy of the structure behind the outputs. Keeps their graph alive."""

    def __init__(self, outputs: list[Endpoint], /) -> None: ...
    def size(self) -> tuple[int, int, int]:
        """Nodes, edges and depth."""
    def has_checkpoint(self) -> bool: ...
    def leaves(self) -> list[Tensor]: ...
    def nodes_on_path(self, input: list[Endpoint], /) -> list[NodeInfo]: ...
    def facts(self, inputs: list[Endpoint], names: list[Any] | None, /) -> list[GraphFacts]: ...
    def newest_users(self, inputs: list[Endpoint], /) -> list[NodeInfo | None]:
        """For each input, the last node to be made of those that have an edge to it."""
    def trained_by(
        self, term_of_output: Sequence[int], terms: int, inputs: list[Endpoint], /
    ) -> list[list[bool]]:
        """For each term, whether it can send each input a gradient other than zeros."""
    def ops(self) -> dict[str, int]: ...
    def behind(self, kinds: list[set[str]], inputs: list[Endpoint], /) -> list[list[bool]]:
        """For each set of names, whether a gradient goes through such a node to each input."""
    def users_of(self, results: list[tuple[int, int]], /) -> list[list[NodeInfo]]:
        """The nodes with an edge to each tensor, given as its node's sequence_nr and output_nr."""
    def dtypes(self) -> set[str]:
        """Those of its gradients, by ATen's names, such as "Half"."""

# csrc/values: the numbers in tensors. Results that are on a device come with a Batch's `read`.

class ValueChecks:
    """See csrc/values/value_checks.h. What a tensor holds is given as the bits of finite.Holds."""

    def __init__(self, tensors: list[Any], /) -> None:
        """Checks each, under its position. What is no tensor is left out."""
    def unread(self) -> list[Tensor]: ...
    def resolve(self, elements: list[int], /) -> None: ...
    def found(self) -> int: ...
    def has_large(self) -> bool:
        """Whether a device held a finite value so large that an overflow may be near."""
    def non_finite(self) -> dict[int, int]: ...
    def is_nonzero(self, key: int, /) -> bool | None:
        """None for a tensor that is empty, or could not be read."""

class Checksums:
    results: list[int | None]  # by position; None for what could not be read
    def __init__(self, tensors: list[Any], /) -> None: ...
    def unread(self) -> list[Tensor]: ...
    def resolve(self, elements: list[int], /) -> None: ...

CHECKSUM_OF_NOTHING: int

def local_values(tensor: object, /) -> Tensor | None:
    """The plain tensor of floats that this process holds of it, or None. It runs no op."""

def ban_kernels(is_banned: bool, /) -> None: ...
def may_run_ops() -> bool:
    """False in a CUDA graph's capture, and where a mode or a tracer would see them."""

# csrc/probe: a backward pass, edge by edge.

class Ending:
    node: NodeInfo | None  # where the gradient was last seen
    awaits_factor: bool  # all that stands in its way is a factor that is zero now, but learns
    is_own: bool  # only views and casts lie between that node and the input

class GradientOrigin:
    node: NodeInfo  # got finite gradients, and handed on one that is not
    argument: int  # the one of its op that this gradient is for
    consumer: NodeInfo | None  # of the op that used its result
    made: int
    by_hook: bool  # or a hook on its result did, before the node ran
    is_half: bool  # that gradient is float16
    saved_non_finite: bool  # the node still has its tensors, and one on the CPU is not finite
    inputs: list[int]
    #: If a node that was spared made it, those that may have. `node` is then where it was seen.
    suspects: list[NodeInfo] | None

class EdgeProbe:
    """See csrc/probe/edge_probe.h. Read its `checks` before asking what it has seen."""

    def __init__(self, graph: GraphQuery, may_spare: bool, /) -> None: ...
    @staticmethod
    def for_own_pass(graph: GraphQuery, suspects: list[int], /) -> EdgeProbe:
        """For suspects, see csrc/probe/cancellation.h."""
    def has_inner_hooks(self) -> bool: ...
    def finish(self, may_read_grads: bool = False) -> None: ...
    def is_sparing(self) -> bool: ...
    def checks(self) -> ValueChecks: ...
    def has_seen_pass(self) -> bool: ...
    def correct(self, graph: GraphQuery, /) -> None:
        """From now on, the graph's `facts` say what its opaque nodes delivered."""
    def origins(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[GradientOrigin]: ...
    def endings(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[Ending]: ...
    def cancelled(self) -> list[int]: ...
    def cancellers(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[NodeInfo | None]: ...

def has_all_grads(graph: GraphQuery, /) -> bool:
    """Whether each of its leaves has a .grad."""

def saved_factors(graph: GraphQuery, node: NodeInfo, /) -> list[Tensor]:
    """Those of a product; none for any other node."""

def listen_to_engine(listener: Callable[..., Any] | None, /) -> None:
    """See csrc/probe/engine_hook.h."""

def is_another_pass_running() -> bool: ...

class GradientSink:
    """Until `finish`, autograd.grad gives zeros for these leaves, and `look` gets the gradients."""

    def __init__(self, inputs: list[Endpoint], look: Callable[[int, Tensor], None], /) -> None: ...
    def finish(self) -> None: ...

# csrc/observe: what is observed at every step, with no trace.

class Level:
    """The size of a positive quantity."""

    last: float
    usual: float
    risen_step: int  # since which it has been over ten times its usual size, or 0

class Timeline:
    """What has been observed of one tensor; see csrc/observe/timeline.h."""

    first_step: int  # that was under way when a pass first reached it
    first_pass: int  # that reached it; 0 if none has
    last_pass: int
    steps: int  # the number of its last step
    ticks: int  # how many steps its streaks have counted or, if it has had none, how many passes
    norm: float  # of its gradient; negative if that could not be read
    window: float  # a digest of its values before its last step
    own: Level  # of that norm
    total: Level  # these two are its optimizer's, if it is the first tensor which that holds
    loss: Level
    def is_gone(self) -> bool: ...
    def streaks(self) -> dict[int, tuple[int, int, int, int]]:
        """By log.Condition, the fields of a log.Streak."""
    def windows(self) -> list[tuple[int, float]]:
        """A digest of its values at each of the last steps, from the first call of this on."""

class Where(enum.Enum):
    IN_LOSS = ...
    IN_GRADIENTS = ...
    IN_WEIGHTS = ...

class NonFiniteEvent:
    where: Where
    step: int
    timelines: list[Timeline]

class History:
    """See csrc/observe/history.h."""

    counts_passes: bool
    keeps_rows: bool
    rows: list[tuple[int, dict[str, float]]]  # its reader empties it
    def set_module(self, number: int, key: str, weights: list[Timeline], /) -> None: ...
    def end_step(self) -> None: ...
    def points(self) -> tuple[list[int], list[float], list[float], dict[int, list[float]]]:
        """The steps, the loss, the whole gradient's norm, and each module's by its number."""

NEW_GRAPH: int

class Observer:
    """See csrc/observe/observer.h."""

    history: History
    is_scaled: bool  # a product at the root of a graph is a loss scale
    has_bad_loss: bool  # the pass that is about to run has NaN or Inf on the CPU
    signature: int  # of the kinds of node in the last graph
    first_step_of_graph: int  # at which that signature was first seen
    def __init__(self, owners: Mapping[CodeType | str, Owner], /) -> None: ...
    def close(self) -> None: ...
    def before_pass(
        self, outputs: Sequence[Any], inputs: Sequence[Any], fills_grad: bool, adopts: bool, /
    ) -> bool: ...
    def after_pass(self, has_succeeded: bool, /) -> None: ...
    def step(self, groups: list[dict[str, Any]], adopts: bool, /) -> tuple[int, int] | None:
        """Returns the step's number, and the pass that the step before it followed."""
    def after_step(self) -> None: ...
    def catch_up(self, wait: bool, /) -> bool: ...
    def explain_pass(self) -> None: ...
    def explain_step(self) -> None: ...
    def forget_other_graphs(self) -> None: ...
    def passes(self) -> int: ...
    def has_news(self) -> bool: ...
    def changes(self) -> list[tuple[int, bool]]:
        """Those that the last hook has found, each with whether it is urgent."""
    def take_non_finite(self) -> list[NonFiniteEvent]: ...
    def timeline_of(self, tensor: Tensor, /) -> Timeline: ...
    def frames_of_freezing(self, timeline: Timeline, /) -> list[Frame]:
        """The user's frame that last turned its requires_grad off, and then a library's."""

def tensors_of(timelines: list[Timeline], /) -> list[Tensor]:
    """Those that still exist."""

def swap_unobserved(t1: Tensor, t2: Tensor, swap: Callable[[], None], /) -> None: ...

class NanSuspects:
    """What the graph alone shows of where a NaN or Inf was made."""

    seen_at: NodeInfo | None  # the first node known to have made or read one
    makers: list[NodeInfo]  # one of these has made it; empty if that is unknown
    is_in_data: bool  # `seen_at` read it from a tensor without a graph
    is_in_leaf: bool
    nearest_leaf: Tensor | None  # the last parameter that was used before it

def suspects_for_loss(graph: GraphQuery, /) -> NanSuspects: ...
def suspects_for_gradients(graph: GraphQuery, /) -> NanSuspects: ...

class GraphShape:
    """See csrc/observe/untraced_nan.h."""

    def __init__(self, graph: GraphQuery, /) -> None: ...
    def counterparts(self, later: GraphQuery, node: NodeInfo, /) -> list[NodeInfo]: ...

# csrc/record: writing a trace.

class Owner(enum.Enum):
    """Whose code a frame runs; see csrc/tape/sites.h."""

    USER = ...
    LIBRARY = ...
    PLUMBING = ...
    GRADWALK = ...
    MODULE_CALL = ...
    BOUNDARY = ...
    COMPILER = ...

class Checking(enum.Enum):
    """Which values a trace checks for NaN and Inf."""

    NOTHING = ...
    EXCEPT_UPDATES = ...  # not those that are read with grad mode off
    EVERYTHING = ...

class Recorder:
    """Records from now until `close`: this thread, and those that are given it."""

    def __init__(
        self,
        owners: Mapping[CodeType | str, Owner],
        frameworks: Sequence[str],
        max_ops: int,
        on_full: Callable[[], None] | None,
        /,
    ) -> None: ...
    def join(self) -> None:
        """Record the calling thread too."""
    def close(self, successor: Recorder | None, /) -> None: ...
    def note_step(self, tensors: list[Tensor], /) -> None:
        """An optimizer has written them. From now on they count as from before the trace."""
    def set_checking(self, checking: Checking, /) -> None: ...
    def set_sparing(self, is_sparing: bool, /) -> None:
        """See Note [Sparing a device] in csrc/arithmetic.h."""
    def set_passing_over_nodes(self, passes_over: bool, /) -> None:
        """See Note [A steady pass announces only its nodes] in csrc/record/steady_pass.h."""
    def site_of_first_nan(self) -> int | None:
        """With its callers, that of the first op that was seen to read one."""
    def has_recomputed(self) -> bool:
        """Whether the program has turned grad mode on inside a backward pass."""
    def check_spared(self) -> None:
        """Before a backward pass: those of the spared values that are still there."""
    def call_after(self, nodes: int, callback: Callable[[], None], /) -> None:
        """Calls `callback` once, between two ops, when this thread has made so many more nodes."""
    def lines(self, start: int, /) -> list[int]:
        """For each frame of the trace, a number that stands for its line in every trace."""
    def take_fingerprints(self) -> None:
        """Of each op's result from now on, for `TraceQuery.partings`. It waits for the device."""
    def checks(self) -> ValueChecks:
        """By value."""
    def ops(self) -> int: ...
    def ops_of_first_thread(self) -> int: ...
    def is_truncated(self) -> bool: ...
    def has_regions(self) -> bool: ...
    def has_run(self, op: str, /) -> bool: ...
    def modules(self, start: int = 0) -> list[weakref.ref[nn.Module]]:
        """Those that ran, in the order of their first ops."""

class CompiledRegion:
    """The ops of a region, from a run on fake tensors; see csrc/record/compiled_region.h."""

    def __init__(self, fake_run: Recorder, inputs: list[Tensor], /) -> None: ...
    def finish(self, inputs: list[Tensor], outputs: list[Tensor], /) -> None: ...

class RegionCall:
    def __init__(self, recorder: Recorder, inputs: list[Tensor], /) -> None: ...
    def leave(
        self, region: CompiledRegion | None, inputs: list[Tensor], outputs: list[Tensor], /
    ) -> None: ...

def listeners() -> list[Recorder]:
    """The traces that the calling thread reports to now."""

def traces_of_thread() -> list[Recorder]:
    """Its own, whether or not it is paused."""

def set_traces_of_thread(traces: Sequence[Recorder], /) -> list[Recorder]:
    """Returns those that it had."""

def listen_to_empty_grads(listener: Callable[[Tensor], None] | None, /) -> None:
    """See csrc/record/tensor_hooks.h."""

def has_callback() -> bool:
    """Whether torch reports the calling thread's ops to gradwalk."""

def abandon_traces() -> None: ...
def announces_operators() -> bool:
    """Whether any callback would hear of an op on this thread now. For the tests of muting."""

def pause(change: int, /) -> None: ...
def note_no_grad_block(change: int, /) -> None: ...
def note_grad_mode_off(bare: bool, /) -> None: ...
def note_swap(old: Tensor, new: Tensor, module: nn.Module, /) -> None: ...
def note_replica(replica: nn.Module, original: nn.Module, /) -> None: ...
def swap_unpinned(t1: Tensor, t2: Tensor, swap: Callable[[Tensor, Tensor], None], /) -> None: ...

# csrc/record/interpreter_bindings.cpp.

def attributes_of(value: object, /) -> dict[Any, Any]:
    """Its own __dict__, whatever its class says of that; empty if it has none."""

def limit_sigterm(seconds: int, /) -> None:
    """After a SIGTERM, the process dies within this time even if Python's handler never runs."""

def call_then(
    function: Callable[..., _T], then: Callable[[Any], None], /, *args: Any, **kwargs: Any
) -> _T:
    """Calls `function`, and afterwards `then` with its first argument."""

def as_method(function: Callable[..., Any], /) -> object: ...
def frame_variables(frame: FrameType, /) -> dict[str, Any]: ...
def call_unseen(function: Callable[..., _T], /, *arguments: object) -> _T:
    """No trace, profiler or debugger hears of the call."""

# csrc/query: reading a trace. Ops, values, sites and frames go by number.

class OpKind(enum.Enum):
    """See csrc/tape/tape.h."""

    COMPUTE = ...
    REARRANGE = ...
    DETACH = ...
    ESCAPE = ...
    BLANK = ...
    LIFT = ...
    COLLECTIVE = ...
    SOURCE = ...
    UNTRACED = ...
    OTHER_THREAD = ...
    ALIAS = ...
    STORE = ...
    REFRESH = ...
    FREEZE = ...
    ENABLE = ...
    SWAP = ...
    CALL = ...
    RESULT = ...
    REPLICA = ...
    REGION = ...

class Context(enum.Enum):
    """What an op ran inside; see csrc/tape/tape.h."""

    PLAIN = ...
    FUNCTION = ...
    CHECKPOINT = ...
    DEAD_CHECKPOINT = ...

class TraceGap(enum.Enum):
    """Why a trace may lack part of the forward pass."""

    TRUNCATED = ...
    COMPILED = ...  # a region could not be looked into
    TRANSFORM = ...  # of torch.func
    KERNEL = ...  # the outputs read memory that no op wrote
    OTHER_THREAD = ...
    OUTPUTS = ...  # were not made under the trace
    UNTRACED = ...  # they depend on a result from before it

class Frame:
    code: CodeType
    offset: int  # of the instruction, in bytes
    line: int
    owner: Owner

class Site:
    """Frames and a module; see csrc/tape/sites.h."""

    inner: int | None
    via: int | None
    near: int | None
    user: int | None
    module: int | None
    callers: list[int]
    library_caller: int | None

class GradModeOff:
    site: int | None
    is_bare: bool
    lasted: bool

class Op:
    number: int
    name: str  # torch's own, without "aten::": "detach", "nan_to_num", "add_"
    kind: OpKind
    context: Context
    site: int | None
    call: int | None  # the op of the Function that it ran inside, or is a result of
    grad_off: bool
    inference: bool
    engine: bool  # it ran in a backward pass
    is_discrete: bool  # the value that it made is integer or boolean
    is_boolean: bool
    has_zero_derivative: bool
    creates_graph: bool  # it is part of a backward pass that has create_graph=True
    is_cut: bool  # on a path: the step through it is a cut
    grad_mode_off: GradModeOff | None  # what last turned grad mode off, if it is off

class EarlyUse:
    use: int  # the op that read it while it did not require grad
    enabled: int  # the op that switched requires_grad on afterwards
    before_cut: int | None  # the value, if that use would have been cut anyway

class Swap:
    """See SwapFacts in csrc/query/input_history.h."""

    op: int
    other_use: int
    other_used_in_module: bool
    own_used_in_same_module: bool
    own_has_result: bool

class InputHistory:
    """What a trace knows of one input. Numbers are of ops, unless they are said to be values."""

    was_seen: bool
    gets_gradient: bool  # by the tape, .backward() brings it a tensor
    through_checkpoint: bool  # ... from inside a reentrant checkpoint
    gets_values: bool  # ... by a path with no op that is marked as giving zeros
    has_uncut_path: bool
    first_step: int | None  # the value after it on its best path
    cut: int | None  # the first on its best path
    before_cut: int | None  # the value that this cut leads from
    other_cut: int | None  # the value after the first cut on a path that is as good
    made: int | None
    first_use: int | None  # the first that read it and fed the outputs
    last_result: int | None  # made the last thing that was computed from it
    escape: int | None  # the first at which something computed from it left torch
    lost_grad: int | None  # where it, or what it came from, stopped requiring grad
    source_use: int | None  # used the tensor that it was cut from or joined out of
    changed_after_use: int | None
    zeroed_by: int | None  # in a compiled region, has a zero derivative; all paths cross such an op
    early_use: EarlyUse | None
    swapped_out: Swap | None  # it left a module's parameters
    swapped_in: Swap | None

class TraceQuery:
    """See csrc/query/trace_query.h."""

    def __init__(
        self, recorder: Recorder, outputs: list[Endpoint], inputs: list[Endpoint], /
    ) -> None: ...
    def about(self, leaves: list[Endpoint], /) -> TraceQuery: ...
    def site_of_grad_change(self, leaf: Tensor, /) -> int | None: ...
    def caller_of(self, module: int, /) -> int | None:
        """The user's frame that a module was first called from."""
    def follow_numbers(self, links: dict[int, list[int]], /) -> None: ...
    def ops_named(self, names: Sequence[str], /) -> list[Op]:
        """The last at each site, of those through which a gradient goes from the outputs."""
    def sources(self, op: int, /) -> list[Op]:
        """What made each of its tensor arguments, in order."""
    def readers(self, op: int, /) -> list[Op]:
        """The ops that read one of its results, and feed the outputs."""
    def cuts(self) -> list[int]:
        """The value after each cut between an input and the outputs; one for each site."""
    def site_of_freeing_pass(self, value: int, /) -> int | None:
        """Of one that ran its node before the outputs were made, if no weight changed since."""
    def failed_op(self) -> tuple[str, int | None, list[Op]] | None:
        """The name, the site and the `sources` of the last op that raised."""
    def last_differentiated(self) -> Op | None:
        """The op whose node the engine ran last."""
    def partings(self) -> list[tuple[Op, Op, bool]]:
        """The first ops at which the two runs of each checkpoint differ; True if only in value."""
    def focus(self, value: int, /) -> None:
        """From now on, paths lead to this value in the place of the outputs."""
    def inputs_behind_outputs(self) -> list[list[int]]: ...
    def forward_op(self, op: int, /) -> Op | None: ...
    def origin_of_output(self, output: int, holds: int, /) -> ValueOrigin | None: ...
    def origin_at_op(self, op: int, /) -> ValueOrigin | None:
        """For an op whose backward gave NaN or Inf; None if all it read and made is finite."""
    def origin_in_backward(self, node: NodeInfo, /) -> ValueOrigin | None:
        """Among the ops that a custom backward ran."""
    def origin_of_dropped_loss(self, has_died: bool, /) -> ValueOrigin | None: ...
    def search_terms(self, inputs: list[int], /) -> TermSearch: ...
    def frames(self, of_escapes: bool) -> list[int]: ...
    def histories(self) -> list[InputHistory]: ...
    def path(self, value: int, count: int, /) -> list[Op]: ...
    def next_cut(self, value: int, /) -> int | None: ...
    def op(self, number: int, /) -> Op: ...
    def maker(self, value: int, /) -> Op: ...
    def op_of_node(self, node: NodeInfo, /) -> Op | None: ...
    def site(self, number: int, /) -> Site: ...
    def frame(self, number: int, /) -> Frame: ...
    def gap(self) -> TraceGap | None: ...
    def last_number_entry(self) -> int | None: ...
    def is_differentiated(self, op: int, /) -> bool: ...

# Passes that go wrong: csrc/query/failure_bindings.cpp.

class ObstacleKind(enum.Enum):
    """See csrc/graph/obstacles.h."""

    MODIFIED = ...
    FREED = ...
    NO_FORMULA = ...
    EVAL_MODE = ...

class Demand(enum.Enum):
    """What a pass is asked to compute; see csrc/graph/obstacles.h."""

    EVERYTHING = ...
    GRAD_OF_INPUTS = ...
    FILLING_INPUTS = ...

class Obstacle:
    """A node at which a pass would raise."""

    kind: ObstacleKind
    node: NodeInfo
    is_certain: bool  # False for a freed Function whose backward may not read its tensors
    error: str  # what a NotImplemented or Error node would say
    shape: list[int]  # these three are of a modified tensor
    counter: int  # see version_counter
    is_output: bool  # of the op that saved it

class Write:
    op: int
    is_view: bool  # of the tensor that it wrote
    is_weight: bool  # that is a leaf which requires grad, or a view of one

class Reuse:
    """The tensor through which a pass comes to nodes that an earlier one has run."""

    made: int | None  # the op that made it
    used: int | None  # ... and the one that used it again
    pass_site: int | None  # of the earlier pass
    is_root: bool  # the tensor is itself an output
    made_again: bool  # its line has run again since the earlier pass
    used_before: bool  # the line that used it had also run before that pass
    weights_changed: bool  # since that pass

class Fault:
    """Obstacles that have the same ops and lines behind them."""

    obstacle: Obstacle  # the nearest to the outputs
    op: int | None  # made its node
    forward_op: int | None  # if `op` ran in a backward pass, the op that it differentiated
    write: Write | None  # the first after the tensor was saved
    reuse: Reuse | None
    carried: list[int]  # with a reuse: the ops that made all the tensors which are used again
    inputs: list[int]  # those behind it, unless another fault comes first

class Obstacles:
    """True if the pass would raise. It then keeps the graph alive."""

    def __init__(
        self, outputs: list[Endpoint], inputs: list[Endpoint], demand: Demand, /
    ) -> None: ...
    def __bool__(self) -> bool: ...
    def faults(self, trace: TraceQuery | None, spares_own_pass: bool, /) -> list[Fault]: ...

def edges_without_formula(node: str, /) -> int:
    """A bit for each edge of this node type whose derivative is not implemented."""

def version_counter(tensor: Tensor, /) -> int:
    """What a tensor shares with its views and its detached aliases."""

def has_grad_fn(tensor: Tensor, /) -> bool:
    """Unlike `tensor.grad_fn`, it makes no Python object for the node, and never raises."""

class ValueOrigin:
    op: int  # made the first value that is not finite
    made: int
    is_exact: bool  # False if what it read could not be checked
    is_ambiguous: bool  # any of several spared ops may have made it, and `op` is where it was seen
    use: int | None  # the next op on the way
    nan_maker: int | None  # if `op` made an Inf, the op that made a NaN of it
    nan_maker_got: int

class IdleTerm:
    value: int
    added: int  # the op at which it joins the part of the loss that trains
    made_at: int | None  # these two are sites
    added_at: int | None
    gradient: int | None  # an op of the pass that ran without create_graph
    escape: int | None  # where it left torch, if it is added as a Python number
    zeroed_by: int | None
    is_subtracted: bool  # as it is, from a tensor that trains

class TermSearch:
    """See csrc/query/term_search.h."""

    terms: list[IdleTerm]
    may_hide_number: bool
    def feeds_trained_term(self, op: int, /) -> bool: ...

class HeldGraph:
    """The graph behind some tensors."""

    nodes: int  # without accumulators
    bytes: int  # of its saved tensors, without the weights
    oldest: int  # the least sequence number
    is_spent: bool  # backward through it would raise, for a freed or modified tensor
    def __init__(self, tensors: list[Tensor], /) -> None: ...

# Memory: csrc/query/memory_bindings.cpp.

class KeptAs(enum.Enum):
    SAVED = ...
    WEIGHT_COPY = ...  # a cast of a parameter that trains, as autocast makes
    CHECKPOINT_INPUT = ...  # of a checkpoint that is not reentrant

class MemoryShare:
    """The storages that nodes of one kind keep at one site, on one device."""

    bytes: int
    device: str
    node: str
    kept_as: KeptAs
    op: int | None  # made one of those nodes

class MemoryShares:
    shares: list[MemoryShare]
    weights: int  # in bytes: those that are given, and any other Parameter that the graph has
    gradients: int
    def __init__(
        self, outputs: list[Endpoint], weights: list[Tensor], trace: TraceQuery | None, /
    ) -> None: ...
