"""Searching for the best schedule, and saying what the runs leave open about it."""

import math
from typing import Any, NamedTuple

import numpy as np

from hf_lr_extras.schedules import Run
from hf_lr_extras.schedules.shapes import DECAY_SHAPES
from hf_lr_extras.settings import InputError
from hf_lr_extras.study.forecasting.evidence import Evidence
from hf_lr_extras.study.forecasting.fitting import LossCurve, Stretches
from hf_lr_extras.study.forecasting.ranges import Predictor
from hf_lr_extras.study.forecasting.rates import rates_of_curve, schedule_of_flags

USUAL_SCHEDULES = ("linear", "cosine", "esm2", "wsd", "constant_with_warmup")
_FAR_LONGER = 10


class Recommendation(NamedTuple):
    flags: dict[str, Any]
    usual_flags: list[dict[str, Any]]
    """The flags of each usual schedule, at its own best peak."""
    cautions: list[str]
    """What the runs leave open, each with the run that would settle it."""


def search(predictor: Predictor, steps: int) -> Recommendation:
    """Try ``wsd`` in each shape and length of decay, and the usual schedules, at peaks between those that trained."""
    evidence, law = predictor.evidence, predictor.law
    curves = _stable_curves(evidence)
    tried = [curve.peak for curve in curves]
    between = (float(f"{peak:.2g}") for peak in np.geomspace(min(tried), max(tried), 9))
    peaks = np.array(sorted({*tried, *(peak for peak in between if min(tried) < peak < max(tried))}))
    # The law knows nothing of stability, so the warm-up is the one with which the highest peak has trained.
    warmup = _warmup_for(max(curves, key=lambda curve: (curve.peak, len(curve.rates))), steps)

    def at_best_peak(name: str, **settings: Any) -> tuple[float, dict[str, Any]]:
        flags = {"lr_scheduler_type": name, "lr_scheduler_kwargs": settings, "warmup_steps": warmup, "max_steps": steps}
        ends, rates = Stretches.of(rates_of_curve(schedule_of_flags(flags, Run(1.0, steps)), steps), 600)
        final_losses = law.loss(Stretches(ends, peaks[:, None] * rates))[:, -1]
        return final_losses.min(), {"learning_rate": float(peaks[final_losses.argmin()]), **flags}

    decays = sorted({min(math.ceil(steps * tenths / 10), steps - warmup) for tenths in range(1, 11)})
    searched = [at_best_peak("wsd", decay_steps=decay, shape=shape) for shape in DECAY_SHAPES for decay in decays]
    usual = list(map(at_best_peak, USUAL_SCHEDULES))
    _, best = min(searched + usual, key=lambda scored: scored[0])
    cautions = [*_peak_cautions(evidence, tried, best["learning_rate"]), *_length_cautions(evidence, steps)]
    if predictor.widening > 1.5:
        cautions.append(
            f"The fit missed the losses that were left out, so every range is {predictor.widening:.1f} times as wide, "
            f"and the ranking is uncertain. Next, make a run of {evidence.units.steps:,} steps at a peak of "
            f"{best['learning_rate']:.2g} with another length of decay."
        )
    return Recommendation(best, [flags for _, flags in usual], cautions)


def best_run_stretched(evidence: Evidence, steps: int) -> tuple[str, np.ndarray]:
    """The name of the run that ended lowest, and its rates with the part after the warm-up stretched to ``steps``."""
    curve = min(_stable_curves(evidence), key=lambda curve: curve.loss.smoothed()[-1])
    knots = [0, _warmup_for(curve, steps), steps - 1]
    original_knots = [0, _warmup_for(curve, len(curve.rates)), len(curve.rates) - 1]
    original_steps = np.interp(np.arange(steps), knots, original_knots)
    return curve.name, np.interp(original_steps, np.arange(len(curve.rates)), curve.rates)


def _stable_curves(evidence: Evidence) -> list[LossCurve]:
    """The runs whose peak is below every peak at which a run diverged."""
    if stable := [curve for curve in evidence.curves if curve.peak < 0.999 * evidence.diverged_peak]:
        return stable
    raise InputError(
        f"a run diverged at a peak rate of {evidence.diverged_peak:g}, and none has trained at a lower one. "
        f"Next, make a run at {evidence.diverged_peak / 2:g}"
    )


def _warmup_for(curve: LossCurve, steps: int) -> int:
    """The steps of the curve's warm-up; for a run that is shorter than the curve, the same share of its steps."""
    has_stopped_rising = (np.diff(curve.rates, append=0) <= 0) & (curve.rates >= curve.peak / 2)
    warmup = int(has_stopped_rising.argmax())
    return min(warmup, warmup * steps // len(curve.rates))


def _peak_cautions(evidence: Evidence, tried: list[float], peak: float) -> list[str]:
    higher, lower = min(2 * peak, math.sqrt(peak * evidence.diverged_peak)), peak / 2
    next_run = f"Next, make a run of {evidence.units.steps:,} steps with --lr_scheduler_type wsd --learning_rate"
    if max(tried) < 1.2 * min(tried):
        return [
            f"The runs have one peak rate, so another may be better. {next_run} {higher:.2g}, and one at {lower:.2g}."
        ]
    if peak == max(tried):
        return [
            f"The best peak is the highest that has trained, so a higher one may be better. {next_run} {higher:.2g}."
        ]
    if peak == min(tried):
        return [f"The best peak is the lowest that was tried, so a lower one may be better. {next_run} {lower:.2g}."]
    return []


def _length_cautions(evidence: Evidence, steps: int) -> list[str]:
    cautions, longest, epoch = [], evidence.units.steps, evidence.steps_per_epoch
    if steps > _FAR_LONGER * longest:
        cautions.append(
            f"{steps:,} steps are {steps / longest:,.0f} times the longest run, so the range is wide, and even that is "
            f"untested. Next, make a run of {math.ceil(steps / _FAR_LONGER):,} steps or more."
        )
    if epoch and steps > max(longest, epoch):
        cautions.append(
            f"{steps:,} steps are {steps / epoch:.3g} epochs, and the runs made {longest / epoch:.3g}. They cannot "
            "show whether the model will overfit, so the range is wider upwards. Evaluate often during the run."
        )
    return cautions
