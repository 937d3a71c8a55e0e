"""A step's table of counts, and finding in it the count that a term of the loss was divided by."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.optim.transfer import to_device
from hf_lr_extras.trainer.accumulation.counts import Denominator


@dataclass
class Shares:
    ways: list[Denominator]
    counts: Tensor
    """A row for each way to count, and a column for each of this rank's micro-batches."""
    totals: Tensor
    """For each way to count, the sum over the micro-batches of all ranks."""
    ranks: int

    def __post_init__(self) -> None:
        # Ranks average their gradients, so a share is multiplied by their number.
        self.weights = self.counts * self.ranks / self.totals.where(self.totals != 0, 1)[:, None]

    @classmethod
    def of(
        cls, columns: list[dict[Denominator, Any]], ways: list[Denominator], accelerator: Any, ranks: int
    ) -> "Shares":
        cells = [column.get(way, 0) for way in ways for column in columns]
        counts = torch.tensor([0 if isinstance(cell, Tensor) else cell for cell in cells], dtype=torch.float32)
        counts = to_device(counts, accelerator.device)
        if places := [place for place, cell in enumerate(cells) if isinstance(cell, Tensor)]:
            counted = torch.stack([to_device(cells[place], counts.device).float() for place in places])
            counts.index_copy_(0, to_device(torch.tensor(places), counts.device), counted)
        counts = counts.view(len(ways), len(columns))
        return cls(ways, counts, accelerator.reduce(counts.sum(1), "sum") if ranks > 1 else counts.sum(1), ranks)

    def weight(self, way: Denominator, column: int) -> Tensor:
        return self.weights[self.ways.index(way), column]

    def equal_to(self, divisors: list[Tensor | int], column: int) -> Tensor:
        """For each way to count, whether it gives one of the divisors in this micro-batch."""
        counts = self.counts[:, column]
        equal = torch.zeros_like(counts, dtype=torch.bool)
        for divisor in map(torch.as_tensor, divisors):
            rounding = torch.finfo(divisor.dtype).eps if divisor.is_floating_point() else 0.0
            divisor = divisor if divisor.is_cpu else divisor.to(counts.device)
            equal |= (counts - divisor).abs() <= counts.abs() * max(rounding, 2e-5)
        return equal

    def best_weight(self, precedences: Tensor, column: int, otherwise: Tensor) -> Tensor:
        """The weight by the count with the lowest precedence, if any is finite. The host does not wait for it."""
        lowest = precedences.min()
        # Several counts tie if this micro-batch has no padding. The one with the smallest total is taken.
        best = self.totals.where(precedences == lowest, torch.inf).argmin()
        return self.weights[:, column].take(best).where(lowest.isfinite(), otherwise)


class MicroBatches(list[Any]):
    """A step's batches. While the training loop goes through them, ``current`` is the number of the one in use."""

    current: int | None = None
    shares: Shares | None = None

    def __iter__(self) -> Iterator[Any]:
        for self.current, batch in enumerate(super().__iter__()):
            yield batch
        self.current = None
