"""Loading an optimizer's state under FSDP, where Accelerate would lose it or fail."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hf_lr_extras.optim.groups import plain_name
from hf_lr_extras.optim.kernels.state import sharded_like

FOLDER, _WHOLE_FILE = "optimizer_0", "optimizer.bin"


def _empty_beside(param: Any, size: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Room for a saved tensor. One that has a weight's rows is split as the weight is, and on the weight's device."""
    if not hasattr(param, "placements") or size[:1] != param.shape[:1]:
        return torch.empty(size, dtype=dtype)
    shard = param.to_local()
    shape = shard.shape if size == param.shape else (len(shard), *size[1:])
    return sharded_like(param, torch.empty(shape, dtype=dtype, device=shard.device))


def needs_our_loader(folder: Path, plugin: Any) -> bool:
    return (folder / FOLDER).is_dir() or (plugin.fsdp_version == 1 and (folder / _WHOLE_FILE).is_file())


def load_optimizer(optimizer: Optimizer, model: nn.Module, folder: Path, plugin: Any) -> None:
    if plugin.fsdp_version == 1:
        _load_under_fsdp1(optimizer, model, folder, plugin)
    else:
        _load_under_fsdp2(optimizer, model, folder)


def _load_under_fsdp1(optimizer: Optimizer, model: nn.Module, folder: Path, plugin: Any) -> None:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import _init_optim_state
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    with FSDP.state_dict_type(model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config):
        if (folder / FOLDER).is_dir():
            # Shards are read only into entries that exist. A step with a rate and gradients of 0 makes the entries.
            _init_optim_state(optimizer)
            loaded = {"optimizer": FSDP.optim_state_dict(model, optimizer)}
            optimizer.state.clear()
            checkpoint.load(loaded, checkpoint_id=folder / FOLDER)
            saved = loaded["optimizer"]
        else:
            saved = torch.load(folder / _WHOLE_FILE, map_location="cpu", weights_only=True, mmap=True)
        for state in saved["state"].values():
            if isinstance(state.get("step"), int):  # FSDP1 takes only tensors, and our optimizers count in integers.
                state["step"] = torch.tensor(float(state["step"]))
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved))


def _load_under_fsdp2(optimizer: Optimizer, model: nn.Module, folder: Path) -> None:
    """Read what was saved. Accelerate asks for what this optimizer would save, which another one's state lacks."""
    from torch.distributed import checkpoint

    params = {plain_name(name): param for name, param in model.named_parameters()}
    metadata = checkpoint.FileSystemReader(folder / FOLDER).read_metadata()
    flat: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for key, saved in metadata.state_dict_metadata.items():
        if isinstance(saved, checkpoint.TensorStorageMetadata):
            _, section, owner, name, *_ = metadata.planner_data[key]
            param = params.get(owner) if section == "state" else None
            # Remainders are saved as int32 only because int16 cannot be gathered.
            flat[key] = _empty_beside(param, saved.size, torch.int16 if name == "remainder" else saved.properties.dtype)
    checkpoint.load(flat, checkpoint_id=folder / FOLDER)

    names = {param: name for name, param in params.items()}
    groups = [group | {"params": [names[param] for param in group["params"]]} for group in optimizer.param_groups]
    states: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        _, section, owner, name, *inner = metadata.planner_data[key]
        if section == "state":
            states.setdefault(owner, {})[name] = value
        elif name != "params" and not inner:
            groups[owner][name] = value
    optimizer.load_state_dict({"state": states, "param_groups": groups})
