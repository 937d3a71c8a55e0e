"""The sizes and training recipes of ESM-2, and the plan that they make of typed flags. No torch."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.settings import InputError, Number, Settings, Whole, present, unknown


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int


class Preset(NamedTuple):
    shape: Shape | None
    peak_lr: float = 4e-4
    tokens_per_step: int = 2_000_000
    steps: int | None = 500_000
    weight_decay: float = 0.01
    max_length: int = 1024


PRESETS = {
    "tiny": Preset(Shape(2, 128, 4), peak_lr=2e-3, tokens_per_step=2048, steps=2000, max_length=256),
    "8M": Preset(Shape(6, 320, 20)),
    "35M": Preset(Shape(12, 480, 20)),
    "150M": Preset(Shape(30, 640, 20)),
    "650M": Preset(Shape(33, 1280, 20)),
    "3B": Preset(Shape(36, 2560, 40)),
    "15B": Preset(Shape(48, 5120, 40), peak_lr=1.6e-4, tokens_per_step=3_200_000, steps=270_000, weight_decay=0.1),
}
CONTINUING = Preset(None, peak_lr=1e-4, tokens_per_step=32_768, steps=None)
"""For ``--model_name_or_path``, whose model has its own shape."""
ALTERNATIVES = (("model_size", "model_name_or_path"), ("train_file", "dataset_name"), ("max_steps", "num_train_epochs"))
"""The pairs of pretraining flags of which only one may be given."""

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


def preset_of(typed: Mapping[str, Any]) -> Preset:
    if typed.get("model_name_or_path") is not None:
        return CONTINUING
    if (size := str(typed.get("model_size") or "tiny")) not in PRESETS:
        raise unknown("model_size", size, PRESETS)
    return PRESETS[size]


def plan_pretraining(typed: Mapping[str, Any], at_start: Mapping[str, Any] | None = None) -> Plan:
    """Check the flags of ``pretrain``, with the paper's settings as defaults and RAdam for its Adam.

    ``at_start`` holds the defaults that a stopped run began with, which it keeps.
    """
    typed, preset = present(typed), preset_of(typed)
    for first, second in ALTERNATIVES:
        if first in typed and second in typed:
            raise InputError(f"give --{first} or --{second}, not both")
    defaults = {
        "optim": "radam",
        "lr_scheduler_type": "esm2",
        "learning_rate": preset.peak_lr,
        "warmup_steps": "10% up to 2000",
        "adam_beta2": 0.98,
        "weight_decay": preset.weight_decay,
        "max_steps": preset.steps,
        "tokens_per_step": preset.tokens_per_step,
        "max_length": preset.max_length,
        **(at_start or {}),
    }
    if (
        typed.get("optim") == "adam" or "optimizer_config" in typed
    ):  # The paper's decay is decoupled, and theirs is not.
        defaults["weight_decay"] = 0.0

    sizes = _Ranges.parse({k: v for k, v in (defaults | typed).items() if k in _Ranges.model_fields}, "arguments")
    for name in ("tokens_per_step", "tokens_per_batch"):
        if (tokens := getattr(sizes, name)) is not None and tokens < sizes.max_length:
            raise InputError(f"{name} is {tokens}, but it should be at least {sizes.max_length}, the --max_length")
    plan = Plan.read(typed, defaults)
    plan.check_length()
    return plan
