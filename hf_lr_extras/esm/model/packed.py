"""Proteins laid end to end, with no padding."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_lr_extras.esm.model.alphabets import PAD
from hf_lr_extras.optim.transfer import to_device


def places_within(lengths: np.ndarray) -> np.ndarray:
    """Each token's place in its protein."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


@dataclass(frozen=True)
class Packed:
    input_ids: Tensor
    positions: Tensor
    """Each token's place in its protein."""
    lengths: list[int]
    rows: Tensor | None = None
    """The tokens whose hidden states are wanted, rising and at least one of each protein; ``None`` is all."""
    row_counts: list[int] | None = None

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray, rows: np.ndarray | None = None) -> "Packed":
        batch = cls(torch.from_numpy(ids), torch.from_numpy(places_within(lengths)), lengths.tolist())
        if rows is None:
            return batch
        counts = np.diff(np.searchsorted(rows, np.cumsum(lengths)), prepend=0)
        return replace(batch, rows=torch.from_numpy(rows), row_counts=counts.tolist())

    def to(self, device: torch.device | str) -> "Packed":
        rows = None if self.rows is None else to_device(self.rows, device)
        return replace(
            self, input_ids=to_device(self.input_ids, device), positions=to_device(self.positions, device), rows=rows
        )

    def owners(self) -> Tensor:
        """The protein that each token belongs to."""
        return (self.positions == 0).cumsum(0) - 1

    def filled(self, tokens: int, rows: int) -> "Packed":
        """The batch with a dummy protein, which pads it to a multiple of ``tokens`` tokens and ``rows`` rows."""
        size = tokens - len(self.input_ids) % tokens
        ids, positions = F.pad(self.input_ids, (0, size), value=PAD), torch.cat([self.positions, torch.arange(size)])
        if self.rows is None or self.row_counts is None:
            return Packed(ids, positions, [*self.lengths, size])
        count = rows - len(self.rows) % rows
        wanted = F.pad(self.rows, (0, count), value=len(self.input_ids))
        return Packed(ids, positions, [*self.lengths, size], wanted, [*self.row_counts, count])
