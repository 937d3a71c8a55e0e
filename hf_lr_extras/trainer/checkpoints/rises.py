"""Noticing that the training loss has risen, so that the last checkpoint before the rise can be kept.

A loss also rises for good reasons, such as new data or a restart of the rate. So nothing here stops or skips anything.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

WINDOW = 10
"""The number of steps whose mean is the loss's level."""
_NOISE_MEMORY = 100
_STEEP = 4
"""A rise of more than this many margins counts as a blow-up. On a smooth loss, that is about a doubling."""
_CALM_STEPS = 2 * WINDOW
"""Two rises with fewer steps between them count as one."""


@dataclass
class Rise:
    step: int
    """The first step with a high loss. That loss is of the weights before the step's update."""
    before: float
    """The lowest level before the rise."""
    margin: float
    """How far above ``before`` the level had to be to count as a rise."""
    highest: float
    last_rose_at: int
    checkpoint: str | None = None
    """The name of the last checkpoint with good weights, once a save has looked for it."""

    @property
    def steepness(self) -> float:
        return (self.highest - self.before) / self.margin

    def __str__(self) -> str:
        return f"The loss rose from {self.before:.4g} to {self.highest:.4g} at step {self.step}"


@dataclass
class LossWatch:
    """Follows the loss step by step. All its fields are saved with a checkpoint."""

    recent: list[tuple[int, float]] = field(default_factory=list)
    """The step and the loss of the last ``WINDOW`` steps."""
    first_level: float | None = None
    lowest_level: float | None = None
    """The lowest moving average of the loss since the last rise."""
    noise: float = 0.0
    """The mean change of the loss from one step to the next."""
    changes_seen: int = 0
    rises: list[Rise] = field(default_factory=list)
    """The rises from which the loss has not come back yet."""

    def extend(self, losses: Iterable[tuple[int, float]]) -> None:
        for step, loss in losses:
            if math.isfinite(loss):
                self._add(step, loss)

    def _add(self, step: int, loss: float) -> None:
        change = abs(loss - self.recent[-1][1]) if self.recent else None
        self.recent = [*self.recent[1 - WINDOW :], (step, loss)]
        level = fmean(value for _, value in self.recent)
        if step <= WINDOW or self.first_level is None:
            self.first_level = level if not self.rises else self.first_level
        self.rises = [rise for rise in self.rises if level > rise.before + rise.margin / 2]
        if self.rises:
            self.rises[-1].highest = max(self.rises[-1].highest, level)

        if self.lowest_level is not None and self.changes_seen >= 2:
            gained = (self.first_level or 0.0) - self.lowest_level
            margin = max(abs(self.lowest_level) / 4, 3 * self.noise, gained / 10, 1e-12)
            if level > self.lowest_level + margin:
                return self._note_rise(self.lowest_level, margin)
        self.lowest_level = level if self.lowest_level is None else min(self.lowest_level, level)
        if change is not None:
            self.changes_seen += 1
            self.noise += (change - self.noise) / min(self.changes_seen, _NOISE_MEMORY)

    def _note_rise(self, before: float, margin: float) -> None:
        first_high = next(step for step, loss in self.recent if loss > before + margin)
        self.recent = [(step, loss) for step, loss in self.recent if step >= first_high]
        self.lowest_level, now = fmean(loss for _, loss in self.recent), self.recent[-1][0]
        if not self.rises or first_high - self.rises[-1].last_rose_at >= _CALM_STEPS:
            self.rises.append(Rise(first_high, before, margin, self.lowest_level, now))
        self.rises[-1].last_rose_at = now
        kept = self.worth_keeping()
        self.rises = [rise for rise in self.rises if rise in kept or rise is self.rises[-1]]

    def worth_keeping(self) -> list[Rise]:
        """The rises whose checkpoints to keep, most important first.

        That is the steepest blow-up of a model that was not much worse than at the run's start, then the earliest
        rise, and then the steepest of all. A mild rise on new data therefore does not hide a later blow-up.
        """
        if not self.rises:
            return []
        earliest = self.rises[0]
        still_good = (self.first_level or 0.0) + _STEEP * earliest.margin
        from_good = [rise for rise in self.rises if rise.before <= still_good]
        blow_up = max(from_good, key=lambda rise: rise.steepness if rise.steepness > _STEEP else 0, default=earliest)
        steepest = max(self.rises, key=lambda rise: rise.steepness)
        return list({rise.step: rise for rise in (blow_up, earliest, steepest)}.values())
