"""Hyperbolic-tangent decay with restarts (Hsueh et al., arXiv 1806.01593)."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, model_validator

from hf_lr_extras.schedules.base import Rate
from hf_lr_extras.schedules.curves import FromInitialRate
from hf_lr_extras.schedules.lengths import Length
from hf_lr_extras.schedules.registry import register_schedule
from hf_lr_extras.settings import InputError, Number, Whole

# Within 2**64 steps, only this many growing or shrinking cycles can start exactly on a step.
_EXACT_CYCLES = 64


@lru_cache(maxsize=1024)
def _cycle_start(steps: int, growth: float, index: int) -> float:
    if growth == 1:
        return steps * index
    if index <= _EXACT_CYCLES:
        ratio = Fraction(str(growth))
        return float(steps * (ratio**index - 1) / (ratio - 1))
    return steps * math.expm1(index * math.log(growth)) / (growth - 1)


@lru_cache(maxsize=64)
def _cycle_count(steps: int, growth: float, limit: int) -> tuple[float, float]:
    """How many cycles run and when the last one ends; infinite where there is no end."""
    count = limit or math.inf
    if growth < 1:
        # Adding 1e-9 counts a last cycle of exactly one step even if the logarithms round down.
        count = min(count, math.floor(math.log(steps) / -math.log(growth) + 1e-9) + 1)
    if count == math.inf or count * math.log(growth) > 100:
        return count, math.inf
    return count, _cycle_start(steps, growth, count)


@register_schedule("tanh_restarts")
class TanhRestarts(FromInitialRate):
    """After the warm-up, cycle ``i`` lasts ``cycle_steps * cycle_growth**i`` steps.

    With ``u`` of it done, the rate is ``cycle_decay**i * (F + (P - F)(1 - tanh(lb (1 - u) + ub u))/2)``.
    After the last cycle ``n`` it holds ``F * cycle_decay**n``.
    """

    cycle_steps: Length
    min_lr: Rate = 0.0
    cycle_growth: Annotated[Number, Field(gt=0, le=1000)] = 1.0
    cycle_decay: Annotated[Number, Field(gt=0, le=1)] = 1.0
    max_cycles: Annotated[Whole, Field(ge=0)] = 0
    lb: Number = -6.0
    ub: Number = 4.0

    @model_validator(mode="after")
    def _check_cycle(self) -> Self:
        if self.cycle_steps == 0:
            raise InputError("cycle_steps must be at least 1")
        if self.lb >= self.ub:
            raise InputError(f"lb ({self.lb}) must be less than ub ({self.ub})")
        return self

    def _cycle(self, elapsed: int) -> tuple[float, float | None]:
        """The cycle ``elapsed`` steps after the warm-up, and the share of it that is done: ``None`` past the last."""
        steps, growth = self.cycle_steps, self.cycle_growth
        count, end = _cycle_count(steps, growth, self.max_cycles)
        if elapsed >= end:
            return count, None
        if growth == 1:
            return elapsed // steps, elapsed % steps / steps
        # The logarithm may be off by one cycle, so the index is corrected against the exact starts.
        index = int(math.log1p(elapsed * (growth - 1) / steps) / math.log(growth))
        while (start := _cycle_start(steps, growth, index)) > elapsed:
            index -= 1
        while (following := _cycle_start(steps, growth, index + 1)) <= elapsed:
            index, start = index + 1, following
        return index, (elapsed - start) / (following - start)

    def after_warmup(self, step: int) -> float:
        index, done = self._cycle(step - self.warmup_steps)
        height = 0.0 if done is None else (1 - math.tanh(self.lb * (1 - done) + self.ub * done)) / 2
        return self.cycle_decay**index * (self.min_lr + (self.peak_lr - self.min_lr) * height)

    def _restart(self, index: float) -> int:
        return self.warmup_steps + math.ceil(_cycle_start(self.cycle_steps, self.cycle_growth, int(index)))

    def stages(self) -> list[tuple[int, str]]:
        count, end = _cycle_count(self.cycle_steps, self.cycle_growth, self.max_cycles)
        stages = [(self._restart(i), f"cycle {i + 1}") for i in range(int(min(count, 4)))]
        if count > 4:
            stages.append((self._restart(4), "later cycles"))
        return stages if end == math.inf else [*stages, (self._restart(count), "floor")]

    def turning_points(self, start: int, stop: int) -> list[int]:
        # Peaks and troughs only sink from cycle to cycle, so the first and last restarts hold the extremes.
        first, last = (self._cycle(max(step - self.warmup_steps, 0))[0] for step in (start, stop))
        return [self._restart(index) for index in (first, min(first + 1, last), last)]

    def rate_after(self, steps: int) -> float:
        return self(steps - 1 if steps > self.warmup_steps else steps)
