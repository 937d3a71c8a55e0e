"""The masked-LM task: which tokens are targets, how they are shown, and what can be guessed with no context."""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lr_extras.esm.data.corpus import Corpus
from hf_lr_extras.esm.model.alphabets import STANDARD, Alphabet
from hf_lr_extras.esm.model.packed import Packed, to_device

TARGET_SHARE = 0.15
MASKED, RANDOMISED, UNCHANGED = 0.8, 0.1, 0.1
IGNORED = -100
_SAMPLED_PROTEINS = 20_000


@dataclass(frozen=True)
class Masked:
    packed: Packed
    """Its rows are the targets. Where a protein has drawn none, its first token is one, labelled ``IGNORED``."""
    labels: Tensor

    def to(self, device: torch.device | str) -> "Masked":
        return Masked(self.packed.to(device), to_device(self.labels, device))


def mask(alphabet: Alphabet, ids: np.ndarray, lengths: np.ndarray, draws: np.ndarray) -> Masked:
    """A token whose draw is below 1 is a target, and the draw's value says how it is shown."""
    firsts, is_target = np.cumsum(lengths) - lengths, draws < 1
    is_target[firsts[np.add.reduceat(is_target, firsts, dtype=np.int64) == 0]] = True
    targets = np.flatnonzero(is_target)
    draw, true = draws[targets], ids[targets]
    substitutes = len(STANDARD)
    chosen = ((draw - MASKED) / RANDOMISED * substitutes).astype(np.int64)
    randomised = alphabet.substitutes[true, chosen.clip(0, substitutes - 1)]
    shown = ids.copy()
    shown[targets] = np.select([draw < MASKED, chosen < substitutes], [alphabet.hidden[true], randomised], true)
    return Masked(Packed.of(shown, lengths, targets), torch.from_numpy(np.where(draw < 1, true, IGNORED)))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _no_context(alphabet: Alphabet, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From how often each token is the true one: by true and shown token, the probability of that pair, and the loss
    of the best guess from the shown token alone."""
    true, shown_given_true = np.arange(len(counts)), UNCHANGED * np.eye(len(counts))
    shown_given_true[true, alphabet.hidden] += MASKED
    shown_given_true[true[:, None], alphabet.substitutes] += RANDOMISED / len(STANDARD)
    joint = counts[:, None] / max(counts.sum(), 1) * shown_given_true
    return joint, -np.log(np.divide(joint, joint.sum(0), out=np.ones_like(joint), where=joint > 0))


def no_context_perplexity(alphabet: Alphabet, corpus: Corpus) -> float:
    """What is to be expected on a corpus, from its residue frequencies."""
    sample = range(0, len(corpus), -(-len(corpus) // _SAMPLED_PROTEINS))
    letters = np.concatenate([corpus.sequence(index) for index in sample])
    ids = alphabet.encode(letters)
    joint, losses = _no_context(alphabet, np.bincount(ids, minlength=len(alphabet.tokens)))
    return perplexity(np.sum(joint * losses))


class Tally(NamedTuple):
    """Sums over some targets."""

    loss: float
    correct: float
    proteins: int
    pairs: np.ndarray
    """``pairs[true, shown]`` counts the targets."""

    def plus(self, other: "Tally") -> "Tally":
        return Tally._make(map(operator.add, self, other))

    def metrics(self, alphabet: Alphabet, prefix: str) -> dict[str, float]:
        targets, (_, no_context_losses) = int(self.pairs.sum()), _no_context(alphabet, self.pairs.sum(1))
        divisor = max(targets, 1)
        return {
            f"{prefix}_loss": self.loss / divisor,
            f"{prefix}_perplexity": perplexity(self.loss / divisor),
            f"{prefix}_no_context_perplexity": perplexity(np.sum(self.pairs * no_context_losses) / divisor),
            f"{prefix}_accuracy": self.correct / divisor,
            f"{prefix}_samples": self.proteins,
            f"{prefix}_targets": targets,
        }


def diverged_loss(config: Any) -> float:
    """Twice the perplexity of uniform guessing, with room for the spread of an untrained model's logits."""
    return math.log(2 * config.vocab_size) + config.initializer_range**2 * config.hidden_size
