"""The flags that a plan is made from, and the other flags that a record has to know."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator

from hf_lr_extras.optim.settings import Beta
from hf_lr_extras.schedules import Schedule, make_schedule
from hf_lr_extras.schedules.lengths import parse_length
from hf_lr_extras.schedules.shapes import DECAY_SHAPES
from hf_lr_extras.settings import (
    InputError,
    NonNegative,
    Number,
    Settings,
    Whole,
    converted,
    number,
    parse_mapping,
    unknown,
)

STOCK_DEFAULTS = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "optim": "adamw_torch_fused",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
}
"""The defaults of the flags that ``optim_args``, ``optimizer_config`` or a schedule can also set.

A typed flag has to agree with such a setting. A default is overridden by it.
"""
EVALUATION_FLAGS = (
    "eval_strategy",
    "eval_steps",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
)
LOOP_FLAGS = (
    *("max_grad_norm", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed"),
    *("logging_strategy", "logging_steps", "save_strategy", "save_steps", "save_total_limit", *EVALUATION_FLAGS),
)
"""The flags of the training loop that a resumed Trainer takes over from its checkpoint."""
DATA_FLAGS = (
    *("train_file", "dataset_name", "train_weights", "validation_file", "validation_share", "cluster_file"),
    *("sequence_column", "allow_nucleotides"),
)
"""The flags that decide which proteins are trained on and which are held out."""
_PATHS = ("train_file", "validation_file", "cluster_file", "wild_type", "mutations", "cache_dir")
_PATHS_OR_TEXT = ("dataset_name", "model_name_or_path", "optimizer_config", "deepspeed", "fsdp_config")


def _known_shape(name: str) -> str:
    if name not in DECAY_SHAPES:
        raise unknown("shape", name, DECAY_SHAPES)
    return name


def _ema_decay(value: Any) -> float | str:
    with suppress(InputError):
        if value == "auto" or 0 <= (value := float(number(value))) < 1:
            return value
    raise InputError(f'{value!r} should be "auto", a decay below 1 such as 0.999, or 0 for no average')


class Flags(Settings):
    """The flags of the optimizer, the schedule, the length and the weight average."""

    learning_rate: NonNegative
    lr_scheduler_type: str
    warmup_steps: Any
    optim: str
    adam_beta1: Beta
    adam_beta2: Beta
    adam_epsilon: NonNegative
    weight_decay: NonNegative
    max_steps: Any = None
    num_train_epochs: NonNegative | None = None
    cooldown: Any = None
    cooldown_shape: Annotated[str, AfterValidator(_known_shape)] = "linear"
    ema_decay: Annotated[float | str, PlainValidator(_ema_decay)] = 0.0
    lr_scheduler_kwargs: Any = None
    optim_args: Any = None
    optimizer_config: Any = None
    lr_groups: Any = None
    layerwise_lr_decay: Annotated[Number, Field(gt=0, le=1)] = 1.0
    tokens_per_step: Annotated[Whole, Field(gt=0)] | None = None


@dataclass(frozen=True)
class GroupRule:
    """What the parameters whose names match a pattern get: a multiple of the main curve, or a schedule of their own."""

    pattern: str
    multiplier: float = 1.0
    schedule: Schedule | None = None

    @classmethod
    def parse(cls, pattern: str, value: Any) -> "GroupRule":
        try:
            re.compile(pattern)
            if isinstance(value, Mapping):
                return cls(pattern, schedule=make_schedule(**parse_mapping(value, "schedule")))
            return cls(pattern, converted("multiplier", NonNegative, value))
        except re.error as error:
            raise InputError(f"lr_groups: {pattern!r} is not a regular expression: {error}") from None
        except InputError as error:
            raise InputError(f"lr_groups: {pattern!r}: {error}") from None


def parse_length_flag(name: str, value: Any) -> Any:
    """Steps, a ``Span``, or ``None`` for a flag that is not given."""
    try:
        return None if value is None else parse_length(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def with_absolute_paths(flags: Mapping[str, Any], working_dir: Path) -> dict[str, Any]:
    """A value that may also be JSON or a name on the Hub is taken for a path only if that path exists."""

    def absolute(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(name, each) for each in value]
        path = working_dir / os.path.expanduser(value) if isinstance(value, str) else None
        return str(path) if path and (name in _PATHS or os.path.exists(path)) else value

    return {name: absolute(name, value) if name in _PATHS + _PATHS_OR_TEXT else value for name, value in flags.items()}
