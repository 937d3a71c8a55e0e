"""The plan of a pretraining run, once its data and its starting point are known."""

import math
from dataclasses import replace
from fractions import Fraction

from hf_lr_extras.esm.data.order import Mixture
from hf_lr_extras.esm.pretraining import recipes
from hf_lr_extras.log import logger
from hf_lr_extras.plan import stock
from hf_lr_extras.plan.continuation import with_checkpoint
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.plan.stages import Stages
from hf_lr_extras.plan.timeline import MOST_STEPS, check_length
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint

MOST_PASSES = 100
_MAY_SET_WARMUP = {"warmup_steps", "lr_scheduler_kwargs", "optimizer_config"}


def plan_run(record: Record, training: Mixture, source: str, start: Checkpoint | None) -> Plan:
    """A branch that changes the data or the tokens in a step begins a new stage."""
    plan = recipes.checked_plan(record)
    tokens_per_step = plan.flags.tokens_per_step
    assert tokens_per_step
    stages = Stages(record.stages if start else ())
    stages = stages.continued(start.step if start else 0, tokens_per_step, training.digest, source)
    plan = plan.with_record(stages=tuple(stages), steps_per_epoch=Fraction(training.tokens_per_epoch, tokens_per_step))
    if start is None and plan.steps == 1 and not plan.typed.keys() & _MAY_SET_WARMUP:
        # A run of one step gets no warm-up, which would give that step a rate of 0.
        plan = Plan.of(replace(plan.record, typed=record.typed | {"warmup_steps": 0}))
    plan = with_checkpoint(plan, start.progress(with_rates=plan.flags.cooldown is not None) if start else None)
    check_length(plan.steps)
    return plan


def check_worth_running(plan: Plan, training: Mixture, start: Checkpoint | None) -> None:
    first_step = start.step if start else 0
    if plan.timeline.needs_speed:
        return _check_schedule_without_length(plan)
    _check_passes(plan, training.tokens_per_epoch)
    assert plan.steps is not None
    if start and first_step > plan.steps:
        raise InputError(f"max_steps is {plan.steps}, but {start.folder} is at step {first_step} already")
    if plan.peak_lr and not start and not _has_a_rate(plan):  # A peak of 0 is a way to save the first weights.
        raise InputError(
            f"this run would change nothing: its rate is 0 in all its {plan.steps} steps. Give a larger --max_steps, "
            "a smaller --tokens_per_step or a shorter --warmup_steps"
        )


def _check_schedule_without_length(plan: Plan) -> None:
    """An error that the shortest run and the longest share does not depend on the length, so it need not wait."""
    errors = []
    for steps in (1, MOST_STEPS):
        try:
            plan.with_record(fixed_steps=steps).schedule_text()
        except InputError as error:
            errors.append(str(error))
    if len(errors) == 2 and errors[0] == errors[1]:
        raise InputError(errors[0])


def _has_a_rate(plan: Plan) -> bool:
    if plan.schedule is None:
        return plan.steps != 1 or not stock.warmup_steps(plan.flags, plan.run)
    curves = [plan.curve(), *filter(None, plan.rule_curves())]
    return any(curve(step) for step in range(plan.steps or 0) for curve in curves)


def _check_passes(plan: Plan, tokens_per_epoch: int) -> None:
    """A preset's own length is meant for UniRef, so it is refused on little data."""
    steps, tokens_per_step = plan.steps, plan.flags.tokens_per_step
    assert tokens_per_step
    passes = (steps or math.inf) * tokens_per_step / tokens_per_epoch
    if passes <= MOST_PASSES:
        return
    if plan.typed.keys() & {"max_steps", "num_train_epochs", "cooldown"}:
        logger.warning("This run passes over the data %.0f times.", passes)
        return

    fewest = 2 * recipes.max_length(plan.record.values)
    tokens = min(max(2 ** int(math.log2(max(tokens_per_epoch / 200, 1))), fewest), tokens_per_step)
    cause = "--model_name_or_path comes with no length"
    if steps:
        cause = f"{steps:,} steps of {tokens_per_step:,} tokens would pass over the data {passes:,.0f} times"
    steps = math.ceil(10 * tokens_per_epoch / tokens)
    raise InputError(
        f"{cause}. Give the run's length with --max_steps or --num_train_epochs. For ten passes over these "
        f"{tokens_per_epoch:,} tokens: --tokens_per_step {tokens} --max_steps {steps}"
    )
