"""Each protein's cluster, from matching its id with those in a cluster file."""

from io import RawIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from hf_lr_extras.esm.data.cache import cached
from hf_lr_extras.esm.data.cluster_file import id_blocks, numbered_pairs
from hf_lr_extras.esm.data.corpus import READER_VERSION, Corpus
from hf_lr_extras.esm.data.sources import file_version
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


def _hashes(ids: list[bytes]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, ids), np.uint64, len(ids))


def _shortened(ids: pa.Array, hashes: np.ndarray, pattern: str) -> np.ndarray:
    """The ``hashes`` of the ids, with the hash of the shorter form for each id that fits the pattern."""
    fits = pc.match_substring_regex(ids, pattern)
    shorter = pc.replace_substring_regex(ids.filter(fits), pattern, r"\1")
    hashes = hashes.copy()
    hashes[fits.to_numpy(zero_copy_only=False)] = _hashes(shorter.cast(pa.binary()).to_pylist())
    return hashes


def _ambiguous(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The keys that come with more than one value."""
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    return np.unique(keys[1:][(keys[1:] == keys[:-1]) & (values[1:] != values[:-1])])


def _count_distinct(values: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(values))))  # np.unique takes far longer on distinct values.


def _read(path: Path) -> _Listing:
    whole, short = [], []
    for ids in filter(None, id_blocks(path)):
        whole.append(_hashes(ids))
        short.append(_shortened(pa.array(ids, pa.string()), whole[-1], _ACCESSION))
    if not whole:
        raise InputError(f"{path} is empty: it lists no clusters")
    representatives, members, their_accessions, accessions = (
        np.concatenate([block[column::2] for block in blocks]) for blocks in (whole, short) for column in (0, 1)
    )
    del whole, short

    if len(repeated := _ambiguous(members, representatives)):
        raise _in_two_clusters(path, int(repeated[0]))
    # A cluster is named by its representative's accession, unless another shares that, as a PDB entry's chains do.
    shared = _find(their_accessions, _ambiguous(their_accessions, representatives)) >= 0
    clusters = np.where(shared, representatives, their_accessions)
    # A representative is in its cluster, whether or not a row says so.
    implied = _find(representatives, members) < 0
    return _Listing(
        np.concatenate([members, representatives[implied]]),
        np.concatenate([accessions, their_accessions[implied]]),
        np.concatenate([clusters, clusters[implied]]),
    )


def _in_two_clusters(path: Path, member_hash: int) -> InputError:
    rows = (
        (number, representative, member)
        for number, representative, member in numbered_pairs(path)
        if xxh3_64_intdigest(member.encode()) == member_hash
    )
    _, first, member = next(rows)
    number, second = next((number, other) for number, other, _ in rows if other != first)
    return InputError(
        f"{path}, row {number}: {member!r} is a member of both {first!r} and {second!r}. Are the columns swapped? "
        "The representative comes first. If not, give the proteins distinct ids and cluster them again"
    )


def _find(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The first index in ``among`` of each of ``wanted``, or -1."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among)
    keys = among[order]
    is_new = np.r_[True, keys[1:] != keys[:-1]]
    keys, first = keys[is_new], np.minimum.reduceat(order, np.flatnonzero(is_new))
    order = np.argsort(wanted)  # A search for sorted values stays in the CPU's cache, and is ten times as fast.
    found = np.empty(len(wanted), np.int64)
    found[order] = first.take(np.searchsorted(keys, wanted[order]), mode="clip")
    found[among[found] != wanted] = -1
    return found


def _match(corpus: Corpus, listing: _Listing) -> np.ndarray:
    """Each protein's place in the listing, or -1. The whole id counts first, and then its shorter forms."""
    ids = [batch["id"] for batch in corpus.batches]
    hashes = [_hashes(batch.cast(pa.binary()).to_pylist()) for batch in ids]

    def shortened(pattern: str) -> np.ndarray:
        return np.concatenate([_shortened(*batch, pattern) for batch in zip(ids, hashes, strict=True)])

    places = _find(np.concatenate(hashes), listing.members)
    for pattern in (_COMPLEX, _LATER_ACCESSION):
        if (missing := places < 0).any():
            places[missing] = _find(shortened(pattern)[missing], listing.members)
    if (missing := places < 0).any():
        # `pdb|1AB0|A` says nothing of chain B if chain A is here, or if the entry's chains are in several clusters.
        taken = np.zeros(len(listing.members), bool)
        taken[places[~missing]] = True
        is_short = listing.members == listing.accessions
        unclear = _find(listing.accessions, _ambiguous(listing.accessions, listing.clusters)) >= 0
        usable = np.flatnonzero(is_short | ~(taken | unclear))
        usable = usable[np.argsort(~is_short[usable], kind="stable")]
        places[missing] = np.append(usable, -1)[_find(shortened(_ACCESSION)[missing], listing.accessions[usable])]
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
        if unused := _count_distinct(listing.members) - _count_distinct(listing.members[places[listed]]):
            logger.info("%s: %d of its ids are not among the proteins, and have no effect.", path, unused)
        np.save(file, np.where(listed, listing.clusters[places], corpus.hashes()))

    return np.load(cached(cache_dir, [READER_VERSION, corpus.path.name, file_version(path)], ".npy", write))
