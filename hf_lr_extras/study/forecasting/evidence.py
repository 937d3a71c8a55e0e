"""Choosing the runs that a forecast rests on, and refusing those that cannot support one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_lr_extras.settings import InputError
from hf_lr_extras.study.forecasting.fitting import SKIPPED_SHARE, LossCurve, Units
from hf_lr_extras.study.forecasting.rates import rates_of_run
from hf_lr_extras.study.run_log import AVERAGED, RunLog, Series

MOST_RUNS = 100
_FEWEST_POINTS, _FEWEST_POINTS_OF_A_RUN, _MOST_POINTS_OF_A_RUN = 8, 3, 200
_NOT_OF_THE_MODEL = {"model.dtype", "model.torch_dtype", "model.use_cache"}
_OPTIMIZER_SETTINGS = ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm")


class Evidence(NamedTuple):
    metric: str
    curves: list[LossCurve]
    units: Units
    diverged_peak: float
    """The lowest peak rate at which a run diverged; infinite if none did."""
    steps_per_epoch: float | None
    tokens_per_step: float | None
    notes: list[str]
    """What the user should know about the runs, such as which were left out."""


def gather_evidence(runs: Sequence[RunLog], metric: str | None) -> Evidence:
    if len(runs) > MOST_RUNS:
        raise InputError(f"{len(runs)} runs are given, but the limit is {MOST_RUNS}")
    diverged, healthy = [run for run in runs if run.divergence], [run for run in runs if not run.divergence]
    notes = [f"{run.name} is left out, since it diverged: {run.divergence}." for run in diverged]
    if not healthy:
        raise InputError(" ".join([*notes, "No run is left. Make one at a third of the lowest peak rate."]))
    # A run with a weight average has a raw eval_loss at most at its start.
    is_evaluated = all(run.finite("eval_loss").steps.any() and f"{AVERAGED}loss" not in run.series for run in healthy)
    metric = metric or ("eval_loss" if is_evaluated else "loss")
    if metric.startswith(AVERAGED):
        raise InputError(f"{metric} is of a weight average, but the forecast's law is for raw weights; take loss")
    _check_comparable(healthy)
    for name in _OPTIMIZER_SETTINGS:
        if difference := _first_difference({run.name: run.settings.get(name) for run in healthy}):
            notes.append(f"The runs differ in {name}, which the forecast takes no account of: {difference}.")

    curves: list[LossCurve] = []
    fitted: list[RunLog] = []
    for run in sorted(healthy, key=lambda run: -run.last_step):
        if not len(run.finite(metric).steps):
            raise InputError(f"{run.name} has no {metric}; it has {', '.join(run.metrics())}. Choose one as the metric")
        curve = LossCurve(run.name, rates_of_run(run), _points_to_fit(run, metric))
        if fuller := next((other for other in fitted if _starts_with(other.finite(metric), run.finite(metric))), None):
            notes.append(f"{run.name} is left out, since {fuller.name} holds the same losses.")
        elif len(curve.loss.steps) < _FEWEST_POINTS_OF_A_RUN:
            notes.append(f"{run.name} is left out, since it has too few values of {metric}.")
        else:
            _check_no_rise(curve, metric)
            curves.append(curve)
            fitted.append(run)
    if sum(len(curve.loss.steps) for curve in curves) < _FEWEST_POINTS:
        raise InputError(
            f"the runs have too few values of {metric}: a forecast needs {_FEWEST_POINTS} in all and "
            f"{_FEWEST_POINTS_OF_A_RUN} in a run. Make runs that log ten or more, with eval_steps or logging_steps"
        )
    units = Units.of(curves)
    if units.fall <= 0 or not any(_falls_clearly(curve.loss) for curve in curves):
        raise InputError(
            f"{metric} does not fall by clearly more than its noise, so there is nothing to forecast from. "
            "Make longer runs, or evaluate on more data"
        )
    if not any(map(_has_decay, curves)):
        raise InputError(
            "no run lowers its rate to half its peak, so the runs cannot tell what a decay gains. Next, make a run of "
            f"{units.steps:,} steps with --lr_scheduler_type wsd, or cool one of these down"
        )
    diverged_peak = min(map(_peak_of_diverged, diverged), default=math.inf)
    return Evidence(metric, curves, units, diverged_peak, healthy[0].steps_per_epoch, healthy[0].tokens_per_step, notes)


def _peak_of_diverged(run: RunLog) -> float:
    try:
        return float(f"{rates_of_run(run).max():.12g}")
    except InputError:  # The run may have been stopped before it had logged two rates.
        return max(run.finite("learning_rate").values.max(initial=0), run.settings.get("learning_rate", 0)) or math.inf


def _check_comparable(runs: Sequence[RunLog]) -> None:
    facts: dict[str, dict[str, Any]] = {}
    for run in runs:
        recorded = {
            "batch (examples a step)": run.examples_per_step,
            "batch (tokens a step)": run.tokens_per_step and float(run.tokens_per_step),
            "data (its digest)": run.data_digest,
            "data or batch (steps an epoch)": run.steps_per_epoch,
            "max_length": run.settings.get("max_length"),
        }
        of_model = {key for key in run.settings if key.startswith("model.")} - _NOT_OF_THE_MODEL
        for what, value in (recorded | {key: run.settings[key] for key in sorted(of_model)}).items():
            facts.setdefault(what, {})[run.name] = value
    for what, values in facts.items():
        if difference := _first_difference(values, tolerance=0.05):
            raise InputError(
                f"the runs must share model, data and batch, but differ in {what}: {difference}. "
                "Leave one out, or repeat it with the other's settings"
            )


def _first_difference(values_by_run: dict[str, Any], tolerance: float = 0) -> str | None:
    """Two runs whose recorded values differ, as text. ``tolerance`` is relative, and applies to floats."""
    known = [(run, value) for run, value in values_by_run.items() if value is not None]
    for run, value in known[1:]:
        first_run, first = known[0]
        if isinstance(first, float) and isinstance(value, float):
            if not math.isclose(first, value, rel_tol=tolerance):
                return f"{first:g} in {first_run}, and {value:g} in {run}"
        elif first != value:
            return f"{first} in {first_run}, and {value} in {run}"
    return None


def _points_to_fit(run: RunLog, metric: str) -> Series:
    """The logged values after the run's start, as the means of neighbours where there are very many."""
    steps, values = run.finite(metric)
    if metric == "loss" and run.planned_steps is not None:  # The Trainer logs the mean since its previous log.
        steps = (steps + np.r_[0, steps[:-1]]) // 2
    steps, values = Series(steps, values).where(steps > SKIPPED_SHARE * run.last_step)
    if len(steps) <= _MOST_POINTS_OF_A_RUN:
        return Series(steps, values)
    starts = np.linspace(0, len(steps), _MOST_POINTS_OF_A_RUN, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    return Series(np.add.reduceat(steps, starts) // sizes, np.add.reduceat(values, starts) / sizes)


def _starts_with(whole: Series, part: Series) -> bool:
    """Whether ``part`` repeats the beginning of ``whole``, as a checkpoint's logs repeat its run's."""
    return all(np.array_equal(ours[: len(theirs)], theirs) for ours, theirs in zip(whole, part, strict=True))


def _falls_clearly(loss: Series) -> bool:
    levels = loss.smoothed()
    return levels[0] - levels[-1] > 5 * loss.noise() / math.sqrt(len(loss.steps) / len(levels))


def _has_decay(curve: LossCurve) -> bool:
    rates = curve.rates[: curve.loss.steps[-1]]
    return bool(np.any(rates < 0.51 * np.maximum.accumulate(rates)))


def _check_no_rise(curve: LossCurve, metric: str) -> None:
    """Refuse a loss that ends above its lowest level, unless a higher rate explains that."""
    levels = curve.loss.smoothed()
    rate_levels = Series(curve.loss.steps, curve.rates[curve.loss.steps - 1]).smoothed()
    lowest = int(levels.argmin())
    points_in_a_level = len(curve.loss.steps) / len(levels)
    limit = max(5 * curve.loss.noise() / math.sqrt(points_in_a_level), 0.02 * (levels.max() - levels[lowest]))
    if levels[-1] - levels[lowest] > limit and rate_levels[-1] <= 1.1 * rate_levels[lowest]:
        step = curve.loss.steps[int((lowest + 0.5) * points_in_a_level)]
        raise InputError(
            f"{curve.name}: its {metric} rises from {levels[lowest]:.4g} near step {step:,} to {levels[-1]:.4g}, which "
            "no forecast covers. If the model overfits, train for fewer steps or on more data. If the run is "
            "unstable or is not of a loss, leave it out, and next make one at half its peak rate"
        )
