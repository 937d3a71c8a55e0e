"""How many steps a run has, and how they map onto its schedule."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

from hf_lr_extras.plan.flags import Flags
from hf_lr_extras.plan.record import Record
from hf_lr_extras.plan.stages import Stages
from hf_lr_extras.schedules import Run
from hf_lr_extras.schedules.lengths import Span, parse_length
from hf_lr_extras.settings import InputError

MOST_STEPS = 10**10


class Timeline:
    def __init__(self, flags: Flags, record: Record, peak_lr: float) -> None:
        self.flags, self.record, self.stages = flags, record, Stages(record.stages)
        step_at = self.stages.step_at if len(self.stages) > 1 else None
        self.units = Run(peak_lr, None, record.steps_per_epoch, flags.tokens_per_step, step_at=step_at)
        """Turns epochs and tokens into steps."""
        self._unit = flags.max_steps.unit if isinstance(flags.max_steps, Span) else None

    @cached_property
    def steps(self) -> int | None:
        """The length without any cooldown; ``None`` until the size of the data or the speed is known."""
        length, epochs, per_epoch = self.flags.max_steps, self.flags.num_train_epochs, self.record.steps_per_epoch
        if self.record.fixed_steps is not None or self.seconds:
            return self.record.fixed_steps
        if length is not None:
            return None if self._unit == "epoch" and not per_epoch else self.units.to_steps(length, "max_steps")
        if epochs is None or not per_epoch:
            return None
        if isinstance(per_epoch, int):  # transformers takes this product in floating point.
            return math.ceil(epochs * per_epoch)
        return self.units.to_steps(parse_length(f"{epochs:.12f} epochs"), "num_train_epochs")

    @property
    def seconds(self) -> float:
        """The length of the run if it is given as a time, and otherwise 0."""
        return float(self.flags.max_steps.amount) if self._unit == "second" else 0.0

    @property
    def needs_speed(self) -> bool:
        """Whether the length is a time that has not been turned into steps yet."""
        return bool(self.seconds) and self.steps is None

    @property
    def follows_tokens(self) -> bool:
        """True if ``tokens_per_step`` changed in a run whose length is in tokens or epochs.

        The schedule then advances by tokens, so that the rate does not jump.
        """
        in_tokens = self.flags.max_steps is None or self._unit in ("token", "epoch")
        return in_tokens and len({stage.tokens_per_step for stage in self.stages}) > 1

    def position(self, step: int) -> Fraction | int:
        return self.stages.schedule_position(step, self.follows_tokens)

    @cached_property
    def schedule_run(self) -> Run:
        run = replace(self.units, steps=self.steps, warmup_basis=self.record.warmup_basis)
        if not self.follows_tokens or self.steps is None:
            return run
        first, now = self.stages[0].tokens_per_step, self.stages[-1].tokens_per_step
        per_epoch = run.steps_per_epoch and Fraction(run.steps_per_epoch) * now / first
        steps = math.ceil(self.position(self.steps))
        return replace(run, steps=steps, steps_per_epoch=per_epoch, tokens_per_step=first, step_at=None)


def check_length(steps: int | None) -> None:
    """For the commands. The Trainer takes any length, as the stock one does."""
    if steps is not None and not 1 <= steps <= MOST_STEPS:
        raise InputError(f"max_steps comes to {steps:.3g}, but it should be from 1 to {MOST_STEPS:,}")
