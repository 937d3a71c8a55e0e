"""Scoring mutations with a masked language model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.assay_table import AssayTable
from hf_lr_extras.esm.inference import Ready, cleaned_texts, not_finite, ready
from hf_lr_extras.esm.model.encoder import call_padded, encode_packed
from hf_lr_extras.esm.mutations import Unscored
from hf_lr_extras.settings import InputError


def score_assay(loaded: Ready, assay: Assay, progress: bool = False) -> np.ndarray:
    model = loaded.model
    if loaded.packs:
        logits_at = partial(encode_packed, model.esm, head=model.lm_head)
    else:
        logits_at = partial(call_padded, model, output="logits")
    with loaded.running():
        scores = assay.scores(logits_at, loaded.device, loaded.tokens_per_batch, progress, loaded.map)
    if (failed := assay.scorable & ~np.isfinite(scores)).any():
        raise not_finite(assay.table.places[failed.argmax()])
    return scores


def score(
    model: Any, wild_type: str, mutations: Iterable[str], *, offset: int = 0, tokens_per_batch: int | None = None
) -> np.ndarray:
    """For each mutant, like ``"A24G"``, log p(G) - log p(A) with position 24 masked. ``"A24G:L30P"`` adds two.

    ``model`` is a name, a folder or an ``EsmForMaskedLM``. Positions count from ``1 + offset``. A mutant may be a whole
    sequence. An insertion, a deletion, a frameshift, a stop or a blank gets NaN; text that is no mutant is an error.
    """
    loaded = ready(model, with_head=True, tokens_per_batch=tokens_per_batch)
    given = [mutations] if isinstance(mutations, str) else mutations
    texts = ["" if text is None else str(text) for text in given]  # pandas' blanks become placeholders, such as "nan".
    [residues] = cleaned_texts([wild_type], "wild_type", loaded.alphabet)
    assay = Assay.of(residues, AssayTable.listing("mutations", texts), loaded.alphabet, loaded.model.config, offset)
    for index, mutant in enumerate(assay.mutants):
        if mutant in (Unscored.UNREADABLE, Unscored.REPEATED):  # An array has no place for the reason.
            raise InputError(f"mutations[{index}] is {texts[index][:60]!r}: {mutant}. Write A24G or A24G:L30P")
    return score_assay(loaded, assay)
