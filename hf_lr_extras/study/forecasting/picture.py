"""The picture of a fit and its forecasts."""

from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np

from hf_lr_extras.schedules.plot import line_styles, picture_of_panels, place_legend
from hf_lr_extras.study.forecasting.api import Forecast
from hf_lr_extras.study.forecasting.ranges import LossForecast

_MOST_POINTS = 2000


class ForecastLine(NamedTuple):
    """A forecast at up to 2,000 steps. ``rates`` are those of the updates that end at ``steps``."""

    steps: np.ndarray
    rates: np.ndarray
    forecast: LossForecast
    peak: float

    @classmethod
    def of(cls, fit: Forecast, rates: np.ndarray) -> "ForecastLine":
        updates = np.unique(np.linspace(0, len(rates) - 1, _MOST_POINTS).round().astype(int))
        return cls(updates + 1, rates[updates], fit.predictor.predict(rates, updates + 1), rates.max())


def draw_forecasts(fit: Forecast, ranked: Mapping[str, ForecastLine], file: IO[bytes], kind: str) -> None:
    """The runs as dots under the fitted law, then the forecasts. The first forecast has its range shaded."""
    curves, units = fit.evidence.curves, fit.evidence.units
    with picture_of_panels([fit.evidence.metric, "learning rate"], file, kind, heights=[2, 1]) as (losses, rates):
        legend = {}
        for curve in curves:
            fitted = ForecastLine.of(fit, curve.rates)
            [legend["the runs"]] = losses.plot(*curve.loss, ".", color="0.55", markersize=4)
            [legend["the fit to the runs"]] = losses.plot(fitted.steps, fitted.forecast.loss, "k", linewidth=0.7)
            rates.plot(fitted.steps, fitted.rates, "k", linewidth=0.7)
        for (label, line), style in zip(ranked.items(), line_styles(len(ranked)), strict=True):
            [legend[label]] = losses.plot(line.steps, line.forecast.loss, **style | {"linewidth": 1.5})
            rates.plot(line.steps, line.rates, **style | {"linewidth": 1.5})
        first_label, first = next(iter(ranked.items()))
        bottom = min(first.forecast.low[-1], units.lowest_loss)
        # The steep start would flatten the differences that matter, so the picture begins below it.
        top = max(*(line.forecast.loss[-1] for line in ranked.values()), units.lowest_loss + units.fall / 2)
        top = max(top, *(curve.loss.values[-1] for curve in curves)) + 0.1 * (top - bottom)
        loss, low, high = first.forecast
        legend[f"90% range: {first_label}"] = losses.fill_between(
            first.steps, low, np.minimum(high, top), where=loss < top, color="C0", alpha=0.2, linewidth=0
        )
        losses.set_ylim(bottom - 0.05 * (top - bottom), top)
        place_legend(losses, legend)
