"""Splitting FASTA, a2m, a3m and PIR files into records."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise, repeat
from pathlib import Path

from hf_lr_extras.esm.data.cleaning import TOO_LONG
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.data.text import MOST_TEXT, NotText, read_blocks
from hf_lr_extras.settings import InputError

_BLOCK = 1 << 20
_HEADER = re.compile(r"\n[ \t]*>[^\S\n]*(\S*).*(?:\n(?![ \t]*>)|)")
"""A header line with its id as the group. The line's end is left out where the next header begins with it."""
_UP_TO_LAST_HEADER = re.compile(r".*\n[ \t]*>", re.DOTALL)
# Structure that is written like a sequence: by HH-suite, and in the PDB's ss.txt.
_ANNOTATIONS = {"ss_pred", "ss_conf", "ss_dssp", "sa_dssp"}
_ANNOTATION_ENDINGS = (":secstr", ":disorder")
_PIR_NAME = re.compile(r"[PF]1;[^=]*")  # With "=", it is USEARCH's ">P1;size=2".
_SIGNS_OF_SPECIAL_NAMES = (*_ANNOTATIONS, *_ANNOTATION_ENDINGS, ";")
_RESIDUE_LINE = re.compile(r"[A-Z-]{20,}\s*")
_CHAIN_LENGTHS = re.compile(r"^#(\d{1,9}(?:,\d{1,9})*)[ \t]+\d+(?:,\d+)*[ \t]*$", re.MULTILINE)
"""ColabFold's line above the alignment of a complex, such as ``#22,22 1,1``."""
_MATCH_COLUMN = re.compile(r"[A-Z-][a-z]*")


def has_headers(path: Path) -> bool:
    start = next(read_blocks(path, _BLOCK), "")
    return _HEADER.search("\n" + start.lstrip("\0")) is not None


def _blocks_of_records(path: Path, origin: Origin) -> Iterator[str]:
    """The text, after an added line break, in blocks that each end where a record does."""
    header_mark, rest = "", "\n"
    for block in read_blocks(path, _BLOCK):
        if "\0" in block:
            if ".a3m" not in path.name.lower():
                raise NotText(path)
            block = block.replace("\0", "")  # MMseqs2 ends each alignment with one.
        rest += block
        if whole := _UP_TO_LAST_HEADER.match(rest):
            yield header_mark + rest[: rest.rindex("\n", 0, whole.end())]
            header_mark, rest = "\n>", rest[whole.end() :]
        if len(rest) > MOST_TEXT:
            if rest.startswith("\n"):
                raise InputError(f"{path} is not a FASTA file: it does not begin with '>' headers")
            raise origin.error("".join(rest[:80].split()[:1]), None, TOO_LONG)
    yield header_mark + rest


def fasta_entries(path: Path, origin: Origin) -> Iterator[Entry]:
    chain_lengths: list[int] = []
    for block in _blocks_of_records(path, origin):
        parts = _HEADER.split(block)
        preamble, names, texts = parts[0], parts[1::2], parts[2::2]  # Only the first block can have a preamble.
        for number, line in enumerate(preamble.split("\n")):
            if line.strip():
                origin.skipped.add("lines before the first record", f"line {number}")
        chain_lengths = _declared_chains(preamble) or chain_lengths

        all_names = " ".join(names)
        if not (chain_lengths or "#" in block or any(sign in all_names for sign in _SIGNS_OF_SPECIAL_NAMES)):
            yield from zip(names, texts, repeat(None))  # No rule below applies to any record of the block.
            continue
        for name, text in zip(names, texts, strict=True):
            if name in _ANNOTATIONS or name.endswith(_ANNOTATION_ENDINGS):
                origin.skip_record(name, None, "structure annotations")
            elif ";" in name and _PIR_NAME.fullmatch(name):
                yield name, _without_description(name, text, origin), None
            elif len(chain_lengths) > 1:
                yield name, _with_chains_marked(name, text, chain_lengths, origin), None
            else:
                yield name, text, None
            if "#" in text:  # Alignments joined with cat.
                chain_lengths = _declared_chains(text) or chain_lengths


def _without_description(name: str, text: str, origin: Origin) -> str:
    """In PIR, the line under the header describes the protein."""
    description, _, sequence = text.partition("\n")
    if not sequence.strip() or _RESIDUE_LINE.fullmatch(description):
        return text
    origin.skip_line(name, None, "description lines")
    return sequence


def _declared_chains(text: str) -> list[int]:
    declared = _CHAIN_LENGTHS.search(text)
    return [int(length) for length in declared.group(1).split(",")] if declared else []


def _with_chains_marked(name: str, text: str, lengths: list[int], origin: Origin) -> str:
    """Put ``:`` between the chains of a row of a complex's alignment. Insertions, in lower case, take no column."""
    row, mark, comments = text.partition("\n#")
    column_ends = [column.end() for column in _MATCH_COLUMN.finditer(row)]
    if len(column_ends) in (0, *lengths):
        return text
    if len(column_ends) != sum(lengths):
        raise origin.error(name, None, f"it has {len(column_ends)} columns, but the '#' line gives chains of {lengths}")
    cuts = [0, *(column_ends[count - 1] if count else 0 for count in accumulate(lengths[:-1])), len(row)]
    return ":".join(row[start:stop] for start, stop in pairwise(cuts)) + mark + comments
