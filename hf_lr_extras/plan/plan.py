"""The plan that follows from a run's record. Training, ``preview`` and the model card all read it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from hf_lr_extras.plan import agreement, stock
from hf_lr_extras.plan.flags import STOCK_DEFAULTS, Flags, GroupRule, parse_length_flag
from hf_lr_extras.plan.optimizer_config import OptimizerConfig
from hf_lr_extras.plan.record import Record
from hf_lr_extras.plan.timeline import Timeline
from hf_lr_extras.schedules import Run, Schedule
from hf_lr_extras.schedules.lengths import parse_warmup_flag
from hf_lr_extras.settings import check_size, parse_mapping, present


@dataclass(frozen=True)
class Plan:
    record: Record
    typed: dict[str, Any]
    """The typed flags that bear on the rate."""
    flags: Flags
    """The values in effect."""
    optimizer: agreement.ChosenOptimizer
    schedule: Schedule | None
    """With its lengths as they were given; ``None`` where transformers builds the schedule."""
    rules: tuple[GroupRule, ...]
    peak_lr: float

    @classmethod
    def of(cls, record: Record) -> "Plan":
        """Check the flags. A default fills only what no flag, file or setting gives."""
        typed = {name: value for name, value in present(record.typed).items() if name in Flags.model_fields}
        check_size(typed)
        defaults = {name: value for name, value in record.defaults.items() if name in Flags.model_fields}
        flags = Flags.parse(STOCK_DEFAULTS | defaults | typed, "arguments")
        checked = {name: getattr(flags, name) for name in typed}
        config = None if flags.optimizer_config is None else OptimizerConfig.parse(flags.optimizer_config)

        name, schedule = agreement.choose_schedule(flags, checked, config)
        warmup = parse_warmup_flag(flags.warmup_steps)
        if schedule is not None and "warmup_steps" in typed:
            schedule.with_warmup(warmup, None)
        optimizer = agreement.choose_optimizer(flags, checked, config, schedule)
        rules = tuple(GroupRule.parse(*rule) for rule in parse_mapping(flags.lr_groups, "lr_groups").items())

        parsed: dict[str, Any] = {"lr_scheduler_type": name, "warmup_steps": warmup}
        parsed |= {key: parse_length_flag(key, getattr(flags, key)) for key in ("max_steps", "cooldown")}
        # In transformers, any max_steps beats the epochs. A preset's length, which has no default epochs, does not.
        if "max_steps" not in typed and "num_train_epochs" in typed.keys() - defaults.keys():
            parsed["max_steps"] = None
        flags = flags.model_copy(update=optimizer.flags | parsed)
        return cls(record, typed, flags, optimizer, schedule, rules, flags.learning_rate)

    def with_record(self, **facts: Any) -> "Plan":
        """A copy of the plan with these fields of its record replaced, such as ``steps_per_epoch``."""
        return replace(self, record=replace(self.record, **facts))

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.flags, self.record, self.peak_lr)

    @property
    def run(self) -> Run:
        """The peak rate, the total steps and the sizes of the units, which turn a schedule's lengths into steps."""
        return self.timeline.schedule_run

    @property
    def steps(self) -> int | None:
        """The step at which the run ends; ``None`` while that is not known."""
        cooldown = self.record.cooldown
        return cooldown.first_step + cooldown.steps if cooldown else self.timeline.steps

    def by_update(self, curve: Callable[[int], float]) -> Callable[[int], float]:
        """A curve over the schedule's positions, as a function of the updates made."""
        if not self.timeline.follows_tokens:
            return curve
        return lambda updates: curve(math.floor(self.timeline.position(updates)))

    def curve(self) -> Schedule:
        """Our schedule, with its lengths in steps."""
        assert self.schedule is not None
        if "warmup_steps" in self.typed:
            return self.schedule.with_warmup(self.flags.warmup_steps, self.run).resolve_continuing(self.run)
        return self.schedule.resolve_continuing(self.run, default_warmup=self.flags.warmup_steps)

    def rule_curves(self) -> list[Schedule | None]:
        """For each rule of ``lr_groups``, its own schedule in steps."""
        return [rule.schedule.resolve_continuing(self.run) if rule.schedule else None for rule in self.rules]

    def outline(self) -> list[tuple[int, str]]:
        """The step at which each part of the main curve starts, and the part's name."""
        if self.schedule is not None:
            outline = self.curve().outline()
        else:
            warmup, name = stock.warmup_steps(self.flags, self.run), self.flags.lr_scheduler_type
            outline = [(0, "warm-up"), (warmup, name)] if warmup else [(0, name)]
        if not self.timeline.follows_tokens:
            return outline
        stages = self.timeline.stages
        return [(stages.step_at(Fraction(start * stages[0].tokens_per_step)), name) for start, name in outline]

    def schedule_text(self) -> str:
        if self.record.cooldown is not None:
            return str(self.record.cooldown)
        text = str(self.curve()) if self.schedule else stock.describe(self.flags, self.run)
        for rule, curve in zip(self.rules, self.rule_curves(), strict=True):
            text += f"; {rule.pattern!r}: {curve or f'x{rule.multiplier:g}'}"
        return text
