"""From sequences as people store them to upper-case residues, whatever the file's format."""

import string
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

MAX_RESIDUES = 100_000
_SAMPLE = 100_000
_DROPPED = (string.whitespace + string.digits + "-.").encode()
_LETTERS = {ord(letter): ord(letter.upper().replace("J", "X")) for letter in string.ascii_letters + "*"}
_TRANSLATION = bytes(_LETTERS.get(byte, 0) for byte in range(256))

Record = tuple[str, bytes]


def too_long(source: str, name: str) -> InputError:
    return InputError(
        f"{source}, record {name!r}: longer than the limit of {MAX_RESIDUES:,} residues (titin has 35,000). "
        "Is it a genome, or were its line breaks lost?"
    )


def _clean(text: str, source: str, name: str, skipped: Counter[str]) -> bytes:
    residues = text.encode().translate(_TRANSLATION, _DROPPED)
    if 0 in residues:  # Rare, so only now look for comments, wide spaces and what is really wrong.
        lines = text.split("\n")
        kept = [line for line in lines if not line.lstrip().startswith((";", "#"))]
        skipped["comment lines"] += len(lines) - len(kept)
        text = "".join("".join(kept).split())
        residues = text.encode().translate(_TRANSLATION, _DROPPED)
        if 0 in residues:
            bad = next(character for character in text if 0 in character.encode().translate(_TRANSLATION, _DROPPED))
            raise InputError(f"{source}, record {name!r}: {bad!r} is not a residue")
    if ord("*") in residues:
        residues = residues.removesuffix(b"*").replace(b"*", b"X")
    if len(residues) > MAX_RESIDUES:
        raise too_long(source, name)
    return residues


def _refuse_nucleotides(sample: bytes, source: str) -> None:
    a, c, g, t, u, n = (sample.count(letter) for letter in b"ACGTUN")
    if len(sample) >= 16 and a and c and g and t + u and a + c + g + t + u + n > 0.9 * len(sample):
        raise InputError(
            f"{source} holds nucleotides, not proteins: over 90% of its letters are A, C, G, T, U or N. "
            "Translate it, or insist with allow_nucleotides"
        )


def cleaned(
    records: Iterable[tuple[str, str]], source: str, skipped: Counter[str], allow_nucleotides: bool
) -> Iterator[Record]:
    """Clean ``(id, text)`` records. What is left out is added to ``skipped``, and logged at the end."""

    def clean_all() -> Iterator[Record]:
        for name, text in records:
            if residues := _clean(text, source, name, skipped):
                yield name, residues
            else:
                skipped["empty records"] += 1

    rest, first, letters = clean_all(), [], 0
    for record in rest:
        first.append(record)
        if (letters := letters + len(record[1])) >= _SAMPLE:
            break
    if not first:
        raise InputError(f"{source} has no sequences: it is empty, or not a FASTA file with '>' headers")
    if not allow_nucleotides:
        _refuse_nucleotides(b"".join(residues for _, residues in first), source)
    yield from chain(first, rest)
    if +skipped:
        logger.info("%s: skipped %s.", source, ", ".join(f"{what}: {count:,}" for what, count in (+skipped).items()))
