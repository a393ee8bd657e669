"""Collect the tensors to diagnose, under the names that the user knows."""

from __future__ import annotations

import dataclasses

from torch import Tensor, nn

from gradwalk._debug.evidence import placement
from gradwalk._debug.evidence.placement import Sharded, fsdp1_parameters, fsdp2_parameters
from gradwalk._debug.torch_.objects import is_lazy, own_name
from gradwalk._walk.arguments import Endpoint, parse_inputs
from gradwalk._walk.parameters import is_flattened, named_parameters


@dataclasses.dataclass
class Identity:
    """What a report says of a tensor, whatever the verdict. It does not hold the tensor."""

    name: str
    values: int = 0  # its number of elements; 0 if it is lazy
    aliases: list[str] = dataclasses.field(default_factory=list)  # a tied parameter's other names
    spellings: list[str] = dataclasses.field(default_factory=list)  # names under wrappers
    label: str = ""  # what a message calls it, if not by its name

    @property
    def names(self) -> list[str]:
        """Return every name of the tensor, with the main one first."""
        return [self.name, *self.aliases, *self.spellings]


@dataclasses.dataclass(kw_only=True)
class Subject(Identity):
    """A tensor that was asked about, with its names."""

    value: Endpoint  # what stands for it in the graph
    held: Endpoint  # what an optimizer would hold; the same, except under FSDP
    is_named: bool = True
    is_hidden: bool = False  # FSDP has it, and what stands for it could not be found

    @classmethod
    def of(cls, name: str, value: Endpoint, is_named: bool = True) -> Subject:
        """Return the subject for a tensor that stands for itself in the graph."""
        is_hidden = is_flattened(value)
        return cls(
            name, size(value), value=value, held=value, is_named=is_named, is_hidden=is_hidden
        )

    @property
    def identity(self) -> Identity:
        """Return the names and the size alone, which can be kept without keeping the tensor."""
        return Identity(self.name, self.values, self.aliases, self.spellings, self.label)


def size(value: Endpoint) -> int:
    """Return the number of elements, or 0 for a lazy tensor or a gradient edge."""
    return placement.size_of(value) if isinstance(value, Tensor) and not is_lazy(value) else 0


def check_model(model: object, may_be_built_later: bool = False) -> None:
    """Raise unless `model` is an nn.Module with parameters.

    With `may_be_built_later`, it may have none yet if it has Lightning's `configure_model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is of type {type(model).__name__}. Pass the nn.Module first; put several "
            "into an nn.ModuleDict. For plain tensors, use gradwalk.explain()."
        )
    is_awaited = may_be_built_later and hasattr(model, "configure_model")  # as under Lightning
    if next(model.parameters(), None) is None and not is_awaited:
        raise ValueError(
            f"model ({type(model).__name__}) has no parameters. Register them with nn.Parameter, "
            "and keep layers in nn.ModuleList, not in a plain list."
        )


def subjects_of(inputs: object) -> list[Subject]:
    """Return a subject for each tensor in the user's `inputs` argument."""
    values, names = parse_inputs(inputs)
    if isinstance(inputs, nn.Module):
        return parameters_of(inputs)
    if names is None:
        subjects = [Subject.of(f"inputs[{i}]", value, False) for i, value in enumerate(values)]
    else:
        named = [Subject.of(str(name), value) for name, value in zip(names, values, strict=True)]
        subjects = _untied(named)
    return _unsharded(subjects)


def parameters_of(model: nn.Module, prefix: str = "") -> list[Subject]:
    """Return each parameter once, named as it was before any wrapper was put around the model."""
    flattened = fsdp1_parameters(model)
    members = {
        name: member for flat in flattened.values() for member in flat for name in member.names
    }
    subjects = []

    def add(name: str, subject: Subject) -> None:
        subject.name = prefix + own_name(model, name)
        subject.spellings = [prefix + name] if subject.name != prefix + name else []
        subjects.append(subject)

    by_own_name = {own_name(model, name): name for name in members}
    for name, parameter in zip(*named_parameters(model), strict=True):
        if id(parameter) in flattened:
            continue
        wrapped = by_own_name.get(own_name(model, name)) if members else None
        if wrapped is None:
            add(name, Subject.of(name, parameter))
        else:
            add(wrapped, _sharded(members.pop(wrapped)))
    for name, member in members.items():
        add(name, _sharded(member))
    untied = _untied(subjects)
    owners: dict[str, nn.Module] = {}
    if len(untied) < len(subjects):
        owners = dict(model.named_modules(prefix=prefix[:-1], remove_duplicate=False))

    def home(name: str) -> object:
        path, _, last = name.rpartition(".")
        return owners.get(path, path), last

    # If two paths lead to one module, its parameters have two names each, but are not tied.
    for subject in untied:
        same = [alias for alias in subject.aliases if home(alias) == home(subject.name)]
        subject.aliases = [alias for alias in subject.aliases if alias not in same]
        subject.spellings += same
    return _unsharded(untied)


def _sharded(member: Sharded) -> Subject:
    """Return a subject, as yet unnamed, for a parameter under FSDP."""
    return Subject("", member.values, value=member.in_graph, held=member.in_optimizer)


def _unsharded(subjects: list[Subject]) -> list[Subject]:
    """Point each FSDP2 subject at its whole form in the graph and its shard in the optimizer."""
    sharded = fsdp2_parameters()
    if not sharded:
        return subjects
    for subject in subjects:
        if member := sharded.get(id(subject.value)):
            subject.value, subject.held = member.in_graph, member.in_optimizer
    return subjects


def _untied(subjects: list[Subject]) -> list[Subject]:
    """Merge the subjects that are one tensor into the first, which takes the others' names."""
    first: dict[object, Subject] = {}
    for subject in subjects:
        # One flat parameter stands in for many until FSDP has run their forward.
        is_flat = subject.values != size(subject.value)
        kept = first.setdefault(subject.name if is_flat else id(subject.value), subject)
        if kept is not subject:
            kept.aliases.append(subject.name)
            kept.spellings += subject.spellings
    return list(first.values())


def described(value: Endpoint) -> str:
    """Describe a tensor by its dtype and shape, or an edge by its node, for a message."""
    if not isinstance(value, Tensor):
        return f"edge {value.output_nr} of {value.node.name().rpartition('::')[2]}"
    kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
    dtype = str(value.dtype).removeprefix("torch.")
    if is_lazy(value) or value.is_nested:
        return f"{dtype} {kind}"
    return f"{dtype} {kind} of shape {list(value.shape)}"
