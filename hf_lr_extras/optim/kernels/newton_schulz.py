"""Orthogonalising a stack of matrices with products alone.

An iteration turns each singular value ``s`` into ``s (a + b s² + c s⁴)``, and leaves the singular vectors as they are.

* **Five iterations** are Keller Jordan's, which ``torch.optim.Muon`` has too. From a matrix with a Frobenius norm of 1,
  they bring all singular values from 0.002 up to between 0.68 and 1.2.
* **Three iterations** need singular values that lie closer together. So the columns of a wide or square matrix, or the
  rows of a tall one, are first scaled to one length, and the whole is divided by the 4-norm of its singular values.
  All from 0.016 up then end between 0.69 and 1.31. Each iteration's coefficients are the minimax fit to 1 over the
  range that the one before leaves, widened by 3% for rounding. The last has no ``c``, which saves a product.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Polynomial(NamedTuple):
    a: float
    b: float
    c: float

    def without_constant(self, gram: Tensor) -> Tensor:
        """``b G + c G²`` of a Gram matrix ``G``."""
        return torch.baddbmm(gram, gram, gram, beta=self.b, alpha=self.c) if self.c else gram * self.b


POLYNOMIALS = {
    3: (Polynomial(7.7172, -21.434, 15.172), Polynomial(3.3045, -2.3437, 0.4497), Polynomial(1.8051, -0.5113, 0)),
    5: (Polynomial(3.4445, -4.775, 2.0315),) * 5,
}
"""By the number of iterations."""

_SMALLEST_GRAM_MATRIX = {3: 64, 5: 16}
"""By the number of iterations: the size from which a Gram matrix's rounding averages out enough to iterate on it."""
_MOST_ON_ONE_GRAM_MATRIX = 3
"""After so many iterations the Gram matrix is formed anew. Any more would amplify its rounding."""
_SHORTEST_SHARE = 1 / 32
"""A column below this share of the mean length stays short, so the fading momentum of an idle unit still fades."""
_TINY = 1e-18


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bf16 = device.type == "cpu" and any(
            map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))
        )
    return torch.bfloat16 if has_bf16 else torch.float32


def orthogonalized(matrices: Tensor, iterations: int) -> Tensor:
    """``matrices`` is ``[count, rows, columns]``, and is left as it is."""
    if iterations == 5:
        matrices = matrices / _norms(matrices)
        gram = _gram(matrices)
    else:
        matrices = _equalized(matrices)
        gram = _gram(matrices)
        norms = _norms(gram)
        matrices /= norms.sqrt()
        gram /= norms

    short, long = sorted(matrices.shape[1:])
    gram_saves_work = 2 * long > 3 * short and short >= _SMALLEST_GRAM_MATRIX[iterations]
    together = _MOST_ON_ONE_GRAM_MATRIX if gram_saves_work else 1
    for done in range(0, iterations, together):
        polynomials = POLYNOMIALS[iterations][done : done + together]
        matrices = _iterated(matrices, _gram(matrices) if done else gram, polynomials)
    return matrices


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=_TINY)


def _gram(matrices: Tensor) -> Tensor:
    """The smaller of each matrix's two Gram matrices."""
    return torch.bmm(matrices.mT, matrices) if _is_tall(matrices) else torch.bmm(matrices, matrices.mT)


def _equalized(matrices: Tensor) -> Tensor:
    # On a CPU, vector_norm over columns takes five times as long as this.
    lengths = matrices.square().sum(2 if _is_tall(matrices) else 1, keepdim=True).sqrt()
    shortest = lengths.mean((1, 2), keepdim=True) * _SHORTEST_SHARE + _TINY
    return matrices / lengths.maximum(shortest)


def _iterated(matrices: Tensor, gram: Tensor, polynomials: tuple[Polynomial, ...]) -> Tensor:
    """Together, the iterations multiply by ``scale + factor``. The scalar is kept apart, which rounds less."""
    scale = polynomials[0].a
    factor = step = polynomials[0].without_constant(gram)
    for previous, polynomial in pairwise(polynomials):
        half = torch.baddbmm(gram, step, gram, beta=previous.a)
        gram = torch.baddbmm(half, half, step, beta=previous.a)
        step = polynomial.without_constant(gram)
        factor = torch.baddbmm(factor, step, factor, beta=polynomial.a).add_(step, alpha=scale)
        scale *= polynomial.a
    operands = (matrices, factor.mT) if _is_tall(matrices) else (factor, matrices)
    return torch.baddbmm(matrices, *operands, beta=scale)
