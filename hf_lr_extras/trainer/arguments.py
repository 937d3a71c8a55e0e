"""``TrainingArguments`` whose stock flags also take our names.

A flag that is left out is ``None`` on the way in. Transformers reads its settings from the same fields, so they are
then filled with the values in effect. ``written_flags`` lists the filled fields, each with what had been typed and
its default, and an assignment takes its field off that list. Plans are made from the typed flags only.
"""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from typing import TYPE_CHECKING, Any, Self

import transformers
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from hf_lr_extras.plan import stock
from hf_lr_extras.plan.flags import LOOP_FLAGS, STOCK_DEFAULTS, Flags
from hf_lr_extras.plan.inheritance import NEVER_INHERITED
from hf_lr_extras.plan.optimizer_config import load_optimizer_config
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import InputError, parse_mapping, present, unknown
from hf_lr_extras.trainer import deepspeed_launch
from hf_lr_extras.trainer.fields import Name, declared_default, plain, with_annotated_types
from hf_lr_extras.trainer.fields import flag as flag  # The example scripts, which users copy, import it from here.
from hf_lr_extras.trainer.flags import LIMIT_LEFT_OUT, TrainerFlags

_Stock = transformers.TrainingArguments if TYPE_CHECKING else object
_LEFT_OUT = (None, -1, LIMIT_LEFT_OUT)


