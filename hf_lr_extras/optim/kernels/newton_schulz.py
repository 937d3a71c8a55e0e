"""Orthogonalising a stack of matrices with products alone.

Five times, each singular value ``s`` of a matrix with norm 1 becomes ``s (A + B s² + C s⁴)``. That brings all from
0.002 up to between 0.68 and 1.2, and leaves the singular vectors as they are.
"""

from functools import cache

import torch
from torch import Tensor

A, B, C = 3.4445, -4.775, 2.0315
"""Keller Jordan's coefficients, which ``torch.optim.Muon`` has too."""

_ONE_BY_ONE, _ON_THE_GRAM_MATRIX = (1, 1, 1, 1, 1), (3, 2)
"""How many iterations are made before the Gram matrix is formed anew. Any more would amplify its rounding."""


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bf16 = device.type == "cpu" and any(
            map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))
        )
    return torch.bfloat16 if has_bf16 else torch.float32


def orthogonalized(wide: Tensor) -> Tensor:
    """``wide`` is ``[matrices, rows, columns]`` with no more rows than columns, and each has a norm of 1 or less."""
    rows, columns = wide.shape[1:]
    gram_saves_work = 2 * columns > 3 * rows and rows >= 16  # With fewer rows, its rounding does not average out.
    for iterations in _ON_THE_GRAM_MATRIX if gram_saves_work else _ONE_BY_ONE:
        # The iterations multiply by A + factor, a polynomial in the Gram matrix. A is kept apart, which rounds less.
        gram = wide @ wide.mT
        factor = step = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        for done in range(1, iterations):
            half = torch.baddbmm(gram, step, gram, beta=A)
            gram = torch.baddbmm(half, half, step, beta=A)
            step = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
            factor = torch.baddbmm(factor, step, factor, beta=A).add_(step, alpha=A**done)
        wide = torch.baddbmm(wide, factor, wide, beta=A**iterations)
    return wide
