"""``TrainingArguments`` whose stock flags also take our names."""

import argparse
import dataclasses
import inspect
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import transformers
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES, Run
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import InputError, number, parse_mapping, unknown, whole
from hf_lr_extras.trainer.optimizer_options import BY_FILE, BY_FLAG, load_optimizer_config
from hf_lr_extras.trainer.recipe import STOCK_DEFAULTS, Flags, Recipe

_Stock = transformers.TrainingArguments if TYPE_CHECKING else object
STOCK_OPTIMIZERS = [name.value for name in OptimizerNames]
_ENUMS = {"optim": OptimizerNames, "lr_scheduler_type": SchedulerType}


class Name(str):
    """One of our names, with the ``value`` that transformers expects of its enums."""

    @property
    def value(self) -> str:
        return str(self)


def flag(text: str, default: Any = None) -> Any:
    """A dataclass field with its help text."""
    return field(default=default, kw_only=True, metadata={"help": text.replace("%", "%%")})


def _redeclared(text: str) -> Any:
    """``None`` stands for a flag that was not given. The field keeps its place among the positional ones."""
    return field(default=None, metadata={"help": text.replace("%", "%%")})


@dataclass
class ArgumentsMixin(_Stock):  # type: ignore[misc, valid-type]
    """Adds our schedules and optimizers to any subclass of ``transformers.TrainingArguments``. List it first."""

    learning_rate: float | None = _redeclared("The peak rate. Default: the schedule's peak_lr, else 5e-5.")
    lr_scheduler_type: str | None = _redeclared(f"One of {', '.join([*SCHEDULES, *STOCK_SCHEDULES])}. Default: linear.")
    warmup_steps: float | str | None = _redeclared(
        'Steps, a share of the run (0.1 or "10%"), "2 epochs" or "5B tokens".'
    )
    optim: str | None = _redeclared(f"One of {', '.join([*BY_FLAG, *STOCK_OPTIMIZERS])}. Default: AdamW.")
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
    # The values that we filled in. As a field, it survives pickling, to_dict() and dataclasses.replace().
    flags_not_given: dict | str | None = flag(argparse.SUPPRESS)

    if TYPE_CHECKING:  # Annotations here would make fields of them.
        lr_scheduler_kwargs: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.TrainingArguments in order[: order.index(ArgumentsMixin)]:
            raise TypeError(f"{cls.__name__} must list ArgumentsMixin before its other bases")
        if not inspect.get_annotations(cls):  # A bare `class Config(ArgumentsMixin, Other): pass` needs no decorator.
            dataclass(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (filled := self.__dict__.get("flags_not_given") or ()):
            self.__dict__["flags_not_given"] = {key: filled[key] for key in filled if key != name}
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        self._read_as_typed()
        if self.optimizer_config is not None:
            self.optimizer_config = load_optimizer_config(self.optimizer_config)
        recipe = self.recipe()
        if self.lr_scheduler_kwargs is not None:
            stock = recipe.schedule is None
            self.lr_scheduler_kwargs = recipe.stock_settings() if stock else parse_mapping(self.lr_scheduler_kwargs, "")

        # transformers checks these against closed lists, so it is shown values of its own.
        ours = {
            name: getattr(self, name) for name in (*_ENUMS, "warmup_steps") if type(getattr(self, name)) in (Name, str)
        }
        self.fill(**{name: STOCK_DEFAULTS[name] for name in ours})
        filled = self.flags_not_given
        super().__post_init__()
        self.fill(**ours, flags_not_given=filled)

    def fill(self, **values: Any) -> None:
        """Set fields and, unlike an assignment, leave ``flags_not_given`` as it is."""
        self.__dict__.update(values)

    def _read_as_typed(self) -> None:
        """Make numbers of the strings that YAML leaves, and put defaults in place of ``null``."""
        hints = {k: v for cls in reversed(type(self).__mro__) for k, v in inspect.get_annotations(cls).items()}
        for item in dataclasses.fields(self):
            value, hint = getattr(self, item.name, None), hints.get(item.name)
            try:
                if value is None and hint in (int, float, bool, str) and item.default is not dataclasses.MISSING:
                    value = item.default
                elif isinstance(value, str | float) and hint in (int, int | None):
                    value = whole(value)
                elif isinstance(value, str) and hint in (float, float | None):
                    value = number(value)
                elif type(value) is int and hint in (str, str | None):
                    value = str(value)
                elif value is False and item.name.endswith("_strategy"):
                    value = "no"
            except InputError as error:
                raise InputError(f"{item.name}: {error}") from None
            self.__dict__[item.name] = value

    def default_flags(self) -> dict[str, Any]:
        """The values of flags that are not given: those of the class that we are mixed into."""
        bases = [vars(cls).get("__dataclass_fields__", {}) for cls in type(self).__mro__]
        return {
            name: _plain(next(b[name].default for b in bases if name in b and b[name].default is not None))
            for name in STOCK_DEFAULTS
        }

    def given_flags(self) -> dict[str, Any]:
        """The flags that bear on the rate and were given, even if at their default."""
        filled = parse_mapping(self.flags_not_given, "flags_not_given")
        values = {name: _plain(getattr(self, name)) for name in Flags.model_fields}
        return {k: v for k, v in values.items() if v is not None and repr(v) != repr(filled.get(k))}

    def recipe(self) -> Recipe:
        """Check the flags as they are now, and set those that were not given to the values in effect."""
        given = self.given_flags()
        allowed = [*(BY_FLAG if self.optimizer_config is None else BY_FILE), *STOCK_OPTIMIZERS]
        if "optim" in given and given["optim"] not in allowed:
            raise unknown("optim", given["optim"], allowed)
        recipe = Recipe.read(given, self.default_flags())
        values = {name: getattr(recipe.flags, name) for name in STOCK_DEFAULTS}
        warmup = recipe.warmup
        if isinstance(warmup, Span):
            values["warmup_steps"] = float(warmup.amount) if warmup.is_plain_number else warmup.text
        else:  # A given 0 is an int, which tells it from the 0.0 that we fill in.
            values["warmup_steps"] = 0.0 if warmup is None else warmup
        self.__dict__["flags_not_given"] = {name: value for name, value in values.items() if name not in given}
        for name, enum in _ENUMS.items():
            values[name] = enum(values[name]) if values[name] in list(enum) else Name(values[name])
        self.fill(**values)
        return recipe

    def get_warmup_steps(self, num_training_steps: int) -> int:
        recipe = self.recipe()
        if recipe.schedule or recipe.rules or recipe.flags.layerwise_lr_decay != 1:
            _refuse_other_trainers("create_scheduler")
        return recipe.stock_warmup(Run(0.0, num_training_steps, None, self.tokens_per_step))

    def set_optimizer(self, name: str = "adamw_torch", *args: Any, **kwargs: Any) -> Self:
        stock = super().set_optimizer
        passed = inspect.signature(stock).bind(STOCK_DEFAULTS["optim"], *args, **kwargs).arguments
        stock(**passed)
        flags = {"beta1": "adam_beta1", "beta2": "adam_beta2", "epsilon": "adam_epsilon"}
        left_out = {"learning_rate", "weight_decay", *flags} - passed.keys()
        self.fill(**{flags.get(key, key): None for key in left_out}, optim=name)
        self.recipe()
        return self

    def set_lr_scheduler(self, name: str = "linear", *args: Any, **kwargs: Any) -> Self:
        stock = super().set_lr_scheduler
        passed = inspect.signature(stock).bind(STOCK_DEFAULTS["lr_scheduler_type"], *args, **kwargs).arguments
        stock(**passed)
        if name not in SCHEDULES and name not in STOCK_SCHEDULES:
            raise unknown("lr_scheduler_type", name, [*SCHEDULES, *STOCK_SCHEDULES])
        # The schedule's settings may be assigned next, so only the Trainer can check them.
        self.lr_scheduler_type = Name(name) if name in SCHEDULES else SchedulerType(name)
        if "warmup_steps" not in passed:
            self.warmup_steps = 0.0
            self.flags_not_given = {**parse_mapping(self.flags_not_given, ""), "warmup_steps": 0.0}
        return self

    def to_dict(self) -> dict[str, Any]:
        if type(self) in (TrainingArguments, Seq2SeqTrainingArguments):
            _refuse_other_trainers("__init__", asking="trl.")
        return {key: _plain(value) if isinstance(value, Name) else value for key, value in super().to_dict().items()}


def _refuse_other_trainers(method: str, asking: str = "transformers.") -> None:
    """Explain, if the caller's caller is that method of a Trainer which would drop or choke on our flags."""
    caller = sys._getframe(2)
    if caller.f_code.co_name == method and caller.f_globals["__name__"].startswith(asking):
        raise TypeError(
            f"{type(caller.f_locals['self']).__name__} cannot use hf-lr-extras' flags. Take hf_lr_extras.Trainer, or "
            "put TrainerMixin before the trainer's class and ArgumentsMixin before the class of its arguments"
        )


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Name | OptimizerNames | SchedulerType) else value


def flags_of(args: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given flags and the defaults, of our arguments or of stock ones."""
    if isinstance(args, ArgumentsMixin):
        return args.given_flags(), args.default_flags()
    given = {name: _plain(getattr(args, name, None)) for name in STOCK_DEFAULTS.keys() | {"lr_scheduler_kwargs"}}
    return given, {}


def recipe_of(args: Any) -> Recipe:
    return args.recipe() if isinstance(args, ArgumentsMixin) else Recipe.read(*flags_of(args))


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """``transformers.TrainingArguments`` with our schedules and optimizers."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    """``transformers.Seq2SeqTrainingArguments`` with our schedules and optimizers."""
