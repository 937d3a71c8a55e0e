"""Fitting the law to loss curves, and the uncertainty of what it then predicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from hf_lr_extras.study.forecasting.law import LOOSE_PRIORS, USUAL_PRIORS, Parameters, loss_along
from hf_lr_extras.study.run_log import Series

SKIPPED_SHARE = 0.06
"""The law does not describe the start of training, so this share of each run is not fitted."""
# The law's own errors are smooth, so however densely a run is logged, they amount to about this many independent ones.
_INDEPENDENT_ERRORS = 12
_POOR_FIT = 0.008
"""The law's error, as a share of the fall in the loss, above which the priors are loosened. About 0.003 is usual."""
_NUDGE = 1e-5


class LossCurve(NamedTuple):
    """A run as the law sees it."""

    name: str
    rates: np.ndarray
    """The rate of every update."""
    loss: Series
    """The losses to fit."""

    @property
    def peak(self) -> float:
        return float(f"{self.rates.max():.12g}")


class Units(NamedTuple):
    """The law works in these units, so that no forecast depends on the scale of the rates, the steps or the loss."""

    rate: float
    steps: int
    lowest_loss: float
    fall: float
    """How far the loss falls after the first tenth of the longest run."""

    @classmethod
    def of(cls, curves: Sequence[LossCurve]) -> "Units":
        steps = max(len(curve.rates) for curve in curves)
        lowest = min(curve.loss.values.min() for curve in curves)
        early = np.mean([np.interp(steps / 10, *curve.loss) for curve in curves])
        return cls(max(curve.peak for curve in curves), steps, float(lowest), float(early - lowest))


