"""The flags that a plan is made from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from hf_lr_extras.optim.settings import Beta
from hf_lr_extras.schedules import Schedule, make_schedule
from hf_lr_extras.settings import InputError, NonNegative, Number, Settings, Whole, converted, parse_mapping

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
"""The flags for which it matters whether they were typed."""


class Flags(Settings):
    """Every flag that bears on the rate."""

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
