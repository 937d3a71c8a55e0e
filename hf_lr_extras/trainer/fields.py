"""Declaring the fields of training arguments, and converting the text that YAML and the command line leave in them."""

import dataclasses
import inspect
from enum import Enum
from typing import Any, get_args

from hf_lr_extras import stock_declarations
from hf_lr_extras.settings import Number, Text, Whole, converted

_READERS: dict[type, Any] = {bool: bool, int: Whole, float: Number, str: Text}


class Name(str):
    """The name of an optimizer or a schedule, with the ``value`` that transformers expects of its enums."""

    @property
    def value(self) -> str:
        return str(self)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Name | Enum) else value


def flag(text: str, default: Any = None, *, positional: bool = False) -> Any:
    """A dataclass field with its help text. A ``positional`` field that redeclares a stock one keeps its position."""
    return dataclasses.field(default=default, kw_only=not positional, metadata={"help": text.replace("%", "%%")})


def stock_flag(name: str, default: Any = None) -> Any:
    """A stock field with its help and position, redeclared so that leaving it out differs from typing its default."""
    stock = stock_declarations.training_arguments().__dataclass_fields__[name]
    # HfArgumentParser lets a switch go without a value only if the switch's default is a bool.
    switch = {"nargs": "?", "const": True} if isinstance(stock.default, bool) else {}
    return dataclasses.field(default=default, metadata={"help": stock.metadata.get("help", ""), **switch})


def declared_default(field: dataclasses.Field) -> Any:
    """A field's default as a plain value; ``None`` if it has none."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return None if default is dataclasses.MISSING else plain(default)


def field_types(kind: Any) -> dict[str, set[Any]]:
    """The alternatives in the annotation of each flag of an arguments class."""
    hints = {name: hint for base in reversed(kind.__mro__) for name, hint in inspect.get_annotations(base).items()}
    names = (item.name for item in dataclasses.fields(kind) if item.init)
    return {name: set(get_args(hints[name]) if "|" in str(hints[name]) else [hints[name]]) for name in names}


def with_annotated_types(arguments_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Give each of these flags' values its annotated type, and put the default in place of a ``null``."""
    result = dict(values)
    for name, types in field_types(arguments_class).items():
        if name not in values or not types:  # An annotation that is a string gives no types.
            continue
        value, default = values[name], arguments_class.__dataclass_fields__[name].default
        kind, *others = types - {type(None)} or [None]
        if value is None and types <= _READERS.keys() and default is not dataclasses.MISSING:
            result[name] = default
        elif value is False and name.endswith("_strategy"):  # YAML reads "no" as false.
            result[name] = "no"
        elif kind in _READERS and not others and type(value) in (str, int, float) and _has_other_type(value, kind):
            result[name] = converted(name, _READERS[kind], value)
    return result


def _has_other_type(value: Any, kind: type) -> bool:
    """A whole number serves as a float or a switch as it is."""
    return type(value) is not kind and not (type(value) is int and kind in (float, bool))
