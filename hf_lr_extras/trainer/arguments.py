"""``TrainingArguments`` whose stock flags also take our names.

Transformers reads its settings from these fields, so they show the values in effect. ``write`` is the one place that
sets them, and it remembers what was typed. A plan is always made from that, never from what was shown.
"""

import argparse
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Self, get_args

import transformers
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from hf_lr_extras.optim import registry
from hf_lr_extras.plan.flags import STOCK_DEFAULTS, Flags
from hf_lr_extras.plan.optimizer_config import load_optimizer_config
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import Number, Text, Whole, converted, parse_mapping, unknown
from hf_lr_extras.trainer.engines import precision_of_deepspeed

_Stock = transformers.TrainingArguments if TYPE_CHECKING else object
_OPTIMIZERS = registry.names_by_flag() + registry.stock_names()
_READERS: dict[type, Any] = {bool: bool, int: Whole, float: Number, str: Text}


class Name(str):
    """One of our names, with the ``value`` that transformers expects of its enums."""

    @property
    def value(self) -> str:
        return str(self)


def flag(text: str, default: Any = None) -> Any:
    """A dataclass field with its help text."""
    return field(default=default, kw_only=True, metadata={"help": text.replace("%", "%%")})


def _redeclared(text: str, default: Any = None) -> Any:
    """``None`` stands for a flag that was not typed. The field keeps its place among the positional ones."""
    return field(default=default, metadata={"help": text.replace("%", "%%")})


