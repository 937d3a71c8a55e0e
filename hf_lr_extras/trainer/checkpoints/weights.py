"""What the stock loading of a checkpoint's weights would lose or overlook."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store


def check_best(folder: Path, run_dir: Path) -> None:
    """Refuse a damaged best checkpoint before its weights are loaded at the end of a run."""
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
    tied = getattr(model, "all_tied_weights_keys", {})  # A tied weight is saved once, under one of its keys.
    return [key for key in missing if key not in tied], unexpected
