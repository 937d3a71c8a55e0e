"""The rate of every update: of a schedule, of a set of training flags, and of a run that was logged."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from hf_lr_extras.schedules import SCHEDULES, Run, Schedule, make_schedule
from hf_lr_extras.schedules.lengths import parse_warmup_flag
from hf_lr_extras.schedules.plot import Curve, turning_points
from hf_lr_extras.settings import InputError, number, parse_mapping
from hf_lr_extras.study.run_log import RunLog

MOST_STEPS = 10_000_000
_SAMPLES = 4000
# Our schedules with the same rates as the common stock ones, whose own code would take an import of torch.
_STOCK_EQUIVALENTS = {
    "linear": "wsd",
    "cosine": "linear_ramp_to_cosine",
    "constant": "linear_ramp_to_constant",
    "constant_with_warmup": "linear_ramp_to_constant",
}


def check_length(steps: int) -> None:
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"a forecast takes runs of 1 to {MOST_STEPS:,} steps, not {steps:,}")


def rates_of_curve(curve: Curve, steps: int) -> np.ndarray:
    """Exact for a short run. For a long one, straight lines join the curve's turning points and 4,000 other steps."""
    check_length(steps)
    turns = [step for turn in turning_points(curve, 0, steps) for step in (turn - 1, turn) if 0 <= step < steps]
    samples = np.concatenate([np.linspace(0, steps - 1, _SAMPLES), np.geomspace(1, steps, 200) - 1, turns])
    sampled = np.unique(samples.round().astype(int))
    return np.interp(np.arange(steps, dtype=float), sampled, [curve(step) for step in sampled.tolist()])


def schedule_of_flags(flags: Mapping[str, Any], run: Run) -> Schedule:
    """The resolved schedule that ``lr_scheduler_type``, ``lr_scheduler_kwargs`` and ``warmup_steps`` describe."""
    name = str(flags.get("lr_scheduler_type", "linear"))
    settings = parse_mapping(flags.get("lr_scheduler_kwargs"), "lr_scheduler_kwargs")
    warmup = 0 if name == "constant" else parse_warmup_flag(flags.get("warmup_steps") or 0)
    if name not in SCHEDULES and (settings or name not in _STOCK_EQUIVALENTS):
        raise InputError(f"give the rates of {name!r} as an array, or as a function of the step")
    if name == "linear" and run.steps:
        settings = {"decay_steps": max(run.steps - run.to_steps(warmup, "warmup_steps"), 0)}
    schedule = make_schedule(_STOCK_EQUIVALENTS.get(name, name), **settings)
    if not run.peak_lr and not schedule.own_rates():
        raise InputError(f"the schedule {name} needs a learning_rate")
    return (schedule.with_warmup(warmup, run) if "warmup_steps" in flags else schedule).resolve(run)


def rates_of_run(run: RunLog) -> np.ndarray:
    """The rates that the run's settings give, if its logged rates bear them out; otherwise the logged ones, joined.

    The logs alone are not enough for every run, since the Trainer logs only every 500th step by default.
    """
    check_length(run.last_step)
    steps, logged = run.finite("learning_rate")
    if run.planned_steps is not None:  # The Trainer logs a rate after the update that used it.
        steps = steps - 1
    if "learning_rate" in run.settings and not run.settings.get("cooldown"):
        peak, tokens_per_step = number(run.settings["learning_rate"]), run.settings.get("tokens_per_step")
        with suppress(InputError):  # A schedule that we cannot build is known from the logs only.
            sizes = Run(peak, run.planned_steps, run.steps_per_epoch, tokens_per_step)
            # A saved warmup_steps of 0 is the flag's default, which leaves a schedule its own warm-up.
            flags = {name: value for name, value in run.settings.items() if value}
            rates = rates_of_curve(schedule_of_flags(flags, sizes), run.last_step)
            if np.allclose(rates[steps], logged, rtol=0, atol=0.01 * rates.max()):
                return rates
    if len(steps) < 2 or steps[0] > run.last_step / 4:
        raise InputError(
            f"{run.name} does not say which rates it used: it needs a learning_rate from its first steps on. "
            "Export that column too, or lower logging_steps"
        )
    if logged.min() < 0 or not logged.any():
        raise InputError(f"{run.name}: its learning_rate is negative, or always 0")
    if steps[0] > 0:  # The steps before the first logged one are taken to be a warm-up.
        steps, logged = np.r_[0, steps], np.r_[0.0, logged]
    if len(steps) > 2 and logged[0] < logged[1] >= logged[2] and abs(steps[2] - 2 * steps[1]) <= 1:
        # The warm-up ended at some step within the first of the evenly spaced logs, so the middle is taken.
        steps, logged = np.insert(steps, 1, (steps[1] + 1) // 2), np.insert(logged, 1, logged[1])
    return np.interp(np.arange(run.last_step), steps, logged)
