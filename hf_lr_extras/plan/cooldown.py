"""Going from a checkpoint's rates straight down to 0."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hf_lr_extras.schedules import Run
from hf_lr_extras.schedules.lengths import Span, parse_warmup_flag
from hf_lr_extras.settings import InputError, number, parse_mapping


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
        if "rates" in earlier and not any(earlier["rates"]):
            raise InputError(f"cooldown: the rate at step {earlier['step']} is 0 already; take an earlier checkpoint")
        return cls(str(length), earlier["step"], earlier["position"], steps, earlier.get("rates", []))

    def __call__(self, position: int) -> float:
        return min(max(1 - (position - self.position) / self.steps, 0.0), 1.0)

    def __str__(self) -> str:
        return f"cooldown(from step {self.first_step}, rate {max(self.rates, default=0):g}, to 0 in {self.steps} steps)"


def check_keeps_curve(typed: Mapping[str, Any], earlier: Mapping[str, Any]) -> None:
    """A cooldown leaves the checkpoint's own curve, so a flag that describes another would have no effect."""
    saved = earlier.get("defaults", {}) | earlier["flags"]
    readers: dict[str, Callable[[Any], Any]] = {
        "learning_rate": number,
        "lr_scheduler_type": str,
        "warmup_steps": parse_warmup_flag,
        "lr_scheduler_kwargs": partial(parse_mapping, what="lr_scheduler_kwargs"),
    }
    for name, read in readers.items():
        if name in typed and saved.get(name) is not None and read(typed[name]) != read(saved[name]):
            raise InputError(
                f"a cooldown starts from the checkpoint's rate, so {name} cannot change from {saved[name]} to "
                f"{typed[name]}. For another curve, resume without cooldown"
            )
