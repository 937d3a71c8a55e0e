"""What one training run recorded, wherever it was read from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

TOKENS = "num_input_tokens_seen"
AVERAGED = "eval_ema_"
"""Begins the name of every result of a weight average."""
_NOT_RESULTS = ("runtime", "per_second", "_samples", "_targets", "_time", "_num_tokens", "_ema_updates")


class Series(NamedTuple):
    """One logged quantity, by rising step."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, values_by_step: dict[int, float]) -> "Series":
        steps = sorted(values_by_step)
        return cls(np.array(steps, dtype=int), np.array([values_by_step[step] for step in steps], dtype=float))

    def where(self, kept: np.ndarray) -> "Series":
        return Series(self.steps[kept], self.values[kept])

    def smoothed(self) -> np.ndarray:
        """The medians of up to 20 consecutive groups of values, which neither noise nor a spike moves much."""
        return np.array([np.median(group) for group in np.array_split(self.values, min(len(self.values), 20))])

    def noise(self) -> float:
        """The standard deviation of a value around the curve, estimated robustly from second differences."""
        return float(np.median(np.abs(np.diff(self.values, 2)))) / 1.65 if len(self.values) > 2 else 0.0


@dataclass(frozen=True)
class RunLog:
    """The logs and settings of a run. A table has only logs."""

    name: str
    series: dict[str, Series]
    """By the Trainer's names: ``loss``, ``eval_loss``, ``learning_rate`` and so on. Values may be NaN."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The training arguments, and the model's config as ``model.NAME``."""
    planned_steps: int | None = None
    steps_per_epoch: float | None = None
    examples_per_step: int | None = None
    data_digest: str | None = None
    divergence: str | None = None
    """How the run diverged, if it did."""

    @property
    def last_step(self) -> int:
        return max(int(each.steps[-1]) for each in self.series.values() if len(each.steps))

    @property
    def tokens_per_step(self) -> float | None:
        tokens = self.finite(TOKENS)
        measured = tokens.values[-1] / tokens.steps[-1] if tokens.steps.any() else None
        return self.settings.get("tokens_per_step") or measured or None

    def logged(self, name: str) -> Series:
        return self.series.get(name, Series.of({}))

    def finite(self, name: str) -> Series:
        series = self.logged(name)
        return series.where(np.isfinite(series.values))

    def metrics(self) -> list[str]:
        """The training loss and the results of evaluation, without timings and counts."""
        names = (name for name in self.series if name == "loss" or name.startswith("eval_"))
        return [name for name in names if not name.endswith(_NOT_RESULTS) and "no_context" not in name]
