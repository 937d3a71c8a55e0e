"""Reading ``optim_args`` and an ``optimizer_config`` block."""

from collections.abc import Collection
from dataclasses import dataclass
from os import PathLike
from typing import Any

from hf_lr_extras.optim.registry import OPTIMIZERS
from hf_lr_extras.schedules import SCHEDULES
from hf_lr_extras.settings import InputError, parse_mapping, read_mapping, unknown


def parse_optim_args(text: Any) -> dict[str, Any]:
    """Read ``"eps=1e-6, betas=(0.9, 0.98)"``, or a mapping."""
    if isinstance(text, str) and not text.lstrip().startswith("{"):
        if text.strip() and "=" not in text:
            raise InputError(f"optim_args is {text!r}, but it should look like 'eps=1e-6, betas=(0.9, 0.98)'")
        text = "{" + text.replace("=", ": ").replace("(", "[").replace(")", "]") + "}"
    return parse_mapping(text, "optim_args")


def load_optimizer_config(source: Any) -> dict[str, Any]:
    """The block itself, from a path, from JSON text or from a mapping."""
    is_path = isinstance(source, PathLike) or (isinstance(source, str) and not source.lstrip().startswith("{"))
    return read_mapping(source) if is_path else parse_mapping(source, "optimizer_config")


@dataclass(frozen=True)
class OptimizerConfig:
    """the-algorithm-ml's block: one optimizer, and at most one schedule under ``learning_rate``."""

    optimizer: str
    settings: dict[str, Any]
    schedule: str
    schedule_settings: dict[str, Any]

    @classmethod
    def parse(cls, source: Any) -> "OptimizerConfig":
        block = load_optimizer_config(source)
        rates = parse_mapping(block.pop("learning_rate", None), "optimizer_config: learning_rate")
        optimizer, settings = _only_one(block, "optimizer", OPTIMIZERS)
        schedule, curve = _only_one(rates, "schedule", [*SCHEDULES, "constant"]) if rates else ("constant", None)
        curve = {"peak_lr": curve} if schedule == "constant" else curve
        what = "optimizer_config: "
        return cls(
            optimizer, parse_mapping(settings, what + optimizer), schedule, parse_mapping(curve, what + schedule)
        )


def _only_one(choices: dict[str, Any], kind: str, valid: Collection[str]) -> tuple[str, Any]:
    if strangers := choices.keys() - set(valid):
        raise unknown(
            f"{kind} in optimizer_config:", min(strangers), [*valid, "learning_rate"] if kind == "optimizer" else valid
        )
    if len(choices) != 1:
        found = " and ".join(choices) or "none"
        raise InputError(f"optimizer_config takes exactly one {kind} ({', '.join(valid)}), but has {found}")
    return next(iter(choices.items()))
