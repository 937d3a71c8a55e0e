"""From sequences as people store them to residues, whatever the file's format."""

import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from hf_lr_extras.esm.data import pairs, screening
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.data.screening import COMMENT_MARKS, LONG, NUCLEOTIDES, PLACEHOLDER_LETTERS, THREE_LETTER_CODES
from hf_lr_extras.esm.data.text import format_suffix, take_sample
from hf_lr_extras.settings import InputError

BYTES_PER_RESIDUE = {"esm2": 1, "saprot": 2}
MAX_RESIDUES = 100_000
TOO_LONG = (
    f"longer than the limit of {MAX_RESIDUES:,} residues (titin has 35,000). "
    "Is it a genome, or were its line breaks lost?"
)

_RESIDUES = bytes.maketrans(
    (string.ascii_letters + "*").encode(), (2 * string.ascii_uppercase + "X").replace("J", "X").encode()
)
# The next two tables turn every other byte into 0.
_COMMON_CAPITALS = bytes(byte if byte in b"ABCDEFGHIKLMNPQRSTVWXYZ" else 0 for byte in range(256))
_LETTERS = bytes(_RESIDUES[byte] if chr(byte) in string.ascii_letters else 0 for byte in range(256))
_DROPPED = (string.whitespace + string.digits + "-.").encode()
_UNREMARKABLE = (string.ascii_letters + string.digits + "\n-.*").encode()
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z0-9.*:#-]")
_EMPTY, _PLACEHOLDERS, _NUCLEOTIDES = "empty records", "placeholders", "nucleotide records"

Record = tuple[str, bytes]


class _Skipped(Exception):
    """The record is not a protein. The message is its kind, in the plural."""


class _Faulty(Exception):
    """The record cannot be read. The message is the cause."""


def cleaned(entries: Iterator[Entry], origin: Origin, alphabet: str, allow_nucleotides: bool) -> Iterator[Record]:
    """The proteins of one file. What is left out is counted, and logged at the end."""

    def size(entry: Entry) -> int:
        _, text, _ = entry
        return len(text)

    sample = take_sample(entries, size)
    among_dipeptides = any(screening.is_dipeptide(text.strip()) for _, text, _ in sample)
    letters = screening.letters_of("".join(text for _, text, _ in sample))
    if not allow_nucleotides and screening.is_mostly_nucleotides(letters):
        raise _nucleotides(origin)
    is_named_as_alignment = format_suffix(Path(origin.name)) in (".a2m", ".a3m", ".afa")
    is_alignment = is_named_as_alignment or screening.is_alignment([text for _, text, _ in sample])
    cleaner = _Cleaner(origin, alphabet == "saprot", allow_nucleotides, among_dipeptides, is_alignment)
    first = list(cleaner.records(sample))
    if cleaner.other_letters > sum(len(residues) for _, residues in first) / BYTES_PER_RESIDUE[alphabet]:
        if origin.skipped.counts[_NUCLEOTIDES]:
            raise _nucleotides(origin)
        raise InputError(f"{origin.name} holds mostly other things than proteins. It begins with {origin.skipped}")

    rest = cleaner.records(entries)
    if not first:
        first = take_sample(rest, len)
    if not first:
        cause = f"it has only {origin.skipped}" if origin.skipped else "it is empty"
        raise InputError(f"{origin.name} has no sequences: {cause}")
    yield from first
    yield from rest
    if origin.skipped:
        origin.log(f"skipped {origin.skipped}")


def _nucleotides(origin: Origin) -> InputError:
    return InputError(
        f"{origin.name} holds nucleotides, not proteins: it is mostly A, C, G, T, U or N. "
        "Translate it, or insist with allow_nucleotides"
    )


def _obvious_protein(text: str, is_alignment: bool) -> bytes | None:
    """The residues of a record that needs no closer look. Nearly all records end here, so this path sets the speed."""
    if "-" in text and (not is_alignment or text.lstrip().startswith("Ac-") or text.rstrip().endswith("OH")):
        return None  # The hyphen may attach an end group or a label.
    written = text.removesuffix("*").encode()
    residues = written.translate(_COMMON_CAPITALS, b"\n -.")
    if 0 in residues:  # In lower case it could be words, if it has spaces, or pairs.
        residues = written.translate(_LETTERS, b"\n-.")
        if 0 in residues or 8 * pairs.count_pairs(written) > len(residues):
            return None
        if len(residues) < LONG and not (text.isalpha() and text.islower() and "o" not in text):
            return None  # It could be a single word.
    if residues[:3] in THREE_LETTER_CODES:
        return None
    if len(residues) < LONG:
        return None if residues in PLACEHOLDER_LETTERS else residues
    return residues if len(residues) <= MAX_RESIDUES and residues.lstrip(NUCLEOTIDES) else None


def _without_prose(lines: list[str], skip_line: Callable[[str], None]) -> list[str]:
    for line in lines:
        if screening.mixes_residues_and_words(line, is_whole_record=len(lines) == 1):
            raise _Faulty(f"{line[:80]!r} has both residues and words")
    runs = [list(run) for prose, run in groupby(lines, screening.is_prose) if not prose]
    if lines and not runs:
        raise _Skipped("sentences")
    if len(runs) > 1:
        words = next(line for line in lines[lines.index(runs[0][-1]) :] if screening.is_prose(line))
        raise _Faulty(f"{words[:80]!r} stands between residues. Begin a header with '>', and a comment with ';'")
    kept = runs[0] if runs else []
    for _ in range(len(lines) - len(kept)):
        skip_line("lines of words")
    return kept


