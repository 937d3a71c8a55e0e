"""Exchanging a weight with its average in place, so that showing the average takes no further copy of the model.

An fp32 weight and its average simply change places. The average of a 16-bit weight is split into a 16-bit value, which
goes into the model, and a remainder. The raw weight and that remainder then share the average's four bytes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.optim.kernels.rounding import round_without_bias
from hf_lr_extras.optim.kernels.state import local

_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}


def chunk_size(device: torch.device) -> int:
    """Elements handled at once, which bounds the temporaries."""
    return _CHUNK.get(device.type, 1 << 21)


def in_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each tensor."""
    first = tensors[0]
    if first.numel() <= chunk_size(first.device):
        return iter([tensors])
    rows = max(chunk_size(first.device) // first.shape[1:].numel(), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _halves(held: Tensor) -> tuple[Tensor, Tensor]:
    first, second = held.unsqueeze(-1).view(torch.int16).unbind(-1)
    return first, second


def put_average_in(param: Tensor, held: Tensor, seed: int) -> None:
    """``held`` is the average of this process's part of ``param``. Afterwards it holds the raw weight."""
    weight = local(param).detach()
    if weight.dtype not in formats.DROPPED_BITS:
        return _change_places(weight, held)
    for weights, averages in in_chunks(weight, held):
        rounded, remainder = formats.narrow(averages, weight.dtype)
        raw_bits, remainders = _halves(averages)
        raw_bits.copy_(weights.view(torch.int16))
        remainders.copy_(remainder)
        weights.copy_(rounded)
    round_without_bias(param, _halves(held)[1], seed)


def put_raw_weight_in(param: Tensor, held: Tensor, seed: int) -> None:
    """The reverse of ``put_average_in``."""
    weight = local(param).detach()
    if weight.dtype not in formats.DROPPED_BITS:
        return _change_places(weight, held)
    round_without_bias(param, _halves(held)[1], seed, undo=True)
    for weights, averages in in_chunks(weight, held):
        raw_bits, remainders = _halves(averages)
        exact = formats.widen(weights, remainders)
        weights.view(torch.int16).copy_(raw_bits)
        averages.copy_(exact)


def _change_places(weight: Tensor, held: Tensor) -> None:
    for weights, others in in_chunks(weight, held):
        spare = weights.clone()
        weights.copy_(others)
        others.copy_(spare)
