"""Writing a model's weights as transformers does, without holding more than one file of them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor

from hf_lr_extras.files import write_json

LARGEST_FILE = "4GB"


def write_weights(folder: Path, outline: Mapping[str, Tensor], weights: Iterable[tuple[str, Tensor]]) -> None:
    """``outline`` has a tensor on the meta device for each of the ``weights``, which come in the same order."""
    split = split_torch_state_dict_into_shards(dict(outline), max_shard_size=LARGEST_FILE)
    waiting: dict[str, dict[str, torch.Tensor]] = {file: {} for file in split.filename_to_tensors}
    for name, tensor in weights:
        file = split.tensor_to_filename[name]
        waiting[file][name] = tensor.contiguous()
        if len(waiting[file]) == len(split.filename_to_tensors[file]):
            save_file(waiting.pop(file), folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)
