"""Updating a weight whose memory layout the kernels cannot walk, through contiguous copies of bounded size."""

import math
from collections.abc import Iterator

from torch import Tensor

from hf_lr_extras.radam.formats import BLOCK
from hf_lr_extras.radam.work import Piece

_ELEMENTS = 1 << 20


def staged(piece: Piece, bits: int) -> Iterator[Piece]:
    """Yield contiguous parts of ``piece``. Each is copied back when the next is asked for."""
    weight, grad, exp_avg, exp_avg_sq = (tensor.view(1) if tensor.dim() == 0 else tensor for tensor in piece[:4])
    row_size, (extra, key) = weight[0].numel(), piece[4:]
    aligned = BLOCK // math.gcd(BLOCK, row_size) if bits == 8 else 1  # A part must end where a block does.
    rows = max(_ELEMENTS // row_size // aligned, 1) * aligned
    for row in range(0, len(weight), rows):
        span, start = slice(row, row + rows), row * row_size
        held: list[Tensor] = [weight[span], exp_avg[span], exp_avg_sq[span]]
        if extra is not None:
            held.append(extra[start // BLOCK :] if bits == 8 else extra.view(weight.shape)[span])
        parts = [tensor.contiguous() for tensor in held]
        yield parts[0], grad[span].contiguous(), parts[1], parts[2], None if extra is None else parts[3], key + start
        for tensor, part in zip(held, parts, strict=True):
            if part is not tensor:
                tensor.copy_(part)
