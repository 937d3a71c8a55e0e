"""A forecast with its 90% range: the fit's own uncertainty, and more wherever the runs give no evidence."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_lr_extras.study.forecasting.evidence import Evidence
from hf_lr_extras.study.forecasting.fitting import FittedLaw, Stretches

_DEVIATIONS_FOR_90_PERCENT = 1.645
# Standard deviations, as shares of the fall in the runs' loss. The first three are set on published curves.
_NEW_RUN = 0.004
_BEYOND_LENGTH = 0.008  # For each factor of e by which a run is longer than the fitted ones.
_BEYOND_PEAKS = 0.03  # For each factor of e by which its peak is outside theirs.
_BEYOND_EPOCHS = 0.1  # For each factor of e by which it repeats the data more often. This one is a judgement.
_PLATEAU_PER_LOOSENESS = 3.5  # Set on a small protein model, whose loss flattens sooner than a power law.


class LossForecast(NamedTuple):
    """The loss after each update, and the bounds of its 90% range."""

    loss: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Predictor:
    evidence: Evidence
    law: FittedLaw
    widening: float = 1.0
    """A factor on every range."""

    def predict(self, rates: np.ndarray, at_steps: np.ndarray) -> LossForecast:
        stretches = Stretches.of(rates, 1500)
        losses = np.concatenate([curve.loss.values for curve in self.evidence.curves])
        loss = self.law.loss(stretches)
        reach = self.widening * _DEVIATIONS_FOR_90_PERCENT
        deviation = np.hypot(self.law.deviation(stretches), self._beyond_the_runs(stretches, loss))
        # The power law is far too high for the first updates, and knows nothing of a loss that cannot be negative.
        bottom = 0.0 if losses.min() >= 0 else -np.inf
        loss = np.clip(loss, bottom, losses.max() + self.evidence.units.fall)
        low = np.maximum(loss - reach * deviation, bottom)
        high = loss + reach * np.hypot(deviation, self._risk_of_flattening(stretches.ends))
        curve = LossForecast(*(np.interp(at_steps, stretches.ends, each) for each in (loss, low, high)))
        if (too_high := np.flatnonzero(rates >= 0.999 * self.evidence.diverged_peak)).size:
            curve.high[at_steps > too_high[0]] = np.inf
        return curve

    def _beyond_the_runs(self, stretches: Stretches, loss: np.ndarray) -> np.ndarray:
        """The standard deviation of the errors that no fit to these runs can show."""
        units, curves = self.evidence.units, self.evidence.curves
        peaks, peak = [curve.peak for curve in curves], stretches.rates.max()
        longer = np.log(np.maximum(stretches.ends / units.steps, 1))
        other_peak = np.log(peak / np.clip(peak, min(peaks), max(peaks)))
        variance = _NEW_RUN**2 + (_BEYOND_LENGTH * longer * (1 + longer / 4)) ** 2 + (_BEYOND_PEAKS * other_peak) ** 2
        # With one run or one peak, more of the forecast rests on the priors, which come from other people's models.
        thin_evidence = 1 + 1.5 / len(curves) ** 2 + min(peaks) / max(peaks) / 2
        first_fitted_step = min(curve.loss.steps[0] for curve in curves)
        fall_before_the_fit = np.maximum(loss - np.interp(first_fitted_step, stretches.ends, loss), 0)
        return np.hypot(thin_evidence * units.fall * np.sqrt(variance), fall_before_the_fit / 2)

    def _risk_of_flattening(self, steps: np.ndarray) -> np.ndarray:
        """The standard deviation of the errors that can only make the loss higher.

        Runs that follow the law loosely may hide a plateau ahead, and more passes over the data may overfit.
        """
        evidence, scatter = self.evidence, self.law.scatter
        points_in_a_run = np.mean([len(curve.loss.steps) for curve in evidence.curves])
        # Noise that averages out within a twentieth of a run hides nothing.
        looseness = np.sqrt(scatter.final_error_variance + scatter.noise_variance * min(20 / points_in_a_run, 1))
        longer = np.log(np.maximum(steps / evidence.units.steps, 1))
        repeated = np.log(np.maximum(steps / max(evidence.units.steps, evidence.steps_per_epoch or np.inf), 1))
        return evidence.units.fall * np.hypot(_PLATEAU_PER_LOOSENESS * looseness * longer, _BEYOND_EPOCHS * repeated)