@dataclass
class _Cleaner:
    origin: Origin
    as_pairs: bool
    allow_nucleotides: bool
    among_dipeptides: bool
    is_alignment: bool
    other_letters: int = 0
    """The letters of the skipped records that held something: words, codes or nucleotides."""

    def records(self, entries: Iterable[Entry]) -> Iterator[Record]:
        for name, text, row in entries:
            if residues := _obvious_protein(text, self.is_alignment):
                yield name, pairs.without_structure(residues) if self.as_pairs else residues
                continue

            try:
                chains = self._chains(text.strip(), partial(self.origin.skip_line, name, row))
            except _Faulty as fault:
                raise self.origin.error(name, row, str(fault)) from None
            except _Skipped as kind:
                self.origin.skip_record(name, row, str(kind))
                if str(kind) not in (_EMPTY, _PLACEHOLDERS):
                    self.other_letters += len(screening.letters_of(text))
                continue
            if len(chains) == 1:
                yield name, chains[0]
            elif self.origin.one_each:
                cause = f"every record must be one protein here, but it has {len(chains)} chains. Give each a record"
                raise self.origin.error(name, row, cause)
            else:
                yield from ((f"{name}_chain{number}", chain) for number, chain in enumerate(chains, 1))

    def _chains(self, text: str, skip_line: Callable[[str], None]) -> list[bytes]:
        if screening.is_placeholder(text, self.among_dipeptides):
            raise _Skipped(_PLACEHOLDERS)
        text = screening.without_end_groups(text)
        has_label = not self.is_alignment and screening.has_attached_label(text)
        letters = screening.letters_of(text)
        if screening.is_three_letter_codes(text, letters):
            raise _Skipped("three-letter codes")
        if text.encode().translate(None, _UNREMARKABLE):
            text = " ".join(_without_prose(self._without_comments(text.split("\n"), skip_line), skip_line))
            if bad := _NOT_A_RESIDUE.search("".join(text.split())):
                raise _Faulty(f"{bad.group()!r} is not a residue")
            text, letters = " ".join(text.split()), screening.letters_of(text)
        if screening.is_word_or_id(text, letters) and not (self.as_pairs and pairs.are_pairs(text.encode())):
            raise _Skipped("words and ids")

        chains = [chain.encode().translate(None, _DROPPED).removesuffix(b"*") for chain in text.split(":")]
        chains = list(filter(None, chains))
        if not chains:
            raise _Skipped(_EMPTY)
        if has_label:
            raise _Faulty(
                f"in {text[:60]!r}, a '-' may attach a label or mark a gap. Leave only the residues, or if the file "
                "is aligned FASTA, end its name in .afa"
            )
        if not self.allow_nucleotides:
            proteins = [chain for chain in chains if not screening.is_nucleotides(chain.upper())]
            if not proteins:
                raise _Skipped(_NUCLEOTIDES)
            if len(proteins) < len(chains):
                raise _Faulty("one of its chains is nucleotides. Remove it, or insist with allow_nucleotides")
        return list(map(self._residues, chains))

    def _without_comments(self, lines: list[str], skip_line: Callable[[str], None]) -> list[str]:
        lines = list(filter(None, map(str.strip, lines)))
        kept = [line for line in lines if not line.startswith(COMMENT_MARKS)]
        if len(kept) < len(lines) and all(map(pairs.is_line_of_pairs, kept[:1])):  # A line of pairs may begin with "#".
            with_pairs = [line for line in lines if not line.startswith(COMMENT_MARKS) or pairs.is_line_of_pairs(line)]
            if self.as_pairs or len(screening.letters_of("".join(with_pairs))) >= 5:
                kept = with_pairs
        for _ in range(len(lines) - len(kept)):
            skip_line("comment lines")
        return kept

    def _residues(self, chain: bytes) -> bytes:
        paired_share = 2 * pairs.count_pairs(chain) / len(chain)
        has_unknowns = b"#" in chain
        if self.as_pairs and (has_unknowns or paired_share > 0.5):
            if not pairs.are_pairs(chain):
                raise _Faulty(pairs.first_fault(chain))
            if len(chain) > 2 * MAX_RESIDUES:
                raise _Faulty(TOO_LONG)
            return pairs.with_known_residues(chain)
        if pairs.are_pairs(chain) or (len(chain) >= 10 and paired_share > 0.75):
            raise _Faulty(
                "it is written like SaProt's pairs of a residue and a structure letter. Read it with --alphabet "
                "saprot, or if every letter is a residue, write it in capitals"
            )
        if has_unknowns:
            raise _Faulty("'#' is not a residue")
        if len(chain) > MAX_RESIDUES:
            raise _Faulty(TOO_LONG)
        residues = chain.translate(_RESIDUES)
        return pairs.without_structure(residues) if self.as_pairs else residues
