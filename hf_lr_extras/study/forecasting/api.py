"""``forecast()``, and what it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from hf_lr_extras.log import logger
from hf_lr_extras.schedules import Run, Schedule
from hf_lr_extras.schedules.lengths import parse_length
from hf_lr_extras.settings import InputError, number
from hf_lr_extras.study.forecasting.backtests import run_backtests
from hf_lr_extras.study.forecasting.evidence import Evidence, gather_evidence
from hf_lr_extras.study.forecasting.fitting import fit_law
from hf_lr_extras.study.forecasting.ranges import LossForecast, Predictor
from hf_lr_extras.study.forecasting.rates import check_length, rates_of_curve, schedule_of_flags
from hf_lr_extras.study.forecasting.recommending import Recommendation, search
from hf_lr_extras.study.runs import read_runs

Source = str | PathLike[str]


def forecast(runs: Source | Iterable[Source], metric: str | None = None) -> "Forecast":
    """Fit the losses of runs that share model, data and batch.

    A run is a Trainer's output folder or checkpoint, or a table with ``step``, ``learning_rate`` and the metric.
    The default metric is ``eval_loss`` if every run has it, and otherwise ``loss``. Runs that cannot support a forecast
    raise a ``ValueError`` that says which run to make.
    """
    logs = read_runs([runs] if isinstance(runs, str | PathLike) else runs, [metric] if metric else [])
    evidence = gather_evidence(logs, metric)
    for note in evidence.notes:
        logger.warning(note)
    return Forecast(evidence)


class Forecast:
    """A law fitted to runs. ``backtests`` holds its errors on losses that were left out of the fit."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.backtests, widening = run_backtests(evidence)
        self.predictor = Predictor(evidence, fit_law(evidence.curves, evidence.units), widening)
        tokens_per_step = round(evidence.tokens_per_step or 0) or None
        self._batch = Run(0.0, steps_per_epoch=evidence.steps_per_epoch, tokens_per_step=tokens_per_step)

    def predict(self, schedule: Any, max_steps: int | str | None = None) -> LossForecast:
        """The loss after each update, with its 90% range. ``schedule`` is as for ``rates``."""
        rates = self.rates(schedule, max_steps)
        return self.predictor.predict(rates, np.arange(1, len(rates) + 1))

    def recommend(self, max_steps: int | str) -> dict[str, Any]:
        """The flags of ``TrainingArguments`` with the lowest forecast loss. What the runs leave open is logged."""
        recommendation = self.search(max_steps)
        for caution in recommendation.cautions:
            logger.warning(caution)
        return recommendation.flags

    def search(self, max_steps: int | str) -> Recommendation:
        """The recommended flags, with those of the usual schedules and with the cautions."""
        return search(self.predictor, self._steps(max_steps))

    def rates(self, schedule: Any, max_steps: int | str | None = None) -> np.ndarray:
        """The rate of each update.

        ``schedule`` holds those rates already, or is a mapping of training flags like the one from ``recommend``, or a
        ``Schedule`` or a function of the step together with ``max_steps``.
        """
        if isinstance(schedule, Mapping):
            max_steps, peak = self._steps(max_steps or schedule.get("max_steps")), schedule.get("learning_rate", 0)
            schedule = schedule_of_flags(schedule, replace(self._batch, peak_lr=number(peak), steps=max_steps))
        elif isinstance(schedule, Schedule):
            if not schedule.own_rates():
                raise InputError(f"the schedule {schedule.name} needs a peak_lr")
            schedule = schedule.resolve(replace(self._batch, steps=self._steps(max_steps)))
        if callable(schedule):
            schedule = rates_of_curve(schedule, self._steps(max_steps))
        if isinstance(schedule, str) or (rates := np.asarray(schedule, dtype=float)).ndim != 1:
            raise InputError("give a rate for each update, a mapping of training flags, or a schedule and max_steps")
        check_length(len(rates))
        if max_steps is not None and self._steps(max_steps) != len(rates):
            raise InputError(f"max_steps is {max_steps}, but {len(rates):,} rates are given")
        if not np.isfinite(rates).all() or rates.min() < 0 or not rates.any():
            raise InputError("the rates should be finite and not negative, and not all 0")
        return rates

    def _steps(self, max_steps: int | str | None) -> int:
        """A length in epochs or tokens is turned into steps at the batch of the fitted runs."""
        if max_steps is None:
            raise InputError("give max_steps, the length of the run to forecast")
        check_length(steps := self._batch.to_steps(parse_length(max_steps), "max_steps"))
        return steps
