"""What ``score`` and ``embed`` share: a model by name or as it is loaded, and sequences as tokens."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import starmap
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from hf_lr_extras.esm.data.cleaning import cleaned
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import CLS, EOS, Alphabet
from hf_lr_extras.settings import InputError


class Ready(NamedTuple):
    model: Any
    alphabet: Alphabet

    @property
    def tokens_per_batch(self) -> int:
        """On a CPU, what its cache holds."""
        return 2048 if self.model.device.type == "cpu" else 32_768

    @contextmanager
    def running(self) -> Iterator[None]:
        """Without dropout or gradients. A model that was loaded by the caller is left as it was."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training


def ready(model: Any, with_head: bool, alphabet: str | None = None, bf16: bool = False) -> Ready:
    """A name is loaded, onto the GPU if there is one."""
    if isinstance(model, Ready):
        return model
    if isinstance(model, str | PathLike):
        config, tokens = loading.describe(fspath(model), alphabet)
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        loaded = loading.released_model(fspath(model), config, with_head).float().to(device)
        for param in loaded.parameters() if bf16 else ():  # The rotary frequencies, a buffer, stay in fp32.
            param.data = param.data.bfloat16()
        return Ready(loaded, tokens)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # Its adapters are inside.
    if not isinstance(getattr(model, "base_model", None), transformers.EsmModel):
        raise InputError(f"model should be a name or an ESM model of transformers, not {type(model).__name__}")
    if with_head and not hasattr(model, "lm_head"):
        raise InputError(f"scoring needs the head of an EsmForMaskedLM, which {type(model).__name__} does not have")
    return Ready(model, loading.alphabet_of(model.config, alphabet))


def cleaned_texts(sequences: Iterable[str], what: str, alphabet: Alphabet) -> Iterator[bytes]:
    """Sequences given in Python, cleaned as a file's are. Each has to be one protein."""

    def entry(index: int, text: Any) -> Entry:
        if not isinstance(text, str):
            raise InputError(f"{what}[{index}] should be a str, not {type(text).__name__}")
        return str(index), text, None

    entries = starmap(entry, enumerate(sequences))
    return (residues for _, residues in cleaned(entries, Origin(what, one_each=True), alphabet.name, True))


def tokens_of(residues: bytes, alphabet: Alphabet) -> np.ndarray:
    return np.concatenate([[CLS], alphabet.encode(np.frombuffer(residues, np.uint8)), [EOS]])
