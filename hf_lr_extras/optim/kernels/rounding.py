"""The last rounding of a 16-bit weight, after which it stands without its remainder."""

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats

_CHUNK = 1 << 21
"""Elements rounded at once, which bounds the temporaries."""


def round_stochastically(weight: Tensor, remainder: Tensor, noise_key: int) -> None:
    """Give each element one of the two 16-bit values around its exact one, with that as its mean. Zeros stay."""
    weight, remainder = torch.atleast_1d(weight, remainder)
    rows = max(_CHUNK // max(weight.shape[1:].numel(), 1), 1)
    for weights, remainders in zip(weight.split(rows), remainder.split(rows), strict=True):
        remainders.masked_fill_(weights == 0, 0)  # A pruned weight still has the remainder of its last update.
        noise = formats.random_bits(noise_key, weights.numel(), weights.device)[0].view(weights.shape)
        weights.copy_(formats.narrow(formats.widen(weights, remainders), weights.dtype, noise)[0])
        noise_key += weights.numel()
    remainder.zero_()
