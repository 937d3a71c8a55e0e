"""MMseqs2's cluster table: a representative and a member on each line."""

from collections.abc import Iterator
from io import RawIOBase
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from hf_lr_extras.esm.data.cache import cached
from hf_lr_extras.esm.data.corpus import READER_VERSION, Corpus
from hf_lr_extras.esm.data.sources import file_version
from hf_lr_extras.esm.data.table import Grid
from hf_lr_extras.esm.data.table_formats import read_table
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

# Each pattern's group is a shorter form of an id. MMseqs2 shortens `sp|P12345|NAME` to its accession.
_ACCESSION = r"^(?:sp|tr|gb|ref|pdb|gi|lcl|cl|bbs)\|([^|]+).*$"
_LATER_ACCESSION = r"^(?:gi\|[^|]*|gnl|pat|pir|prf)\|[^|]*\|([^|]+).*$"
_COMPLEX = r"^(.*)_chain\d+$"


class _Listing(NamedTuple):
    """For each member in the file, the hashes of its id, its accession and its cluster."""

    members: np.ndarray
    accessions: np.ndarray
    clusters: np.ndarray


def _hashes(ids: pa.Array, shortened_by: str | None = None) -> np.ndarray:
    ids = pc.replace_substring_regex(ids, shortened_by, r"\1") if shortened_by else ids
    return np.fromiter(map(xxh3_64_intdigest, ids.cast(pa.binary()).to_pylist()), np.uint64, len(ids))


def _ids(cells: list[str]) -> list[str]:
    """A row's ids, which may also be set apart by spaces. A comment has none."""
    ids = list(filter(None, map(str.strip, cells)))
    if ids and ids[0].startswith("#"):
        return []
    return ids[0].split() if len(ids) == 1 else ids


def _has_pairs(rows: Grid) -> int | None:
    """A header is read as a row, which does no harm: its names match no protein."""
    counts = list(dropwhile(lambda count: count != 2, filter(None, (len(_ids(cells)) for cells in rows))))
    return 0 if counts.count(2) > len(counts) / 2 else None


def _pairs(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each row's number, representative and member."""
    table = read_table(path, _has_pairs, errors="replace")
    expected = "is not a representative, a tab and a member"
    if len(_ids(table.header)) not in (0, 2):
        raise InputError(f"{path}: {' '.join(table.header)[:80]!r} {expected}")
    may_be_a_title = not any(table.header)
    for row in table.rows(None):
        ids = _ids(row.cells)
        if len(ids) == 2:
            may_be_a_title = False
            yield row.number, ids[0], ids[1]
        elif ids and not may_be_a_title:
            raise InputError(f"{path}, row {row.number}: {' '.join(ids)[:80]!r} {expected}")
        elif not row.blank:
            table.skipped.add("titles" if ids else "comment lines", f"row {row.number}")
    if table.skipped:
        logger.info("%s: skipped %s.", path, table.skipped)


def _ambiguous(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The keys that come with more than one value."""
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    return np.unique(keys[1:][(keys[1:] == keys[:-1]) & (values[1:] != values[:-1])])


def _read(path: Path) -> _Listing:
    pairs, parts = _pairs(path), []
    while chunk := list(islice(pairs, 10_000)):
        _, left, right = zip(*chunk, strict=True)
        parts.append([_hashes(pa.array(ids), pattern) for ids in (left, right) for pattern in (None, _ACCESSION)])
    if not parts:
        raise InputError(f"{path} is empty: it lists no clusters")
    representatives, their_accessions, members, accessions = map(np.concatenate, zip(*parts, strict=True))
    del parts

    if len(repeated := _ambiguous(members, representatives)):
        raise _in_two_clusters(path, int(repeated[0]))
    # A cluster is named by its representative's accession, unless another shares that, as a PDB entry's chains do.
    shared = np.isin(their_accessions, _ambiguous(their_accessions, representatives))
    clusters = np.where(shared, representatives, their_accessions)
    # A representative is in its cluster, whether or not a row says so.
    implied = ~np.isin(representatives, members)
    return _Listing(
        np.concatenate([members, representatives[implied]]),
        np.concatenate([accessions, their_accessions[implied]]),
        np.concatenate([clusters, clusters[implied]]),
    )


def _in_two_clusters(path: Path, member_hash: int) -> InputError:
    rows = (
        (number, representative, member)
        for number, representative, member in _pairs(path)
        if xxh3_64_intdigest(member.encode()) == member_hash
    )
    _, first, member = next(rows)
    number, second = next((number, other) for number, other, _ in rows if other != first)
    return InputError(
        f"{path}, row {number}: {member!r} is a member of both {first!r} and {second!r}. Are the columns swapped? "
        "The representative comes first. If not, give the proteins distinct ids and cluster them again"
    )


def _find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The index of each of ``wanted``, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    found = order.take(np.searchsorted(among[order], wanted), mode="clip")
    return np.where(among[found] == wanted, found, -1)


def _match(corpus: Corpus, listing: _Listing) -> np.ndarray:
    """Each protein's place in the listing, or -1. The whole id counts first, and then its shorter forms."""

    def ids(shortened_by: str | None, chosen: np.ndarray) -> np.ndarray:
        names = pa.chunked_array([batch["id"] for batch in corpus.batches]).filter(chosen)
        return np.concatenate([np.empty(0, np.uint64), *(_hashes(chunk, shortened_by) for chunk in names.chunks)])

    places = np.full(len(corpus), -1)
    for pattern in (None, _COMPLEX, _LATER_ACCESSION):
        if (missing := places < 0).any():
            places[missing] = _find(ids(pattern, missing), listing.members)
    if (missing := places < 0).any():
        # `pdb|1AB0|A` says nothing of chain B if chain A is here, or if the entry's chains are in several clusters.
        taken = np.zeros(len(listing.members), bool)
        taken[places[~missing]] = True
        is_short = listing.members == listing.accessions
        unclear = np.isin(listing.accessions, _ambiguous(listing.accessions, listing.clusters))
        usable = np.flatnonzero(is_short | ~(taken | unclear))
        usable = usable[np.argsort(~is_short[usable], kind="stable")]
        places[missing] = np.append(usable, -1)[_find(ids(_ACCESSION, missing), listing.accessions[usable])]
    return places


def cluster_keys(corpus: Corpus, path: Path, cache_dir: Path) -> np.ndarray:
    """For each protein, a hash that names its cluster. One that is not listed is a cluster of its own."""

    def write(file: RawIOBase) -> None:
        listing = _read(path)
        places = _match(corpus, listing)
        listed = places >= 0
        if not listed.any():
            raise InputError(f"{path} lists none of the proteins, whose ids look like {corpus.batches[0]['id'][0]}")
        if not listed.all():
            logger.warning("%s does not list %d of the proteins; each is a cluster of its own.", path, (~listed).sum())
        if unused := len(np.setdiff1d(listing.members, listing.members[places[listed]])):
            logger.info("%s: %d of its ids are not among the proteins, and have no effect.", path, unused)
        np.save(file, np.where(listed, listing.clusters[places], corpus.hashes()))

    return np.load(cached(cache_dir, [READER_VERSION, corpus.path.name, file_version(path)], ".npy", write))
