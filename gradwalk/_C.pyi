"""The types of the tracer, which is the C++ extension that the debugger uses.

Its lists of outputs and inputs are flat, and `names` are used only in error messages.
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
    """How an op rearranges values: it takes a part, joins tensors, or keeps the whole.

    See csrc/core/rearranging.h.
    """

    NONE = ...
    PART = ...
    JOIN = ...
    WHOLE = ...

class FunctionRole(enum.Enum):
    """What a torch.autograd.Function is for; see csrc/core/function_role.h."""

    CUSTOM = ...
    REENTRANT = ...
    COMPILED = ...
    DDP_SINK = ...
    BACKWARD_HOOK = ...
    FSDP_HOOK = ...
    REPLICATE = ...
    TRANSFER = ...

def rearrangement_of(op: str, /) -> Rearrangement:
    """Return how the op of this name rearranges values; NONE if it is no rearrangement."""

class NodeInfo:
    """A copy of the facts about one autograd node. It does not keep the node alive."""

    name: str  # as type(grad_fn).__name__, such as "SignBackward0"
    sequence_nr: int  # with thread_id, it identifies the node
    thread_id: int
    has_derivative: bool
    routes_by_element: bool  # each output's gradient goes to its own argument alone
    rearrangement: Rearrangement
    role: FunctionRole | None  # only for a torch.autograd.Function

class UsedSource:
    """The tensor that the outputs use in an input's place."""

    leaf: Tensor | None
    shape: list[int]  # shape and node are set only if it is not a leaf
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
    dropper: NodeInfo | None  # the node that passed no gradient on
    zeroer: NodeInfo | None  # the node that passed zeros on
    opaque: NodeInfo | None  # a custom Function or compiled region, if every path has one
    withholder: NodeInfo | None  # was seen to hand on None or zeros, on some of the paths
    source: UsedSource | None

class GraphQuery:
    """A copy of the graph's structure behind the outputs. It keeps their graph alive."""

    def __init__(self, outputs: list[Endpoint], /) -> None: ...
    def size(self) -> tuple[int, int, int]:
        """Return the number of nodes, the number of edges, and the depth."""
    def has_checkpoint(self) -> bool:
        """Return whether the graph has a reentrant checkpoint, whose inside it cannot show."""
    def leaves(self) -> list[Tensor]: ...
    def nodes_on_path(self, input: list[Endpoint], /) -> list[NodeInfo]:
        """Return the nodes on a path from the outputs to the one input in the list."""
    def facts(self, inputs: list[Endpoint], names: list[Any] | None, /) -> list[GraphFacts]:
        """Return what the graph alone proves about each input."""
    def newest_users(self, inputs: list[Endpoint], /) -> list[NodeInfo | None]:
        """Return, for each input, the newest of the nodes that have an edge to it."""
    def trained_by(
        self, term_of_output: Sequence[int], terms: int, inputs: list[Endpoint], /
    ) -> list[list[bool]]:
        """Return, for each term, whether it can send each input a gradient other than zeros."""
    def ops(self) -> dict[str, int]:
        """Return the number of nodes of each name."""
    def behind(self, kinds: list[set[str]], inputs: list[Endpoint], /) -> list[list[bool]]:
        """Return, for each set of node names, which inputs get a gradient through such a node."""
    def users_of(self, results: list[tuple[int, int]], /) -> list[list[NodeInfo]]:
        """Return the nodes that have an edge to each tensor.

        A tensor is given as its node's sequence_nr and its output_nr.
        """
    def dtypes(self) -> set[str]:
        """Return the dtypes of the graph's gradients, by ATen's names, such as "Half"."""

# csrc/values: the numbers in tensors. Results that are on a device are fetched by a Batch's `read`.