@dataclass
class ArgumentsMixin(TrainerFlags, _Stock):  # type: ignore[misc, valid-type]
    """Adds our schedules and optimizers to any subclass of ``transformers.TrainingArguments``. List it first."""

    _subclass_defaults = {}  # type: dict[str, Any]  # noqa: RUF012 (an annotation would make it a flag)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.TrainingArguments in order[: order.index(ArgumentsMixin)]:
            raise TypeError(f"{cls.__name__} must list ArgumentsMixin before its other bases")
        cls._subclass_defaults = cls._subclass_defaults | _take_defaults(cls)
        if "__post_init__" in vars(cls):
            cls.__post_init__ = _with_defaults_filled(cls.__post_init__)  # type: ignore[method-assign]
        if not inspect.get_annotations(cls):  # A bare `class Config(ArgumentsMixin, Other): pass` needs no decorator.
            dataclass(cls)

    def __post_init__(self) -> None:
        self._read_typed_flags()
        plan = self.plan()
        self.check(plan)
        if plan.flags.lr_scheduler_kwargs is not None:
            settings = (
                parse_mapping(plan.flags.lr_scheduler_kwargs, "") if plan.schedule else stock.settings(plan.flags)
            )
            self.lr_scheduler_kwargs = settings
        self.fill_from(plan)
        self.fill_derived_flags()

        # transformers checks these flags against closed lists and types, so it gets values of its own for a moment.
        self.fill(**{name: value for name, value in STOCK_DEFAULTS.items() if type(getattr(self, name)) in (Name, str)})
        typed, before = self.typed_flags(), dict(vars(self))
        super().__post_init__()
        # The class that we extend may set a flag from one of its own, as warmup_steps from warmup_ratio.
        kept = [name for name in self._written if name not in Flags.model_fields or getattr(self, name) == before[name]]
        self.written_flags = {name: self._written[name] | {"shown": getattr(self, name)} for name in kept}
        self._derived_defaults = {name: plain(getattr(self, name)) for name in LOOP_FLAGS if name not in typed}
        self.fill_from(self.plan())

    def _read_typed_flags(self) -> None:
        """Bring every field back to what was typed. In a copy, some fields arrive filled."""
        written = parse_mapping(self.written_flags, "written_flags")
        # A copy keeps the original's defaults even in another class, as when TRL makes an SFTConfig of plain arguments.
        self._copied_defaults = {name: entry["default"] for name, entry in written.items() if "default" in entry}
        filled = {
            name: entry["typed"]
            for name, entry in written.items()
            if getattr(self, name) == entry["shown"] and type(getattr(self, name)) is type(entry["shown"])
        }
        self.save_total_limit = None if self.save_total_limit == LIMIT_LEFT_OUT else self.save_total_limit or 0
        self.__dict__.update(filled, written_flags=None)
        names = self.flags_to_convert() & {item.name for item in dataclasses.fields(self) if item.init}
        for name, value in with_annotated_types(type(self), {name: getattr(self, name) for name in names}).items():
            setattr(self, name, value)
        if self.optimizer_config is not None:
            self.optimizer_config = load_optimizer_config(self.optimizer_config)

    def flags_to_convert(self) -> set[str]:
        """The flags whose values are converted to their annotated types."""
        return set(self.__dataclass_fields__)

    def check(self, plan: Plan) -> None:
        """Refuse flags that this kind of run cannot follow."""
        if plan.timeline.seconds:
            raise InputError("max_steps is a time, which only hf-lr-extras pretrain can measure; give steps or tokens")

    def fill_derived_flags(self) -> None:
        """Fill the flags that follow from other flags or from the launch, before transformers reads them."""
        launched = deepspeed_launch.precision(self.deepspeed)
        if launched in ("bf16", "fp16") and not (self.bf16 or self.fp16):  # transformers would refuse the mismatch.
            self.fill(**{launched: True})

    # What was typed, and what was filled in.

    @property
    def _written(self) -> dict[str, Any]:
        return vars(self).get("written_flags") or {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_derived_defaults" in vars(self) and name in self._written:  # Only once the object is built.
            self.__dict__["written_flags"] = {key: entry for key, entry in self._written.items() if key != name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_derived_defaults": {}} | state)
        if version_1 := self.__dict__.pop("flags_not_given", None):
            self.written_flags = {name: {"typed": None, "shown": state[name]} for name in version_1}

    def typed_flags(self) -> dict[str, Any]:
        """The flags that were typed or assigned. Those that we do not redeclare count if they are not the default."""
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.init}
        values |= {name: entry["typed"] for name, entry in self._written.items()}
        if str(values["max_steps"]).startswith("-"):  # That is how transformers says "none".
            values["max_steps"] = None
        given = {name: plain(value) for name, value in present(values).items() if name != "written_flags"}
        return {name: value for name, value in given.items() if value != self.__dataclass_fields__[name].default}

    def fill(self, **values: Any) -> None:
        """Put values in effect into fields, and keep a note of what had been typed there."""
        typed, defaults = self.typed_flags(), self.declared_defaults()
        entries = {name: {"typed": typed.get(name), "shown": value} for name, value in values.items()}
        for name in entries.keys() & defaults.keys():
            entries[name]["default"] = defaults[name]
        self.__dict__.update(values, written_flags=self._written | entries)

    def declared_defaults(self) -> dict[str, Any]:
        """The defaults of the class that we are mixed into, or of the arguments that these were copied from."""
        bases = [vars(cls).get("__dataclass_fields__", {}) for cls in type(self).__mro__]
        defaults = {}
        for name in (*Flags.model_fields, *LOOP_FLAGS):
            declared = (declared_default(base[name]) for base in bases if name in base)
            defaults[name] = next((each for each in declared if each not in _LEFT_OUT), None)
        return defaults | self._subclass_defaults | vars(self).get("_copied_defaults", {})

    def default_flags(self) -> dict[str, Any]:
        """The values of flags that are left out."""
        return self.declared_defaults() | vars(self).get("_derived_defaults", {})

    def record(self, resumes: bool = False) -> Record:
        """The record of these flags, for a new run or for one that ``resumes``."""
        typed = self.typed_flags()
        typed = {name: value for name, value in typed.items() if name not in NEVER_INHERITED}
        savable = {k: v for k, v in typed.items() if k in Flags.model_fields or isinstance(v, str | int | float)}
        if self._subclass_defaults and not resumes:
            # As if typed, a subclass's warm-up also holds under a schedule that has a default of its own.
            with suppress(InputError):  # Where a setting such as peak_lr contradicts them, they stay mere defaults.
                return Plan.of(Record(self._subclass_defaults | savable, self.default_flags())).record
        return Record(savable, self.default_flags())

    def plan(self) -> Plan:
        return Plan.of(self.record())

    def fill_from(self, plan: Plan) -> None:
        """Fill the fields with a plan's values in effect."""
        typed, known = self.typed_flags(), self.default_flags() | plan.record.values
        values = {name: known[name] for name in known.keys() & self.__dataclass_fields__.keys() - typed.keys()}
        for name, value in values.items():
            if isinstance(getattr(self, name), Enum) and name not in STOCK_DEFAULTS:
                values[name] = type(getattr(self, name))(value)
        values |= {name: getattr(plan.flags, name) for name in STOCK_DEFAULTS}
        if isinstance(warmup := values["warmup_steps"], Span):
            values["warmup_steps"] = float(warmup.amount) if warmup.is_plain_number else warmup.text
        for name, enum in (("optim", OptimizerNames), ("lr_scheduler_type", SchedulerType)):
            values[name] = enum(values[name]) if values[name] in list(enum) else Name(values[name])
        if "optim" not in typed:  # As a Name, a copy can tell the default from the same optimizer when it is typed.
            values["optim"] = Name(plain(values["optim"]))
        by_epochs = plan.flags.max_steps is None and plan.record.cooldown is None
        self.fill(**values | {"max_steps": -1 if by_epochs or plan.steps is None else plan.steps})

    # The stock methods that would not know our names.

    def get_warmup_steps(self, num_training_steps: int) -> int:
        plan = self.plan().with_record(fixed_steps=num_training_steps)
        is_grouped = plan.rules or plan.flags.layerwise_lr_decay != 1
        needs_our_trainer = plan.schedule or is_grouped or isinstance(plan.flags.max_steps, Span) or self.cooldown
        if needs_our_trainer and not vars(self).get("_has_our_trainer"):  # A stock Trainer would drop those flags.
            raise TypeError(
                "A Trainer without TrainerMixin cannot use hf-lr-extras' flags. Take hf_lr_extras.Trainer, or put "
                "TrainerMixin before the trainer's class and ArgumentsMixin before the class of its arguments"
            )
        return stock.warmup_steps(plan.flags, plan.run)

    def set_optimizer(self, name: str = "adamw_torch", *args: Any, **kwargs: Any) -> Self:
        passed = self._call_stock_setter(super().set_optimizer, STOCK_DEFAULTS["optim"], *args, **kwargs)
        flags = {"beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
        for key in {"learning_rate", "weight_decay", *flags} - passed:
            setattr(self, flags.get(key, key), None)
        self.optim = name
        self.fill_from(self.plan())
        return self

    def set_lr_scheduler(self, name: str = "linear", *args: Any, **kwargs: Any) -> Self:
        if name not in SCHEDULES and name not in STOCK_SCHEDULES:
            raise unknown("lr_scheduler_type", name, [*SCHEDULES, *STOCK_SCHEDULES])
        if "warmup_steps" not in self._call_stock_setter(super().set_lr_scheduler, "linear", *args, **kwargs):
            self.warmup_steps = None
            self.fill(warmup_steps=0)
        # The schedule's settings may be assigned next, so only the Trainer can check them.
        self.lr_scheduler_type = Name(name) if name in SCHEDULES else SchedulerType(name)
        return self

    @staticmethod
    def _call_stock_setter(setter: Any, *args: Any, **kwargs: Any) -> set[str]:
        setter(*args, **kwargs)
        return set(inspect.signature(setter).bind(*args, **kwargs).arguments)

    def to_dict(self) -> dict[str, Any]:
        written = {name: entry | {"shown": plain(entry["shown"])} for name, entry in self._written.items()}
        return {name: plain(value) for name, value in super().to_dict().items()} | {"written_flags": written}


def _unset(name: str) -> Any:
    """What a field holds on the way in if its flag is left out."""
    return LIMIT_LEFT_OUT if name == "save_total_limit" else None


def _take_defaults(cls: type) -> dict[str, Any]:
    """Replace the defaults that a subclass declares for inherited flags with "left out", and return them."""
    taken = {}
    inherited = transformers.TrainingArguments.__dataclass_fields__.keys() & {*Flags.model_fields, *LOOP_FLAGS}
    for name in vars(cls).keys() & inspect.get_annotations(cls).keys() & inherited:
        declared = vars(cls)[name]
        field = copy(declared) if isinstance(declared, dataclasses.Field) else dataclasses.field(default=declared)
        if field.init and (default := declared_default(field)) not in _LEFT_OUT:
            field.default, field.default_factory = _unset(name), dataclasses.MISSING
            taken[name] = default
            setattr(cls, name, field)
    return taken


def _with_defaults_filled(post_init: Callable[..., None]) -> Callable[..., None]:
    """A subclass's ``__post_init__`` may read a flag before it calls ours, so it finds the defaults in place."""

    @wraps(post_init)
    def filled(args: Any, *init_vars: Any) -> None:
        defaults = args.declared_defaults() | {"max_steps": args.declared_defaults()["max_steps"] or -1}
        left_out = {name: value for name, value in defaults.items() if getattr(args, name) == _unset(name)}
        entries = {name: {"typed": None, "shown": value} for name, value in left_out.items()}
        vars(args).update(left_out, written_flags=entries | parse_mapping(args.written_flags, "written_flags"))
        post_init(args, *init_vars)

    return filled


def record_of(args: Any, resumes: bool = False) -> Record:
    """The record of our arguments, or of stock ones, in which every flag counts as typed."""
    if isinstance(args, ArgumentsMixin):
        return args.record(resumes)
    typed = present({name: plain(getattr(args, name, None)) for name in (*Flags.model_fields, *LOOP_FLAGS)})
    return Record({name: value for name, value in typed.items() if (name, value) != ("max_steps", -1)}, {})


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """``transformers.TrainingArguments`` with our schedules and optimizers."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    """``transformers.Seq2SeqTrainingArguments`` with our schedules and optimizers."""
