"""What the optimizer hands to a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lr_extras.optim.kernels.coefficients import Coefficients

SIZE, WEIGHT, EXP_AVG, EXP_AVG_SQ, EXTRA, GRAD, NOISE_KEY = range(7)
COLUMNS = 7


class Piece(NamedTuple):
    """A weight, or a part of one, with all that its update reads and writes."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    extra: Tensor | None
    """The remainders of a 16-bit weight, or the scales of 8-bit moments."""
    noise_key: int

    def row(self) -> list[int]:
        """The piece's row in ``Batch.table``."""
        extra = 0 if self.extra is None else self.extra.data_ptr()
        addresses = [tensor.data_ptr() for tensor in (self.weight, self.exp_avg, self.exp_avg_sq)]
        return [self.weight.numel(), *addresses, extra, self.grad.data_ptr(), self.noise_key]


@dataclass
class Batch:
    """Pieces of one dtype on one device that take the same update. A piece's tensors are dense, in one layout."""

    device: torch.device
    dtype: torch.dtype
    bits: int
    coefficients: Coefficients
    grad_factor: Tensor | None
    """What clipping multiplies the gradients by: an fp32 scalar on the device."""
    table: np.ndarray
    """For kernels that take addresses: a row for each piece, with the columns from ``SIZE`` to ``NOISE_KEY``."""
    pieces: Callable[[], list[Piece]]
    """For kernels that take tensors."""