class ValueChecks:
    """Checks of tensors for NaN, Inf and zeros, which never wait for a device.

    What a tensor holds is given as the bits of finite.Holds. See csrc/values/value_checks.h.
    """

    def __init__(self, tensors: list[Any], /) -> None:
        """Check each tensor, with its position as the key. Anything but a tensor is skipped."""
    def unread(self) -> list[Tensor]:
        """Return the results that are still on devices. Pass their elements to `resolve`."""
    def resolve(self, elements: list[int], /) -> None:
        """Take in the elements of the tensors that `unread` returned."""
    def found(self) -> int:
        """Return the union of the bits that the checks have found."""
    def has_large(self) -> bool:
        """Return whether a device held an Inf, or a value so large that one may be near."""
    def non_finite(self) -> dict[int, int]:
        """Return what each tensor that is not finite holds, by its key."""
    def is_nonzero(self, key: int, /) -> bool | None:
        """Return whether a tensor has a nonzero element; None if it is empty or unreadable."""

class Checksums:
    """A checksum of the bits of each tensor, computed without waiting for a device."""

    results: list[int | None]  # by position; None for what could not be read
    def __init__(self, tensors: list[Any], /) -> None: ...
    def unread(self) -> list[Tensor]:
        """Return the results that are still on devices. Pass their elements to `resolve`."""
    def resolve(self, elements: list[int], /) -> None:
        """Take in the elements of the tensors that `unread` returned."""

CHECKSUM_OF_NOTHING: int

def local_values(tensor: object, /) -> Tensor | None:
    """Return the plain tensor of floats that this process holds of `tensor`, or None.

    This runs no op.
    """

def ban_kernels(is_banned: bool, /) -> None:
    """Forbid or allow gradwalk's own kernels. A captured CUDA graph would replay them."""

def may_run_ops() -> bool:
    """Return whether gradwalk may run ops of its own now.

    It may not while a CUDA graph is captured, or where a mode or a tracer would see them.
    """

# csrc/probe: a backward pass, edge by edge.

class Ending:
    """Where an input's gradient turned to None or to zeros, in a probed pass."""

    node: NodeInfo | None  # where the gradient was last seen
    awaits_factor: bool  # all that stands in its way is a factor that is zero now, but learns
    is_own: bool  # only views and casts lie between that node and the input

class GradientOrigin:
    """The node at which a gradient first became NaN or Inf, in a probed pass."""

    node: NodeInfo  # got finite gradients, and handed on one that is not
    argument: int  # the argument of its op that this gradient is for
    consumer: NodeInfo | None  # of the op that used its result
    made: int  # the bits of finite.Holds
    by_hook: bool  # a hook on its result made the NaN or Inf, before the node ran
    is_half: bool  # that gradient is float16
    saved_non_finite: bool  # the node still has its tensors, and one on the CPU is not finite
    inputs: list[int]
    #: If an unchecked node made it, the nodes that may have. `node` is then where it was seen.
    suspects: list[NodeInfo] | None

