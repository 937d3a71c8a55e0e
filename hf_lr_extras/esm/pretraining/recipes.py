"""The defaults of a new pretraining run, and the checks of its flags. No torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hf_lr_extras.esm.pretraining import fast
from hf_lr_extras.esm.pretraining.presets import preset_of
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.plan.timeline import check_length
from hf_lr_extras.schedules.lengths import Span
from hf_lr_extras.settings import InputError, Number, Settings, Whole, converted, present, unknown

ALTERNATIVES = (("model_size", "model_name_or_path"), ("train_file", "dataset_name"), ("max_steps", "num_train_epochs"))
"""The pairs of pretraining flags of which only one may be given."""

_FEWEST_DEFAULT_STEPS = 20
_CHOICES = {"recipe": ("paper", "fast"), "initialization": ("stock", "scaled", "local"), "alphabet": ("esm2", "saprot")}
_Tokens = Annotated[Whole, Field(le=100_000_000)]
_Seed = Annotated[Whole, Field(ge=0, lt=2**32)]


class _Ranges(Settings):
    """The limits of the numeric flags, far above real use."""

    max_length: Annotated[Whole, Field(ge=16, le=131_072)]
    tokens_per_step: _Tokens
    tokens_per_batch: _Tokens | None = None
    max_eval_samples: Annotated[Whole, Field(ge=1, le=10**12)] | None = None
    validation_share: Annotated[Number, Field(ge=0, lt=1)] = 0
    seed: _Seed = 0
    data_seed: _Seed = 0
    dataloader_num_workers: Annotated[Whole, Field(ge=0, le=1024)] = 0
    dataloader_prefetch_factor: Annotated[Whole, Field(ge=1, le=1024)] = 1


def max_length(values: Mapping[str, Any]) -> int:
    return converted("max_length", Whole, values["max_length"])


def masking_of(record: Record) -> tuple[float, float]:
    """The share of targets at the run's start and at its end."""
    text = str(record.values["mlm_probability"])
    first, _, last = text.partition(" to ")
    share = Annotated[Number, Field(gt=0, le=0.9)]
    return converted("mlm_probability", share, first), converted("mlm_probability", share, last or first)


def _recipe_defaults(typed: Mapping[str, Any], recipe: str) -> dict[str, Any]:
    """The paper's settings, with RAdam for its Adam; or over those, the fast ones."""
    preset = preset_of(typed)
    defaults = {
        "recipe": recipe,
        "optim": "radam",
        "lr_scheduler_type": "esm2",
        "learning_rate": preset.peak_lr,
        "warmup_steps": "10% up to 2000",
        "adam_beta2": 0.98,
        "weight_decay": preset.weight_decay,
        "max_steps": preset.steps,
        "tokens_per_step": preset.tokens_per_step,
        "max_length": preset.max_length,
        "mlm_probability": 0.15,
        "initialization": "stock",
        "alphabet": typed.get("alphabet", "esm2"),
        **{"seed": 42, "validation_share": 0.05, "max_grad_norm": 1.0, "adam_beta1": 0.9, "adam_epsilon": 1e-8},
        **{"save_steps": 500, "eval_steps": 500, "save_total_limit": 3},
    }
    if recipe == "paper":
        return defaults
    if preset.shape is None or preset.steps is None:
        raise InputError("--recipe fast is for a new model; it has not been measured on one that is trained already")
    return (
        defaults | fast.settings(preset.shape.width) | {"max_steps": f"{preset.steps * preset.tokens_per_step} tokens"}
    )


def new_record(typed: Mapping[str, Any]) -> Record:
    """The record of a run that starts with these flags."""
    typed = present(typed)
    _check_combinations(typed)
    defaults = _recipe_defaults(typed, typed.get("recipe", "paper"))
    if typed.get("optim") == "adam" or "optimizer_config" in typed:  # Their decay is coupled, and the paper's is not.
        defaults["weight_decay"] = 0.0
    return with_step_for_length(Record(typed, defaults))


def with_step_for_length(record: Record, tokens_per_epoch: int | None = None, tokens: float | None = None) -> Record:
    """Fit the default ``tokens_per_step`` of a new run to its length, as far as that is known.

    The fast recipe has a rule for it. Continued weights get a smaller step if the run would have too few.
    """
    if "tokens_per_step" in record.typed:
        return record
    flags, longest = Plan.of(record).flags, max_length(record.values)
    length, step = flags.max_steps, flags.tokens_per_step
    unit, amount = (
        (length.unit, float(length.amount)) if isinstance(length, Span) else ("epoch", flags.num_train_epochs)
    )
    if amount and unit in ("token", "epoch") and (unit == "token" or tokens_per_epoch):
        tokens = amount * (tokens_per_epoch if unit == "epoch" and tokens_per_epoch else 1)
    assert step is not None
    if record.defaults["recipe"] == "fast":
        step = fast.tokens_per_step(fast.tokens_in(length) if isinstance(length, int) else tokens or 1e9, longest)
    elif "model_name_or_path" in record.typed and tokens:
        while tokens < _FEWEST_DEFAULT_STEPS * step and step >= 2 * longest:
            step //= 2
    return replace(record, defaults=record.defaults | {"tokens_per_step": step})


def _check_combinations(typed: Mapping[str, Any]) -> None:
    for first, second in ALTERNATIVES:
        if first in typed and second in typed:
            raise InputError(f"give --{first} or --{second}, not both")
    for name, choices in _CHOICES.items():
        if typed.get(name, choices[0]) not in choices:
            raise unknown(name, typed[name], choices)
    if "initialization" in typed and "model_name_or_path" in typed:
        raise InputError("--initialization is for a new model, not for --model_name_or_path")
    if ("mutations" in typed) != ("wild_type" in typed):
        raise InputError("give --mutations and --wild_type together")
    if "train_weights" in typed:
        weights = converted("train_weights", list[Annotated[Number, Field(gt=0)]], typed["train_weights"])
        files = typed.get("train_file") or []
        if len(weights) != (count := len(files) if isinstance(files, list) else 1):
            raise InputError(f"train_weights has {len(weights)} numbers, but there are {count} of --train_file")


def checked_plan(record: Record) -> Plan:
    """The plan of a record, after all checks that need neither torch nor the data."""
    _check_combinations(record.typed)
    sizes = _Ranges.parse({k: v for k, v in record.values.items() if k in _Ranges.model_fields}, "arguments")
    for name in ("tokens_per_step", "tokens_per_batch"):
        if (tokens := getattr(sizes, name)) is not None and tokens < sizes.max_length:
            raise InputError(f"{name} is {tokens}, but it should be at least {sizes.max_length}, the --max_length")
    plan = Plan.of(record)
    check_length(plan.steps)
    masking_of(record)
    return plan
