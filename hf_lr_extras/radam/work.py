"""What the optimizer hands to a kernel."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_lr_extras.radam.coefficients import Coefficients


class Piece(NamedTuple):
    """A weight, or part of one, with its gradient and state: dense tensors with the same memory layout."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    extra: Tensor | None
    """The remainders of a 16-bit weight, or the scales of 8-bit moments."""
    noise_key: int


# The columns of a piece's row in ``Batch.table``: its size, five addresses and its noise key.
SIZE, WEIGHT, EXP_AVG, EXP_AVG_SQ, EXTRA, GRAD, NOISE_KEY = range(7)
COLUMNS = 7


def addresses(weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, extra: Tensor | None) -> tuple[int, ...]:
    """The columns before ``GRAD``, which stay the same from step to step."""
    third = 0 if extra is None else extra.data_ptr()
    return weight.numel(), weight.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr(), third


@dataclass
class Batch:
    """Pieces of one dtype on one device that take the same update."""

    device: torch.device
    dtype: torch.dtype
    bits: int
    coefficients: Coefficients
    grad_factor: Tensor | None
    """What clipping multiplies the gradients by: an fp32 scalar on the device."""
    pieces: list[Piece] = field(default_factory=list)
    table: list[int] = field(default_factory=list)

    def add(self, piece: Piece, row: tuple[int, ...]) -> None:
        self.pieces.append(piece)
        self.table += (*row, piece.grad.data_ptr(), piece.noise_key)
