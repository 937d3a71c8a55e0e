"""The settings of the schedules that transformers builds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from hf_lr_extras.plan.flags import Flags, parse_length_flag
from hf_lr_extras.schedules import SCHEDULES, Run
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import InputError, number, parse_mapping

WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
_LENGTHS = ("num_decay_steps", "num_stable_steps", "timescale")


def warmup_steps(flags: Flags, run: Run) -> int:
    warmup, steps = flags.warmup_steps, run.warmup_basis or run.steps
    if flags.lr_scheduler_type in WITHOUT_WARMUP:
        return 0
    if isinstance(warmup, Span) and warmup.is_plain_number and steps is not None:
        return math.ceil(steps * float(warmup.amount))  # transformers rounds a share in floating point.
    return replace(run, steps=steps).to_steps(warmup, "warmup_steps")


def settings(flags: Flags, run: Run | None = None) -> dict[str, Any]:
    """``lr_scheduler_kwargs``, with numbers as numbers however they were typed. With ``run``, lengths are in steps."""
    values = parse_mapping(flags.lr_scheduler_kwargs, "lr_scheduler_kwargs")
    for key, value in values.items():
        with suppress(InputError):
            values[key] = number(value)
        if key in _LENGTHS and run is not None:
            values[key] = run.to_steps(parse_length_flag(key, value), key)
    return values


def describe(flags: Flags, run: Run) -> str:
    values = {"peak_lr": run.peak_lr, "warmup_steps": warmup_steps(flags, run), **settings(flags, run)}
    return f"{flags.lr_scheduler_type}({', '.join(f'{key}={value}' for key, value in values.items())})"


@contextmanager
def explaining_errors(flags: Flags) -> Iterator[None]:
    """If transformers refuses the settings, name the flag, and any of our schedules that the settings would fit."""
    try:
        yield
    except (TypeError, ValueError) as error:
        given, fitting = settings(flags), []
        for name, kind in SCHEDULES.items() if given else ():
            with suppress(InputError):
                fitting.append(kind.parse(given, name).name)
        hint = f". These settings fit the lr_scheduler_type {' or '.join(fitting)}" if fitting else ""
        raise InputError(f"lr_scheduler_kwargs of {flags.lr_scheduler_type}: {error}{hint}") from None
