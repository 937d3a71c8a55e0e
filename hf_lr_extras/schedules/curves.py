"""The schedules that do not repeat.

In the formulas, ``t`` is the step, ``P`` is ``peak_lr``, ``F`` is ``min_lr``, ``W`` is ``warmup_steps`` and ``T`` is
``total_steps``.
"""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from hf_lr_extras.schedules.base import FROM_RUN, Rate, Schedule
from hf_lr_extras.schedules.lengths import Length, Run, Span
from hf_lr_extras.schedules.registry import register_schedule
from hf_lr_extras.schedules.shapes import DECAY_SHAPES
from hf_lr_extras.settings import InputError, Number, unknown


class FromInitialRate(Schedule):
    """Warms up as ``init_lr + (P - init_lr) t/W``."""

    init_lr: Rate = 0.0

    def warmup_line(self, step: int) -> tuple[float, float, int]:
        return self.init_lr, self.peak_lr, 0


class FromFactor(Schedule):
    """Warms up as ``P (a + (1 - a) warmup_factor)`` with ``a = (t + 1)/W``, so step ``W - 1`` is at the peak."""

    warmup_factor: Annotated[Number, Field(ge=0, le=1)] = 0.0

    def warmup_line(self, step: int) -> tuple[float, float, int]:
        return self.peak_lr * self.warmup_factor, self.peak_lr, 1


@register_schedule("linear_ramp_to_constant")
class Constant(Schedule):
    """``P t/W``, then ``P``."""

    def after_warmup(self, step: int) -> float:
        return self.peak_lr

    def stages(self) -> list[tuple[int, str]]:
        return [(self.warmup_steps, "hold")]


@register_schedule("warmup_constant")
class WarmupConstant(FromFactor, Constant):
    """A warm-up from ``warmup_factor``, then ``P``."""


@register_schedule("linear_ramp_to_cosine")
class Cosine(Schedule):
    """``P t/W``, half a cosine down to ``F`` at ``T``, then ``F``. The rate holds for ``decay_step`` steps."""

    min_lr: Rate = 0.0
    total_steps: Length = FROM_RUN
    decay_step: Length = 1

    @model_validator(mode="after")
    def _check_decay_step(self) -> Self:
        if self.decay_step == 0:
            raise InputError("decay_step must be at least 1")
        return self

    def height(self, done: float) -> float:
        """The share of ``P - F`` that is left when the share ``done`` of the decay is done."""
        return DECAY_SHAPES["cosine"](done)

    def after_warmup(self, step: int) -> float:
        if step >= self.total_steps:
            return self.min_lr
        decayed = (step - self.warmup_steps) // self.decay_step * self.decay_step
        return self.min_lr + (self.peak_lr - self.min_lr) * self.height(
            decayed / (self.total_steps - self.warmup_steps)
        )

    def stages(self) -> list[tuple[int, str]]:
        return [(self.warmup_steps, "decay"), (self.total_steps, "floor")]


@register_schedule("warmup_cosine")
class WarmupCosine(FromFactor, Cosine):
    """A warm-up from ``warmup_factor``, half a cosine down to ``F`` at ``T``, then ``F``."""


@register_schedule("warmup_linear")
class WarmupLinear(WarmupCosine):
    """A warm-up from ``warmup_factor``, a straight line down to ``F`` at ``T``, then ``F``."""

    def height(self, done: float) -> float:
        return DECAY_SHAPES["linear"](done)


@register_schedule("esm2")
class Esm2(FromInitialRate):
    """A warm-up, ``P`` until ``decay_start``, a straight line down to ``F`` at ``T``, then ``F``."""

    min_lr: Rate = FROM_RUN
    decay_start: Length = FROM_RUN
    total_steps: Length = FROM_RUN
    on_use: bool = Field(default=True, exclude_if=bool)
    """SaProt's switch: ``False`` keeps the optimizer's rate."""

    def own_rates(self) -> tuple[float, ...]:
        return super().own_rates() if self.on_use else ()

    def with_default_warmup(self, length: int | Span, run: Run) -> Self:
        return self  # The esm2 schedule has its own default warm-up, in ``defaults``.

    def resolve(self, run: Run) -> Schedule:
        return super().resolve(run) if self.on_use else Constant().resolve(run)

    def defaults(self, given: dict[str, Any], run: Run) -> dict[str, Any]:
        total = given.get("total_steps", 5_000_000 if run.horizon is None else run.horizon)
        tenth = math.ceil(total / 10)
        warmup = given.get("warmup_steps", min(2000, tenth, given.get("decay_start", tenth)))
        decay_start = given.get("decay_start", max(tenth, warmup))
        return {
            "peak_lr": run.peak_lr,
            "min_lr": given.get("peak_lr", run.peak_lr) / 10,
            "warmup_steps": warmup,
            "decay_start": decay_start,
            "total_steps": max(total, decay_start),
        }

    def after_warmup(self, step: int) -> float:
        if step >= self.total_steps:
            return self.min_lr
        if step <= self.decay_start:
            return self.peak_lr
        left = (self.total_steps - step) / (self.total_steps - self.decay_start)
        return self.min_lr + (self.peak_lr - self.min_lr) * left

    def stages(self) -> list[tuple[int, str]]:
        return [(self.warmup_steps, "hold"), (self.decay_start, "decay"), (self.total_steps, "floor")]

    def rate_after(self, steps: int) -> float:
        return self.peak_lr if steps == self.decay_start else self(steps)


