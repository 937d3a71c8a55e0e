"""Going from a checkpoint's rates straight down to 0."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hf_lr_extras.schedules import Run
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import InputError


@dataclass(frozen=True)
class Cooldown:
    """Called with a position on the schedule, it gives the share of ``rates`` that is left there."""

    typed: str
    first_step: int
    position: int
    """The updates made before it. That is fewer than ``first_step`` if some were skipped."""
    steps: int
    rates: list[float]
    """Each group's, in the checkpoint."""

    @classmethod
    def after(cls, earlier: Mapping[str, Any], length: int | Span, run: Run) -> "Cooldown":
        """The one that the checkpoint is in, if it has this length; otherwise one that starts there."""
        if (begun := earlier.get("cooldown")) and begun["typed"] == str(length):
            return cls(**begun)
        steps = replace(run, steps=earlier["step"], step_at=None).to_steps(length, "cooldown")
        if steps < 1:
            raise InputError("cooldown should be at least 1 step")
        return cls(str(length), earlier["step"], earlier["position"], steps, earlier.get("rates", []))

    def __call__(self, position: int) -> float:
        return min(max(1 - (position - self.position) / self.steps, 0.0), 1.0)

    def __str__(self) -> str:
        return f"cooldown(from step {self.first_step}, rate {max(self.rates, default=0):g}, to 0 in {self.steps} steps)"
