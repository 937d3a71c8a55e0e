"""Measuring a forecast's error on logged losses that its fit has not seen."""

from typing import NamedTuple

import numpy as np

from hf_lr_extras.study.forecasting.evidence import Evidence
from hf_lr_extras.study.forecasting.fitting import LossCurve, fit_law
from hf_lr_extras.study.forecasting.ranges import Predictor

_MOST_RUNS_LEFT_OUT = 4
_LATE_SHARE = 0.4


class Backtest(NamedTuple):
    """Each figure is a mean over the runs whose losses were left out."""

    left_out: str
    mean_error: float
    final_forecast: float
    final_loss: float
    share_in_range: float
    widening_needed: float
    """The factor on the range with which it would have held 90% of the later half of the losses."""


def run_backtests(evidence: Evidence) -> tuple[list[Backtest], float]:
    """The backtests, and the factor by which they say that every range should be widened.

    One test leaves out the end of every run. The others each leave out a whole run, of which at most four take a turn.
    """
    curves = sorted(evidence.curves, key=lambda curve: (curve.peak, curve.rates.sum()))
    early, late = [], []
    for curve in curves:
        is_late = np.arange(len(curve.loss.steps)) >= (1 - _LATE_SHARE) * len(curve.loss.steps)
        early.append(curve._replace(loss=curve.loss.where(~is_late)))
        late.append(curve._replace(loss=curve.loss.where(is_late)))
    of_the_ends = _backtest(f"the last {_LATE_SHARE:.0%} of each run", evidence, early, late)
    turns = np.unique(np.linspace(0, len(curves) - 1, _MOST_RUNS_LEFT_OUT).round().astype(int))
    of_runs = [
        _backtest(curves[index].name, evidence, [*curves[:index], *curves[index + 1 :]], [curves[index]])
        for index in turns
        if len(curves) > 1
    ]
    for_other_runs = float(np.mean([test.widening_needed for test in of_runs] or [1]))
    return [*of_runs, of_the_ends], max(for_other_runs, of_the_ends.widening_needed, 1)


def _backtest(label: str, evidence: Evidence, fitted: list[LossCurve], left_out: list[LossCurve]) -> Backtest:
    predictor = Predictor(evidence._replace(curves=fitted), fit_law(fitted, evidence.units))
    figures = []
    for _, rates, (steps, losses) in left_out:
        forecast, low, high = predictor.predict(rates, steps)
        errors = np.abs(forecast - losses)
        in_ranges = errors / np.where(losses < forecast, forecast - low, high - forecast)
        widening = np.quantile(in_ranges[len(steps) // 2 :], 0.9)
        figures.append([errors.mean(), forecast[-1], losses[-1], np.mean(in_ranges <= 1), widening])
    return Backtest(label, *np.mean(figures, 0).tolist())
