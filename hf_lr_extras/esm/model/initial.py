"""A model's first weights, one tensor at a time, so that no process has to hold them all."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Weights = Iterator[tuple[str, Tensor]]
_DRAWING = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class _Draws(TorchDispatchMode):
    """Notes each call that would fill a tensor with random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Tensor, Any]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DRAWING:
            tensor, *bounds = args
            self.calls.append((function, tensor, bounds))
        return function(*args, **(kwargs or {}))


def empty_model(config: transformers.EsmConfig) -> transformers.EsmForMaskedLM:
    """Its parameters are on the meta device, and its buffers are real."""
    with init_empty_weights(include_buffers=False):
        model = transformers.EsmForMaskedLM(config)
    model.tie_weights()
    return model


def seeded_weights(config: transformers.EsmConfig, seed: int) -> Weights:
    """The parameters that ``EsmForMaskedLM(config)`` has after ``set_seed(seed)``, by making its draws again."""
    with _Draws() as draws:
        model = empty_model(config)
    return _draw_again(model, draws.calls, torch.Generator().manual_seed(seed))


def _draw_again(model: nn.Module, calls: list[tuple[Any, Tensor, Any]], generator: torch.Generator) -> Weights:
    names = {param.untyped_storage(): name for name, param in model.named_parameters()}
    last_draws = {tensor.untyped_storage(): number for number, (_, tensor, _) in enumerate(calls)}
    for number, (draw, tensor, bounds) in enumerate(calls):
        values, storage = draw(torch.empty(tensor.shape), *bounds, generator=generator), tensor.untyped_storage()
        if last_draws[storage] == number and storage in names and values.dim() > 1:
            if (padding := getattr(_owner(model, names[storage]), "padding_idx", None)) is not None:
                values[padding] = 0
            yield names[storage], values
    for name, param in model.named_parameters():
        if param.dim() == 1:
            is_gain = isinstance(_owner(model, name), nn.LayerNorm) and name.endswith("weight")
            yield name, torch.full(param.shape, float(is_gain))


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])
