"""Which proteins train and which are held out. Hashes decide, so neither the seed nor the order in the file does."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from hf_lr_extras.esm.data.corpus import Corpus
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Proteins:
    """Some of a corpus. With clusters, ``members[bounds[c] : bounds[c + 1]]`` are those of cluster ``c``."""

    corpus: Corpus
    members: np.ndarray
    bounds: np.ndarray | None = None

    def digest(self) -> str:
        digest = xxh3_64(self.corpus.hashes()[self.members].data)
        digest.update(b"" if self.bounds is None else self.bounds.data)
        return digest.hexdigest()

    def within(self, span: range) -> "Proteins":
        """Those with an index in ``span``, in the clusters that they were in."""
        kept = (span.start <= self.members) & (self.members < span.stop)
        bounds = None if self.bounds is None else np.unique(np.concatenate([[0], np.cumsum(kept)])[self.bounds])
        return Proteins(self.corpus, self.members[kept], bounds)


def _among(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """``np.isin`` without its sorted copy of ``values``."""
    chosen = np.unique(chosen)
    if not len(chosen):
        return np.zeros(len(values), bool)
    return chosen.take(np.searchsorted(chosen, values), mode="clip") == values


def evaluation_sample(corpus: Corpus, members: np.ndarray, count: int | None) -> Proteins:
    """``count`` of ``members``, or all, in the order of their hashes."""
    return Proteins(corpus, members[np.argsort(corpus.hashes()[members], kind="stable")[:count]])


class Split(NamedTuple):
    training: Proteins
    held_out: np.ndarray
    """Without a validation corpus, one protein for each held-out sequence or cluster."""
    boundary: int | None
    """The highest hash that is kept from training."""


def split(
    corpus: Corpus, clusters: np.ndarray | None, validation: Corpus | None, share: float, boundary: int | None = None
) -> Split:
    """With the ``boundary`` of an earlier split, no protein changes sides, whatever has been added or taken away."""
    hashes = corpus.hashes()
    keys = hashes if clusters is None else clusters
    held_out = np.empty(0, np.int64)
    if validation is not None:
        barred = _among(hashes, validation.hashes())
        if barred.any():
            logger.info("%d training proteins are in the validation data too, and are left out.", barred.sum())
        barred = barred if clusters is None else _among(keys, keys[barred])
    elif share:
        highest = max(int(share * 2**64) if boundary is None else boundary, int(keys.min()))
        candidates = np.flatnonzero(keys <= np.uint64(highest))
        chosen, first = np.unique(keys[candidates], return_index=True)
        held_out = candidates[first[:MOST_HELD_OUT]]
        boundary = int(chosen[MOST_HELD_OUT - 1]) if boundary is None and len(chosen) > MOST_HELD_OUT else highest
        barred = keys <= np.uint64(boundary)
        barred = barred if clusters is None else _among(hashes, hashes[barred])
    else:
        barred = np.zeros(len(keys), bool)

    members = np.flatnonzero(~barred)
    if not len(members):
        raise InputError(
            "no protein is left to train on once those for validation are held out; give more distinct sequences, "
            "another --validation_file, or --validation_share 0"
        )
    if clusters is None:
        return Split(Proteins(corpus, members), held_out, boundary)
    members = members[np.argsort(keys[members], kind="stable")]
    changes = np.flatnonzero(np.diff(keys[members])) + 1
    return Split(Proteins(corpus, members, np.concatenate([[0], changes, [len(members)]])), held_out, boundary)
