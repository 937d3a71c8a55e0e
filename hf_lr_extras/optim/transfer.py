"""Copying a tensor to a device without making the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Only a copy from pinned memory to CUDA is safe without blocking. Elsewhere the source might be freed first."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
