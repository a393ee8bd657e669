"""Which class a config stands for. Any other than the one that it names gets a note."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradwalk._hf.configs import needs_trust
from gradwalk._report.errors import CannotRun, first_line

TASK_HEADS = {
    "seq2seq-lm": ("AutoModelForSeq2SeqLM",),
    "masked-lm": ("AutoModelForMaskedLM",),
    "causal-lm": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "image-classification": ("AutoModelForImageClassification",),
}

#: For a config that names no class. Heads that use the whole model come before those that use a
#: part, as a causal head uses only the decoder of a speech model.
_LIKELIEST = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMaskedLM",
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForZeroShotImageClassification",
    "AutoModelForImageClassification",
    "AutoModelForCTC",
    "AutoModelForObjectDetection",
    "AutoModel",
)


class Choice(NamedTuple):
    cls: Any
    notes: tuple[str, ...] = ()


def choose(config: Any, task: str | None, trusted: bool, head: str | None = None) -> Choice:
    """The class for `task`, or else for an adapter's `head`, or else the one that is named."""
    named = next(iter(config.architectures or ()), None)
    if task:
        choice = _first_head(config, TASK_HEADS[task], trusted)
        if choice is None:
            raise CannotRun(
                f"a {config.model_type} model has no {task} head. Leave --task out, or pick "
                "another."
            )
        return choice
    # A vision-language model is adapted under the causal task too, and keeps its own class.
    is_own_head = head == "AutoModelForCausalLM" and str(named).endswith("Generation")
    if head and not is_own_head and (choice := _first_head(config, (head,), trusted)):
        reason = f"The adapter's task calls for {choice.cls.__name__}, in place of {named}."
        return Choice(
            choice.cls, choice.notes + (reason,) * (named not in (None, choice.cls.__name__))
        )
    if named:
        return _named(config, named, trusted)
    first = ("AutoModelForCausalLM",) if getattr(config, "is_decoder", False) else ()
    choice = _first_head(config, first + _LIKELIEST, trusted)
    if choice is None:
        raise CannotRun(
            f'the config of this {config.model_type} model names no class. Add "architectures" to '
            "it, or pass FILE.py:FUNCTION."
        )
    reason = f'The config has no "architectures", so {choice.cls.__name__} was chosen.'
    return Choice(choice.cls, (*choice.notes, reason))


def _named(config: Any, name: str, trusted: bool) -> Choice:
    import transformers

    references = [r for r in _own_code(config).values() if r.rpartition(".")[2] == name]
    if references and trusted:
        return Choice(_imported(config, references[0]))
    cls = getattr(transformers, name, None)
    if not isinstance(cls, type) or not hasattr(cls, "config_class"):
        if references:
            raise CannotRun(needs_trust(name))
        raise CannotRun(
            f"the config names {name}, and transformers has no such model. Upgrade transformers, "
            "pass --task to audit another class, or pass FILE.py:FUNCTION."
        )
    return Choice(cls, tuple(_not_run(cls, reference) for reference in references[:1]))


def _first_head(config: Any, heads: tuple[str, ...], trusted: bool) -> Choice | None:
    import transformers

    for head in heads:
        reference = _own_code(config).get(head)
        if reference and trusted:
            return Choice(_imported(config, reference))
        mapping = getattr(transformers, head)._model_mapping
        if type(config) in mapping:
            found = mapping[type(config)]
            found = found if isinstance(found, tuple) else (found,)
            cls = next((c for c in found if c.__name__ in (config.architectures or ())), found[0])
            return Choice(cls, (_not_run(cls, reference),) if reference else ())
        if reference:
            raise CannotRun(needs_trust(reference.rpartition(".")[2]))
    return None


def _own_code(config: Any) -> dict[str, str]:
    entries = (getattr(config, "auto_map", None) or {}).items()
    return {auto: reference for auto, reference in entries if auto.startswith("AutoModel")}


def _imported(config: Any, reference: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        return get_class_from_dynamic_module(reference, config.name_or_path)
    except Exception as error:
        raise CannotRun(
            f'{reference} could not be imported. Check the config\'s "auto_map". '
            f"({first_line(error)})"
        ) from error


def _not_run(cls: type, reference: str) -> str:
    return (
        f"This is transformers' own {cls.__name__}, not the {reference} that comes with the "
        "model. To audit that, pass --trust-remote-code."
    )
