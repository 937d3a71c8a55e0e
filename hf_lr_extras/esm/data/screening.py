"""Telling proteins from other text that is spelled in letters which would pass for residues."""

import re
import string

from hf_lr_extras.esm.data import pairs

NUCLEOTIDES = b"ACGTUN"
THREE_LETTER_CODES = frozenset(
    b"ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL "
    b"SEC PYL MSE ASX GLX XAA UNK TER".split()
)
LONG = 20
"""A run of so many letters is hardly a word, a placeholder or a name."""
PEPTIDE = 7
"""With fewer capitals than this, a cell may well be a gene's name."""
COMMENT_MARKS = (";", "#", "!", "//", "```")

_PLACEHOLDER_WORDS = (
    *("na", "n/a", "#na", "#n/a", "n.a.", "<na>", "nd", "n/d", "n.d.", "nan", "nil", "none", "null", "\\n"),
    *("tba", "tbd", "todo", "true", "false", "no data", "see text", "empty", "missing", "unknown", "unavailable"),
    *("undefined", "pending", "failed", "deleted", "error", "invalid"),
    *("total", "sum", "mean", "aa", "sequence", "protein", "epitope"),  # From a row of totals, of units or of names.
)
_PLACEHOLDERS = re.compile("|".join([*map(re.escape, _PLACEHOLDER_WORDS), r"\?+"]), re.IGNORECASE)
_ALSO_PEPTIDES = {"AA", "MEAN", "NAN", "NIL"}
_ALSO_DIPEPTIDES = {"NA", "ND"}
_CAPITALS = bytes.maketrans(string.ascii_lowercase.encode(), string.ascii_uppercase.encode())
_NOT_LETTERS = bytes(byte for byte in range(256) if chr(byte) not in string.ascii_letters)
_RARE = b"JOU"  # A tenth of English letters, and next to none of a protein's.
_DIGIT_IN_A_WORD = re.compile(r"[A-Za-z]\d|\d[A-Za-z]")
_SEQUENCE_TEXT = re.compile(r"[A-Za-z#*.:\s-]+")
_END_GROUPS = re.compile(
    r"^(?:Ac|[Aa]cetyl|H2N|NH2|H(?=-.*-(?:OH|NH2|amide)$))-|(?:-(?:OH|[Aa]mide)|[- ]?(?:COOH|CONH2|NH2))$"
)


def letters_of(text: str) -> bytes:
    """The ASCII letters, as capitals."""
    return text.encode().translate(_CAPITALS, _NOT_LETTERS)


PLACEHOLDER_LETTERS = frozenset(map(letters_of, _PLACEHOLDER_WORDS))
"""A text with any other letters is no placeholder."""


def rare_letters(letters: bytes) -> int:
    return len(letters) - len(letters.translate(None, _RARE))


def is_placeholder(text: str, among_dipeptides: bool = False) -> bool:
    if len(text) >= LONG or text in _ALSO_PEPTIDES or (among_dipeptides and text in _ALSO_DIPEPTIDES):
        return False
    return _PLACEHOLDERS.fullmatch(text) is not None


def is_dipeptide(text: str) -> bool:
    return len(text) == 2 and text.isalpha() and text.isupper() and text not in _ALSO_DIPEPTIDES


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[+-]?[\d.,]+([eE][+-]?\d+)?\s*", text) is not None


def without_end_groups(text: str) -> str:
    """``MKT`` for ``Ac-MKT-NH2``, as chemists write peptides."""
    return _END_GROUPS.sub("", text)


def has_attached_label(text: str) -> bool:
    """Whether a hyphen sets off a short piece at either end of one line, as in ``FITC-Ahx-SIINFEKL``."""
    pieces = text.strip("-").split("-")
    if len(pieces) == 1 or "\n" in text or "--" in text:
        return False
    is_cut_into_blocks = in_blocks(pieces) and len(pieces[0]) in (1, 10)
    return min(len(pieces[0]), len(pieces[-1])) < LONG and not is_cut_into_blocks


def is_alignment(texts: list[str]) -> bool:
    """Whether the records have runs of gaps, or are equally wide with gaps in differing columns."""
    rows = ["".join(text.split()) for text in texts if letters_of(text)]
    if any("--" in row for row in rows):
        return True
    return len(set(map(len, rows))) == 1 and len({tuple(map(len, row.split("-"))) for row in rows}) > 1


