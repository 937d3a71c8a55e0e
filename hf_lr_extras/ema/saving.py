"""Saving and loading the raw weights of a checkpoint whose model is the average."""

from pathlib import Path
from typing import Any

import torch

from hf_lr_extras.ema.average import WeightAverage
from hf_lr_extras.settings import InputError

FILE, SHARDS = "raw_weights.pt", "raw_weights"


def describe(average: WeightAverage) -> dict[str, Any]:
    """For the checkpoint's manifest."""
    dtypes = sorted({str(param.dtype) for param in average.params.values()})
    return {"updates": average.updates, "last_averaged": average.last_averaged, "dtypes": dtypes}


def _is_sharded(average: WeightAverage) -> bool:
    return any(hasattr(param, "device_mesh") for param in average.params.values())


def _placed(average: WeightAverage) -> dict[str, Any]:
    """The held tensors, as shards of whole ones where the weights are. They share their memory with the average."""
    from torch.distributed.tensor import DTensor

    def placed(param: Any, held: torch.Tensor) -> Any:
        if not isinstance(param, DTensor):
            return held
        return DTensor.from_local(held, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())

    return {name: placed(average.params[name], held) for name, held in average.held.items()}


def save(average: WeightAverage, folder: Path, writes_whole_files: bool) -> None:
    """Every process calls this while the average is in the model."""
    if _is_sharded(average):
        from torch.distributed import checkpoint

        checkpoint.save(_placed(average), checkpoint_id=folder / SHARDS)
    elif writes_whole_files:
        torch.save(average.held, folder / FILE)


def load(average: WeightAverage, folder: Path, described: dict[str, Any]) -> None:
    """The model has to hold the checkpoint's weights. Afterwards it holds the raw ones."""
    if (now := describe(average)["dtypes"]) != described["dtypes"]:
        raise InputError(f"{folder} has a weight average of {described['dtypes']} weights, but the model has {now}")
    if (folder / SHARDS).is_dir():
        from torch.distributed import checkpoint

        checkpoint.load(_placed(average), checkpoint_id=folder / SHARDS)
    else:
        saved = torch.load(folder / FILE, map_location="cpu", weights_only=True, mmap=True)
        if saved.keys() != average.held.keys() or _is_sharded(average):
            raise InputError(f"{folder} has a weight average of other parameters, or was saved under another engine")
        for name, held in average.held.items():
            held.copy_(saved[name])
    average.updates, average.last_averaged, average.is_in_model = described["updates"], described["last_averaged"], True
    average.show(in_model=False)
