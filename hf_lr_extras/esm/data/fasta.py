"""Reading FASTA, a2m and a3m files, plain or compressed."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from hf_lr_extras.esm.data.cleaning import Record, cleaned, too_long
from hf_lr_extras.settings import InputError

_BLOCK = 1 << 20
_MOST_TEXT = 1 << 24
"""The most characters in one record, gaps included."""
_INDENTED_HEADER = re.compile(r"\n[ \t]+>")
_ANNOTATIONS = {"ss_pred", "ss_conf", "ss_dssp", "sa_dssp"}  # HH-suite's secondary structure, written like sequences.


@contextmanager
def open_text(path: Path) -> Iterator[IO[Any]]:
    """Open a file that may be compressed. Any failure to read it becomes an error that names it."""
    try:
        with xopen(path, "rt", encoding="utf-8-sig", errors="replace", threads=0) as file:
            yield file
    except InputError:
        raise
    except EOFError:
        raise InputError(f"{path} is a truncated archive: it ends too early. Copy or download it again") from None
    except Exception as error:  # Each decompressor has error types of its own.
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _chunks(path: Path) -> Iterator[str]:
    """The text before the first record, then the text of each record without its ``>``."""
    with open_text(path) as file:
        rest = "\n"
        while block := file.read(_BLOCK):
            if "\0" in block:
                if ".a3m" not in path.suffixes:
                    raise InputError(f"{path} is a binary or UTF-16 file, not FASTA in plain or UTF-8 text")
                block = block.replace("\0", "")  # MMseqs2 ends each alignment with one.
            text = rest + block.replace("\ufeff", "")  # Files joined with cat keep their byte order marks.
            if " >" in text or "\t>" in text:
                text = _INDENTED_HEADER.sub("\n>", text)
            *whole, rest = text.split("\n>")
            yield from whole
            if len(rest) > _MOST_TEXT:
                if rest.startswith("\n"):
                    raise InputError(f"{path} is not a FASTA file: it does not begin with '>' headers")
                raise too_long(str(path), rest[:40].split()[0])
        yield rest


def fasta_records(path: Path, allow_nucleotides: bool = False) -> Iterator[Record]:
    skipped: Counter[str] = Counter()

    def records() -> Iterator[tuple[str, str]]:
        chunks = _chunks(path)
        skipped["lines before the first record"] = sum(map(bool, map(str.strip, next(chunks).splitlines())))
        for chunk in chunks:
            header, _, text = chunk.partition("\n")
            words = header.split(None, 1)
            name = words[0] if words else ""
            if name in _ANNOTATIONS:
                skipped["structure annotations"] += 1
            else:
                yield name, text

    return cleaned(records(), str(path), skipped, allow_nucleotides)


def read_fasta(path: str | PathLike[str], allow_nucleotides: bool = False) -> Iterator[tuple[str, str]]:
    """Yield ``(id, sequence)`` for each protein, cleaned as for training. The id is the header's first word."""
    for name, residues in fasta_records(Path(path).expanduser(), allow_nucleotides):
        yield name, residues.decode()