@dataclass
class ArgumentsMixin(_Stock):  # type: ignore[misc, valid-type]
    """Adds our schedules and optimizers to any subclass of ``transformers.TrainingArguments``. List it first."""

    max_steps: int | str | None = _redeclared('The length of the run: steps, "2 epochs" or "5B tokens".', -1)
    learning_rate: float | None = _redeclared("The peak rate. Default: the schedule's peak_lr, else 5e-5.")
    lr_scheduler_type: str | None = _redeclared(f"One of {', '.join([*SCHEDULES, *STOCK_SCHEDULES])}. Default: linear.")
    warmup_steps: float | str | None = _redeclared('Steps, a share of the run (0.1, "10%"), "2 epochs" or "5B tokens".')
    optim: str | None = _redeclared(f"One of {', '.join(_OPTIMIZERS)}. Default: AdamW, ours for 16-bit weights.")
    adam_beta1: float | None = _redeclared("The first moment's decay in RAdam, Adam and AdamW. Default: 0.9.")
    adam_beta2: float | None = _redeclared("The second moment's decay in RAdam, Adam and AdamW. Default: 0.999.")
    adam_epsilon: float | None = _redeclared("The epsilon of RAdam, Adam and AdamW. Default: 1e-8.")
    weight_decay: float | None = _redeclared("The weight decay; biases and norms get none. Default: 0.")

    optimizer_config: dict | str | None = flag("A YAML or JSON file with one optimizer and its learning_rate block.")
    lr_groups: dict | str | None = flag(
        "Maps regular expressions over parameter names to a rate multiplier or to a schedule of their own."
    )
    layerwise_lr_decay: float | None = flag("Each layer's rate is this share of the rate of the layer above it.")
    tokens_per_step: int | None = flag("Tokens in one update over all devices; it allows lengths in tokens.")
    cooldown: float | str | None = flag(
        "With a checkpoint: go from its rate straight down to 0 over this length, and end."
    )
    # For each field that we set, its "typed" and its "shown" value. As a field, it survives to_dict() and replace().
    written_flags: dict | str | None = flag(argparse.SUPPRESS)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.TrainingArguments in order[: order.index(ArgumentsMixin)]:
            raise TypeError(f"{cls.__name__} must list ArgumentsMixin before its other bases")
        if not inspect.get_annotations(cls):  # A bare `class Config(ArgumentsMixin, Other): pass` needs no decorator.
            dataclass(cls)

    def __post_init__(self) -> None:
        for name, entry in parse_mapping(self.written_flags, "written_flags").items():  # These are a copy's.
            if getattr(self, name) == entry["shown"]:
                setattr(self, name, entry["typed"])
        self.written_flags = None
        self._read_as_typed()
        if self.optimizer_config is not None:
            self.optimizer_config = load_optimizer_config(self.optimizer_config)
        self.settle()
        plan = self.plan()
        if (settings := plan.flags.lr_scheduler_kwargs) is not None:
            self.lr_scheduler_kwargs: Any = parse_mapping(settings, "") if plan.schedule else plan.stock_settings()

        # transformers checks these against closed lists and types, so for that moment it is shown values of its own.
        self.show(plan)
        self.write(
            **{name: value for name, value in STOCK_DEFAULTS.items() if type(getattr(self, name)) in (Name, str)}
        )
        typed = {name: entry["typed"] for name, entry in self._written().items()}
        before = {name: getattr(self, name) for name in STOCK_DEFAULTS}
        super().__post_init__()
        # The class that we extend may set a flag from one of its own, as warmup_steps from warmup_ratio.
        typed |= {name: plain(getattr(self, name)) for name, value in before.items() if getattr(self, name) != value}
        self.written_flags = {name: {"typed": value, "shown": getattr(self, name)} for name, value in typed.items()}
        self.show(self.plan())

    def settle(self) -> None:
        """Where a subclass checks its own flags and writes what follows from them, before transformers does."""
        launched = precision_of_deepspeed(self.deepspeed)
        if launched in ("bf16", "fp16") and not (self.bf16 or self.fp16):  # transformers would refuse the mismatch.
            self.write(**{launched: True})

    @classmethod
    def field_types(cls) -> dict[str, set[Any]]:
        """The alternatives in each flag's annotation."""
        hints = {name: hint for base in reversed(cls.__mro__) for name, hint in inspect.get_annotations(base).items()}
        names = (item.name for item in dataclasses.fields(cls) if item.init)
        return {name: set(get_args(hints[name]) if "|" in str(hints[name]) else [hints[name]]) for name in names}

    def _read_as_typed(self) -> None:
        """Convert the text that YAML and the command line leave, and put defaults in place of ``null``."""
        for name, types in self.field_types().items():
            value, default = getattr(self, name), self.__dataclass_fields__[name].default
            kind, *others = types - {type(None)} or [None]
            if value is None and types <= _READERS.keys() and default is not dataclasses.MISSING:
                value = default
            elif value is False and name.endswith("_strategy"):
                value = "no"
            elif kind in _READERS and not others and type(value) in (str, int, float) and _is_misread(value, kind):
                value = converted(name, _READERS[kind], value)
            setattr(self, name, value)

    # What was typed, and what is shown.

    def _written(self) -> dict[str, Any]:
        """The entries of the fields that still hold the very object that we put there. Any other has been assigned."""
        entries: Any = self.written_flags or {}
        return {name: entry for name, entry in entries.items() if getattr(self, name) is entry["shown"]}

    def typed_flags(self) -> dict[str, Any]:
        """Every field as it was typed or assigned."""
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.init}
        values |= {name: entry["typed"] for name, entry in self._written().items()}
        return {name: plain(value) for name, value in values.items() if name != "written_flags"}

    def write(self, **values: Any) -> None:
        """Show other values in some fields than were typed."""
        typed, written = self.typed_flags(), self._written()
        for name, value in values.items():
            shown = float(repr(value)) if type(value) is float else value  # An object that no assignment can bring.
            written[name] = {"typed": typed[name], "shown": shown}
            setattr(self, name, shown)
        self.written_flags = written

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"written_flags": self._written()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if version_1 := self.__dict__.pop("flags_not_given", None):
            self.written_flags = {name: {"typed": None, "shown": state[name]} for name in version_1}
        entries: Any = self.written_flags or {}
        self.__dict__.update({name: entry["shown"] for name, entry in entries.items()})

    def default_flags(self) -> dict[str, Any]:
        """The values of flags that are not typed: those of the class that we are mixed into."""
        bases = [vars(cls).get("__dataclass_fields__", {}) for cls in type(self).__mro__]
        return {
            name: plain(next(base[name].default for base in bases if name in base and base[name].default is not None))
            for name in STOCK_DEFAULTS
        }

    def plan(self, defaults: dict[str, Any] | None = None) -> Plan:
        """Check the flags as they are now. It changes nothing."""
        return Plan.read(self.typed_flags(), self.default_flags() | (defaults or {}))

    def show(self, plan: Plan) -> None:
        """Write the stock fields from a plan."""
        values = {name: getattr(plan.flags, name) for name in STOCK_DEFAULTS}
        if isinstance(warmup := values["warmup_steps"], Span):
            values["warmup_steps"] = float(warmup.amount) if warmup.is_plain_number else warmup.text
        elif "warmup_steps" not in plan.typed:
            values["warmup_steps"] = float(warmup)
        for name, enum in (("optim", OptimizerNames), ("lr_scheduler_type", SchedulerType)):
            values[name] = enum(values[name]) if values[name] in list(enum) else Name(values[name])
        by_epochs = plan.length is None and plan.cooldown is None
        self.write(**values, max_steps=-1 if by_epochs or plan.steps is None else plan.steps)

    # The stock methods that would not know our names.

    def get_warmup_steps(self, num_training_steps: int) -> int:
        plan = self.plan()
        if (
            plan.schedule
            or plan.rules
            or plan.flags.layerwise_lr_decay != 1
            or isinstance(plan.length, Span)
            or self.cooldown
        ):
            _refuse_other_trainers("transformers.", "create_scheduler")
        return plan.sized(None, steps=num_training_steps).stock_warmup()

    def set_optimizer(self, name: str = "adamw_torch", *args: Any, **kwargs: Any) -> Self:
        passed = self._call_stock_setter(super().set_optimizer, STOCK_DEFAULTS["optim"], *args, **kwargs)
        flags = {"beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
        for key in {"learning_rate", "weight_decay", *flags} - passed:
            setattr(self, flags.get(key, key), None)
        self.optim = name
        self.show(self.plan())
        return self

    def set_lr_scheduler(self, name: str = "linear", *args: Any, **kwargs: Any) -> Self:
        if name not in SCHEDULES and name not in STOCK_SCHEDULES:
            raise unknown("lr_scheduler_type", name, [*SCHEDULES, *STOCK_SCHEDULES])
        if "warmup_steps" not in self._call_stock_setter(super().set_lr_scheduler, "linear", *args, **kwargs):
            self.warmup_steps = None
            self.write(warmup_steps=0.0)
        # The schedule's settings may be assigned next, so only the Trainer can check them.
        self.lr_scheduler_type = Name(name) if name in SCHEDULES else SchedulerType(name)
        return self

    @staticmethod
    def _call_stock_setter(setter: Any, *args: Any, **kwargs: Any) -> set[str]:
        setter(*args, **kwargs)
        return set(inspect.signature(setter).bind(*args, **kwargs).arguments)

    def to_dict(self) -> dict[str, Any]:
        if type(self) in (TrainingArguments, Seq2SeqTrainingArguments):
            _refuse_other_trainers("trl.", "__init__")
        written = {name: entry | {"shown": plain(entry["shown"])} for name, entry in self._written().items()}
        return {name: plain(value) for name, value in super().to_dict().items()} | {"written_flags": written}


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Name | Enum) else value


