"""Schedules by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from hf_lr_extras.schedules.base import Schedule
from hf_lr_extras.settings import InputError, unknown

SCHEDULES: dict[str, type[Schedule]] = {}
# The stock names are listed here so that a typo gets a hint without importing transformers. A test checks the list.
STOCK_SCHEDULES = (
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "reduce_lr_on_plateau",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
    "greedy",
)

ScheduleClass = TypeVar("ScheduleClass", bound=type[Schedule])


def register_schedule(name: str) -> Callable[[ScheduleClass], ScheduleClass]:
    """Decorate a subclass of ``Schedule`` to make it usable as ``name`` wherever a schedule is named."""

    def register(cls: ScheduleClass) -> ScheduleClass:
        if not (isinstance(cls, type) and issubclass(cls, Schedule)):
            raise TypeError(f"register_schedule({name!r}) decorates a subclass of hf_lr_extras.Schedule")
        holder = SCHEDULES.get(name, cls)
        # The same class may register again, as when a notebook cell is run twice.
        if name in STOCK_SCHEDULES or (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InputError(f"the schedule name {name!r} is taken")
        cls.name = name
        SCHEDULES[name] = cls
        return cls

    return register


def make_schedule(name: Any = None, **settings: Any) -> Schedule:
    """Build and validate one of our schedules, or a registered one."""
    if name is None:
        raise InputError(f"the schedule needs a name, one of {', '.join(sorted(SCHEDULES))}")
    if str(name) not in SCHEDULES:
        raise unknown("schedule", name, SCHEDULES)
    return SCHEDULES[name].parse(settings, name)
