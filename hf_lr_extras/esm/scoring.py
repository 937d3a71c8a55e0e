"""Scoring mutations with a masked language model."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.inference import Ready, cleaned_texts, ready
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.encoder import encode


def score_assay(loaded: Ready, assay: Assay, progress: bool = False) -> np.ndarray:
    model = loaded.model
    with loaded.running():
        return assay.scores(
            lambda batch: encode(model.esm, batch, head=model.lm_head), model.device, loaded.tokens_per_batch, progress
        )


def score(model: Any, wild_type: str, mutations: Iterable[str], *, offset: int = 0) -> np.ndarray:
    """For each mutant, like ``"A24G"``, log p(G) - log p(A) with position 24 masked. ``"A24G:L30P"`` adds two.

    ``model`` is a name, a folder or an ``EsmForMaskedLM``. Positions count from ``1 + offset``. A stop, a deletion or
    a blank gets NaN.
    """
    loaded, texts = ready(model, with_head=True), [mutations] if isinstance(mutations, str) else list(mutations)
    texts = ["" if text is None or text != text else str(text) for text in texts]  # A blank in pandas is NaN.
    [residues] = cleaned_texts([wild_type], "wild_type", loaded.alphabet)
    assay = Assay(residues, loaded.alphabet, loading.window(loaded.model.config), offset)
    assay.set_mutants(texts, [f"mutations[{index}]" for index in range(len(texts))])
    return score_assay(loaded, assay)
