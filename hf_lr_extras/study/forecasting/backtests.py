"""Measuring a forecast's error on logged losses that its fit has not seen."""

from typing import NamedTuple

import numpy as np

from hf_lr_extras.study.forecasting.evidence import Evidence
from hf_lr_extras.study.forecasting.fitting import LossCurve, fit_law
from hf_lr_extras.study.forecasting.ranges import Predictor

_MOST_BACKTESTS = 4


class Backtest(NamedTuple):
    left_out: str
    mean_error: float
    final_forecast: float
    final_loss: float
    share_in_range: float
    widening_needed: float
    """The factor on the range with which it would have held 90% of the later half of the losses."""


def run_backtests(evidence: Evidence) -> list[Backtest]:
    """Leave out each run in turn, or four of many. From a lone run, leave out the last fifth."""
    curves = sorted(evidence.curves, key=lambda curve: (curve.peak, curve.rates.sum()))
    if len(curves) == 1:
        [curve] = curves
        is_early = curve.loss.steps <= 0.8 * curve.loss.steps[-1]
        early = LossCurve(curve.name, curve.rates, curve.loss.where(is_early))
        late = LossCurve(f"the last fifth of {curve.name}", curve.rates, curve.loss.where(~is_early))
        return [_backtest(evidence, [early], late)] if is_early.sum() > len(is_early) / 2 else []
    chosen = np.unique(np.linspace(0, len(curves) - 1, _MOST_BACKTESTS).round().astype(int))
    return [_backtest(evidence, [*curves[:index], *curves[index + 1 :]], curves[index]) for index in chosen]


def _backtest(evidence: Evidence, fitted: list[LossCurve], left_out: LossCurve) -> Backtest:
    predictor = Predictor(evidence._replace(curves=fitted), fit_law(fitted, evidence.units))
    steps, losses = left_out.loss
    forecast = predictor.predict(left_out.rates, steps)
    errors = np.abs(forecast.loss - losses)
    errors_in_ranges = errors / np.where(
        losses < forecast.loss, forecast.loss - forecast.low, forecast.high - forecast.loss
    )
    return Backtest(
        left_out.name,
        mean_error=float(errors.mean()),
        final_forecast=float(forecast.loss[-1]),
        final_loss=float(losses[-1]),
        share_in_range=float(np.mean(errors_in_ranges <= 1)),
        widening_needed=float(np.quantile(errors_in_ranges[len(steps) // 2 :], 0.9)),
    )
