"""MMseqs2's cluster table: a representative and a member on each line."""

from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from hf_lr_extras.esm.data.corpus import Corpus, cached
from hf_lr_extras.esm.data.fasta import open_text
from hf_lr_extras.esm.data.sources import file_version
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

# MMseqs2 shortens `sp|P12345|NAME` to its accession.
_DATABASE_PREFIX = r"^(?:(?:sp|tr|gb|ref|pdb|gi|lcl|cl|bbs)\|([^|]+).*)$"


def _hashes(ids: pa.Array) -> np.ndarray:
    short = pc.replace_substring_regex(ids, _DATABASE_PREFIX, r"\1").cast(pa.binary())
    return np.fromiter(map(xxh3_64_intdigest, short.to_pylist()), np.uint64, len(ids))


def _read(path: Path) -> list[np.ndarray]:
    """The hashes of the representatives and of the members."""
    columns: list[list[np.ndarray]] = [[], []]
    with open_text(path) as file:
        while lines := list(islice(file, 100_000)):
            rows = [row for row in map(str.split, lines) if row and not row[0].startswith("#")]
            for row in rows:
                if len(row) != 2:
                    raise InputError(f"{path}: {' '.join(row)[:80]!r} is not a representative, a tab and a member")
            for index, column in enumerate(columns):
                column.append(_hashes(pa.array([row[index] for row in rows], pa.string())))
    if not sum(map(len, columns[0])):
        raise InputError(f"{path} is empty: it lists no clusters")
    return [np.concatenate(column) for column in columns]


def cluster_keys(corpus: Corpus, path: Path, cache_dir: Path) -> np.ndarray:
    """For each protein, a hash that names its cluster. One that is not listed is a cluster of its own."""

    def write(file: IO[bytes], scratch: Path) -> None:
        representatives, members = _read(path)
        order = np.argsort(members, kind="stable")
        ids = np.concatenate([_hashes(batch["id"]) for batch in corpus.batches])
        rows = order[np.searchsorted(members[order], ids).clip(max=len(order) - 1)]
        listed = members[rows] == ids
        if not listed.any():
            raise InputError(f"{path} lists none of the proteins, whose ids look like {corpus.batches[0]['id'][0]}")
        if not listed.all():
            logger.warning("%s does not list %d of the proteins; each is a cluster of its own.", path, (~listed).sum())
        np.save(file, np.where(listed, representatives[rows], corpus.hashes()))

    return np.load(cached(cache_dir, [corpus.path.name, file_version(path)], ".npy", write))
