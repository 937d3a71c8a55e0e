"""Going from a checkpoint's rates down to 0."""

from dataclasses import dataclass

from hf_lr_extras.schedules.shapes import DECAY_SHAPES


@dataclass(frozen=True)
class Cooldown:
    """Called with a position on the schedule, it gives the share of ``rates`` that is left there."""

    typed: str
    """The length as it was typed."""
    first_step: int
    position: int
    """The updates made before the cooldown. They are fewer than ``first_step`` if some steps were skipped."""
    steps: int
    rates: list[float]
    """Each parameter group's rate in the checkpoint."""
    shape: str = "linear"

    def __call__(self, position: int) -> float:
        return DECAY_SHAPES[self.shape](min(max((position - self.position) / self.steps, 0.0), 1.0))

    def __str__(self) -> str:
        start = f"from step {self.first_step}, rate {max(self.rates, default=0):g}"
        return f"cooldown({start}, to 0 in {self.steps} steps, {self.shape})"
