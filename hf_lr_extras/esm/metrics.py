"""Perplexity, and the best that can be had without context."""

import math

import numpy as np

from hf_lr_extras.esm import alphabet
from hf_lr_extras.esm.data.corpus import Corpus

_SAMPLED_PROTEINS = 20_000


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def no_context_perplexity(corpus: Corpus) -> float:
    """The perplexity of a target given only the token shown in its place, from the corpus's residue frequencies."""
    sample = range(0, len(corpus), -(-len(corpus) // _SAMPLED_PROTEINS))
    counts = sum(np.bincount(corpus.sequence(index), minlength=256) for index in sample)
    frequency = np.bincount(alphabet.IDS, counts, len(alphabet.TOKENS)) / np.sum(counts)

    shown_given_true = alphabet.UNCHANGED * np.eye(len(frequency))
    shown_given_true[:, alphabet.MASK] += alphabet.MASKED
    shown_given_true[:, alphabet.STANDARD] += alphabet.RANDOMISED / len(alphabet.STANDARD)
    joint = frequency[:, None] * shown_given_true
    true, shown = np.nonzero(joint)
    return perplexity(-np.sum(joint[true, shown] * np.log(joint[true, shown] / joint.sum(0)[shown])))
