"""SaProt's pairs: each residue in upper case, then Foldseek's letter for its structure. ``#`` is unknown."""

import re
import string

RESIDUES = "ACDEFGHIKLMNPQRSTVWY#"
STRUCTURES = "pynwrqhgdlvtmfsaeikc#"

_PAIRS = re.compile(f"(?:[A-Z#][{STRUCTURES}])*".encode())
_WRAPPED_PAIRS = re.compile(r"[a-z#]?(?:[A-Z#][a-z#])*[A-Z#]?\*?")
_CASES = bytes.maketrans(string.ascii_letters.encode(), b"a" * 26 + b"A" * 26)
_KNOWN = bytes(byte if chr(byte) in RESIDUES + STRUCTURES else ord("#") for byte in range(256))


def are_pairs(letters: bytes) -> bool:
    return _PAIRS.fullmatch(letters) is not None


def count_pairs(letters: bytes) -> int:
    """How many capitals have a small letter after them. Soft-masked and a3m sequences have few."""
    return letters.translate(_CASES).count(b"Aa")


def is_line_of_pairs(line: str) -> bool:
    """Whether a line that begins with ``#`` is pairs, even faulty ones, and no comment."""
    line = line.strip()
    mostly_pairs = " " not in line and count_pairs(line.encode()) > max(2, len(line) / 3)
    return mostly_pairs or _WRAPPED_PAIRS.fullmatch(line) is not None


def first_fault(letters: bytes) -> str:
    start = len(letters) - len(_PAIRS.sub(b"", letters, count=1))
    return (
        f"pair {start // 2 + 1} is {letters[start : start + 2].decode()!r}, but each of SaProt's pairs is an "
        f"upper-case residue or #, then one of {STRUCTURES}"
    )


def with_known_residues(letters: bytes) -> bytes:
    return letters.translate(_KNOWN)


def without_structure(residues: bytes) -> bytes:
    """The pairs of a plain sequence."""
    pairs = bytearray(b"#" * (2 * len(residues)))
    pairs[::2] = with_known_residues(residues)
    return bytes(pairs)
