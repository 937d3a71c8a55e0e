"""Resuming exactly: which checkpoint, weights under renamed keys, and the settings given now over the saved ones."""

import hashlib
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_lr_extras.log import logger
from hf_lr_extras.scheduler import Scheduler
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import checkpoints, groups

# Other keys of a group are left as saved, because some optimizers keep running state there.
_SETTINGS = (
    *("initial_lr", "betas", "eps", "weight_decay", "momentum"),
    *("decoupled_weight_decay", "degenerated_to_sgd", groups.KEY),
)
_ADAM_STATE = {"adam", "radam", "adamw_torch", "adamw_torch_fused"}


def newest_whole(run_dir: Path) -> Path | None:
    """The newest checkpoint that is whole for every process. Those passed over are logged."""
    for name in gather_object([[folder.name for folder in checkpoints.newest_first(run_dir)]])[0]:
        defects = [defect for defect in gather_object([checkpoints.defect(run_dir / name)]) if defect]
        if not defects:
            return run_dir / name
        logger.warning("Skipping %s: %s.", run_dir / name, defects[0])
    return None


def read_request(request: Any) -> Path | bool:
    """``resume_from_checkpoint`` as a folder or a switch. From the command line, a switch comes as text."""
    return {"none": False, "false": False, "true": True}.get(str(request).lower(), Path(str(request)))


def choose_checkpoint(request: Any, run_dir: Path) -> str | None:
    """The folder that ``resume_from_checkpoint`` means."""
    if (wanted := read_request(request)) is False:
        return None
    if wanted is True:
        if (folder := newest_whole(run_dir)) is None:
            raise InputError(f"No valid checkpoint found in output directory ({run_dir})")
        return str(folder)
    if defect := checkpoints.defect(wanted):
        raise InputError(f"cannot resume from {request}: {defect}")
    return str(request)


def reload_renamed(model: nn.Module, folder: str, missing: list[str], unexpected: list[str]) -> list[str]:
    """Load the weights that were saved under other keys than the model has; return the keys still unexplained.

    ``save_pretrained`` writes a model's historic key names, and only ``from_pretrained`` translates them back.
    """
    if not (missing and unexpected and isinstance(model, PreTrainedModel)):
        return missing
    saved, report = type(model).from_pretrained(
        folder, config=model.config, dtype=model.dtype, output_loading_info=True
    )
    if lost := sorted(set(report["missing_keys"]) & set(missing)):
        raise InputError(f"{folder} has no weights for {', '.join(lost[:3])}: it belongs to another model")
    weights = saved.state_dict()
    model.load_state_dict({key: weights[key] for key in missing if key in weights}, strict=False)
    return [key for key in missing if key not in weights]


def fingerprint(optimizer: Optimizer, model: nn.Module) -> str:
    """Identifies the order of the parameters, by which torch matches them with their saved state."""
    names = {param: name for name, param in model.named_parameters()}
    order = [[names.get(param) for param in group["params"]] for group in optimizer.param_groups]
    return hashlib.sha256(repr(order).encode()).hexdigest()[:16]


def check_continues(folder: str, optim: str, grouping: str | None) -> None:
    """Refuse a checkpoint whose optimizer state would be misread."""
    saved = checkpoints.read_manifest(Path(folder))
    old = saved.get("optim", optim)
    readable = (
        _ADAM_STATE | {"radam_8bit"} if optim.startswith("radam") else _ADAM_STATE if optim in _ADAM_STATE else {optim}
    )
    if old not in readable:
        raise InputError(f"{folder} holds the state of {old}, which {optim} cannot continue")
    if grouping and saved.get("grouping") not in (None, grouping):
        raise InputError(
            f"{folder} was saved with other parameter groups. Multipliers and schedules may change on a resume, but "
            "not which parameters are trained, how lr_groups and layerwise_lr_decay group them, or the patterns' order"
        )


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def restore_settings(optimizer: Optimizer, settings: list[dict[str, Any]], scheduler: Any) -> None:
    """Put the settings from before a load back in place of the saved ones."""
    for group, now in zip(optimizer.param_groups, settings, strict=True):
        old_peak, new_peak = group.get("initial_lr"), now.get("initial_lr")
        if not isinstance(scheduler, Scheduler) and old_peak and new_peak is not None and old_peak != new_peak:
            # A schedule that follows a metric keeps its progress, at the new scale.
            rate = group["lr"] * new_peak / old_peak
            logger.warning("Resuming with the rate %g; it would have been %g.", rate, group["lr"])
            group["lr"] = rate
        group.update({key: value for key, value in now.items() if key in _SETTINGS or key not in group})
    if isinstance(scheduler, Scheduler):
        scheduler.apply()