class Stretches(NamedTuple):
    """A schedule cut into stretches, in each of which the rate counts as constant."""

    ends: np.ndarray
    rates: np.ndarray

    @classmethod
    def of(cls, rates: np.ndarray, count: int, ending_at: Sequence[int] | np.ndarray = ()) -> "Stretches":
        """About ``count`` stretches, which are short early in the run and wherever the rate changes fast."""
        change = np.ediff1d(rates, to_begin=rates[0])
        np.cumsum(np.abs(change, out=change), out=change)  # In place, since a run may have millions of steps.
        by_change = 1 + np.searchsorted(change, np.linspace(0, change[-1], count // 3))
        by_time = np.concatenate([np.linspace(1, len(rates), count // 2), np.geomspace(1, len(rates), count // 6)])
        ends = np.unique(np.concatenate([by_change, by_time.round(), ending_at]).astype(int))
        return cls(ends, np.add.reduceat(rates, np.r_[0, ends[:-1]]) / np.diff(ends, prepend=0))


class _Scatter(NamedTuple):
    """How logged losses scatter around the law: by noise, and by the law's own error, which shrinks with time."""

    noise_variance: float
    final_error_variance: float

    @classmethod
    def of(cls, errors: np.ndarray, times: np.ndarray) -> "_Scatter":
        # The median difference of two neighbours with normal noise is 0.954 standard deviations.
        noise_variance = (np.median(np.abs(np.diff(errors))) / 0.954) ** 2
        return cls(noise_variance, max(np.mean((errors**2 - noise_variance) * times), 0.0007**2))

    def variance(self, times: np.ndarray, error_factor: float = 1.0) -> np.ndarray:
        return self.noise_variance + error_factor * self.final_error_variance / times


@dataclass(frozen=True)
class FittedLaw:
    units: Units
    priors: Parameters
    position: np.ndarray
    """Each parameter, in standard deviations from its prior's centre."""
    axes: np.ndarray
    """Each row is one standard deviation of the posterior along one of its principal axes."""
    scatter: _Scatter

    def loss(self, stretches: Stretches) -> np.ndarray:
        """The loss at the end of each stretch. ``stretches.rates`` may hold several schedules, one in each row."""
        return self._losses(self.position[None], stretches)[0]

    def deviation(self, stretches: Stretches) -> np.ndarray:
        """The standard deviation of a logged loss around ``loss``, if the law holds as well as it did in the runs."""
        losses = self._losses(np.vstack([self.position, self.position + _NUDGE * self.axes]), stretches)
        of_parameters = np.sum(((losses[1:] - losses[0]) / _NUDGE) ** 2, 0)
        times = np.clip(stretches.ends / self.units.steps, SKIPPED_SHARE, 1)
        return np.sqrt(of_parameters + self.units.fall**2 * self.scatter.variance(times))

    def _losses(self, positions: np.ndarray, stretches: Stretches) -> np.ndarray:
        durations = np.diff(stretches.ends, prepend=0) / self.units.steps
        relative = _law_at(self.priors, positions, durations, stretches.rates / self.units.rate)
        return self.units.lowest_loss + self.units.fall * relative


def fit_law(curves: Sequence[LossCurve], units: Units) -> FittedLaw:
    law = _fit(curves, units, USUAL_PRIORS)
    fits_poorly = law.scatter.final_error_variance > max(_POOR_FIT**2, law.scatter.noise_variance)
    return _fit(curves, units, LOOSE_PRIORS) if fits_poorly else law


def _fit(curves: Sequence[LossCurve], units: Units, priors: Parameters) -> FittedLaw:
    """The most probable parameters. Fitting alternates with measuring the scatter, by which the points are weighted."""
    errors_at = _error_function(curves, units, priors)
    times = np.concatenate([curve.loss.steps for curve in curves]) / units.steps
    points_per_error = max(len(times) / _INDEPENDENT_ERRORS, 1)
    identity = np.eye(len(priors))

    def residuals(position: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        return np.concatenate([errors_at(position[None])[0] / spreads, position])

    def jacobian(position: np.ndarray, spreads: np.ndarray) -> np.ndarray:
        errors = errors_at(np.vstack([position, position + _NUDGE * identity]))
        return np.vstack([((errors[1:] - errors[0]) / _NUDGE / spreads).T, identity])

    position, spreads = np.zeros(len(priors)), 0.01 * np.sqrt(points_per_error / times)
    for _ in range(4):
        with np.errstate(all="ignore"):  # The optimizer steps back from parameters at which the law overflows.
            position = least_squares(residuals, position, jacobian, args=(spreads,), ftol=1e-5, max_nfev=60).x
        errors = errors_at(position[None])[0]
        spike = 8 * np.median(np.abs(errors)) + 1e-9  # A larger error is a spike, and pulls ever less on the fit.
        is_usual = np.abs(errors) < spike
        scatter = _Scatter.of(errors[is_usual], times[is_usual])
        spreads = np.sqrt(scatter.variance(times, points_per_error)) * np.maximum(np.abs(errors) / spike, 1)
    _, stiffness, directions = np.linalg.svd(jacobian(position, spreads), full_matrices=False)
    return FittedLaw(units, priors, position, directions / stiffness[:, None], scatter)


def _error_function(
    curves: Sequence[LossCurve], units: Units, priors: Parameters
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows of parameters to the law's error at every point. All curves are computed in one array."""
    cut = [Stretches.of(curve.rates, 120, curve.loss.steps) for curve in curves]
    width = max(len(each.ends) for each in cut)

    def padded(rows: list[np.ndarray]) -> np.ndarray:
        return np.array([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])

    durations = padded([np.diff(each.ends, prepend=0) for each in cut]) / units.steps
    rates = padded([each.rates for each in cut]) / units.rate
    rows = np.repeat(range(len(curves)), [len(curve.loss.steps) for curve in curves])
    columns = np.concatenate(
        [each.ends.searchsorted(curve.loss.steps) for each, curve in zip(cut, curves, strict=True)]
    )
    losses = (np.concatenate([curve.loss.values for curve in curves]) - units.lowest_loss) / units.fall
    return lambda positions: _law_at(priors, positions, durations, rates)[:, rows, columns] - losses


def _law_at(priors: Parameters, positions: np.ndarray, durations: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The law for each row of ``positions``, along a new first axis."""
    columns = positions.T.reshape(len(priors), -1, *[1] * rates.ndim)
    parameters = Parameters(*(prior.value_at(column) for prior, column in zip(priors, columns, strict=True)))
    return loss_along(parameters, durations, rates)
