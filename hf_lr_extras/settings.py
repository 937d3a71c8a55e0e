"""Reading and validating what users type: YAML or JSON, numbers, and errors that name the setting."""

import difflib
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError, events

SIZES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}

# The limits on settings, as text or as Python values. Whatever an alias or a second reference repeats counts again.
MOST_CHARACTERS = 1_000_000
MOST_VALUES = 20_000
MOST_LEVELS = 32


class InputError(ValueError):
    """A setting or file that the user has to correct. The commands print it without a traceback."""


class RunError(RuntimeError):
    """A run that cannot go on. The commands print it without a traceback."""


def unknown(kind: str, name: object, valid: Iterable[str], listed: int = 30) -> InputError:
    """The error for a name that is not among ``valid``, with the nearest one that is, and all if they are few."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name).lower(), [n.lower() for n in names], n=1)
    hint = "".join(f" Did you mean {n!r}?" for n in names if n.lower() in nearest)
    listing = f" Valid: {', '.join(names)}." if len(names) <= listed else ""
    return InputError(f"unknown {kind} {name!r}.{hint}{listing}")


def number(value: Any) -> int | float:
    """Read ``4e-4``, ``"4e-4"`` and ``"2_000"`` alike. Only text with no point or exponent becomes an int."""
    try:
        if isinstance(value, bool) or not math.isfinite(float(value)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{value!r} is not a finite number") from None
    return int(value) if str(value).strip().lstrip("+-").replace("_", "").isdigit() else float(value)


def whole(value: Any) -> int:
    """Read a whole number, ``1e5`` and ``3.2M`` included."""
    size = SIZES.get(str(value)[-1:].lower())
    amount = Fraction(str(number(value[:-1]))) * size if size and str(value)[0].isdigit() else number(value)
    if amount != int(amount):
        raise InputError(f"{value!r} is not a whole number")
    return int(amount)


Number = Annotated[float, BeforeValidator(number)]
Whole = Annotated[int, BeforeValidator(whole)]
NonNegative = Annotated[Number, Field(ge=0)]
Text = Annotated[str, BeforeValidator(str)]


def converted(name: str, kind: Any, value: Any) -> Any:
    """One setting's value as the type ``kind``."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(_explain({**error.errors()[0], "loc": [name]})) from None


def present(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop ``null`` entries, which count as absent."""
    return {key: value for key, value in settings.items() if value is not None}


def overridden(
    file: Mapping[str, Any], typed: Mapping[str, Any], alternatives: Iterable[tuple[str, ...]]
) -> dict[str, Any]:
    """A file's flags under the typed ones. Typing one of some alternatives also drops the file's choice among them."""
    dropped = {name for choices in alternatives if typed.keys() & set(choices) for name in choices}
    return {**{name: value for name, value in file.items() if name not in dropped}, **typed}


def _check_limits(characters: int = 0, values: int = 0, levels: int = 0) -> None:
    if characters > MOST_CHARACTERS:
        raise InputError(f"it is larger than the limit of {MOST_CHARACTERS:,} characters for settings")
    if values > MOST_VALUES:
        raise InputError(f"it has more than the limit of {MOST_VALUES:,} values, counting what aliases repeat")
    if levels > MOST_LEVELS:
        raise InputError(f"it is nested deeper than the limit of {MOST_LEVELS} levels, or holds itself")


def check_size(settings: Any) -> None:
    """Refuse Python values that are past the limits, before anything walks or prints them."""
    waiting, values, characters = [(settings, 0)], 1, 0
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, str | bytes):
            characters += len(value)
            _check_limits(characters=characters)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            values += len(value) * (2 if isinstance(value, Mapping) else 1)
            _check_limits(values=values, levels=level + 1)
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            waiting += [(part, level + 1) for part in parts]


def _load_yaml(text: str | bytes) -> Any:
    """Count before building: building recurses, and copies out whatever ``<<`` merges."""
    _check_limits(characters=len(text))
    values = 0
    unclosed: list[tuple[str | None, int]] = []  # Each list's or mapping's anchor, and the count before it.
    sizes: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        elif isinstance(event, events.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            values += 1
        _check_limits(values=values, levels=len(unclosed))
    return YAML(typ="safe", pure=True).load(text)


def parse_mapping(source: Any, what: str) -> dict[str, Any]:
    """Return the mapping that ``source`` is, or holds as YAML or JSON. A duplicate key is an error."""
    try:
        if isinstance(source, str | bytes):
            source = _load_yaml(source)
        check_size(source)
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # The others are for values like 2024-13-45.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{what}{place}: {getattr(error, 'problem', error)}") from None
    if source is not None and not isinstance(source, Mapping):
        raise InputError(f"{what} must be a mapping of names to values, not {str(source)[:60]!r}")
    return {str(key): value for key, value in present(source or {}).items()}


def read_mapping(path: str | PathLike[str]) -> dict[str, Any]:
    """Read a YAML or JSON file of settings."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    settings = parse_mapping(content, str(path))
    if not settings:
        raise InputError(f"{path} is empty: it holds no settings")
    return settings


class Settings(BaseModel):
    """A frozen, validated group of settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Turn the keys as typed into field names."""
        if strangers := given.keys() - cls.model_fields.keys():
            raise unknown("setting", min(strangers), cls.model_fields)
        return given

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        check_size(given)
        return cls.respell(present(given)) if isinstance(given, Mapping) else given

    @classmethod
    def parse(cls, given: Mapping[str, Any], what: str) -> Self:
        """Validate ``given``; ``what`` says in an error where the settings come from."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(f"{what}: " + "; ".join(map(_explain, error.errors()))) from None

    @classmethod
    def parse_some(cls, given: Mapping[str, Any], what: str) -> dict[str, Any]:
        """The settings in ``given``, validated. Others may still come from elsewhere."""
        stand_ins = {name: 0 for name, field in cls.model_fields.items() if field.is_required()}
        return {name: value for name, value in cls.parse({**stand_ins, **given}, what) if name in given}


def _explain(problem: Mapping[str, Any]) -> str:
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{place} is required"
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
        return f"{place}: {cause}" if place else cause
    is_number = problem["type"].startswith(("greater_than", "less_than"))  # Perhaps it was typed as text.
    value = problem["input"] if is_number else repr(problem["input"])
    return f"{place} is {value}, but {problem['msg'].replace('Input', 'it', 1)}"
