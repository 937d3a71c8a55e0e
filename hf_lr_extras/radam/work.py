"""What the optimizer hands to a kernel."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_lr_extras.radam.coefficients import Coefficients

Piece = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, int]
"""A weight or part of one, its gradient, its two moments, its extra tensor and its noise key.

The extra tensor holds the remainders of a 16-bit weight, or the scales of 8-bit moments.
"""

# The columns of a piece's row in ``Batch.table``: its size, five addresses and its noise key.
SIZE, WEIGHT, EXP_AVG, EXP_AVG_SQ, EXTRA, GRAD, NOISE_KEY = range(7)
COLUMNS = 7


def addresses(piece: Piece) -> tuple[int, ...]:
    """The columns before ``GRAD``, which stay the same from step to step."""
    weight, _, exp_avg, exp_avg_sq, extra, _ = piece
    third = 0 if extra is None else extra.data_ptr()
    return weight.numel(), weight.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr(), third


@dataclass
class Batch:
    """Pieces of one dtype on one device that take the same update. A piece's tensors are dense, in one layout."""

    device: torch.device
    dtype: torch.dtype
    bits: int
    coefficients: Coefficients
    grad_factor: Tensor | None
    """What clipping multiplies the gradients by: an fp32 scalar on the device."""
    pieces: list[Piece] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
