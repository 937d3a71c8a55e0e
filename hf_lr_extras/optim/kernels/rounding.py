"""Rounding a 16-bit weight without bias, in place and reversibly.

Between steps, a weight is the 16-bit value nearest to its exact one, so a small movement does not show. Here each
element moves one 16-bit step towards its exact value if its remainder exceeds a fixed, uniformly drawn threshold. The
mean is then the exact value. The remainders stay as they are, so the same comparison tells which elements to move back.
"""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.optim.kernels.state import local

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}
"""Elements rounded at once, which bounds the temporaries."""
_MAGNITUDE = 0x7FFF


def round_without_bias(param: Tensor, remainder: Tensor, seed: int, undo: bool = False) -> None:
    """Apply the rounding, or take it back. A weight of zero, as pruning leaves it, stays zero."""
    weight, remainder = torch.atleast_1d(local(param).detach(), local(remainder))
    levels = 1 << formats.DROPPED_BITS[weight.dtype]
    by_row, *by_other_axes = _noise_along_axes(param, weight, seed)
    within_row = reduce(torch.add, by_other_axes, torch.zeros((), dtype=torch.int32, device=weight.device))
    rows = max(_CHUNK.get(weight.device.type, 1 << 21) // max(weight.shape[1:].numel(), 1), 1)
    parts = (each.split(rows) for each in (weight.view(torch.int16), remainder, by_row))
    for bits, remainders, row_noise in zip(*parts, strict=True):
        is_zero = (bits & _MAGNITUDE) == 0
        if not undo:  # The update ignores a negative remainder of a zero too.
            remainders.masked_fill_(is_zero & (remainders < 0), 0)
        thresholds = (row_noise + within_row).bitwise_and_(levels - 1)
        moves = remainders.sign().mul_(remainders.int().abs_() > thresholds)
        moves.masked_fill_(is_zero & (moves > 0), 0)
        bits.sub_(moves) if undo else bits.add_(moves)


def _noise_along_axes(param: Any, shard: Tensor, seed: int) -> list[Tensor]:
    """A random number for each index of each axis of the whole weight, so that sharding does not change their sums."""
    starts, lengths = [0] * shard.dim(), list(param.shape) or [1]
    for mesh_axis, placement in enumerate(getattr(param, "placements", ())):
        if placement.is_shard():
            lengths[placement.dim] = math.ceil(lengths[placement.dim] / param.device_mesh.size(mesh_axis))
            starts[placement.dim] += lengths[placement.dim] * param.device_mesh.get_local_rank(mesh_axis)
    noise = []
    for axis, (start, length) in enumerate(zip(starts, shard.shape, strict=True)):
        values = formats.random_bits(formats.noise_key(axis + 1, seed) + start, length, shard.device)[0]
        noise.append(values.view(length, *[1] * (shard.dim() - axis - 1)))
    return noise
