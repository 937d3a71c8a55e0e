"""The curves that a set of training flags will give, worked out without a model or data."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from hf_lr_extras.esm import presets
from hf_lr_extras.radam.coefficients import rectification
from hf_lr_extras.schedules import SCHEDULES, Run
from hf_lr_extras.schedules.lengths import parse_length
from hf_lr_extras.schedules.plot import Curve, Scaled
from hf_lr_extras.schedules.spellings import SPELLINGS
from hf_lr_extras.settings import InputError, number, overridden, read_mapping, unknown
from hf_lr_extras.trainer import advice
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.trainer.optimizer_options import BY_FILE
from hf_lr_extras.trainer.recipe import STOCK_DEFAULTS, Flags, Recipe

FLAGS = (*Flags.model_fields, "max_steps", "num_train_epochs", "steps_per_epoch", "model_size")
_SEQUENCE_FILE = re.compile(r"\.(fasta|faa?|fas|a[23]m)\b", re.IGNORECASE)


@dataclass
class Source:
    flags: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    position: int | None = None
    manifest: dict[str, Any] | None = None


@dataclass
class Planned:
    title: str
    steps: int
    curves: dict[str, Curve]
    """The main curve first."""
    outline: list[tuple[int, str]]
    position: int | None
    notes: list[str]


def read_source(path: str | None) -> Source:
    """A config file, an ``optimizer_config`` file, a checkpoint, or an output folder for its newest checkpoint."""
    if path is None:
        return Source()
    if not Path(path).is_dir():
        flags = read_mapping(path)
        if flags.keys() & BY_FILE.keys():
            return Source({"optimizer_config": flags})
        if not (flags.keys() & set(FLAGS) or _for_pretraining(flags)):
            raise InputError(
                f"{path} has no flag that bears on the rate, and no optimizer ({', '.join(BY_FILE)}), at its top "
                f"level; there it has {', '.join(flags)}"
            )
        return Source(flags)
    for folder in (Path(path), *store.newest_first(Path(path))):
        if not (folder / store.UNFINISHED).exists() and (manifest := store.read_manifest(folder)):
            return Source(manifest["flags"], manifest["defaults"], manifest["position"], manifest)
    raise InputError(f"{path} holds no checkpoint saved by hf-lr-extras; for one of the stock Trainer, give its flags")


def _for_pretraining(flags: dict[str, Any]) -> bool:
    """Whether these are flags of ``hf-lr-extras pretrain``, which has defaults of its own."""
    own = flags.keys() & {"model_size", "cluster_file", "validation_share", "tokens_per_batch", "sequence_column"}
    return bool(own or _SEQUENCE_FILE.search(str(flags.get("train_file"))))


def _unused(flags: dict[str, Any]) -> list[str]:
    """The flags that do not bear on the rate. Those that were meant to are errors."""
    unused = sorted(flags.keys() - set(FLAGS))
    settings = {name for kind in SCHEDULES.values() for name in kind.model_fields}.union(*SPELLINGS.values())
    for name in unused:
        if name in settings:
            raise InputError(f"{name} is not a flag but a schedule's setting; put it in lr_scheduler_kwargs")
        if name in ("warmup_ratio", "lr", "scheduler") or difflib.get_close_matches(name, FLAGS, cutoff=0.85):
            raise unknown("flag", name, FLAGS)
    return unused


def plan(source: Source, typed: dict[str, Any], label: str | None, defaults_of: str | None = None) -> Planned:
    flags = source.flags | typed
    unused, pretraining = _unused(flags), defaults_of == "pretrain" if defaults_of else _for_pretraining(flags)
    # A checkpoint's max_steps is only how long that run came to be. For the Trainer, a given one beats epochs.
    if pretraining or source.position is not None:
        flags = overridden(source.flags, typed, presets.ALTERNATIVES)
    given = {name: flags[name] for name in Flags.model_fields if name in flags}
    defaults, length = STOCK_DEFAULTS | source.defaults, flags.get("max_steps")
    if pretraining:
        size = flags.get("model_size", None if "model_name_or_path" in flags else "tiny")
        chosen = presets.preset(size and str(size))
        defaults |= presets.default_flags(chosen, given) | {"tokens_per_step": chosen.tokens_per_step}
        length = length or ("num_train_epochs" not in flags and chosen.steps) or None
    recipe = Recipe.read(given, defaults)

    per_epoch = flags.get("steps_per_epoch")
    run = Run(recipe.flags.learning_rate, None, per_epoch and Fraction(number(per_epoch)), recipe.flags.tokens_per_step)
    if str(length) in ("None", "-1"):
        length = f"{flags['num_train_epochs']} epochs" if "num_train_epochs" in flags else None
    run = replace(run, steps=None if length is None else run.to_steps(parse_length(length), "max_steps"))
    if run.steps == 0:
        raise InputError("max_steps is 0, but it should be at least 1")

    if source.manifest:
        run = recipe.continuing(run, source.manifest)

    name, notes = " ".join(filter(None, [label, recipe.flags.lr_scheduler_type])), []
    if recipe.schedule is None:
        curve, outline = _stock_curve(recipe, run)
        title = name
    else:
        curve = schedule = recipe.resolve(run)
        outline, title = schedule.outline(), " ".join(filter(None, [label, str(schedule)]))
    steps = run.steps or getattr(curve, "total_steps", 0) or 2 * outline[-1][0] or 1000
    if run.steps is None:
        notes.append(f"No --max_steps is given, so {steps:,} steps are drawn.")

    if unused and source.position is None:  # Such flags may be those of any program.
        owner, other = ("hf-lr-extras pretrain", "trainer") if pretraining else ("TrainingArguments", "pretrain")
        notes.append(f"Not used for the curve: {', '.join(unused)}.")
        notes.append(f"Flags that are not given have the defaults of {owner}; otherwise, add --defaults {other}.")

    curves: dict[str, Curve] = {name: curve}
    for rule in recipe.rules:
        own = rule.schedule.resolve_continuing(run) if rule.schedule else Scaled(curve, _constant(rule.multiplier))
        curves[f"{name} for {rule.pattern}"] = own
    if (beta2 := advice.radam_beta2(recipe)) is not None:
        curves[f"{name} x RAdam's r"] = Scaled(curve, lambda step: rectification(step + 1, beta2) or 0.0)
    if recipe.flags.layerwise_lr_decay != 1:
        notes.append(
            f"This is the top layer's rate; each layer below gets {recipe.flags.layerwise_lr_decay} of the one above."
        )
    return Planned(title, steps, curves, outline, source.position, notes + advice.cautions(outline, steps, beta2))


def _constant(value: float) -> Callable[[int], float]:
    return lambda step: value


def _stock_curve(recipe: Recipe, run: Run) -> tuple[Curve, list[tuple[int, str]]]:
    name = recipe.flags.lr_scheduler_type
    if name in ("reduce_lr_on_plateau", "greedy"):
        raise InputError(f"{name} follows a metric, so its rates are not known before the run")
    if run.steps is None:
        raise InputError(f"{name} needs --max_steps")

    import torch
    import transformers

    warmup = recipe.stock_warmup(run)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=run.peak_lr)
    with recipe.building_stock_schedule():
        factor = transformers.get_scheduler(name, optimizer, warmup, run.steps, recipe.stock_settings()).lr_lambdas[0]
    return Scaled(factor, _constant(run.peak_lr)), [(0, "warm-up")] * (warmup > 0) + [(warmup, name)]
