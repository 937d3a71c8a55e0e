"""The sizes and training recipes of ESM-2. No torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_lr_extras.settings import unknown


class Preset(NamedTuple):
    layers: int
    width: int
    heads: int
    peak_lr: float = 4e-4
    tokens_per_step: int = 2_000_000
    steps: int | None = 500_000
    weight_decay: float = 0.01
    max_length: int = 1024


PRESETS = {
    "tiny": Preset(2, 128, 4, peak_lr=2e-3, tokens_per_step=2048, steps=2000, max_length=256),
    "8M": Preset(6, 320, 20),
    "35M": Preset(12, 480, 20),
    "150M": Preset(30, 640, 20),
    "650M": Preset(33, 1280, 20),
    "3B": Preset(36, 2560, 40),
    "15B": Preset(48, 5120, 40, peak_lr=1.6e-4, tokens_per_step=3_200_000, steps=270_000, weight_decay=0.1),
}
CONTINUING = Preset(0, 0, 0, peak_lr=1e-4, tokens_per_step=32_768, steps=None)
"""For ``--model_name_or_path``, whose model has its own shape."""
ALTERNATIVES = (("model_size", "model_name_or_path"), ("train_file", "dataset_name"), ("max_steps", "num_train_epochs"))
"""The pairs of pretraining flags of which only one may be given."""


def preset(model_size: str | None) -> Preset:
    if model_size is not None and model_size not in PRESETS:
        raise unknown("model_size", model_size, PRESETS)
    return CONTINUING if model_size is None else PRESETS[model_size]


def default_flags(chosen: Preset, given: Mapping[str, Any]) -> dict[str, Any]:
    """The paper's settings, with RAdam for Adam. Its decay is decoupled, so optimizers that couple it get none."""
    coupled = given.get("optim") == "adam" or given.get("optimizer_config") is not None
    return {
        "optim": "radam",
        "lr_scheduler_type": "esm2",
        "learning_rate": chosen.peak_lr,
        "warmup_steps": "10% up to 2000",
        "adam_beta2": 0.98,
        "weight_decay": 0.0 if coupled else chosen.weight_decay,
    }
