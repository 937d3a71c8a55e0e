"""Updating a weight whose memory layout the kernels cannot walk, through contiguous copies of bounded size."""

import math
from collections.abc import Iterator

from hf_lr_extras.optim.kernels.formats import BLOCK
from hf_lr_extras.optim.kernels.work import Piece

_ELEMENTS = 1 << 20


def staged(piece: Piece, bits: int) -> Iterator[Piece]:
    """Yield contiguous parts of ``piece``. Each is copied back when the next is asked for."""
    row_size = piece.weight[0].numel()
    aligned = BLOCK // math.gcd(BLOCK, row_size) if bits == 8 else 1  # A part must end where a block does.
    rows = max(_ELEMENTS // row_size // aligned, 1) * aligned
    for row in range(0, len(piece.weight), rows):
        span, start = slice(row, row + rows), row * row_size
        held = {name: getattr(piece, name)[span] for name in ("weight", "exp_avg", "exp_avg_sq")}
        if piece.extra is not None:
            held["extra"] = piece.extra.view(-1, 2)[start // BLOCK :] if bits == 8 else piece.extra[span]
        parts = {name: tensor.contiguous() for name, tensor in held.items()}
        yield piece._replace(**parts, grad=piece.grad[span].contiguous(), noise_key=piece.noise_key + start)
        for name, tensor in held.items():
            if parts[name] is not tensor:
                tensor.copy_(parts[name])
