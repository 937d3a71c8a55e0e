"""How other tools spell our settings: SaProt, BAAI, early timm and the-algorithm-ml."""

from collections.abc import Collection
from typing import Any

from hf_lr_extras.settings import InputError, unknown

SPELLINGS = {
    "peak_lr": ("max_lr", "lr_max", "learning_rate"),
    "min_lr": ("final_lr", "lr_min", "final_learning_rate"),
    "init_lr": ("warmup_lr_init",),
    "warmup_steps": ("warmup_updates", "num_ramp_steps"),
    "total_steps": ("end_decay_after_n_steps", "max_steps", "final_num_steps"),
    "decay_start": ("start_decay_after_n_steps",),
    "cycle_steps": ("t_initial",),
    "cycle_growth": ("t_mul",),
    "cycle_decay": ("decay_rate",),
    "max_cycles": ("cycle_limit",),
    "boundaries": ("learning_rate_boundaries",),
    "values": ("learning_rate_values",),
}
WITHOUT_EFFECT = ("last_epoch", "verbose", "initialize")


def respell(given: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Return ``given`` under the names in ``fields``."""
    ours = {other: name for name in fields for other in SPELLINGS.get(name, ())} | {name: name for name in fields}
    if str(given.get("last_epoch", -1)) != "-1":
        raise InputError("last_epoch must be -1; to start later, resume from a checkpoint")
    typed_as: dict[str, str] = {}
    for key in given:
        if key in ours:
            if (first := typed_as.setdefault(ours[key], key)) != key:
                raise InputError(f"{first} and {key} are two spellings of one setting; keep one")
        elif key not in WITHOUT_EFFECT:
            raise unknown("setting", key, ours)
    return {name: given[key] for name, key in typed_as.items()}
