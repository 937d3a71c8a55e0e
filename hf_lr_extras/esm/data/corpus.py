"""A prepared corpus: one Arrow stream of ids, cleaned sequences and their hashes, cached and memory-mapped."""

from collections import Counter
from collections.abc import Iterator
from io import RawIOBase
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from hf_lr_extras.esm.data.cache import cached
from hf_lr_extras.esm.data.cleaning import BYTES_PER_RESIDUE, Record
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.text import reading
from hf_lr_extras.settings import InputError

FORMAT_VERSION = 2
READER_VERSION = 3
"""Raise this number when any file comes to be read differently, so that cached corpora are prepared again."""
_COLUMNS = {"id": pa.string(), "sequence": pa.string(), "hash": pa.uint64()}
_BATCH_BYTES = 1 << 23


def _in_batches(records: Iterator[Record]) -> Iterator[tuple[list[str], list[bytes], int]]:
    names, sequences, size = [], [], 0
    for name, residues in records:
        names.append(name)
        sequences.append(residues)
        if (size := size + len(residues)) >= _BATCH_BYTES:
            yield names, sequences, size
            names, sequences, size = [], [], 0
    if names:
        yield names, sequences, size


def prepare(source: Source, cache_dir: Path) -> "Corpus":
    """The corpus of ``source``: the cached one if that is undamaged, or else a new one."""
    width = BYTES_PER_RESIDUE[source.alphabet]
    schema = pa.schema(_COLUMNS, {"hf_lr_extras_corpus": str(FORMAT_VERSION), "bytes_per_residue": str(width)})

    def write(file: RawIOBase) -> None:
        batches = ((part, batch) for part, each in enumerate(source.parts()) for batch in _in_batches(each.records()))
        first = list(islice(batches, 1))  # A small file's log lines come now, and so leave no progress bar behind.
        progress = tqdm(desc=f"Preparing {source}"[:60], unit=" residues", unit_scale=True, delay=1)
        with pa.ipc.new_stream(file, schema) as writer, progress:
            for part, (names, sequences, size) in chain(first, batches):
                hashes = np.fromiter(map(xxh3_64_intdigest, sequences), np.uint64, len(sequences))
                text = pa.array(sequences, pa.binary()).view(pa.string())
                batch = pa.record_batch([pa.array(names, pa.string()), text, hashes], schema)
                writer.write_batch(batch, custom_metadata={"part": str(part)})
                progress.update(size // width)

    return Corpus(cached(cache_dir, [FORMAT_VERSION, READER_VERSION, source.version()], ".arrow", write))


class Corpus:
    """``data`` is the whole mapped file. Protein ``i`` begins at byte ``starts[i]`` and has ``lengths[i]`` residues.

    A residue takes ``bytes_per_residue``: 1, or 2 for SaProt's pairs. ``parts`` has the proteins of each path given.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            mapped = pa.memory_map(str(path)).read_buffer()
            stream = pa.ipc.open_stream(mapped)
            if int(stream.schema.metadata[b"hf_lr_extras_corpus"]) > FORMAT_VERSION:
                raise InputError(f"{path} was saved by a later hf-lr-extras; upgrade to read it")
            labelled = list(stream.iter_batches_with_custom_metadata())
        self.batches, counts = [batch for batch, _ in labelled], Counter[bytes]()
        for batch, label in labelled:
            counts[label[b"part"] if label else b"0"] += len(batch)
        self.parts = [range(start, stop) for start, stop in pairwise(accumulate(counts.values(), initial=0))]
        self.bytes_per_residue = int(stream.schema.metadata.get(b"bytes_per_residue", 1))  # Version 1 has none.
        self.data = np.frombuffer(mapped, np.uint8)
        starts, lengths = [], []
        for batch in self.batches:
            _, offsets, letters = batch["sequence"].buffers()
            bounds = np.frombuffer(offsets, np.int32, len(batch) + 1)
            starts.append(bounds[:-1].astype(np.int64) + (letters.address - mapped.address))
            lengths.append(np.diff(bounds) // self.bytes_per_residue)
        self.starts, self.lengths = np.concatenate(starts), np.concatenate(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.path,)

    def hashes(self) -> np.ndarray:
        return np.concatenate([batch["hash"].to_numpy() for batch in self.batches])

    def sequence(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.data[start : start + self.lengths[index] * self.bytes_per_residue]
