"""A model's hidden states for each protein: a row for each residue, or their mean."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from os import PathLike
from typing import Any, Literal, TypeVar, overload

import numpy as np
import torch

from hf_lr_extras.esm.inference import Ready, cleaned_texts, not_finite, ready
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import CLS, EOS
from hf_lr_extras.esm.model.encoder import encode, encode_packed
from hf_lr_extras.esm.model.packed import Packed, places_within
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_BATCHES_IN_A_CHUNK = 64
"""The proteins of a chunk are sorted by length, which lets those of one length share an attention call."""
_MOST_CHUNK_VALUES = 1 << 24
"""Per residue, a chunk's results are held to 64 MiB, or to one batch if that is more."""

Item = TypeVar("Item")
Sequences = Iterable[str | tuple[str, str]]


def _grouped(items: Iterable[Item], size: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes come to ``most`` or less. A larger item is a group of its own."""
    group: list[Item] = []
    total = 0
    for item in items:
        if group and total + size(item) > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group


def layers_to_run(loaded: Ready, layer: int) -> int:
    """How many layers it takes to reach the stock ``hidden_states[layer]``."""
    count = len(loaded.model.base_model.encoder.layer)
    if not -count - 1 <= layer <= count:
        raise InputError(f"layer is {layer}, but the model has {count} layers. 0 is their input, and -1 the last")
    return layer % (count + 1)


def check_length(loaded: Ready, name: Any, residues: int) -> None:
    """Learned positions end at the model's window. Rotary ones go on."""
    most = loading.window(loaded.model.config) - 2
    if residues > most and loaded.model.config.position_embedding_type == "absolute":
        raise InputError(f"protein {name!r} is longer than the model's {most} positions")


def _embed_batch(loaded: Ready, layers: int, per_residue: bool, sequences: list[bytes]) -> list[np.ndarray]:
    residues = np.array(list(map(len, sequences))) // loaded.alphabet.letters_per_residue
    places = places_within(residues + 2)
    is_residue = (places > 0) & (places <= np.repeat(residues, residues + 2))
    ids = np.where(places == 0, CLS, EOS)
    ids[is_residue] = loaded.alphabet.encode(np.frombuffer(b"".join(sequences), np.uint8))
    batch, run = Packed.of(ids, residues + 2).to(loaded.device), encode_packed if loaded.packs else encode
    hidden = run(loaded.model.base_model, batch, layers=layers).float()
    if per_residue:
        return np.split(hidden.cpu().numpy()[is_residue], np.cumsum(residues)[:-1])
    # embedding_bag sums in a fixed order, also on a GPU. Each protein's residues are one bag.
    rows, starts = (torch.from_numpy(each) for each in (np.flatnonzero(is_residue), np.cumsum(residues) - residues))
    means = torch.nn.functional.embedding_bag(rows.to(hidden.device), hidden, starts.to(hidden.device), mode="mean")
    return list(means.cpu().numpy())


def embed_records(
    loaded: Ready, records: Iterable[tuple[Any, bytes]], per_residue: bool = False, layer: int = -1
) -> Iterator[tuple[list[Any], list[np.ndarray]]]:
    """Yield ids and their vectors or matrices, a chunk at a time and in the order given."""
    config, layers = loaded.model.config, layers_to_run(loaded, layer)
    window, past_window = loading.window(config), 0
    chunk_tokens = _BATCHES_IN_A_CHUNK * loaded.tokens_per_batch
    if per_residue:
        chunk_tokens = max(min(chunk_tokens, _MOST_CHUNK_VALUES // config.hidden_size), loaded.tokens_per_batch)

    def tokens(record: tuple[Any, bytes]) -> int:
        _, residues = record
        return len(residues) // loaded.alphabet.letters_per_residue + 2

    for chunk in _grouped(records, tokens, chunk_tokens):
        names, sequences = zip(*chunk, strict=True)
        sizes = list(map(tokens, chunk))
        check_length(loaded, names[np.argmax(sizes)], max(sizes) - 2)
        past_window += sum(size > window for size in sizes)
        # The longest come first, so that threads finish at about the same time.
        order = sorted(range(len(chunk)), key=sizes.__getitem__, reverse=True)
        batches = [
            [sequences[i] for i in batch] for batch in _grouped(order, sizes.__getitem__, loaded.tokens_per_batch)
        ]
        with loaded.running():
            embedded = loaded.map(partial(_embed_batch, loaded, layers, per_residue), batches)
            results = dict(zip(order, chain.from_iterable(embedded), strict=True))
        for index, name in enumerate(names):
            if not np.isfinite(results[index]).all():
                raise not_finite(f"protein {name!r}")
        yield list(names), [results[index] for index in range(len(chunk))]
    if past_window:
        logger.info(
            "%d proteins are longer than the %d residues that the model is made for; they ran whole.",
            past_window,
            window - 2,
        )


@overload
def embed(
    model: Any,
    sequences: Sequences,
    *,
    per_residue: Literal[False] = False,
    layer: int = -1,
    tokens_per_batch: int | None = None,
) -> np.ndarray: ...
@overload
def embed(
    model: Any,
    sequences: Sequences,
    *,
    per_residue: Literal[True],
    layer: int = -1,
    tokens_per_batch: int | None = None,
) -> list[np.ndarray]: ...
def embed(
    model: Any, sequences: Sequences, *, per_residue: bool = False, layer: int = -1, tokens_per_batch: int | None = None
) -> np.ndarray | list[np.ndarray]:
    """The stock ``hidden_states[layer]`` in fp32, for each sequence or each ``(id, sequence)`` of ``read_sequences``.

    The result has a row for each protein, the mean over its residues. With ``per_residue`` it is a list of matrices
    with a row for each residue. ``model`` is a name, a folder or a loaded model. No sequence is cut or skipped.
    """
    if isinstance(sequences, str | PathLike | Mapping) or hasattr(sequences, "columns"):
        raise InputError(
            f"sequences should be a list of them, not a {type(sequences).__name__}. For a file, use read_sequences"
        )
    loaded, given = ready(model, with_head=False, tokens_per_batch=tokens_per_batch), iter(sequences)
    if not (first := list(islice(given, 1))):
        return [] if per_residue else np.empty((0, loaded.model.config.hidden_size), np.float32)
    texts = (each[1] if isinstance(each, tuple) else each for each in chain(first, given))
    records = enumerate(cleaned_texts(texts, "sequences", loaded.alphabet))
    embeddings = [each for _, chunk in embed_records(loaded, records, per_residue, layer) for each in chunk]
    return embeddings if per_residue else np.stack(embeddings)
