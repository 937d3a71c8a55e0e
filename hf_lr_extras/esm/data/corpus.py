"""A prepared corpus: one Arrow stream of ids, cleaned sequences and their hashes, cached and memory-mapped."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from tqdm import tqdm
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from hf_lr_extras.esm.data.cleaning import Record
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.settings import InputError

FORMAT_VERSION = 1
_SCHEMA = pa.schema(
    {"id": pa.string(), "sequence": pa.string(), "hash": pa.uint64()}, {"hf_lr_extras_corpus": str(FORMAT_VERSION)}
)
_BATCH_RESIDUES = 1 << 23


def cached(cache_dir: Path, key: Any, suffix: str, write: Callable[[IO[bytes], Path], None]) -> Path:
    """The file for ``key``, written by ``write(file, scratch folder)`` if need be.

    It gets its name only when whole. Of several processes, one writes and the others wait.
    """
    path = cache_dir / (xxh3_128_hexdigest(json.dumps([FORMAT_VERSION, key]).encode()) + suffix)
    if path.exists():
        return path
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise InputError(f"cache_dir: cannot write to {cache_dir}: {error.strerror}") from None
    with lock:
        if not path.exists():
            scratch = path.with_suffix(".unfinished")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                with (scratch / path.name).open("wb") as file:
                    write(file, scratch)
                    file.flush()
                    os.fsync(file.fileno())
                (scratch / path.name).rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path


def _in_batches(records: Iterator[Record]) -> Iterator[tuple[list[str], list[bytes], int]]:
    names, sequences, size = [], [], 0
    for name, residues in records:
        names.append(name)
        sequences.append(residues)
        if (size := size + len(residues)) >= _BATCH_RESIDUES:
            yield names, sequences, size
            names, sequences, size = [], [], 0
    if names:
        yield names, sequences, size


def prepare(source: Source, cache_dir: Path) -> "Corpus":
    def write(file: IO[bytes], scratch: Path) -> None:
        progress = tqdm(desc=f"Preparing {source}"[:60], unit=" residues", unit_scale=True, delay=1)
        with pa.ipc.new_stream(file, _SCHEMA) as writer, progress:
            for names, sequences, size in _in_batches(source.records(scratch)):
                hashes = np.fromiter(map(xxh3_64_intdigest, sequences), np.uint64, len(sequences))
                text = pa.array(sequences, pa.binary()).view(pa.string())
                writer.write_batch(pa.record_batch([pa.array(names, pa.string()), text, hashes], _SCHEMA))
                progress.update(size)

    return Corpus(cached(cache_dir, source.version(), ".arrow", write))


class Corpus:
    """Protein ``i`` is ``data[starts[i] : starts[i] + lengths[i]]``, where ``data`` is the whole mapped file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        mapped = pa.memory_map(str(path)).read_buffer()
        self.data = np.frombuffer(mapped, np.uint8)
        self.batches = list(pa.ipc.open_stream(mapped))
        starts, lengths = [], []
        for batch in self.batches:
            _, offsets, letters = batch["sequence"].buffers()
            bounds = np.frombuffer(offsets, np.int32, len(batch) + 1)
            starts.append(bounds[:-1].astype(np.int64) + (letters.address - mapped.address))
            lengths.append(np.diff(bounds))
        self.starts, self.lengths = np.concatenate(starts), np.concatenate(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.path,)

    def hashes(self) -> np.ndarray:
        return np.concatenate([batch["hash"].to_numpy() for batch in self.batches])

    def sequence(self, index: int) -> np.ndarray:
        return self.data[self.starts[index] : self.starts[index] + self.lengths[index]]
