"""The three stages of Muon's update, each on a stack of equal matrices or of equal parts of matrices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import choice, formats
from hf_lr_extras.optim.kernels.newton_schulz import fast_dtype, orthogonalized

T = TypeVar("T")
_STACK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}
"""The most elements in one stack: what fits a CPU's cache, or a small part of a GPU."""


def is_pointwise(shape: torch.Size) -> bool:
    """Whether ``shape`` is that of a 1-D convolution of width 1, which is a linear layer."""
    return len(shape) == 3 and shape[-1] == 1


def rows_and_columns(shape: torch.Size) -> tuple[int, int]:
    """Three dimensions are a stack of matrices, as of experts. More are a convolution, with a row for each output."""
    return (shape[-2], shape[-1]) if len(shape) <= 3 and not is_pointwise(shape) else (shape[0], shape[1:].numel())


def stack_size(shape: torch.Size, device: torch.device) -> int:
    """How many matrices of one shape a process updates together."""
    return max(_STACK_ELEMENTS.get(device.type, 1 << 24) // shape.numel(), 1)


def in_stacks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def working_dtype(group: Mapping[str, Any], device: torch.device) -> torch.dtype:
    """The dtype in which ``device`` orthogonalises a parameter group's matrices."""
    return fast_dtype(device) if group["precision"] == "auto" else getattr(torch, group["precision"])


def nesterov_directions(
    grads: list[Tensor], momenta: list[Tensor], group: Mapping[str, Any], grad_factor: Tensor | None = None
) -> Tensor:
    """Update the momenta in place, and return Nesterov's directions as a stack."""
    directions = torch.stack(grads).to(momenta[0].dtype)
    if grad_factor is not None:
        directions *= grad_factor.to(directions.device)
    torch._foreach_lerp_(momenta, directions.unbind(), 1 - group["momentum"])
    torch._foreach_lerp_(directions.unbind(), momenta, group["momentum"])
    return directions


def orthogonalize(stack: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Orthogonalise each entry of a stack of whole weights. The result is contiguous."""
    matrices = stack.reshape(-1, *rows_and_columns(stack.shape[1:]))
    return orthogonalized(matrices, group["iterations"]).reshape(stack.shape).contiguous()


def descend(
    weights: list[Tensor],
    directions: Tensor,
    shape: torch.Size,
    group: Mapping[str, Any],
    remainders: Sequence[Tensor] = (),
) -> None:
    """Decay the weights and move them against the orthogonalised directions. ``shape`` is a whole weight's."""
    rate = float(group["lr"])
    step_size, keep = rate * 0.2 * math.sqrt(max(rows_and_columns(shape))), 1 - rate * group["weight_decay"]
    directions = directions.to(weights[0].device)
    rows = directions.unbind()
    size = rows[0].numel()  # The kernel gets addresses, so every tensor must be dense and of this size.
    if all(each.is_contiguous() and each.numel() == size for each in (*rows, *weights, *remainders)):
        arguments = weights, rows, remainders, keep, step_size
        if choice.ran_on_numba(group["kernel"], weights[0], lambda numba: numba.descend(*arguments)):
            return
    directions = directions.to(torch.promote_types(weights[0].dtype, torch.float32))
    if remainders:
        exact = formats.widen(torch.stack(weights), torch.stack(list(remainders)))
        rounded, left = formats.narrow(exact.mul_(keep).sub_(directions, alpha=step_size), weights[0].dtype)
        torch._foreach_copy_(weights, rounded.unbind())
        torch._foreach_copy_(list(remainders), left.unbind())
    else:
        torch._foreach_mul_(weights, keep)
        torch._foreach_sub_(weights, directions.unbind(), alpha=step_size)
