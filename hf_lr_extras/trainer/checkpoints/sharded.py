"""Loading an optimizer's state that FSDP2 saved in shards."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hf_lr_extras.optim.groups import plain_name

FOLDER = "optimizer_0"


def load_optimizer(optimizer: Optimizer, model: nn.Module, folder: Path) -> None:
    """Read what was saved. Accelerate asks for what this optimizer would save, which another one's state lacks."""
    from torch.distributed import checkpoint, tensor

    params = {plain_name(name): param for name, param in model.named_parameters()}
    metadata = checkpoint.FileSystemReader(folder / FOLDER).read_metadata()
    flat: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for key, saved in metadata.state_dict_metadata.items():
        if isinstance(saved, checkpoint.TensorStorageMetadata):
            _, section, owner, *_ = metadata.planner_data[key]
            param: Any = params.get(owner) if section == "state" else None
            if hasattr(param, "placements") and saved.size[:1] == param.shape[:1]:
                placed = {"device_mesh": param.device_mesh, "placements": param.placements}
                flat[key] = tensor.empty(saved.size, dtype=saved.properties.dtype, **placed)
            else:
                flat[key] = torch.empty(saved.size, dtype=saved.properties.dtype)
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
