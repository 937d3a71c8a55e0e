"""Schedules: frozen, validated values that are pure functions of the step. Nothing here imports torch."""

from hf_lr_extras.schedules import curves, restarts, sequence  # noqa: F401  (importing registers them)
from hf_lr_extras.schedules.base import Schedule
from hf_lr_extras.schedules.lengths import Length, Run
from hf_lr_extras.schedules.registry import SCHEDULES, STOCK_SCHEDULES, make_schedule, register_schedule

__all__ = ["SCHEDULES", "STOCK_SCHEDULES", "Length", "Run", "Schedule", "make_schedule", "register_schedule"]
