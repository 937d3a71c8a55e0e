"""Mutations as people write them, checked against their wild type."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hf_lr_extras.esm.model.alphabets import STANDARD
from hf_lr_extras.settings import InputError

_NAMES = "LEU ALA GLY VAL SER GLU ARG THR ILE ASP PRO LYS GLN ASN PHE TYR MET HIS TRP CYS"
_LETTERS = dict(zip(_NAMES.split(), STANDARD, strict=True)) | {letter: letter for letter in STANDARD}
_UNSCORED = ("*", "-", "_", "X", "DEL", "TER", "STOP")
_UNCHANGED = ("WT", "_WT", "WILDTYPE", "WILD-TYPE", "WILD_TYPE", "WILD TYPE", "=")
_SUBSTITUTION = re.compile(r"([A-Z]{3}|[A-Z])(-?\d{1,9})([A-Z]{3,4}|[A-Z*_=-])")


class Substitution(NamedTuple):
    old: str
    number: int
    new: str


Mutant = list[Substitution] | None
"""``None`` is one that has no score: it is blank, or holds a stop or a deletion."""


def is_substitution(text: str) -> bool:
    return bool(_SUBSTITUTION.fullmatch(text.strip().upper()))


def parse_mutant(text: str, place: str) -> Mutant:
    """Read ``A24G``, ``A24G:L30P`` or ``p.Ala24Gly``."""
    plain = re.sub(r"^P\.|[][()]", "", text.strip().upper())
    if plain in _UNCHANGED:
        return []
    mutant, scored = [], bool(plain)
    for part in filter(None, re.split(r"[:;,+/\s]+", plain)):
        match = _SUBSTITUTION.fullmatch(part)
        if not match or match[1] not in _LETTERS or match[3] not in (*_LETTERS, *_UNSCORED, "="):
            raise InputError(f"{place}: {text[:60]!r} is not a mutation of standard residues, like A24G or A24G:L30P")
        old, scored = _LETTERS[match[1]], scored and match[3] not in _UNSCORED
        mutant.append(Substitution(old, int(match[2]), _LETTERS.get(match[3], old)))
    if len({each.number for each in mutant}) < len(mutant):
        raise InputError(f"{place}: {text[:60]!r} changes one position twice")
    return mutant if scored and mutant else None


def check_against(residues: str, mutants: Sequence[Mutant], places: Sequence[str], offset: int) -> None:
    """Refuse the first mutation whose wild-type letter is not the protein's, and say which offset would fit all."""

    def letter_at(number: int, offset: int) -> str | None:
        return residues[number - offset - 1] if 0 < number - offset <= len(residues) else None

    for mutant, place in zip(mutants, places, strict=True):
        for old, number, new in mutant or ():
            if (found := letter_at(number, offset)) == old:
                continue
            claims = {(each.number, each.old) for mutant in mutants for each in mutant or ()}
            candidates = [number - index - 1 for index, letter in enumerate(residues) if letter == old]
            fitting = [each for each in candidates if all(letter_at(at, each) == letter for at, letter in claims)]
            cause = f"has {found} there" if found else f"runs from {offset + 1} to {offset + len(residues)}"
            hint = f" Every mutation fits with --offset {' or '.join(map(str, sorted(fitting, key=abs)[:3]))}."
            raise InputError(f"{place}: {old}{number}{new}, but the wild type {cause}.{hint if fitting else ''}")
