"""Masked marginals (Meier et al., bioRxiv 2021.07.09.450648) for a protein's mutants, and how they rank an assay."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.table import header_with, plain_name
from hf_lr_extras.esm.data.table_formats import read_table
from hf_lr_extras.esm.inference import tokens_of
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import STANDARD, Alphabet
from hf_lr_extras.esm.model.packed import Packed
from hf_lr_extras.esm.mutations import check_against, is_substitution, parse_mutant
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

MUTANT_COLUMNS = ("mutant", "mutants", "mutation", "mutations", "variant", "hgvs_pro")
MEASURED = "DMS_score"


@dataclass
class Assay:
    wild_type: bytes
    alphabet: Alphabet
    window: int
    offset: int = 0
    header: list[str] = field(default_factory=lambda: ["mutant"])
    rows: list[list[str]] = field(default_factory=list)
    """A row of the user's table for each mutant."""
    measurements: np.ndarray | None = None

    @property
    def residues(self) -> str:
        return self.wild_type[:: self.alphabet.letters_per_residue].decode()

    def set_mutants(self, texts: Sequence[str], places: Sequence[str]) -> None:
        self.mutants = list(map(parse_mutant, texts, places))
        check_against(self.residues, self.mutants, places, self.offset)
        self.indices = sorted({each.number - self.offset - 1 for mutant in self.mutants for each in mutant or ()})
        if unscored := self.mutants.count(None):
            logger.info("%d mutants get no score: they are blank, or hold a stop or a deletion.", unscored)

    def every_substitution(self) -> list[str]:
        numbered = ((number, old) for number, old in enumerate(self.residues, self.offset + 1) if old in STANDARD)
        return [f"{old}{number}{new}" for number, old in numbered for new in sorted(STANDARD) if new != old]

    @classmethod
    def read(
        cls, wild_type: Any, mutations: Any, alphabet: Alphabet, config: Any, offset: int, column: str | None = None
    ) -> "Assay":
        """From a file with one protein, and a table of its mutants. Without one, they are every substitution."""
        source = Source((Path(wild_type).expanduser(),), alphabet=alphabet.name)
        (_, residues), *others = islice(source.records(one_each=True), 2)
        if others:
            raise InputError(f"wild_type: {wild_type} should hold one protein, but it has several")
        assay = cls(residues, alphabet, loading.window(config), offset)
        if mutations is None:
            texts = assay.every_substitution()
            assay.rows = [[text] for text in texts]
            assay.set_mutants(texts, texts)
            return assay

        names = [column] if column else MUTANT_COLUMNS
        table = read_table(Path(mutations).expanduser(), header_with(*names), cells_are_lists=True)
        if not table.header:
            raise InputError(f"{table.source} has no mutations: it is empty")
        present = list(map(plain_name, table.header))
        index = table.column(next((name for name in names if plain_name(name) in present), names[0]))
        rows = list(table.rows(None))
        places = [f"{table.source}, row {row.number}" for row in rows]
        for row, place in zip(rows, places, strict=True) if table.has_row_names else ():
            if is_substitution(before := row.cells[index - 1]) and before not in row.cells[index]:
                raise InputError(
                    f"{place}: {before} stands in a cell of its own. Join a mutant's substitutions with ':'"
                )
        assay.header, assay.rows = table.header, [row.cells for row in rows]
        assay.set_mutants([row.cells[index] for row in rows], places)
        if not any(mutant is not None for mutant in assay.mutants):
            raise InputError(f"{table.source} has no mutations under its header")
        if measured := [index for index, name in enumerate(present) if re.fullmatch("dms[ _.-]?score", name)]:
            cells = [row.cells[measured[0]] for row in rows]
            assay.measurements = np.array(list(map(_measurement, cells, places)))
        return assay

    def measured(self) -> "Assay":
        if self.measurements is None or len(set(self.measurements[~np.isnan(self.measurements)])) < 2:
            raise InputError(
                f"mutations: to follow an assay, its table needs a column {MEASURED} with numbers that differ"
            )
        return self

    @property
    def tokens(self) -> int:
        return len(self.indices) * min(len(self.residues) + 2, self.window)

    def scores(
        self, logits_at: Callable[[Packed], Tensor], device: Any, tokens_per_batch: int, progress: bool = False
    ) -> np.ndarray:
        """A score for each mutant, or NaN. Each position takes one pass, in a window with it at the centre."""
        ids = tokens_of(self.wild_type, self.alphabet)
        length = min(len(ids), self.window)
        each = max(tokens_per_batch // length, 1)
        by_index: dict[int, dict[str, float]] = {}
        for start in tqdm(range(0, len(self.indices), each), "Scoring", disable=not progress, delay=2, leave=False):
            indices = np.array(self.indices[start : start + each])
            firsts = (indices + 1 - length // 2).clip(0, len(ids) - length)
            windows = ids[firsts[:, None] + np.arange(length)].ravel()
            rows = np.arange(len(indices)) * length + indices + 1 - firsts
            windows[rows] = self.alphabet.hidden[windows[rows]]
            logits = logits_at(Packed.of(windows, np.full(len(indices), length), rows).to(device)).float().cpu()
            # Under SaProt's alphabet, a residue's probability is the sum over its structure letters.
            by_residue = logits[:, torch.from_numpy(self.alphabet.by_residue)].logsumexp(-1).tolist()
            by_index |= {
                index: dict(zip(STANDARD, row, strict=True)) for index, row in zip(indices, by_residue, strict=True)
            }

        def change(old: str, number: int, new: str) -> float:
            log_probabilities = by_index[number - self.offset - 1]
            return log_probabilities[new] - log_probabilities[old]

        return np.array(
            [math.nan if mutant is None else sum(change(*each) for each in mutant) for mutant in self.mutants], float
        )

    def spearman(self, scores: np.ndarray) -> float:
        """Over the mutants that have both a score and a measurement."""
        assert self.measurements is not None
        both = ~np.isnan(scores) & ~np.isnan(self.measurements)
        ranks = [_ranks(values[both]) for values in (scores, self.measurements)]
        return float(np.corrcoef(ranks)[0, 1]) if all(len(set(each)) > 1 for each in ranks) else math.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def _measurement(cell: str, place: str) -> float:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if text.upper() in ("", "-", "NA", "N/A", "#N/A", "ND", "NULL", "NONE"):
        return math.nan
    if re.fullmatch(r"[+-]?\d+,(\d{1,2}|\d{4,})([eE][+-]?\d+)?|[+-]?0,\d+", text):  # 1,234 could be either.
        text = text.replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{place}: the {MEASURED} {cell[:40]!r} is not a number, like -0.42") from None