class EdgeProbe:
    """Hooks that see what each edge of a graph carries in one backward pass.

    Read its `checks` before asking what it has seen. See csrc/probe/edge_probe.h.
    """

    def __init__(self, graph: GraphQuery, may_spare: bool, /) -> None: ...
    @staticmethod
    def for_own_pass(graph: GraphQuery, suspects: list[int], /) -> EdgeProbe:
        """Return a probe for a pass of gradwalk's own, which also finds gradients that cancel.

        For `suspects`, see csrc/probe/cancellation.h.
        """
    def has_inner_hooks(self) -> bool:
        """Return whether the program has hooks that run before a node other than a leaf's."""
    def finish(self, may_read_grads: bool = False) -> None:
        """Take the hooks off."""
    def is_sparing(self) -> bool:
        """Return whether it skips nodes; see Note [Sparing a device] in csrc/arithmetic.h."""
    def checks(self) -> ValueChecks: ...
    def has_seen_pass(self) -> bool:
        """Return whether it has seen its own pass, and no other."""
    def correct(self, graph: GraphQuery, /) -> None:
        """Make the graph's `facts` say, from now on, what its opaque nodes delivered."""
    def origins(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[GradientOrigin]:
        """Return where the NaN or Inf in the inputs' gradients came from."""
    def endings(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[Ending]:
        """Return, for each input, where its gradient turned to None or to zeros."""
    def cancelled(self) -> list[int]:
        """Return the graph's ports at which gradients met and left only rounding noise."""
    def cancellers(self, graph: GraphQuery, inputs: list[Endpoint], /) -> list[NodeInfo | None]:
        """Return, for each input whose gradient has cancelled, the node to blame; else None."""

def has_all_grads(graph: GraphQuery, /) -> bool:
    """Return whether each of the graph's leaves has a .grad."""

def saved_factors(graph: GraphQuery, node: NodeInfo, /) -> list[Tensor]:
    """Return the factors that a product's node has saved; an empty list for any other node."""

def listen_to_engine(listener: Callable[..., Any] | None, /) -> None:
    """Have `listener` called before each backward pass, or stop that with None.

    See csrc/probe/engine_hook.h.
    """

def is_another_pass_running() -> bool:
    """Return whether the hook on the engine knows of a pass that is running on another thread."""

class GradientSink:
    """Hands the gradients of these leaves to `look`, so that autograd.grad need not keep them.

    Until `finish`, autograd.grad returns zeros for them.
    """

    def __init__(self, inputs: list[Endpoint], look: Callable[[int, Tensor], None], /) -> None: ...
    def finish(self) -> None: ...

# csrc/observe: what is observed at every step, with no trace.

class Level:
    """The last and the usual size of a positive quantity, such as a norm."""

    last: float
    usual: float
    risen_step: int  # the step since which it has been over ten times its usual size, or 0

class Timeline:
    """What has been observed of one tensor; see csrc/observe/timeline.h."""

    first_step: int  # the step that was under way when a pass first reached it
    first_pass: int  # the first pass that reached it; 0 if none has
    last_pass: int
    steps: int  # the number of its last step
    ticks: int  # how many steps its streaks have counted or, if it has had none, how many passes
    norm: float  # of its gradient; negative if that could not be read
    window: float  # a digest of its values before its last step
    own: Level  # of that norm
    total: Level  # total and loss are its optimizer's, if it is that optimizer's first tensor
    loss: Level
    def is_gone(self) -> bool:
        """Return whether the tensor has been freed."""
    def streaks(self) -> dict[int, tuple[int, int, int, int]]:
        """Return the fields of a log.Streak for each log.Condition that has one."""
    def windows(self) -> list[tuple[int, float]]:
        """Return the last steps, each with a digest of the tensor's values.

        These are kept only from the first call on.
        """

class Where(enum.Enum):
    """Where a NaN or Inf was seen."""

    IN_LOSS = ...
    IN_GRADIENTS = ...
    IN_WEIGHTS = ...

class NonFiniteEvent:
    """A NaN or Inf in a loss, in the gradients of `timelines`, or in their weights."""

    where: Where
    step: int
    timelines: list[Timeline]

class History:
    """The loss and the gradients' norms over a whole run; see csrc/observe/history.h."""

    counts_passes: bool
    keeps_rows: bool
    rows: list[tuple[int, dict[str, float]]]  # its reader empties it
    def set_module(self, number: int, key: str, weights: list[Timeline], /) -> None:
        """Give a module its weights, in the place of any that it had under that number."""
    def end_step(self) -> None:
        """End the step that is under way, if any is."""
    def points(self) -> tuple[list[int], list[float], list[float], dict[int, list[float]]]:
        """Return the steps, the loss, the whole gradient's norm, and each module's by number."""

NEW_GRAPH: int

class Observer:
    """Observes every pass and step, and tells what has changed; see csrc/observe/observer.h."""

    history: History
    is_scaled: bool  # a product at the root of a graph is a loss scale
    has_bad_loss: bool  # the pass that is about to run has NaN or Inf on the CPU
    signature: int  # of the kinds of node in the last graph
    first_step_of_graph: int  # the step at which that signature was first seen
    def __init__(self, owners: Mapping[CodeType | str, Owner], /) -> None: ...
    def close(self) -> None:
        """Let go of every tensor. The timelines stay as they are."""
    def before_pass(
        self, outputs: Sequence[Any], inputs: Sequence[Any], fills_grad: bool, adopts: bool, /
    ) -> bool:
        """Observe the start of a pass. Return False if it trains none of the loop's weights.

        Unless it `adopts` new weights, the loop has only those that have a timeline.
        """
    def after_pass(self, has_succeeded: bool, /) -> None: ...
    def step(self, groups: list[dict[str, Any]], adopts: bool, /) -> tuple[int, int] | None:
        """Observe the start of an optimizer's step, given its param_groups.

        Return the step's number, and the pass that the step before it followed; or None if the
        optimizer is not the loop's.
        """
    def after_step(self) -> None: ...
    def catch_up(self, wait: bool, /) -> bool:
        """Process the values that have arrived from devices or, with `wait`, all of them.

        Return whether none is left.
        """
    def explain_pass(self) -> None:
        """Mark the last pass as traced and judged, so that what it showed is no change."""
    def explain_step(self) -> None:
        """Mark the last step as traced and judged, so that what it showed is no change."""
    def forget_other_graphs(self) -> None:
        """Count any graph but the last as a change from now on."""
    def passes(self) -> int: ...
    def has_news(self) -> bool:
        """Return whether there is a change, a NonFiniteEvent or a bad loss to deal with."""
    def changes(self) -> list[tuple[int, bool]]:
        """Return the changes that the last hook has found, each with whether it is urgent."""
    def take_non_finite(self) -> list[NonFiniteEvent]:
        """Return the events since the last call, and forget them."""
    def timeline_of(self, tensor: Tensor, /) -> Timeline:
        """Return a tensor's timeline, and start one if it has none."""
    def frames_of_freezing(self, timeline: Timeline, /) -> list[Frame]:
        """Return the user's frame that last turned requires_grad off, and then a library's."""

def tensors_of(timelines: list[Timeline], /) -> list[Tensor]:
    """Return the tensors of these timelines that still exist."""

def swap_unobserved(t1: Tensor, t2: Tensor, swap: Callable[[], None], /) -> None:
    """Call `swap` while no observer has a weak reference to the tensors, which torch refuses."""

class NanSuspects:
    """What the graph alone shows of where a NaN or Inf was made."""

    seen_at: NodeInfo | None  # the first node known to have made or read one
    makers: list[NodeInfo]  # one of these has made it; empty if that is unknown
    is_in_data: bool  # `seen_at` read it from a tensor without a graph
    is_in_leaf: bool
    nearest_leaf: Tensor | None  # the last parameter that was used before it

def suspects_for_loss(graph: GraphQuery, /) -> NanSuspects:
    """Return the suspects for a non-finite loss on the CPU, before its pass frees the graph."""

def suspects_for_gradients(graph: GraphQuery, /) -> NanSuspects:
    """Return the suspects for a pass that had a finite loss, and left NaN or Inf in a .grad."""

class GraphShape:
    """The nodes of a traced graph, kept to find the lines of a later one that was not traced.

    See csrc/observe/untraced_nan.h.
    """

    def __init__(self, graph: GraphQuery, /) -> None: ...
    def counterparts(self, later: GraphQuery, node: NodeInfo, /) -> list[NodeInfo]:
        """Return the traced node in `node`'s place or, if the shapes differ, all of its kind."""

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
    """One trace. Until `close`, it records this thread, and the threads that it is handed to."""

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
    def close(self, successor: Recorder | None, /) -> None:
        """Stop recording. The threads that followed this trace go on with `successor`, if any."""
    def note_step(self, tensors: list[Tensor], /) -> None:
        """Record that an optimizer wrote the tensors, which now count as from before the trace."""
    def set_checking(self, checking: Checking, /) -> None: ...
    def set_sparing(self, is_sparing: bool, /) -> None:
        """Set whether checks may be put off; see Note [Sparing a device] in csrc/arithmetic.h."""
    def set_passing_over_nodes(self, passes_over: bool, /) -> None:
        """Set whether a backward pass may report its nodes and leave out their ops.

        See Note [A steady pass announces only its nodes] in csrc/record/steady_pass.h.
        """
    def site_of_first_nan(self) -> int | None:
        """Return the site, with its callers, of the first op that was seen to read a NaN."""
    def has_recomputed(self) -> bool:
        """Return whether the program has turned grad mode on inside a backward pass."""
    def check_spared(self) -> None:
        """Check the spared values that still exist. Call it before a backward pass."""
    def call_after(self, nodes: int, callback: Callable[[], None], /) -> None:
        """Call `callback` once, between two ops, when this thread has made `nodes` more nodes."""
    def lines(self, start: int, /) -> list[int]:
        """Return, for each frame from `start` on, a number that names its line in every trace."""
    def take_fingerprints(self) -> None:
        """Take a fingerprint of each op's result from now on, for `TraceQuery.partings`.

        This waits for the device each time.
        """
    def checks(self) -> ValueChecks:
        """Return the results of the checks for NaN and Inf, keyed by the number of the value."""
    def ops(self) -> int:
        """Return how many ops have been counted towards `max_ops`."""
    def ops_of_first_thread(self) -> int:
        """Return how many of those ran on the thread that opened the trace."""
    def is_truncated(self) -> bool:
        """Return whether recording stopped early, because the trace was full or had an error."""
    def has_regions(self) -> bool:
        """Return whether a compiled region has run under the trace."""
    def has_run(self, op: str, /) -> bool:
        """Return whether the trace has met an op of this name."""
    def modules(self, start: int = 0) -> list[weakref.ref[nn.Module]]:
        """Return the modules that ran, in the order of their first ops, from `start` on."""

class CompiledRegion:
    """The ops of a region, from a run on fake tensors; see csrc/record/compiled_region.h."""

    def __init__(self, fake_run: Recorder, inputs: list[Tensor], /) -> None: ...
    def finish(self, inputs: list[Tensor], outputs: list[Tensor], /) -> None:
        """Note the fake inputs and outputs, once the region's FX graph has run on them."""

class RegionCall:
    """One call of a real compiled region. Make it just before the region runs."""

    def __init__(self, recorder: Recorder, inputs: list[Tensor], /) -> None: ...
    def leave(
        self, region: CompiledRegion | None, inputs: list[Tensor], outputs: list[Tensor], /
    ) -> None:
        """Copy the region's ops to the trace, once it has run.

        Without a `region`, each output counts as made from all the inputs.
        """

def listeners() -> list[Recorder]:
    """Return the traces that the calling thread reports to now."""

def traces_of_thread() -> list[Recorder]:
    """Return the calling thread's own traces, whether or not it is paused."""

def set_traces_of_thread(traces: Sequence[Recorder], /) -> list[Recorder]:
    """Make these the calling thread's traces, and return those that it had."""

def listen_to_empty_grads(listener: Callable[[Tensor], None] | None, /) -> None:
    """Have `listener` called when a traced thread reads a plain tensor's .grad and finds None.

    See csrc/record/tensor_hooks.h.
    """

def has_callback() -> bool:
    """Return whether torch reports the calling thread's ops to gradwalk."""

def abandon_traces() -> None:
    """Stop every trace without taking its lock, as a forked child or an exiting process must."""

def announces_operators() -> bool:
    """Return whether any callback would be told of an op on this thread. Tests of muting use it."""

def pause(change: int, /) -> None:
    """Add `change` to this thread's count of pauses. Nothing is recorded until it is 0 again."""

def note_no_grad_block(change: int, /) -> None:
    """Tell the traces that a `with no_grad()` block has opened (+1) or closed (-1)."""

def note_grad_mode_off(bare: bool, /) -> None:
    """Tell the traces that grad mode is turned off. `bare` means that no `with` block does it."""

def note_swap(old: Tensor, new: Tensor, module: nn.Module, /) -> None:
    """Tell the traces that `new` has replaced the parameter `old` in `module`."""

def note_replica(replica: nn.Module, original: nn.Module, /) -> None:
    """Tell the traces to count the ops of `replica` as those of `original`."""

def swap_unpinned(t1: Tensor, t2: Tensor, swap: Callable[[Tensor, Tensor], None], /) -> None:
    """Call `swap(t1, t2)` while no trace has a weak reference to them, which torch refuses."""

# csrc/record/interpreter_bindings.cpp: what Python cannot do without the program noticing.

def attributes_of(value: object, /) -> dict[Any, Any]:
    """Return the object's own __dict__, whatever its class says of that; empty if it has none."""

def limit_sigterm(seconds: int, /) -> None:
    """Make the process die within `seconds` of a SIGTERM, even if Python's handler never runs."""

def call_then(
    function: Callable[..., _T], then: Callable[[Any], None], /, *args: Any, **kwargs: Any
) -> _T:
    """Call `function`, then call `then` with the first argument, and return the first result."""

def as_method(function: Callable[..., Any], /) -> object:
    """Wrap a callable so that, as an attribute of a class, it binds to the instance."""

def frame_variables(frame: FrameType, /) -> dict[str, Any]:
    """Return a frame's variables. Unlike `f_locals`, this leaves no copy of them in the frame."""

def call_unseen(function: Callable[..., _T], /, *arguments: object) -> _T:
    """Call `function`, hidden from traces, profilers and debuggers."""

# csrc/query: reading a trace. Ops, values, sites and frames go by number.

class OpKind(enum.Enum):
    """What an op on the tape stands for; see csrc/tape/tape.h."""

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
    """One instruction of a Python function that was on the stack during an op."""

    code: CodeType
    offset: int  # of the instruction, in bytes
    line: int
    owner: Owner

class Site:
    """Where an op ran: some frames and a module, each by number. See csrc/tape/sites.h."""

    inner: int | None
    via: int | None
    near: int | None
    user: int | None
    module: int | None
    callers: list[int]
    library_caller: int | None

class GradModeOff:
    """What last turned grad mode off before an op, on the op's thread."""

    site: int | None
    is_bare: bool  # by a call that is not the start of a `with` block
    lasted: bool  # it was still off when an output was made

class Op:
    """A copy of one op on the tape."""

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
    is_cut: bool  # on a path: the link through it is a cut
    grad_mode_off: GradModeOff | None  # what last turned grad mode off, if it is off

class EarlyUse:
    """An input fed the outputs at a time when it did not require grad."""

    use: int  # the op that read it while it did not require grad
    enabled: int  # the op that switched requires_grad on afterwards
    before_cut: int | None  # the value, if that use would have been cut anyway

class Swap:
    """An input left or joined a module; see SwapFacts in csrc/query/input_history.h."""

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
    cut: int | None  # the first cut on its best path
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
    """Answers questions about a trace, for these outputs and inputs.

    It sees the trace as it was when the query was made. See csrc/query/trace_query.h.
    """

    def __init__(
        self, recorder: Recorder, outputs: list[Endpoint], inputs: list[Endpoint], /
    ) -> None: ...
    def about(self, leaves: list[Endpoint], /) -> TraceQuery:
        """Return a query with the same outputs, and these leaves as its inputs."""
    def site_of_grad_change(self, leaf: Tensor, /) -> int | None:
        """Return the site at which a leaf's .grad was last zeroed or, failing that, assigned to."""
    def caller_of(self, module: int, /) -> int | None:
        """Return the user's frame that a module was first called from."""
    def follow_numbers(self, links: dict[int, list[int]], /) -> None:
        """Follow numbers that left torch back into it, from now on.

        `links` maps a frame at which Python data entered torch to the frames at which it left.
        """
    def ops_named(self, names: Sequence[str], /) -> list[Op]:
        """Return the ops of these names that a gradient goes through; the last at each site."""
    def sources(self, op: int, /) -> list[Op]:
        """Return the ops that made each of an op's tensor arguments, in order."""
    def readers(self, op: int, /) -> list[Op]:
        """Return the ops that read one of this op's results, and feed the outputs."""
    def cuts(self) -> list[int]:
        """Return the value after each cut between an input and the outputs; one for each site."""
    def site_of_freeing_pass(self, value: int, /) -> int | None:
        """Return the site of a pass that freed this value's node before the outputs were made.

        Return None if there is no such pass, or if a weight has changed since the value was made.
        """
    def failed_op(self) -> tuple[str, int | None, list[Op]] | None:
        """Return the name, the site and the `sources` of the last op that raised."""
    def last_differentiated(self) -> Op | None:
        """Return the op whose node the engine ran last."""
    def partings(self) -> list[tuple[Op, Op, bool]]:
        """Return the first pair of ops at which the two runs of each checkpoint differ.

        The flag is True if they are the same op, and differ only in value.
        """
    def focus(self, value: int, /) -> None:
        """Make paths lead to this value, in the place of the outputs, from now on."""
    def inputs_behind_outputs(self) -> list[list[int]]:
        """Return, for each output, the positions of the inputs that reach it, even through cuts."""
    def forward_op(self, op: int, /) -> Op | None:
        """Return the forward op whose derivative an op of a backward pass is part of."""
    def origin_of_output(self, output: int, holds: int, /) -> ValueOrigin | None:
        """Return where the NaN or Inf in an output came from; None if the trace never met it."""
    def origin_at_op(self, op: int, /) -> ValueOrigin | None:
        """Return the origin for an op whose backward gave NaN or Inf.

        Return None if all that the op read and made is finite.
        """
    def origin_in_backward(self, node: NodeInfo, /) -> ValueOrigin | None:
        """Return the origin of a NaN or Inf among the ops that a custom backward ran."""
    def origin_of_dropped_loss(self, has_died: bool, /) -> ValueOrigin | None:
        """Return the origin for a loss that was NaN or +Inf, and so got no backward pass."""
    def search_terms(self, inputs: list[int], /) -> TermSearch:
        """Search the outputs for summands that do not train the inputs at these positions."""
    def frames(self, of_escapes: bool) -> list[int]:
        """Return the frames at which values left torch or, with False, of other forward ops."""
    def histories(self) -> list[InputHistory]:
        """Return the history of each input, in order."""
    def path(self, value: int, count: int, /) -> list[Op]:
        """Return the first ops, `count` at most, on the best path from a value to the outputs."""
    def next_cut(self, value: int, /) -> int | None:
        """Return the value before the next cut on the best path, after the cut at `value`."""
    def op(self, number: int, /) -> Op: ...
    def maker(self, value: int, /) -> Op:
        """Return the op that made a value."""
    def op_of_node(self, node: NodeInfo, /) -> Op | None:
        """Return the op that made an autograd node, if it was recorded."""
    def site(self, number: int, /) -> Site: ...
    def frame(self, number: int, /) -> Frame: ...
    def gap(self) -> TraceGap | None:
        """Return the first reason why the trace may lack part of the forward pass, if any."""
    def last_number_entry(self) -> int | None:
        """Return the last forward op that took a number from Python and feeds the outputs."""
    def is_differentiated(self, op: int, /) -> bool:
        """Return whether the outputs are made from a gradient whose pass went through this op."""

# Passes that go wrong: csrc/query/failure_bindings.cpp.

class ObstacleKind(enum.Enum):
    """Why a pass would raise at a node; see csrc/graph/obstacles.h."""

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
    is_output: bool  # it is an output of the op that saved it

class Write:
    """The write in place that changed a saved tensor."""

    op: int
    is_view: bool  # the tensor that it wrote is a view
    is_weight: bool  # that tensor is a leaf which requires grad, or a view of one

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
    op: int | None  # the op that made its node
    forward_op: int | None  # if `op` ran in a backward pass, the op that it differentiated
    write: Write | None  # the first write after the tensor was saved
    reuse: Reuse | None
    carried: list[int]  # with a reuse: the ops that made all the tensors which are used again
    inputs: list[int]  # those behind it, unless another fault comes first

class Obstacles:
    """The nodes at which a pass would raise, found without running it.

    The object is true if there are any, and then keeps the graph alive.
    """

    def __init__(
        self, outputs: list[Endpoint], inputs: list[Endpoint], demand: Demand, /
    ) -> None: ...
    def __bool__(self) -> bool: ...
    def faults(self, trace: TraceQuery | None, spares_own_pass: bool, /) -> list[Fault]:
        """Group the obstacles by the lines that caused them.

        With `spares_own_pass`, it is no fault that a pass from these outputs has freed the graph.
        """

def edges_without_formula(node: str, /) -> int:
    """Return a bit for each edge of this node type whose derivative is not implemented."""

def version_counter(tensor: Tensor, /) -> int:
    """Return the address of the version counter that a tensor shares with its views and aliases."""

def has_grad_fn(tensor: Tensor, /) -> bool:
    """Return whether the tensor has a grad_fn.

    Unlike `tensor.grad_fn`, this makes no Python object for the node, and never raises.
    """

class ValueOrigin:
    """Where on the tape a NaN or Inf was made."""

    op: int  # the op that made the first value that is not finite
    made: int  # the bits of finite.Holds
    is_exact: bool  # False if what it read could not be checked
    is_ambiguous: bool  # any of several spared ops may have made it, and `op` is where it was seen
    use: int | None  # the next op on the way
    nan_maker: int | None  # if `op` made an Inf, the op that made a NaN of it
    nan_maker_got: int

class IdleTerm:
    """A summand of the loss that depends on the parameters, but sends them no gradient."""

    value: int
    added: int  # the op at which it joins the part of the loss that trains
    made_at: int | None  # these two are sites
    added_at: int | None
    gradient: int | None  # an op of the pass that ran without create_graph
    escape: int | None  # where it left torch, if it is added as a Python number
    zeroed_by: int | None
    is_subtracted: bool  # as it is, from a tensor that trains

class TermSearch:
    """The idle summands of a loss; see csrc/query/term_search.h."""

    terms: list[IdleTerm]
    may_hide_number: bool
    def feeds_trained_term(self, op: int, /) -> bool:
        """Return whether a result of this op also goes into a summand that trains."""

class HeldGraph:
    """The size and the state of the graph that some tensors keep alive."""

    nodes: int  # without accumulators
    bytes: int  # of its saved tensors, without the weights
    oldest: int  # the least sequence number
    is_spent: bool  # backward through it would raise, for a freed or modified tensor
    def __init__(self, tensors: list[Tensor], /) -> None: ...

# Memory: csrc/query/memory_bindings.cpp.

class KeptAs(enum.Enum):
    """Why the graph keeps a storage alive."""

    SAVED = ...
    WEIGHT_COPY = ...  # a cast of a parameter that trains, as autocast makes
    CHECKPOINT_INPUT = ...  # of a checkpoint that is not reentrant

class MemoryShare:
    """The storages that nodes of one kind keep at one site, on one device."""

    bytes: int
    device: str
    node: str
    kept_as: KeptAs
    op: int | None  # the op that made one of those nodes

class MemoryShares:
    """The memory that a graph keeps, with the bytes of the weights and of their gradients."""

    shares: list[MemoryShare]
    weights: int  # in bytes: those that are given, and any other Parameter that the graph has
    gradients: int
    def __init__(
        self, outputs: list[Endpoint], weights: list[Tensor], trace: TraceQuery | None, /
    ) -> None: ...
