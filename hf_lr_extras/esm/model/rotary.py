"""Rotary positions. Features ``i`` and ``i + size / 2`` of a head are a pair, which turns by its token's angle."""

import torch
from torch import Tensor


class Rotation:
    """Turns the pairs where the stock model has them. ``angles`` is ``[tokens, head size / 2]``."""

    def __init__(self, angles: Tensor, heads: int) -> None:
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        self.cos, self.sin = torch.stack([cos, cos], -2), torch.stack([-sin, sin], -2)

    def arrange(self, weight: Tensor) -> Tensor:
        """The rows of a query's or key's weight or bias, in the order that ``turn`` expects of the features."""
        return weight

    def turn(self, x: Tensor) -> Tensor:
        """``x`` is ``[tokens, heads, head size]``."""
        halves = x.unflatten(-1, (2, -1))
        return torch.addcmul(halves * self.cos, halves.flip(-2), self.sin).flatten(-2).to(x.dtype)


class ComplexRotation(Rotation):
    """Keeps each pair side by side as a complex number, which a CPU turns in one pass. torch.compile cannot fuse that.

    Queries and keys are reordered alike, so their products stay the same.
    """

    def __init__(self, angles: Tensor, heads: int) -> None:
        self.heads, self.phases = heads, torch.complex(angles.cos(), angles.sin()).repeat(1, heads)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.heads, 2, -1)).transpose(1, 2).flatten(0, 2)

    def turn(self, x: Tensor) -> Tensor:
        pairs = x.to(torch.promote_types(x.dtype, torch.float32)).view(len(x), -1, 2)
        return torch.view_as_real(torch.view_as_complex(pairs) * self.phases).view(x.shape).to(x.dtype)
