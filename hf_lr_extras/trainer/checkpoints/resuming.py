"""Resuming exactly: which checkpoint, what the stock loading loses, and the settings given now over the saved ones."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from torch import nn
from torch.optim import Optimizer
from transformers import EarlyStoppingCallback, PreTrainedModel, TrainerState
from transformers.trainer_callback import ExportableState

from hf_lr_extras.log import logger
from hf_lr_extras.optim import groups, registry
from hf_lr_extras.scheduler import Scheduler
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store

# Of an optimizer that is not registered, other keys stay as saved, because some keep running state there.
_SETTINGS = {"initial_lr", "betas", "eps", "weight_decay", "momentum", groups.KEY}


def defect_anywhere(folder: Path) -> str | None:
    """Why any process cannot resume from ``folder``. One process of each machine reads all of it."""
    found = gather_object([store.defect(folder, read_all=PartialState().is_local_main_process)])
    return next(filter(None, found), None)


def newest_usable(run_dir: Path, even_diverged: bool = True) -> Path | None:
    """The newest checkpoint that is whole and healthy, or else whole. Those passed over are logged."""
    diverged = []
    for name in gather_object([[folder.name for folder in store.newest_first(run_dir)]])[0]:
        folder = run_dir / name
        if defect := defect_anywhere(folder):
            logger.warning("Skipping %s: %s.", folder, defect)
        elif store.diverged(folder):
            logger.warning("%s was saved after the run had diverged; looking for an earlier one.", folder)
            diverged.append(folder)
        else:
            return folder
    return diverged[0] if diverged and even_diverged else None


def read_request(request: Any) -> Path | bool:
    """``resume_from_checkpoint`` as a folder or a switch. From the command line, a switch comes as text."""
    return {"none": False, "false": False, "true": True}.get(str(request).lower(), Path(str(request)))


def choose_checkpoint(request: Any, run_dir: Path) -> Path | None:
    """The folder that ``resume_from_checkpoint`` means."""
    if (wanted := read_request(request)) is False:
        return None
    if wanted is True:
        if (folder := newest_usable(run_dir)) is None:
            raise InputError(f"No valid checkpoint found in output directory ({run_dir})")
        return folder
    if defect := defect_anywhere(wanted):
        raise InputError(f"cannot resume from {request}: {defect}")
    return wanted


def check_cooldown_abandons_nothing(start: Path, run_dir: Path) -> None:
    """Its checkpoints would take the place of the run's later ones, or rotate them out."""
    if start.resolve().parent != run_dir.resolve() or store.read_manifest(start).get("cooldown"):
        return
    for later in takewhile(lambda folder: folder.name != start.name, store.newest_first(run_dir)):
        if not store.defect(later, read_all=False) and not store.diverged(later):
            raise InputError(f"a cooldown from {start} would abandon {later}; give it another output_dir")


def check_best(folder: Path, run_dir: Path) -> None:
    """Before the best checkpoint's weights are loaded at the end of a run."""
    if damage := store.damage(folder, only="*model*"):
        raise InputError(f"cannot load the best model from {folder}: {damage}")
    whose = (
        "" if folder.resolve().parent == run_dir.resolve() else ", which belongs to the run that this one went on from"
    )
    logger.info("Ending with the best weights, those of %s%s.", folder, whose)


@contextmanager
def parameters_kept(model: nn.Module) -> Iterator[None]:
    """PEFT's loading puts fp32 copies in the place of 16-bit adapters, and decides anew what is trainable."""
    named = model.named_parameters() if hasattr(model, "peft_config") else ()
    before = [(name, param, param.dtype, param.requires_grad) for name, param in named]
    yield
    for name, param, dtype, trainable in before:
        if (loaded := model.get_parameter(name)).dtype != dtype:
            owner, _, attribute = name.rpartition(".")
            param.data = loaded.data.to(dtype)
            setattr(model.get_submodule(owner), attribute, param)
        param.requires_grad_(trainable)


def reload_renamed(model: nn.Module, folder: Path, missing: list[str], unexpected: list[str]) -> tuple[list, list]:
    """Load the weights that were saved under other keys than the model has; return the keys still unexplained.

    ``save_pretrained`` writes a model's historic key names, and only ``from_pretrained`` translates them back.
    """
    if missing and unexpected and isinstance(model, PreTrainedModel):
        saved, report = type(model).from_pretrained(
            folder, config=model.config, dtype=model.dtype, output_loading_info=True
        )
        if lost := sorted(set(report["missing_keys"]) & set(missing)):
            raise InputError(f"{folder} has no weights for {', '.join(lost[:3])}: it belongs to another model")
        weights = saved.state_dict()
        model.load_state_dict({key: weights[key] for key in missing if key in weights}, strict=False)
        missing, unexpected = [key for key in missing if key not in weights], list(report["unexpected_keys"])
    tied = getattr(model, "all_tied_weights_keys", {})  # They are saved once, under their twin's key.
    return [key for key in missing if key not in tied], unexpected


def restore_callbacks(state: TrainerState, callbacks: list[Any], control: Any) -> None:
    """Give callbacks the attributes that they saved. What they were built with stays as it is given now."""
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    for name, saved in state.stateful_callbacks.items():
        alike = [callback for callback in stateful if type(callback).__name__ == name]
        # For several of one class, transformers appends all their states at every save.
        newest = saved[-len(alike) :] if isinstance(saved, list) else [saved]
        for callback, exported in zip(alike, newest, strict=False):
            for attribute, value in exported.get("attributes", {}).items():
                setattr(callback, attribute, value)
    state.stateful_callbacks = TrainerState(stateful_callbacks=[*stateful, control]).stateful_callbacks


def has_ended(state: TrainerState, callbacks: list[Any]) -> bool:
    """Whether the saved run had made its last step. The stock loop would make one more."""
    stoppers = (callback for callback in callbacks if isinstance(callback, EarlyStoppingCallback))
    out_of_patience = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return out_of_patience or state.global_step >= state.max_steps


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
    """Put the settings from before a load back in place of the saved ones. ``known`` names more of them."""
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
