"""Cropping, masking and packing. Every process draws a whole step's randomness, then builds only its own share."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import count

import numpy as np

from hf_lr_extras.esm.data.corpus import Corpus
from hf_lr_extras.esm.data.order import EVALUATION_STREAM, STEP_STREAM, Mixture, generator
from hf_lr_extras.esm.data.split import Proteins
from hf_lr_extras.esm.model.alphabets import CLS, EOS, ESM2, Alphabet
from hf_lr_extras.esm.model.packed import places_within
from hf_lr_extras.esm.pretraining.masking import TARGET_SHARE, mask
from hf_lr_extras.plan.stages import Stages
from hf_lr_extras.trainer.token_steps import Step

_EVALUATION_PROTEINS = 512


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
    alphabet: Alphabet = ESM2

    def step(
        self, corpus: Corpus, proteins: np.ndarray, random: np.random.RandomState, target_share: float = TARGET_SHARE
    ) -> Step:
        # A crop is a window on <cls>, the residues and <eos>, so those two mark only real ends.
        full = corpus.lengths[proteins].astype(np.int64) + 2
        lengths = np.minimum(full, self.max_length)
        offsets = (random.random_sample(len(proteins)) * (full - lengths + 1)).astype(np.int64)
        firsts = np.cumsum(lengths) - lengths
        draws = random.random_sample(lengths.sum()) / target_share
        draws[firsts[offsets == 0]] = draws[(firsts + lengths - 1)[offsets + lengths == full]] = 1

        batches = []
        for chosen in deal(lengths, self.ranks, self.tokens_per_batch)[self.rank :: self.ranks]:
            sizes = lengths[chosen]
            if not len(chosen):  # This rank still has to take part in the exchange of gradients.
                batches.append(mask(self.alphabet, np.array([CLS, EOS]), np.array([2]), np.ones(2)))
                continue
            positions = places_within(sizes)
            places = np.repeat(offsets[chosen], sizes) + positions
            starts = np.repeat(corpus.starts[proteins[chosen]], sizes) + (places - 1) * corpus.bytes_per_residue
            ids = self.alphabet.encode(corpus.data, starts)
            ids[places == 0] = CLS
            ids[places == np.repeat(full[chosen] - 1, sizes)] = EOS
            batches.append(mask(self.alphabet, ids, sizes, draws[np.repeat(firsts[chosen], sizes) + positions]))
        return Step(batches, tokens=int(lengths.sum()), targets=int((draws < 1).sum()))


@dataclass(frozen=True)
class TrainingSteps:
    """Item ``s`` is step ``s``."""

    mixture: Mixture
    packer: Packer
    stages: Stages
    target_shares: tuple[float, float] = (TARGET_SHARE, TARGET_SHARE)
    """The share of targets at the run's start and at its end."""
    steps: int = 1
    """The length of the schedule, which a cooldown does not change."""
    follows_tokens: bool = False
    """Whether the schedule counts steps of the first stage's size."""

    @property
    def steps_per_epoch(self) -> Fraction:
        return Fraction(self.mixture.tokens_per_epoch, self.stages[-1].tokens_per_step)

    def _first_token(self, step: int) -> int:
        return self.stages.tokens_at(step) - self.stages[-1].data_began_at

    def epochs_at(self, step: int) -> float:
        return self._first_token(step) / self.mixture.tokens_per_epoch

    def target_share(self, step: int) -> float:
        position = float(self.stages.schedule_position(step, self.follows_tokens))
        first, last = self.target_shares
        return first + (last - first) * min(position / self.steps, 1)

    def __getitem__(self, step: int) -> Step:
        random = generator(self.mixture.seed, STEP_STREAM, step)
        # A stage with other data gets shuffles of its own, or it would begin as the run did.
        shuffles = self.stages[-1].data_began_at % 2**31
        proteins = self.mixture.draw(self._first_token(step), self._first_token(step + 1), random, shuffles)
        return self.packer.step(self.mixture.corpus, proteins, random, self.target_share(step))


@dataclass(frozen=True)
class EvaluationSteps:
    """Each protein once, with the same crops and masks whatever the seed."""

    proteins: Proteins
    packer: Packer

    @property
    def tokens(self) -> int:
        return int(np.minimum(self.proteins.corpus.lengths[self.proteins.members] + 2, self.packer.max_length).sum())

    def __len__(self) -> int:
        return -(-len(self.proteins.members) // _EVALUATION_PROTEINS)

    def __getitem__(self, step: int) -> Step:
        members = self.proteins.members[step * _EVALUATION_PROTEINS : (step + 1) * _EVALUATION_PROTEINS]
        return self.packer.step(self.proteins.corpus, members, generator(0, EVALUATION_STREAM, step))
