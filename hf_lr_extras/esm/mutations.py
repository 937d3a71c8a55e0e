"""Mutants as people write them: substitutions, HGVS or whole sequences, checked against their wild type."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from hf_lr_extras.esm.data import pairs, screening
from hf_lr_extras.esm.model.alphabets import STANDARD
from hf_lr_extras.settings import InputError

_NAMES = "LEU ALA GLY VAL SER GLU ARG THR ILE ASP PRO LYS GLN ASN PHE TYR MET HIS TRP CYS"
_LETTERS = dict(zip(_NAMES.split(), STANDARD, strict=True)) | {letter: letter for letter in STANDARD}
_STOPS = ("*", "TER", "STOP")
_OTHER_RESIDUES = ("XAA", "SEC", "PYL", "ASX", "GLX", *"XUOBZJ")
_UNCHANGED = ("WT", "_WT", "_SY", "WILDTYPE", "WILD-TYPE", "WILD_TYPE", "WILD TYPE", "=")

_RESIDUE = "|".join(map(re.escape, sorted((*_LETTERS, *_STOPS, *_OTHER_RESIDUES), key=len, reverse=True)))
_CHANGE = re.compile(
    rf"(?P<old>{_RESIDUE})(?P<number>-?\d{{1,9}})(?:_(?P<last_old>{_RESIDUE})(?P<last_number>\d{{1,9}}))?(?P<new>\D.*)"
)


class Substitution(NamedTuple):
    old: str
    number: int
    new: str


class Unscored(StrEnum):
    """Why a mutant gets no score."""

    BLANK = "no mutation given"
    INSERTION = "insertion"
    DELETION = "deletion"
    OTHER_LENGTH = "insertion or deletion"
    FRAMESHIFT = "frameshift"
    STOP = "stop codon"
    UNKNOWN = "unknown or non-standard residue"
    REPEATED = "changes one position twice"
    UNREADABLE = "not understood"


Mutant = list[Substitution] | Unscored
_UNSCORED_ENDINGS = {
    re.compile(r"[A-Z]*FS.*"): Unscored.FRAMESHIFT,
    re.compile(r"DELINS.+"): Unscored.OTHER_LENGTH,
    re.compile(r"DEL[A-Z]*|[-_]"): Unscored.DELETION,
    re.compile(r"INS.*|DUP[A-Z]*|[A-Z]*EXT.*"): Unscored.INSERTION,
    re.compile(r"\?"): Unscored.UNKNOWN,
}


def is_substitution(text: str) -> bool:
    change = _CHANGE.fullmatch(text.strip().upper())
    return change is not None and change["new"] in _LETTERS


def _reference(text: str) -> str:
    """The name of the protein with which HGVS may begin, as ``NP_000001.1:`` in ``NP_000001.1:p.Ala4Pro``."""
    name, colon, rest = text.partition(":")
    is_name = rest.startswith("p.") and not name.startswith("p.") and not is_substitution(name)
    return name + colon if is_name else ""


def parse_mutant(text: str, wild_type: str, offset: int) -> Mutant:
    """Read ``A24G``, ``A24G:L30P``, ``p.Ala24Gly`` or a whole sequence. Positions count from ``1 + offset``."""
    text = text.strip().removeprefix("'")  # The quote keeps a spreadsheet from running "=" as a formula.
    if not text or screening.is_placeholder(text):
        return Unscored.BLANK
    text = text.removeprefix(_reference(text))
    plain = re.sub(r"\bP\.|[()]", "", text.upper())
    plain = plain.removeprefix("[").removesuffix("]")
    if plain in _UNCHANGED:
        return []
    if plain == "?":
        return Unscored.UNKNOWN
    if re.fullmatch(r"[A-Z#*\s-]+", plain) and (2 * len(plain) >= len(wild_type) or plain.endswith("*")):
        return _differences("".join(text.split()), wild_type, offset)

    parts = list(filter(None, re.split(r"[:;,+/\s]+", plain)))
    changes = [_parse_change(part, wild_type, offset) for part in parts if part != "="]
    if not parts or Unscored.UNREADABLE in changes:
        return Unscored.UNREADABLE
    substitutions: list[Substitution] = []
    for change in changes:
        if isinstance(change, Unscored):
            return change
        substitutions += change
    substitutions = list(dict.fromkeys(substitutions))  # Enrich2 repeats a substitution for each base that changed.
    return substitutions if len({each.number for each in substitutions}) == len(substitutions) else Unscored.REPEATED


def _parse_change(text: str, wild_type: str, offset: int) -> Mutant:
    """One change in capitals, of a position such as ``ALA4`` or of a range such as ``ALA4_TYR5``."""
    change = _CHANGE.fullmatch(text)
    if change is None:
        return Unscored.UNREADABLE
    first, last = int(change["number"]), int(change["last_number"] or change["number"])
    if not 0 <= last - first < len(wild_type):
        return Unscored.UNREADABLE
    between = [_letter_at(wild_type, number, offset) or "X" for number in range(first + 1, last)]
    old = [change["old"], *between, change["last_old"]] if last > first else [change["old"]]
    if change["new"] == "=":
        new = old
    elif re.fullmatch(f"DELINS(?:{_RESIDUE})++", change["new"]):
        inserted = change["new"].removeprefix("DELINS")
        new = list(inserted) if len(change["old"]) == 1 else re.findall(_RESIDUE, inserted)
    elif re.fullmatch(_RESIDUE, change["new"]) and last == first:
        new = [change["new"]]
    else:
        endings = (reason for ending, reason in _UNSCORED_ENDINGS.items() if ending.fullmatch(change["new"]))
        return next(endings, Unscored.UNREADABLE)
    return _substitutions(old, range(first, last + 1), new)


def _differences(sequence: str, wild_type: str, offset: int) -> Mutant:
    """The substitutions that turn the wild type into ``sequence``."""
    residues = sequence[::2] if pairs.are_pairs(sequence.encode()) else sequence.upper()
    residues = residues.replace("-", "")
    if "*" in residues[: len(wild_type)]:
        return Unscored.STOP
    residues = residues.removesuffix("*")
    if len(residues) != len(wild_type):
        return Unscored.OTHER_LENGTH
    places = [index for index, (old, new) in enumerate(zip(wild_type, residues, strict=True)) if old != new]
    numbers = [index + offset + 1 for index in places]
    return _substitutions([wild_type[index] for index in places], numbers, [residues[index] for index in places])


def _substitutions(old: list[str], numbers: Sequence[int], new: list[str]) -> Mutant:
    if any(residue in _STOPS for residue in old + new):
        return Unscored.STOP
    if len(new) != len(old):
        return Unscored.OTHER_LENGTH
    if any(residue not in _LETTERS for residue in old + new):
        return Unscored.UNKNOWN
    return [Substitution(_LETTERS[a], number, _LETTERS[b]) for a, number, b in zip(old, numbers, new, strict=True)]


def _letter_at(wild_type: str, number: int, offset: int) -> str | None:
    return wild_type[number - offset - 1] if 0 < number - offset <= len(wild_type) else None


def parse_mutants(texts: Sequence[str], places: Sequence[str], wild_type: str, offset: int) -> list[Mutant]:
    """Refuse mutants that are not of this wild type. ``places`` name the mutants in errors."""
    references = {_reference(text.strip())[:-1]: place for text, place in zip(texts, places, strict=True)}
    references.pop("", None)
    if len(references) > 1:
        (one, _), (other, place), *_ = references.items()
        raise InputError(f"{place}: the mutations are of both {one!r} and {other!r}. Score one protein at a time")
    mutants = [parse_mutant(text, wild_type, offset) for text in texts]
    claims = [
        (each, place)
        for mutant, place in zip(mutants, places, strict=True)
        if not isinstance(mutant, Unscored)
        for each in mutant
    ]
    for (old, number, new), place in claims:
        if (found_letter := _letter_at(wild_type, number, offset)) != old:
            cause = (
                f"has {found_letter} there" if found_letter else f"runs from {offset + 1} to {offset + len(wild_type)}"
            )
            hint = _offset_hint(wild_type, {(each.number, each.old) for each, _ in claims})
            raise InputError(f"{place}: {old}{number}{new}, but the wild type {cause}.{hint}")
    return mutants


def _offset_hint(wild_type: str, letters: set[tuple[int, str]]) -> str:
    """Name the offsets at which the wild type has each of these letters at its number."""
    number, _ = min(letters)
    offsets = range(number - len(wild_type), number)
    fitting = [offset for offset in offsets if all(_letter_at(wild_type, at, offset) == old for at, old in letters)]
    return (
        f" Every mutation fits with --offset {' or '.join(map(str, sorted(fitting, key=abs)[:3]))}." if fitting else ""
    )
