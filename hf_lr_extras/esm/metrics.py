"""Perplexity, and the best that can be had without context."""

import math
from typing import Any

import numpy as np

from hf_lr_extras.esm import alphabet
from hf_lr_extras.esm.data.corpus import Corpus

_SAMPLED_PROTEINS = 20_000


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def no_context_losses(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From how often each token is the true one: by true and shown token, the probability of that pair, and the loss
    of the best guess from the shown token alone."""
    shown_given_true = alphabet.UNCHANGED * np.eye(len(counts))
    shown_given_true[:, alphabet.MASK] += alphabet.MASKED
    shown_given_true[:, alphabet.STANDARD] += alphabet.RANDOMISED / len(alphabet.STANDARD)
    joint = counts[:, None] / max(counts.sum(), 1) * shown_given_true
    return joint, -np.log(np.divide(joint, joint.sum(0), out=np.ones_like(joint), where=joint > 0))


def no_context_perplexity(corpus: Corpus) -> float:
    """What is to be expected on a corpus, from its residue frequencies."""
    sample = range(0, len(corpus), -(-len(corpus) // _SAMPLED_PROTEINS))
    counts = sum(np.bincount(corpus.sequence(index), minlength=256) for index in sample)
    joint, losses = no_context_losses(np.bincount(alphabet.IDS, counts, len(alphabet.TOKENS)))
    return perplexity(np.sum(joint * losses))


def no_context_perplexity_of_targets(pairs: np.ndarray) -> float:
    """The same on given targets: ``pairs[true, shown]`` counts them."""
    return perplexity(np.sum(pairs * no_context_losses(pairs.sum(1))[1]) / max(pairs.sum(), 1))


def diverged_loss(config: Any) -> float:
    """Twice the perplexity of uniform guessing, with room for the spread of an untrained model's logits."""
    return math.log(2 * config.vocab_size) + config.initializer_range**2 * config.hidden_size
