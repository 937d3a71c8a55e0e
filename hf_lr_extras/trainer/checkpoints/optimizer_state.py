"""Whether a saved optimizer state fits this run, and keeping this run's settings while the state is loaded."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hf_lr_extras.log import logger
from hf_lr_extras.optim import groups, registry
from hf_lr_extras.scheduler import Scheduler
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store

_SETTINGS = {"initial_lr", "betas", "eps", "weight_decay", "momentum", groups.KEY}
"""The keys of a group that are settings in any optimizer. Other keys stay as saved, since they may be running state."""


def fingerprint(optimizer: Optimizer, model: nn.Module) -> str:
    """Identifies the order of the parameters, by which torch matches them with their saved state."""
    names = {param: name for name, param in model.named_parameters()}
    order = [[names.get(param) for param in group["params"]] for group in optimizer.param_groups]
    return hashlib.sha256(repr(order).encode()).hexdigest()[:16]


def check_continues(folder: Path, optim: str, grouping: str | None) -> None:
    """Refuse a checkpoint whose optimizer state would be misread."""
    saved = store.read_manifest(folder)
    old = saved.get("optim", optim)
    if not registry.can_continue(optim, old):
        raise InputError(f"{folder} holds the state of {old}, which {optim} cannot continue")
    if grouping and saved.get("grouping") not in (None, grouping):
        raise InputError(
            f"{folder} was saved with other parameter groups. Multipliers and schedules may change on a resume, but "
            "not which parameters are trained, how lr_groups and layerwise_lr_decay group them, or the patterns' order"
        )


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def restore_settings(
    optimizer: Optimizer, settings: list[dict[str, Any]], scheduler: Any, known: Iterable[str]
) -> None:
    """Replace the loaded settings with those of this run. ``known`` names this optimizer's settings."""
    names = _SETTINGS | set(known) - {"lr"}
    for group, now in zip(optimizer.param_groups, settings, strict=True):
        if group.get("state_bits") == 8 and "state_bits" not in now:
            raise InputError("the checkpoint holds 8-bit state, which only adamw and radam can continue")
        old_peak, new_peak = group.get("initial_lr"), now.get("initial_lr")
        if not isinstance(scheduler, Scheduler) and old_peak and new_peak is not None and old_peak != new_peak:
            # A schedule that follows a metric keeps its progress, at the new scale.
            rate = group["lr"] * new_peak / old_peak
            logger.warning("Resuming with the rate %g; it would have been %g.", rate, group["lr"])
            group["lr"] = rate
        group.update({key: value for key, value in now.items() if key in names or key not in group})
    if isinstance(scheduler, Scheduler):
        scheduler.apply()
