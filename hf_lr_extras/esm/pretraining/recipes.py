"""The plan that a recipe makes of the typed flags of ``pretrain``. No torch."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hf_lr_extras.esm.pretraining import fast
from hf_lr_extras.esm.pretraining.presets import preset_of
from hf_lr_extras.plan.plan import Plan, parse_length_flag
from hf_lr_extras.settings import InputError, Number, Settings, Whole, converted, present, unknown

ALTERNATIVES = (("model_size", "model_name_or_path"), ("train_file", "dataset_name"), ("max_steps", "num_train_epochs"))
"""The pairs of pretraining flags of which only one may be given."""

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


def masking_of(typed: Mapping[str, Any], plan: Plan) -> tuple[float, float]:
    """The share of targets at the run's start and at its end."""
    text = str(plan.defaults["mlm_probability"] if typed.get("mlm_probability") is None else typed["mlm_probability"])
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
        "timed": {},
    }
    if recipe == "paper":
        return defaults
    if preset.shape is None or preset.steps is None:
        raise InputError("--recipe fast is for a new model; it has not been measured on one that is trained already")
    return (
        defaults | fast.settings(preset.shape.width) | {"max_steps": f"{preset.steps * preset.tokens_per_step} tokens"}
    )


def sizes_by_rule(
    typed: Mapping[str, Any],
    at_start: Mapping[str, Any],
    tokens_per_epoch: int | None = None,
    tokens: float | None = None,
) -> dict[str, Any]:
    """The fast recipe's ``tokens_per_step``, unless it is given or settled, or the run's tokens are not known yet."""
    typed = present(typed)
    if typed.get("recipe") != "fast" or "tokens_per_step" in typed or "tokens_per_step" in at_start:
        return {}
    defaults = _recipe_defaults(typed, "fast")
    epochs = f"{typed['num_train_epochs']} epochs" if "num_train_epochs" in typed else None
    given = None if str(typed.get("max_steps")) == "-1" else typed.get("max_steps")
    length = parse_length_flag("max_steps", epochs or given or defaults["max_steps"])
    if isinstance(length, int):
        tokens = fast.tokens_in(length)
    elif length.unit == "token" or (length.unit == "epoch" and tokens_per_epoch):
        tokens = float(length.amount) * (tokens_per_epoch if length.unit == "epoch" and tokens_per_epoch else 1)
    max_length = converted("max_length", Whole, typed.get("max_length", defaults["max_length"]))
    return {"tokens_per_step": fast.tokens_per_step(tokens or 1e9, max_length)}


def _check_combinations(typed: Mapping[str, Any], at_start: Mapping[str, Any]) -> None:
    for first, second in ALTERNATIVES:
        if first in typed and second in typed:
            raise InputError(f"give --{first} or --{second}, not both")
    for name, choices in _CHOICES.items():
        if typed.get(name, choices[0]) not in choices:
            raise unknown(name, typed[name], choices)
    if at_start and "model_name_or_path" not in typed:
        for name in ("recipe", "alphabet"):
            began_with = at_start.get(name, _CHOICES[name][0])
            if typed.get(name, began_with) != began_with:
                raise InputError(f"this is a different run: {name} was {began_with}. Start one in another --output_dir")
    if "initialization" in typed and "model_name_or_path" in typed:
        raise InputError("--initialization is for a new model, not for --model_name_or_path")
    if ("mutations" in typed) != ("wild_type" in typed):
        raise InputError("give --mutations and --wild_type together")
    if "train_weights" in typed:
        weights = converted("train_weights", list[Annotated[Number, Field(gt=0)]], typed["train_weights"])
        files = typed.get("train_file") or []
        if len(weights) != (count := len(files) if isinstance(files, list) else 1):
            raise InputError(f"train_weights has {len(weights)} numbers, but there are {count} of --train_file")


def plan_pretraining(typed: Mapping[str, Any], at_start: Mapping[str, Any] | None = None) -> Plan:
    """Check the flags. ``at_start`` holds the defaults that a stopped run began with, which it keeps."""
    typed, at_start = present(typed), at_start or {}
    _check_combinations(typed, at_start if "optim" in at_start else {})
    recipe = typed.get("recipe") or at_start.get("recipe", "paper")
    defaults = _recipe_defaults(typed, recipe) | sizes_by_rule(typed, at_start) | dict(at_start)
    decay_is_coupled = typed.get("optim") == "adam" or "optimizer_config" in typed  # The paper's is decoupled.
    if decay_is_coupled:
        defaults["weight_decay"] = 0.0

    sizes = _Ranges.parse({k: v for k, v in (defaults | typed).items() if k in _Ranges.model_fields}, "arguments")
    for name in ("tokens_per_step", "tokens_per_batch"):
        if (tokens := getattr(sizes, name)) is not None and tokens < sizes.max_length:
            raise InputError(f"{name} is {tokens}, but it should be at least {sizes.max_length}, the --max_length")
    plan = Plan.read(typed, defaults)
    plan.check_length()
    masking_of(typed, plan)
    return plan
