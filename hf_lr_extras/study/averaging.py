"""The mean of several models' weights, one tensor at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from hf_lr_extras.files import read_json
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.weight_files import write_weights

_NOT_OF_THE_MODEL = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}
_COPIED = (
    *("config.json", "generation_config.json", "*processor_config.json", "tokenizer*", "special_tokens_map.json"),
    *("added_tokens.json", "vocab*", "merges.txt", "*.model", "chat_template*", "*.py"),
)


class _Saved(NamedTuple):
    folder: Path
    files: dict[str, Path]
    """By tensor."""
    shapes: dict[str, list[int]]
    config: dict[str, Any]

    def tensor(self, name: str) -> torch.Tensor:
        with safe_open(self.files[name], "pt") as file:  # Opened anew, so that what has been read is not kept mapped.
            return file.get_tensor(name).clone()


def _open(folder: Path) -> _Saved:
    if not folder.is_dir() or (folder / store.UNFINISHED).exists():
        raise InputError(f"{folder} is not a folder, or its save was interrupted")
    if damage := store.damage(folder, only="*model*") or store.damage(folder, only="config.json"):
        raise InputError(f"{folder}: {damage}")
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter. The mean of its factors is not that of the models; merge it first"
        )
    files, shapes = {}, {}
    try:
        names = read_json(folder / "model.safetensors.index.json").get("weight_map", {"": "model.safetensors"}).values()
        for path in (folder / name for name in dict.fromkeys(names)):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118  (it is no mapping)
                    files[name], shapes[name] = path, file.get_slice(name).get_shape()
        return _Saved(folder, files, shapes, read_json(folder / "config.json"))
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no model.safetensors; FSDP2's and ZeRO-3's checkpoints hold only shards"
        ) from None
    except (ValueError, SafetensorError) as error:
        raise InputError(f"{folder}: its weights or its config are damaged: {error}") from None


def _check_alike(first: _Saved, other: _Saved) -> None:
    for what, ours, theirs in (("weight", first.shapes, other.shapes), ("setting", first.config, other.config)):
        for key in sorted((ours.keys() | theirs.keys()) - _NOT_OF_THE_MODEL):
            if ours.get(key) != theirs.get(key):
                raise InputError(
                    f"the models do not match: the {what} {key} is {ours.get(key, 'absent')} in {first.folder}, "
                    f"but {theirs.get(key, 'absent')} in {other.folder}"
                )


def _means(models: list[_Saved]) -> Iterator[tuple[str, torch.Tensor]]:
    *earlier, last = models
    for name in last.shapes:
        tensor = last.tensor(name)
        if tensor.is_floating_point():  # Counters and indices are the last model's.
            total = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
            for model in earlier:
                total += model.tensor(name)
            tensor = total.div_(len(models)).to(tensor.dtype)
        yield name, tensor


def average(folders: list[Path], output: Path) -> None:
    """The result has the last model's dtype, config and tokenizer."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"output_dir: {output} is not empty, and nothing is overwritten; choose another")
    models = list(map(_open, folders))
    for other in models[1:]:
        _check_alike(models[0], other)
    outline = {name: torch.empty(shape, device="meta") for name, shape in models[-1].shapes.items()}
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.resolve().parent, prefix=".averaging-") as scratch:
            (staged := Path(scratch, "model")).mkdir()
            write_weights(staged, outline, _means(models))
            for path in (path for pattern in _COPIED for path in folders[-1].glob(pattern) if path.is_file()):
                shutil.copy(path, staged)
            staged.replace(output)
    except (OSError, SafetensorError) as error:
        raise InputError(f"output_dir: cannot write {output}: {getattr(error, 'strerror', None) or error}") from None
