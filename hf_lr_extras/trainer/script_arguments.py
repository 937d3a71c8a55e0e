"""The arguments that a script gets under ``hf-lr-extras run``: its own class, with our mixin on top."""

import dataclasses
import inspect
from collections.abc import Callable
from copy import copy
from functools import cache
from operator import methodcaller
from typing import Any, ClassVar, get_type_hints

import transformers
from transformers.training_args import OptimizerNames

from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.arguments import ArgumentsMixin
from hf_lr_extras.trainer.fields import Name, declared_default
from hf_lr_extras.trainer.flags import TrainerFlags

_STOCK_FIELDS = transformers.TrainingArguments.__dataclass_fields__
_OUR_FIELDS = ArgumentsMixin.__dataclass_fields__
ADDED_FLAGS = frozenset(_OUR_FIELDS.keys() - _STOCK_FIELDS.keys())
"""Our flags that transformers does not have."""


class ScriptArgumentsMixin(ArgumentsMixin):
    script_class: ClassVar[Any]
    yielded_flags: ClassVar[frozenset[str]]
    """Names of our flags that the script uses for flags of its own. They keep the script's meaning, and not ours."""

    def flags_to_convert(self) -> set[str]:
        """The script's own fields stay as they were given, whatever their annotations say."""
        return set(_STOCK_FIELDS) | ADDED_FLAGS - self.yielded_flags

    def typed_flags(self) -> dict[str, Any]:
        return {name: value for name, value in super().typed_flags().items() if name not in self.yielded_flags}

    def declared_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in super().declared_defaults().items() if name not in self.yielded_flags}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle as the script's class, and name nothing of ours, so that ``training_args.bin`` loads without us."""
        state = _converting_names(dict(vars(self)), _without_our_type)
        return methodcaller("__new__", self.script_class), (self.script_class,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_converting_names(state, lambda name: Name(name) if type(name) is str else name))


def _without_our_type(name: Any) -> Any:
    if not isinstance(name, Name):
        return name
    return OptimizerNames(name) if name in list(OptimizerNames) else str(name)


def _converting_names(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of an object's attributes in which the names of the optimizer and the schedule are converted."""
    names = {flag: convert(state[flag]) for flag in ("optim", "lr_scheduler_type")}
    written = state.get("written_flags") or {}
    entries = {flag: written[flag] | {"shown": convert(written[flag]["shown"])} for flag in names.keys() & written}
    return state | names | {"written_flags": written | entries}


def classes_for_parser(dataclass_types: Any) -> Any:
    """The dataclasses of an ``HfArgumentParser``, with our flags in the one that holds the training arguments."""
    if isinstance(dataclass_types, type):
        return classes_for_parser([dataclass_types])[0]
    classes = list(dataclass_types)
    taken = ADDED_FLAGS.intersection(field.name for each in classes for field in dataclasses.fields(each))
    return [
        arguments_class(each, taken)
        if isinstance(each, type) and issubclass(each, transformers.TrainingArguments)
        else each
        for each in classes
    ]


@cache
def arguments_class(script_class: Any, taken: frozenset[str] = frozenset()) -> Any:
    """The subclass of ``script_class`` that has our flags, except for those whose names are ``taken``."""
    if issubclass(script_class, ArgumentsMixin):
        return script_class
    script_fields = script_class.__dataclass_fields__
    if hidden := sorted(script_fields.keys() & vars(ArgumentsMixin).keys() - _OUR_FIELDS.keys()):
        raise InputError(f"{script_class.__name__}.{hidden[0]} has the name of a method that hf-lr-extras needs")

    yielded = taken | ADDED_FLAGS.intersection(script_fields)
    hints = inspect.get_annotations(TrainerFlags)
    fields = {name: _our_field(name, script_fields.get(name)) for name in _OUR_FIELDS if name not in yielded}
    fields |= {name: dataclasses.field(default=None, init=False) for name in yielded - script_fields.keys()}
    for name in yielded & script_fields.keys():
        fields[name], hints[name] = script_fields[name], get_type_hints(script_class)[name]
    namespace = fields | {"__annotations__": hints, "script_class": script_class, "yielded_flags": yielded}
    namespace |= {"__module__": script_class.__module__, "__doc__": script_class.__doc__}

    bases = ScriptArgumentsMixin, script_class
    if not _has_generated_init(script_class):
        # A handwritten __init__ stays in charge. The generated one that it calls through super() has to be ours.
        generated = next(filter(_has_generated_init, script_class.__mro__))
        bases, namespace["__init__"] = (script_class, arguments_class(generated, taken)), script_class.__init__
    return dataclasses.dataclass(repr=False, eq=False)(type(script_class.__name__, bases, namespace))


def _our_field(name: str, script_field: Any) -> Any:
    """Our declaration of a flag. If the script declares it too, we keep its aliases and show its default."""
    field: Any = copy(_OUR_FIELDS[name])
    if script_field is not _STOCK_FIELDS.get(name):
        default = str(declared_default(script_field)).replace("%", "%%")
        text = f"{field.metadata['help'].partition(' Default: ')[0]} Default: {default}."
        field.metadata = field.metadata | {"help": text, "aliases": script_field.metadata.get("aliases", [])}
    return field


def _has_generated_init(cls: Any) -> bool:
    """Whether a class is a dataclass whose ``__init__`` takes exactly the fields."""
    if not issubclass(cls, transformers.TrainingArguments):
        return False
    _, *parameters = inspect.signature(cls.__init__).parameters
    fields = {field.name for field in dataclasses.fields(cls) if field.init}
    return fields <= set(parameters) <= cls.__dataclass_fields__.keys()  # The last also has each InitVar.
