"""Which proteins belong to a step.

Epochs, each in its own order, are laid end to end as one stream of tokens. A step takes the proteins that end
between its first token and its last, so any step is found without visiting those before it.
A cluster takes up the mean length of its members, which keeps all epochs equally long.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from hf_lr_extras.esm.data.split import Proteins

EPOCH_STREAM, STEP_STREAM, EVALUATION_STREAM = range(3)


def generator(seed: int, stream: int, position: int) -> np.random.RandomState:
    """NumPy promises never to change the numbers of this generator, so a run resumes exactly after an upgrade."""
    return np.random.RandomState([seed % 2**32, stream, position])


class _Epoch(NamedTuple):
    number: int
    order: np.ndarray
    ends: np.ndarray
    """The token at which each protein or cluster of ``order`` ends."""


class Order:
    def __init__(self, proteins: Proteins, max_length: int, seed: int) -> None:
        self.proteins, self.seed = proteins, seed
        self.tokens = np.minimum(proteins.corpus.lengths[proteins.members] + 2, max_length)
        if (bounds := proteins.bounds) is not None:
            totals = np.add.reduceat(self.tokens, bounds[:-1], dtype=np.int64)
            self.tokens = np.rint(totals / np.diff(bounds)).astype(np.int32)
        self.tokens_per_epoch = int(self.tokens.sum(dtype=np.int64))
        self._epoch: _Epoch | None = None

    def _shuffled(self, epoch: int) -> _Epoch:
        if self._epoch is None or self._epoch.number != epoch:
            self._epoch = None  # Free the last one first.
            order = generator(self.seed, EPOCH_STREAM, epoch).permutation(len(self.tokens))
            self._epoch = _Epoch(epoch, order, np.cumsum(self.tokens[order], dtype=np.int64))
        return self._epoch

    def draw(self, start: int, stop: int, random: np.random.RandomState, first_shuffle: int = 0) -> np.ndarray:
        """The corpus indices of the proteins that end between these tokens of the stream."""
        parts = [np.empty(0, np.int64)]
        for epoch in range(start // self.tokens_per_epoch, (stop - 1) // self.tokens_per_epoch + 1):
            shuffled = self._shuffled(first_shuffle + epoch)
            offset = epoch * self.tokens_per_epoch
            first, last = np.searchsorted(shuffled.ends, [start - offset, stop - offset], side="right")
            parts.append(shuffled.order[first:last])
        drawn, bounds = np.concatenate(parts), self.proteins.bounds
        if bounds is not None:
            drawn = bounds[drawn] + (random.random_sample(len(drawn)) * (bounds[drawn + 1] - bounds[drawn])).astype(int)
        return self.proteins.members[drawn]


class Mixture:
    """Parts of one corpus, each with its own order and its share of every stretch of the stream."""

    def __init__(self, parts: Sequence[Proteins], weights: Sequence[float], max_length: int, seed: int) -> None:
        self.corpus, self.seed = parts[0].corpus, seed
        self.orders = [Order(part, max_length, seed + 1_000_003 * number) for number, part in enumerate(parts)]
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact) for weight in exact]
        self.tokens_per_epoch = sum(order.tokens_per_epoch for order in self.orders)
        digests = [part.digest() for part in parts]
        self.digest = (
            digests[0] if len(parts) == 1 else xxh3_64_hexdigest(f"{digests} {list(map(str, self.shares))}".encode())
        )

    def draw(self, start: int, stop: int, random: np.random.RandomState, first_shuffle: int) -> np.ndarray:
        pairs = zip(self.orders, self.shares, strict=True)
        parts = [order.draw(int(start * share), int(stop * share), random, first_shuffle) for order, share in pairs]
        return np.concatenate(parts)
