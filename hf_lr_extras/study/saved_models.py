"""A model's folder as ``average`` reads it: its weights, and the other files that belong to the model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hf_lr_extras.files import read_json
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MODEL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "tokenizer*", "special_tokens_map.json"),
    *(
        "added_tokens.json",
        "vocab*",
        "merges.txt",
        "*.model",
        "*.spm",
        "*.codes",
        "*.tiktoken",
        "chat_template*",
        "*.py",
    ),
    *("modules.json", "sentence_*config.json", "config_sentence_transformers.json"),
)
_MAY_HOLD_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt")
_TRAINING_STATE = (
    "training_args.bin",
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "*rng_*",
    "data_state_*",
    "raw_weights.pt",
)
_COPIES_OF_THE_WEIGHTS = ("pytorch_model*", "model*.safetensors")
_MOST_MAPPED_BYTES = 1 << 24


@dataclass
class SavedPart:
    """A model's folder, or the folder of one of its sentence-transformers modules."""

    folder: Path
    file_of_tensor: dict[str, Path]
    shapes: dict[str, list[int]]
    config: dict[str, Any]
    other_files: list[Path]
    _open_files: dict[Path, safe_open] = field(default_factory=dict)
    _mapped_bytes: int = 0

    def tensor(self, name: str) -> torch.Tensor:
        """Opening a file parses the list of all its tensors, so files stay open from one small tensor to the next."""
        if (path := self.file_of_tensor[name]) not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        tensor = self._open_files[path].get_tensor(name).clone()
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:  # What was read stays mapped in memory until its file is closed.
            self._open_files.clear()
            self._mapped_bytes = 0
        return tensor


def open_model(folder: Path) -> dict[Path, SavedPart]:
    """The model's parts, by their folders relative to its own. A model whose mean would be wrong is refused."""
    if not folder.is_dir() or (folder / store.UNFINISHED).exists():
        raise InputError(f"{folder} is not a folder, or its save was interrupted")
    if damage := store.damage(folder, only="*model*") or store.damage(folder, only="config.json"):
        raise InputError(f"{folder}: {damage}")
    if store.diverged(folder):
        raise InputError(f"{folder} was saved after its run had diverged")
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter. The mean of its factors is not that of the models; merge it first"
        )
    try:
        parts = {Path(): _open_part(folder, _MODEL_FILES)}
        parts |= {each.relative_to(folder): _open_part(each, ["*"]) for each in _module_folders(folder)}
    except (OSError, ValueError, SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"cannot average {folder}: {error}") from None
    if not parts[Path()].shapes:
        raise InputError(f"{folder} has no {_WEIGHTS}; FSDP2's and ZeRO-3's checkpoints hold only shards")
    return parts


def _module_folders(folder: Path) -> list[Path]:
    """The folders of the modules that sentence-transformers lists in ``modules.json``, and the folders within them."""
    listed = [Path(module["path"]) for module in read_json(folder / "modules.json") if module["path"]]
    if outside := [path for path in listed if path.is_absolute() or ".." in path.parts]:
        raise ValueError(f"modules.json names {outside[0]}, which is outside the model's folder")
    return [each for path in listed for each in (folder / path, *sorted((folder / path).rglob("*"))) if each.is_dir()]


def _open_part(folder: Path, model_files: Iterable[str]) -> SavedPart:
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise ValueError("it is quantised. Average the models before quantising them")
    shard_names = read_json(folder / _INDEX).get("weight_map", {}).values()
    weight_files = [folder / name for name in dict.fromkeys(shard_names)] or list(folder.glob(_WEIGHTS))
    file_of_tensor, shapes = {}, {}
    for path in weight_files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (a safetensors file is no mapping)
                file_of_tensor[name], shapes[name] = path, file.get_slice(name).get_shape()

    files = {path for path in folder.iterdir() if path.is_file()}
    with_weights = _matching(files, _MAY_HOLD_WEIGHTS)
    accounted_for = _matching(files, (*_TRAINING_STATE, *(_COPIES_OF_THE_WEIGHTS if weight_files else ())))
    if unknown := with_weights - accounted_for:
        raise ValueError(f"{min(unknown)} may hold a part of the model, but only {_WEIGHTS} can be averaged")
    other_files = _matching(files, model_files) - with_weights - {folder / _INDEX}
    return SavedPart(folder, file_of_tensor, shapes, config, sorted(other_files))


def _matching(files: Iterable[Path], patterns: Iterable[str]) -> set[Path]:
    return {file for file in files if any(file.match(pattern) for pattern in patterns)}
