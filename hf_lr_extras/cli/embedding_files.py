"""The formats that ``embed`` writes, each a chunk at a time."""

import json
from collections.abc import Iterable
from math import prod
from typing import IO, NamedTuple

import numpy as np

from hf_lr_extras.settings import InputError

_MOST_HEADER_BYTES = 100_000_000
"""safetensors refuses to open a file with a longer header."""

Chunks = Iterable[tuple[list[str], list[np.ndarray]]]


class Shapes(NamedTuple):
    """What will be written. A writer goes through ``lengths`` once, when it is made."""

    lengths: Iterable[tuple[str, int]]
    """Each protein's id and number of residues."""
    width: int
    per_residue: bool


def _write_values(file: IO[bytes], chunks: Chunks) -> None:
    for _, embeddings in chunks:
        file.writelines(embedding.astype("<f4", copy=False).tobytes() for embedding in embeddings)


class Npy:
    def __init__(self, shapes: Shapes) -> None:
        self.width, self.count = shapes.width, sum(1 for _ in shapes.lengths)

    def write(self, file: IO[bytes], chunks: Chunks) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.count, self.width)}
        np.lib.format.write_array_header_1_0(file, header)
        _write_values(file, chunks)


class Parquet:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.count = shapes, sum(1 for _ in shapes.lengths)

    def write(self, file: IO[bytes], chunks: Chunks) -> None:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter

        vector = pa.list_(pa.float32(), self.shapes.width)
        schema = pa.schema({"id": pa.string(), "embedding": pa.list_(vector) if self.shapes.per_residue else vector})
        with ParquetWriter(file, schema, use_dictionary=False) as writer:
            for names, embeddings in chunks:
                column = pa.FixedSizeListArray.from_arrays(np.concatenate(embeddings).ravel(), self.shapes.width)
                if self.shapes.per_residue:
                    column = pa.ListArray.from_arrays(np.cumsum([0, *map(len, embeddings)]), column)
                writer.write_table(pa.table([names, column], schema=schema))


class Safetensors:
    """The library writes only tensors that are all in memory. The format is a JSON header and then their bytes."""

    def __init__(self, shapes: Shapes) -> None:
        self.entries: dict[str, str] = {}
        end, header_bytes = 0, 8  # The braces and the padding take at most 8.
        for name, residues in shapes.lengths:
            if name in self.entries or name == "__metadata__":
                raise InputError(
                    f"output: a .safetensors needs a distinct id for each protein, but {name[:80]!r} is taken. "
                    "Write a .parquet, or for a table, choose other ids with --id_column"
                )
            shape = [residues, shapes.width] if shapes.per_residue else [shapes.width]
            start, end = end, end + 4 * prod(shape)
            entry = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}})[1:-1]
            self.entries[name] = entry
            if (header_bytes := header_bytes + len(entry) + 1) > _MOST_HEADER_BYTES:
                raise InputError(
                    f"output: a .safetensors has room for only the first {len(self.entries) - 1:,} of these proteins. "
                    "Write a .parquet"
                )
        self.count = len(self.entries)

    def write(self, file: IO[bytes], chunks: Chunks) -> None:
        header = ("{" + ",".join(self.entries.values()) + "}").encode()
        header += b" " * (-len(header) % 8)  # So that the values are aligned.
        file.write(len(header).to_bytes(8, "little") + header)
        _write_values(file, chunks)


WRITERS: dict[str, type[Npy | Parquet | Safetensors]] = {".npy": Npy, ".parquet": Parquet, ".safetensors": Safetensors}