@register_schedule("wsd")
class WarmupStableDecay(Schedule):
    """``P t/W``, then ``P``, a decay to ``F`` in the given ``shape`` over the last ``decay_steps`` before ``T``."""

    min_lr: Rate = 0.0
    decay_steps: Length = FROM_RUN
    shape: str = "linear"
    total_steps: Length = FROM_RUN

    @field_validator("shape")
    @classmethod
    def _check_shape(cls, shape: str) -> str:
        if shape not in DECAY_SHAPES:
            raise unknown("shape", shape, DECAY_SHAPES)
        return shape

    @model_validator(mode="after")
    def _check_decay_fits(self) -> Self:
        warmup, decay, total = self.warmup_steps, self.decay_steps, self.total_steps
        # Two shares that add up to the whole run may overlap by one step, since each is rounded up.
        if all(isinstance(steps, int) for steps in (warmup, decay, total)) and warmup + decay > total + 1:
            raise InputError(f"warmup_steps ({warmup}) and decay_steps ({decay}) do not fit in total_steps ({total})")
        return self

    def defaults(self, given: dict[str, Any], run: Run) -> dict[str, Any]:
        filled = super().defaults(given, run) | given
        total = filled["total_steps"]
        return {"decay_steps": max(min(math.ceil(total / 5), total - filled["warmup_steps"]), 0)} | filled

    def with_default_warmup(self, length: int | Span, run: Run) -> Self:
        steps, total = run.to_steps(length, "warmup_steps"), self.total_steps or run.horizon
        if total and self.decay_steps:  # The default warm-up gives way to a decay that the user chose.
            steps = min(steps, run.to_steps(total, "total_steps") - run.to_steps(self.decay_steps, "decay_steps"))
        return super().with_default_warmup(max(steps, 0), run)

    def _decay_start(self) -> int:
        return max(self.total_steps - self.decay_steps, self.warmup_steps)

    def after_warmup(self, step: int) -> float:
        start = self._decay_start()
        if step >= self.total_steps:
            return self.min_lr
        if step <= start:
            return self.peak_lr
        left = DECAY_SHAPES[self.shape]((step - start) / (self.total_steps - start))
        return self.min_lr + (self.peak_lr - self.min_lr) * left

    def stages(self) -> list[tuple[int, str]]:
        return [(self.warmup_steps, "hold"), (self._decay_start(), "decay"), (self.total_steps, "floor")]


@register_schedule("piecewise_constant")
class PiecewiseConstant(Schedule):
    """``values[number of boundaries <= t]``, times ``t/W`` during a warm-up."""

    boundaries: tuple[Length, ...]
    values: tuple[Rate, ...]

    @model_validator(mode="after")
    def _check_pieces(self) -> Self:
        if len(self.values) != len(self.boundaries) + 1:
            raise InputError(
                f"values needs one entry more than boundaries, but has {len(self.values)} for {len(self.boundaries)}"
            )
        if self.peak_lr not in (None, max(self.values)):
            raise InputError(f"peak_lr is {self.peak_lr}, but values are absolute rates; leave peak_lr out")
        for low, high in pairwise(b for b in self.boundaries if not isinstance(b, Span)):
            if low >= high:
                raise InputError(f"boundaries must rise strictly, but {high} follows {low}")
        return self

    def own_rates(self) -> tuple[float, ...]:
        return self.values

    def defaults(self, given: dict[str, Any], run: Run) -> dict[str, Any]:
        return {"peak_lr": max(self.values), "warmup_steps": 0}

    def warmup_line(self, step: int) -> tuple[float, float, int]:
        return 0.0, self.after_warmup(step), 0

    def after_warmup(self, step: int) -> float:
        return self.values[bisect_right(self.boundaries, step)]

    def stages(self) -> list[tuple[int, str]]:
        return [(max(start, self.warmup_steps), f"piece {i}") for i, start in enumerate((0, *self.boundaries), 1)]

    def turning_points(self, start: int, stop: int) -> list[int]:
        first, last = bisect_right(self.boundaries, start), bisect_right(self.boundaries, stop)
        return [self.warmup_steps, *self.boundaries[first:last]]

    def rate_after(self, steps: int) -> float:
        return self(steps - 1 if steps in self.boundaries else steps)
