"""Each protein's mean last hidden state over its residues."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from os import PathLike
from typing import Any

import numpy as np
import torch

from hf_lr_extras.esm.inference import Ready, cleaned_texts, ready
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import CLS, EOS
from hf_lr_extras.esm.model.encoder import encode
from hf_lr_extras.esm.model.packed import Packed, places_within
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_SORTED_TOGETHER = 32
"""So many batches are sorted by length, which lets proteins of one length share their attention call."""


def _filling(sequences: Iterable[Any], sizes: Any, most: int) -> Iterator[list[Any]]:
    """Runs of items whose ``sizes(item)`` come to ``most`` or less, or single ones that are larger."""
    run: list[Any] = []
    total = 0
    for item in sequences:
        if run and total + sizes(item) > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += sizes(item)
    if run:
        yield run


def _embed_batch(loaded: Ready, sequences: list[bytes]) -> np.ndarray:
    residues = np.array(list(map(len, sequences))) // loaded.alphabet.letters_per_residue
    places = places_within(residues + 2)
    is_residue = (places > 0) & (places <= np.repeat(residues, residues + 2))
    ids = np.where(places == 0, CLS, EOS)
    ids[is_residue] = loaded.alphabet.encode(np.frombuffer(b"".join(sequences), np.uint8))
    hidden = encode(loaded.model.base_model, Packed.of(ids, residues + 2).to(loaded.model.device)).float()
    # A bag for each protein's residues, and one between them for <eos> and <cls>. Its sums have a fixed order.
    firsts = np.cumsum(residues + 2) - residues - 1
    bags = torch.from_numpy(np.stack([firsts, firsts + residues], 1).ravel() - 1).to(hidden.device)
    rows = torch.arange(1, len(hidden), device=hidden.device)
    return torch.nn.functional.embedding_bag(rows, hidden, bags, mode="mean")[::2].cpu().numpy()


def embed_records(loaded: Ready, records: Iterable[tuple[Any, bytes]]) -> Iterator[tuple[list[Any], np.ndarray]]:
    """Yield ids and their rows, some thousands at a time and in the order given."""
    config, longer = loaded.model.config, 0

    def tokens(record: tuple[Any, bytes]) -> int:
        _, residues = record
        return len(residues) // loaded.alphabet.letters_per_residue + 2

    for chunk in _filling(records, tokens, _SORTED_TOGETHER * loaded.tokens_per_batch):
        names, sequences = zip(*chunk, strict=True)
        sizes = list(map(tokens, chunk))
        past_window = [name for name, size in zip(names, sizes, strict=True) if size > loading.window(config)]
        if past_window and config.position_embedding_type == "absolute":
            raise InputError(
                f"protein {past_window[0]!r} is longer than the model's {loading.window(config) - 2} positions"
            )
        longer += len(past_window)
        rows = np.empty((len(chunk), config.hidden_size), np.float32)
        with loaded.running():
            for batch in _filling(np.argsort(sizes, kind="stable"), sizes.__getitem__, loaded.tokens_per_batch):
                rows[batch] = _embed_batch(loaded, [sequences[index] for index in batch])
        yield list(names), rows
    if longer:
        trained = loading.window(config) - 2
        logger.info(
            "%d proteins are longer than the %d residues that the model is made for; they ran whole.", longer, trained
        )


def embed(model: Any, sequences: Iterable[str | tuple[str, str]]) -> np.ndarray:
    """A row of fp32 for each sequence, or for each ``(id, sequence)`` of ``read_sequences``.

    ``model`` is a name, a folder or any stock ESM model. No sequence is cut, and none is skipped.
    """
    if isinstance(sequences, str | PathLike | Mapping) or hasattr(sequences, "columns"):
        raise InputError(
            f"sequences should be a list of them, not a {type(sequences).__name__}. For a file, use read_sequences"
        )
    loaded, given = ready(model, with_head=False), iter(sequences)
    if not (first := list(islice(given, 1))):
        return np.empty((0, loaded.model.config.hidden_size), np.float32)
    texts = (each[1] if isinstance(each, tuple) else each for each in chain(first, given))
    records = enumerate(cleaned_texts(texts, "sequences", loaded.alphabet))
    return np.concatenate([rows for _, rows in embed_records(loaded, records)])
