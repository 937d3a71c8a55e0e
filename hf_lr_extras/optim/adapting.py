"""Fitting an optimizer's class and settings to the model that it will train."""

from typing import Any

import torch
from torch import nn

from hf_lr_extras.optim.adam import Adam


def trainable_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {param.dtype for param in model.parameters() if param.requires_grad}


def has_16_bit_weights(model: nn.Module) -> bool:
    return bool(trainable_dtypes(model) & {torch.bfloat16, torch.float16})


def adam(kind: Any, settings: dict[str, Any], model: nn.Module) -> tuple[Any, dict[str, Any]]:
    """torch's Adam would round most updates of a 16-bit weight away."""
    return Adam if has_16_bit_weights(model) else kind, settings


def adagrad(kind: Any, settings: dict[str, Any], model: nn.Module) -> tuple[Any, dict[str, Any]]:
    """An eps of 0 becomes the smallest gradient whose square does not vanish, so that 0 never becomes 0/0."""
    smallest = max(torch.finfo(dtype).tiny for dtype in trainable_dtypes(model) | {torch.float32}) ** 0.5
    return kind, settings | {"eps": settings["eps"] or smallest}