def _is_misread(value: Any, kind: type) -> bool:
    """A whole number serves as a float or a switch as it is."""
    return type(value) is not kind and not (type(value) is int and kind in (float, bool))


def _refuse_other_trainers(package: str, method: str) -> None:
    """Explain, if our caller was called by that method of a Trainer which would drop our flags or choke on them."""
    caller = sys._getframe(2)
    if caller.f_code.co_name == method and caller.f_globals["__name__"].startswith(package):
        raise TypeError(
            f"{type(caller.f_locals['self']).__name__} cannot use hf-lr-extras' flags. Take hf_lr_extras.Trainer, or "
            "put TrainerMixin before the trainer's class and ArgumentsMixin before the class of its arguments"
        )


@contextmanager
def taking_our_names(args: Any) -> Iterator[None]:
    """A search casts a trial's value to the type of the old one, and the stock enums would refuse our names."""
    old = {name: getattr(args, name) for name in ("optim", "lr_scheduler_type") if isinstance(args, ArgumentsMixin)}
    stand_ins = {name: Name(plain(value)) for name, value in old.items()}
    vars(args).update(stand_ins)
    yield
    vars(args).update({name: value for name, value in old.items() if getattr(args, name) is stand_ins[name]})


def plan_of(args: Any, defaults: dict[str, Any] | None = None) -> Plan:
    """The plan of our arguments, or of stock ones, in which every flag counts as typed."""
    if isinstance(args, ArgumentsMixin):
        return args.plan(defaults)
    return Plan.read({name: plain(getattr(args, name, None)) for name in Flags.model_fields}, {})


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """``transformers.TrainingArguments`` with our schedules and optimizers."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    """``transformers.Seq2SeqTrainingArguments`` with our schedules and optimizers."""