def is_plain_protein(cell: str, shortest: int = PEPTIDE) -> bool:
    """Whether a table's cell is plainly a protein. Cleaning accepts more, once the column is known."""
    cell = without_end_groups(cell.strip())
    if not _SEQUENCE_TEXT.fullmatch(cell) or is_placeholder(cell):
        return False
    if " " in cell and not all(in_blocks(line.split()) for line in cell.splitlines() if line.strip()):
        return False
    letters = letters_of(cell)
    if len(letters) >= LONG:
        return rare_letters(letters) <= max(1, len(letters) / 20)
    if len(cell) >= 6 and pairs.are_pairs(cell.encode()):
        return shortest < LONG and bool(letters)
    return len(letters) >= shortest and cell.isupper() and b"O" not in letters


def may_be_protein(cell: str) -> bool:
    """Whether cleaning would try to read the cell as a protein, where it skips words and sentences."""
    letters = letters_of(cell)
    return bool(letters) and not is_prose(cell) and not is_word_or_id(cell, letters)


def is_plain_label(text: str) -> bool:
    """Whether the text is a comment, or words that no standard residues spell, like ``input`` or ``chain_a``."""
    is_words = re.fullmatch(r"[\w ]+", text) and re.search("[ou_]", text) and not re.search("[A-Z]{5}", text)
    return bool(is_words) or text.startswith(COMMENT_MARKS)


def is_three_letter_codes(text: str, letters: bytes) -> bool:
    if len(letters) < 6 or letters[:3] not in THREE_LETTER_CODES:
        return False
    codes = {letters[start : start + 3] for start in range(0, len(letters), 3)}
    marked_off = not (text.isalpha() and (text.isupper() or text.islower()))
    return codes <= THREE_LETTER_CODES and (marked_off or len(codes) >= 3)  # ALAALA is a peptide.


def is_word_or_id(text: str, letters: bytes) -> bool:
    """Whether a text without spaces is like ``Control``, ``P12345`` or ``A24G``."""
    if len(text) > 3 * LONG or len(text.split()) > 1:
        return False
    if _DIGIT_IN_A_WORD.search(text):
        return len(letters) < 7 or sum(map(str.isdigit, text)) >= len(text) / 3
    if len(letters) >= LONG or text.isupper():
        return False
    capitalised = text.isalpha() and text.istitle() and len(set(letters)) >= 5  # A soft-masked run has fewer.
    return capitalised or "o" in text


def in_blocks(words: list[str]) -> bool:
    """Whether these are a sequence cut into equal parts, as GenBank cuts it into tens."""
    *full, last = map(len, words)
    if not full:
        return True
    return len(set(full)) == 1 and last <= full[0] and (len(full) > 1 or full[0] in (1, 10))


def _words(line: str) -> list[str]:
    return [word for word in line.split() if not word.isdigit()]


def is_prose(line: str) -> bool:
    letters = letters_of(line)
    rare = rare_letters(letters)
    english = rare >= 2 and rare > len(letters) / 25
    if not english and line.isupper():
        return False
    words = _words(line)
    if len(words) < 2 or max(map(len, words)) == 1 or ">" in line:
        return False
    if english and (b"O" in letters or not in_blocks(words)):  # A selenoprotein may be rich in U.
        return True
    if in_blocks(words) or max(map(len, words)) > LONG or sum(map(str.islower, line)) <= len(letters) / 2:
        return False
    return len(words) > 2 or words[0].istitle()


def mixes_residues_and_words(line: str, is_whole_record: bool) -> bool:
    """Like ``MKTAYIAKQRQ mutant``, of which neither all nor nothing is the protein."""
    if line.isupper():
        return False
    words = _words(line)
    if len(words) < 2 or in_blocks(words):
        return False
    shortest = 2 if is_whole_record and not is_prose(line) else 10  # A sentence may have abbreviations.
    runs = [word for word in words if len(word) >= shortest and word.isupper() and not rare_letters(word.encode())]
    return bool(runs) and any(len(word) > 1 and (word.islower() or word.istitle()) for word in words)


def is_mostly_nucleotides(letters: bytes) -> bool:
    """For a whole file or column."""
    a, c, g, t, u, n = map(letters.count, NUCLEOTIDES)
    return len(letters) >= 16 and min(a, c, g, t + u) > 0 and a + c + g + t + u + n > 0.9 * len(letters)


def is_nucleotides(letters: bytes) -> bool:
    """For one record among proteins, which takes more evidence."""
    return len(letters) >= LONG and not letters.lstrip(NUCLEOTIDES) and is_mostly_nucleotides(letters)
