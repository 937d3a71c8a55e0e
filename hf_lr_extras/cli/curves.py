"""The curves that a set of training flags will give, worked out without a model or data."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hf_lr_extras.esm.pretraining import recipes
from hf_lr_extras.optim.registry import OPTIMIZERS
from hf_lr_extras.plan import advice, inheritance, stock
from hf_lr_extras.plan.continuation import with_checkpoint
from hf_lr_extras.plan.cooldown import Cooldown
from hf_lr_extras.plan.flags import Flags
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.plan.timeline import check_length
from hf_lr_extras.schedules import SCHEDULES
from hf_lr_extras.schedules.plot import Curve, Scaled
from hf_lr_extras.schedules.spellings import SPELLINGS
from hf_lr_extras.settings import InputError, number, overridden, read_mapping, unknown
from hf_lr_extras.trainer.checkpoints import choice, store
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint

FLAGS = (*Flags.model_fields, "steps_per_epoch", "model_size", "recipe")
_SEQUENCE_FILE = re.compile(r"\.(fasta|faa?|fas|a[23]m)\b", re.IGNORECASE)


class SavedFlags(NamedTuple):
    flags: dict[str, Any]
    checkpoint: Checkpoint | None = None


@dataclass
class Drawing:
    title: str
    steps: int
    curves: dict[str, Curve]
    """The main curve first."""
    outline: list[tuple[int, str]]
    position: int | None
    notes: list[str]


def read_saved_flags(path: str) -> SavedFlags:
    """A config file, an ``optimizer_config`` file, a checkpoint, or an output folder for its newest checkpoint."""
    if Path(path).is_dir():
        folder = Path(path)
        if checkpoint := choice.newest(folder, choice.FOR_READING):
            return SavedFlags({}, checkpoint)
        if not (folder / store.TRAINER_STATE).exists():
            raise InputError(f"{path} holds no checkpoint; give the run's flags")
        return SavedFlags({}, choice.choose(folder, folder, choice.FOR_READING))
    flags = read_mapping(path)
    if flags.keys() & OPTIMIZERS.keys():
        return SavedFlags({"optimizer_config": flags})
    if not (flags.keys() & set(FLAGS) or _for_pretraining(flags)):
        raise InputError(
            f"{path} has no flag that bears on the rate, and no optimizer ({', '.join(OPTIMIZERS)}), at its top "
            f"level; there it has {', '.join(flags)}"
        )
    return SavedFlags(flags)


def _for_pretraining(flags: dict[str, Any]) -> bool:
    """Whether these are flags of ``hf-lr-extras pretrain``, which has defaults of its own."""
    own = flags.keys() & {
        "model_size",
        "recipe",
        "cluster_file",
        "validation_share",
        "tokens_per_batch",
        "sequence_column",
    }
    return bool(own or _SEQUENCE_FILE.search(str(flags.get("train_file"))))


def _unused(flags: dict[str, Any]) -> list[str]:
    """The flags that do not bear on the rate. A flag that looks like a misspelt one of the rate is an error."""
    unused = sorted(flags.keys() - set(FLAGS))
    settings = {name for kind in SCHEDULES.values() for name in kind.model_fields}.union(*SPELLINGS.values())
    for name in unused:
        if name in settings:
            raise InputError(f"{name} is not a flag but a schedule's setting; put it in lr_scheduler_kwargs")
        if name in ("warmup_ratio", "lr", "scheduler") or difflib.get_close_matches(name, FLAGS, cutoff=0.85):
            raise unknown("flag", name, FLAGS)
    return unused


def _plan(saved: SavedFlags, typed: dict[str, Any], pretraining: bool) -> Plan:
    flags = overridden(saved.flags, typed, recipes.ALTERNATIVES if pretraining else ())
    per_epoch = flags.pop("steps_per_epoch", None)
    if str(flags.get("max_steps")) == "-1":
        del flags["max_steps"]
    if saved.checkpoint:
        plan = Plan.of(inheritance.inherit(saved.checkpoint.record, flags))
    else:
        plan = recipes.checked_plan(recipes.new_record(flags)) if pretraining else Plan.of(Record(flags, {}))
    if per_epoch:
        per_epoch = number(per_epoch)
        plan = plan.with_record(steps_per_epoch=Fraction(per_epoch) if isinstance(per_epoch, float) else per_epoch)
    if plan.flags.cooldown is not None and not saved.checkpoint:
        raise InputError("cooldown starts from a checkpoint; give one as the first argument")
    plan = with_checkpoint(plan, saved.checkpoint.progress() if saved.checkpoint else None)
    if plan.timeline.needs_speed:
        raise InputError("max_steps is a time, which only a run can turn into steps; give steps or tokens to preview")
    if plan.steps is None and ("num_train_epochs" in flags or "max_steps" in flags):
        raise InputError("a length in epochs needs --steps_per_epoch, since preview reads no data")
    check_length(plan.steps)
    return plan


def drawing(
    saved: SavedFlags, typed: dict[str, Any], label: str | None = None, defaults_of: str | None = None
) -> Drawing:
    flags = saved.flags | typed
    unused, pretraining = _unused(flags), defaults_of == "pretrain" if defaults_of else _for_pretraining(flags)
    final_plan = plan = _plan(saved, typed, pretraining)
    cooldowns: list[Cooldown] = []
    while plan.record.cooldown and plan.record.before_cooldown:  # Each cooldown is drawn onto the curve that it left.
        cooldowns.insert(0, plan.record.cooldown)
        plan = Plan.of(plan.record.before_cooldown)

    name, notes = " ".join(filter(None, [label, plan.flags.lr_scheduler_type])), []
    curve: Curve = plan.curve() if plan.schedule else _stock_curve(plan)
    title = " ".join(filter(None, [label, str(curve)])) if plan.schedule else name
    last_stage_start, _ = plan.outline()[-1]
    steps = final_plan.steps or getattr(curve, "total_steps", 0) or 2 * last_stage_start or 1000
    if plan.run.steps is None:
        notes.append(f"No --max_steps is given, so {steps:,} steps are drawn.")
    if unused and not saved.checkpoint:  # Such flags may be those of any program.
        owner, other = ("hf-lr-extras pretrain", "trainer") if pretraining else ("TrainingArguments", "pretrain")
        notes.append(f"Not used for the curve: {', '.join(unused)}.")
        notes.append(f"Flags that are not given have the defaults of {owner}; otherwise, add --defaults {other}.")
    if (decay := plan.flags.layerwise_lr_decay) != 1:
        notes.append(f"This is the top layer's rate; each layer below gets {decay} of the one above.")

    curves: dict[str, Curve] = {name: curve}
    for rule, own in zip(plan.rules, plan.rule_curves(), strict=True):
        curves[f"{name} for {rule.pattern}"] = own or Scaled(curve, _constant(rule.multiplier))
    curves, outline = {label: plan.by_update(each) for label, each in curves.items()}, plan.outline()
    for cooldown in cooldowns:
        curves = {label: partial(_cooled, each, cooldown) for label, each in curves.items()}
        outline = [*(stage for stage in outline if stage[0] < cooldown.position), (cooldown.position, "cooldown")]
    curve, (kind, settings, _) = curves[name], plan.optimizer
    if kind and (share := kind.own_warmup):
        curves[f"{name} x {kind.own_warmup_label}"] = Scaled(curve, lambda step: share(settings, step + 1))
    position = saved.checkpoint.progress().position if saved.checkpoint else None
    return Drawing(title, steps, curves, outline, position, notes + advice.cautions(final_plan, steps))


def _cooled(curve: Curve, cooldown: Cooldown, position: int) -> float:
    return curve(min(position, cooldown.position)) * cooldown(position)


def _constant(value: float) -> Callable[[int], float]:
    return lambda step: value


def _stock_curve(plan: Plan) -> Curve:
    name = plan.flags.lr_scheduler_type
    if name in ("reduce_lr_on_plateau", "greedy"):
        raise InputError(f"{name} follows a metric, so its rates are not known before the run")
    if plan.run.steps is None:
        raise InputError(f"{name} needs --max_steps")

    import torch
    import transformers

    optimizer, warmup = torch.optim.SGD([torch.zeros(1)], lr=plan.run.peak_lr), stock.warmup_steps(plan.flags, plan.run)
    with stock.explaining_errors(plan.flags):
        scheduler = transformers.get_scheduler(
            name, optimizer, warmup, plan.run.steps, stock.settings(plan.flags, plan.run)
        )
    return Scaled(scheduler.lr_lambdas[0], _constant(plan.run.peak_lr))
