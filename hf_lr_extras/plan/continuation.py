"""What a checkpoint decides for the run that goes on from it: a cooldown's start, and which warm-ups are over."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from hf_lr_extras.plan import inheritance, stock
from hf_lr_extras.plan.cooldown import Cooldown
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError

_CURVE_FLAGS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("lr_groups", "layerwise_lr_decay"),
)


@dataclass(frozen=True)
class Progress:
    """Where a run stood when it was saved."""

    record: Record
    step: int
    position: int
    """The updates made. They are fewer than ``step`` if some steps were skipped."""
    rates: list[float]
    """Each parameter group's rate; empty unless it was read for a cooldown."""


def with_checkpoint(plan: Plan, progress: Progress | None) -> Plan:
    """Add what a checkpoint decides: where a cooldown starts, and which warm-ups stay finished."""
    plan = plan.with_record(cooldown=None, before_cooldown=None, warmup_basis=None)
    if plan.flags.cooldown is not None:
        if progress is None:
            raise InputError("cooldown starts from a checkpoint; give resume_from_checkpoint")
        return _cooling_down(plan, progress)
    if "cooldown_shape" in plan.typed:
        raise InputError("cooldown_shape has no effect without cooldown")
    return _keeping_finished_warmups(plan, progress) if progress and plan.steps else plan


def _cooling_down(plan: Plan, progress: Progress) -> Plan:
    """The cooldown that the checkpoint is in, if it has this length; otherwise one that starts at the checkpoint."""
    before, length, shape = progress.record, plan.flags.cooldown, plan.flags.cooldown_shape
    curve = {name: value for name, value in plan.typed.items() if name in _CURVE_FLAGS}
    if name := next(iter(inheritance.changes(before, curve)), None):
        raise InputError(
            f"a cooldown starts from the checkpoint's rate, so {name} cannot change from {before.values.get(name)} to "
            f"{curve[name]}. For another curve, resume without cooldown"
        )
    plan = plan.with_record(warmup_basis=before.warmup_basis)
    if before.cooldown and before.cooldown.typed == str(length):
        return plan.with_record(cooldown=replace(before.cooldown, shape=shape), before_cooldown=before.before_cooldown)
    steps = replace(plan.timeline.units, steps=progress.step, step_at=None).to_steps(length, "cooldown")
    if steps < 1:
        raise InputError("cooldown should be at least 1 step")
    if progress.rates and not any(progress.rates):
        raise InputError(f"cooldown: the rate at step {progress.step} is 0 already; take an earlier checkpoint")
    cooldown = Cooldown(str(length), progress.step, progress.position, steps, progress.rates, shape)
    return plan.with_record(cooldown=cooldown, before_cooldown=before)


def _keeping_finished_warmups(plan: Plan, progress: Progress) -> Plan:
    """A warm-up that is a share of the run stays finished when the run gets longer, unless its own setting changed."""
    position = math.floor(plan.timeline.position(progress.position))
    with suppress(InputError):  # The settings do not fit the earlier length, so they have changed.
        before = Plan.of(progress.record)
        basis = progress.record.warmup_basis or before.run.steps
        kept, stretched = _warmups(plan, basis), _warmups(plan, None)
        is_unchanged = list(map(len, _warmups(before, basis))) == list(map(len, kept))
        would_restart = sum(position in steps for steps in stretched) > sum(position in steps for steps in kept)
        if is_unchanged and (would_restart or progress.record.warmup_basis):
            return plan.with_record(warmup_basis=basis)
    return plan


def _warmups(plan: Plan, basis: int | None) -> list[range]:
    """The steps of every warm-up, if shares are taken of ``basis`` steps."""
    plan = plan.with_record(warmup_basis=basis)
    main = plan.curve().warmups() if plan.schedule else [range(stock.warmup_steps(plan.flags, plan.run))]
    return main + [steps for curve in plan.rule_curves() if curve for steps in curve.warmups()]
