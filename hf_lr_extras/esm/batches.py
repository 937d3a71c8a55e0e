"""Cropping, masking and packing. Every process draws a whole step's randomness, then builds only its own share."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_lr_extras.esm import alphabet
from hf_lr_extras.esm.attention import to_device
from hf_lr_extras.esm.data.corpus import Corpus
from hf_lr_extras.esm.data.order import EVALUATION_STREAM, STEP_STREAM, Order, generator
from hf_lr_extras.esm.data.split import Proteins

_EVALUATION_PROTEINS = 512


@dataclass(frozen=True)
class Packed:
    """Proteins laid end to end, with no padding."""

    input_ids: Tensor
    positions: Tensor
    """Each token's place in its protein."""
    targets: Tensor
    """The tokens to predict, rising. Every protein has one; if none was drawn, its label is ``IGNORED``."""
    labels: Tensor
    lengths: list[int]
    target_counts: list[int]

    def to(self, device: torch.device) -> "Packed":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: to_device(tensor, device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def owners(self) -> Tensor:
        """The protein that each token belongs to."""
        return (self.positions == 0).cumsum(0) - 1

    def filled(self, tokens: int, targets: int) -> "Packed":
        """With one more, meaningless protein, which brings the tokens and the targets to a multiple of these."""
        size, count = tokens - len(self.input_ids) % tokens, targets - len(self.targets) % targets
        return Packed(
            input_ids=F.pad(self.input_ids, (0, size), value=alphabet.PAD),
            positions=torch.cat([self.positions, torch.arange(size)]),
            targets=F.pad(self.targets, (0, count), value=len(self.input_ids)),
            labels=F.pad(self.labels, (0, count), value=alphabet.IGNORED),
            lengths=[*self.lengths, size],
            target_counts=[*self.target_counts, count],
        )


def deal(lengths: np.ndarray, ranks: int, tokens_per_batch: int) -> list[np.ndarray]:
    """Deal proteins into the fewest batches that fit, as many for each rank.

    Dealing back and forth from the longest down evens out both the tokens and the attention work.
    """
    longest_first = np.argsort(-lengths, kind="stable")
    for each in count(max(-(-int(lengths.sum()) // (ranks * tokens_per_batch)), 1)):
        total = each * ranks
        turn = np.arange(len(lengths)) % (2 * total)
        batch = np.minimum(turn, 2 * total - 1 - turn)
        if np.bincount(batch, lengths[longest_first], minlength=1).max() <= tokens_per_batch:
            break
    return [longest_first[batch == index] for index in range(total)]


@dataclass(frozen=True)
class Packer:
    max_length: int
    tokens_per_batch: int
    rank: int = 0
    ranks: int = 1

    def step(self, corpus: Corpus, proteins: np.ndarray, random: np.random.RandomState) -> dict[str, Any]:
        """This rank's ``batches``, and the number of ``tokens`` and ``targets`` on all ranks."""
        # A crop is a window on <cls>, the residues and <eos>, so those two mark only real ends.
        full = corpus.lengths[proteins].astype(np.int64) + 2
        lengths = np.minimum(full, self.max_length)
        offsets = (random.random_sample(len(proteins)) * (full - lengths + 1)).astype(np.int64)
        firsts = np.cumsum(lengths) - lengths
        # One number for each token decides all: below 1 it is a target, and its value says how it is shown.
        draws = random.random_sample(lengths.sum()) / alphabet.TARGET_SHARE
        draws[firsts[offsets == 0]] = draws[(firsts + lengths - 1)[offsets + lengths == full]] = 1

        batches = []
        for chosen in deal(lengths, self.ranks, self.tokens_per_batch)[self.rank :: self.ranks]:
            sizes = lengths[chosen]
            if not len(chosen):  # This rank still has to take part in the exchange of gradients.
                batches.append(pack(np.array([alphabet.CLS, alphabet.EOS]), np.array([2]), np.ones(2)))
                continue
            positions = _positions(sizes)
            places = np.repeat(offsets[chosen], sizes) + positions
            ids = alphabet.IDS[corpus.data[np.repeat(corpus.starts[proteins[chosen]] - 1, sizes) + places]]
            ids[places == 0] = alphabet.CLS
            ids[places == np.repeat(full[chosen] - 1, sizes)] = alphabet.EOS
            batches.append(pack(ids, sizes, draws[np.repeat(firsts[chosen], sizes) + positions]))
        return {"batches": batches, "tokens": int(lengths.sum()), "targets": int((draws < 1).sum())}


def _positions(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def pack(ids: np.ndarray, lengths: np.ndarray, draws: np.ndarray) -> Packed:
    """Mask the tokens whose draw is below 1."""
    firsts, is_target = np.cumsum(lengths) - lengths, draws < 1
    counts = np.add.reduceat(is_target, firsts, dtype=np.int64)
    is_target[firsts[counts == 0]] = True
    targets = np.flatnonzero(is_target)
    draw, true = draws[targets], ids[targets]
    residue = alphabet.STANDARD.start + (draw - alphabet.MASKED) / alphabet.RANDOMISED * len(alphabet.STANDARD)
    shown = ids.copy()
    shown[targets] = np.select(
        [draw < alphabet.MASKED, residue < alphabet.STANDARD.stop], [alphabet.MASK, residue], true
    )
    labels = np.where(draw < 1, true, alphabet.IGNORED)
    return Packed(
        input_ids=torch.from_numpy(shown),
        positions=torch.from_numpy(_positions(lengths)),
        targets=torch.from_numpy(targets),
        labels=torch.from_numpy(labels),
        lengths=lengths.tolist(),
        target_counts=np.maximum(counts, 1).tolist(),
    )


@dataclass(frozen=True)
class TrainingSteps:
    """Item ``s`` is step ``s``."""

    order: Order
    packer: Packer
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> dict[str, Any]:
        random = generator(self.order.seed, STEP_STREAM, step)
        return self.packer.step(self.order.proteins.corpus, self.order.draw(step, random), random)


@dataclass(frozen=True)
class EvaluationSteps:
    """Each protein once, with the same crops and masks whatever the seed."""

    proteins: Proteins
    packer: Packer

    def __len__(self) -> int:
        return -(-len(self.proteins.members) // _EVALUATION_PROTEINS)

    def __getitem__(self, step: int) -> dict[str, Any]:
        members = self.proteins.members[step * _EVALUATION_PROTEINS : (step + 1) * _EVALUATION_PROTEINS]
        return self.packer.step(self.proteins.corpus, members, generator(0, EVALUATION_STREAM, step))
