"""Masked marginals (Meier et al., bioRxiv 2021.07.09.450648) for a protein's mutants, and how they rank an assay."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hf_lr_extras.esm.assay_table import AssayTable
from hf_lr_extras.esm.data.skipped import Skipped
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.inference import tokens_of
from hf_lr_extras.esm.measurements import spearman
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import STANDARD, Alphabet
from hf_lr_extras.esm.model.packed import Packed
from hf_lr_extras.esm.mutations import Mutant, Unscored, parse_mutants
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError


@dataclass(frozen=True)
class Assay:
    wild_type: bytes
    alphabet: Alphabet
    window: int
    offset: int
    table: AssayTable
    mutants: list[Mutant]
    """One for each row of the table."""

    @classmethod
    def of(cls, wild_type: bytes, table: AssayTable, alphabet: Alphabet, config: Any, offset: int) -> "Assay":
        """Parse the table's mutants, and log the rows that get no score."""
        texts = table.cells(table.mutant_column)
        mutants = parse_mutants(texts, table.places, alphabet.residues_of(wild_type), offset)
        unscored = Skipped()
        for mutant, name in zip(mutants, table.row_names, strict=True):
            if isinstance(mutant, Unscored):
                unscored.add(mutant, name)
        if unscored:
            count = unscored.counts.total()
            logger.info("%s: no score for %s of %s: %s.", table.source, f"{count:,}", f"{len(mutants):,}", unscored)
        return cls(wild_type, alphabet, loading.window(config), offset, table, mutants)

    @classmethod
    def read(
        cls,
        wild_type: Any,
        mutations: Any,
        alphabet: Alphabet,
        config: Any,
        offset: int,
        column: str | None = None,
        score_column: str | None = None,
    ) -> "Assay":
        """From a file with one protein, and a file of its mutants. Without the second, every substitution is one."""
        source = Source((Path(wild_type).expanduser(),), alphabet=alphabet.name)
        (_, residues), *others = islice(source.records(one_each=True), 2)
        if others:
            raise InputError(f"wild_type: {wild_type} should hold one protein, but it has several")
        if mutations is None:
            table = AssayTable.listing("mutations", _every_substitution(alphabet.residues_of(residues), offset))
        else:
            table = AssayTable.read(Path(mutations).expanduser(), column, score_column)
        assay = cls.of(residues, table, alphabet, config, offset)
        if not assay.indices:  # Also where the column has the wild type in every row.
            raise InputError(
                f"{table.source} has no mutations that can be scored, like A24G, in column "
                f"{table.header[table.mutant_column]!r}. If another column has them, name it with --mutation_column"
            )
        return assay

    @cached_property
    def scorable(self) -> np.ndarray:
        return np.array([not isinstance(mutant, Unscored) for mutant in self.mutants], bool)

    @cached_property
    def indices(self) -> list[int]:
        """The places in the wild type, from 0, that a scorable mutant names."""
        numbers = {each.number for mutant in self.mutants if not isinstance(mutant, Unscored) for each in mutant}
        return sorted(number - self.offset - 1 for number in numbers)

    @property
    def residues(self) -> str:
        return self.alphabet.residues_of(self.wild_type)

    def measured(self) -> "Assay":
        """This assay, if it has measurements to correlate scores with."""
        values = self.table.measurements
        if values is None or len(set(values[self.scorable & ~np.isnan(values)])) < 2:
            raise InputError(
                "mutations: to follow an assay, its table needs a column DMS_score or score, or the one that "
                "--score_column names, with numbers that differ"
            )
        return self

    @property
    def tokens(self) -> int:
        return len(self.indices) * min(len(self.residues) + 2, self.window)

    def scores(
        self,
        logits_at: Callable[[Packed], Tensor],
        device: Any,
        tokens_per_batch: int,
        progress: bool = False,
        map_batches: Callable[..., Iterable[Any]] = map,
    ) -> np.ndarray:
        """A score for each mutant, or NaN. Each position takes one pass, in a window centred on the position."""
        ids = tokens_of(self.wild_type, self.alphabet)
        length = min(len(ids), self.window)
        per_batch = max(tokens_per_batch // length, 1)

        def score_positions(indices: np.ndarray) -> list[list[float]]:
            firsts = (indices + 1 - length // 2).clip(0, len(ids) - length)
            windows = ids[firsts[:, None] + np.arange(length)].ravel()
            rows = np.arange(len(indices)) * length + indices + 1 - firsts
            windows[rows] = self.alphabet.hidden[windows[rows]]
            logits = logits_at(Packed.of(windows, np.full(len(indices), length), rows).to(device)).float().cpu()
            # Under SaProt's alphabet, a residue's probability is the sum over its structure letters.
            return logits[:, torch.from_numpy(self.alphabet.by_residue)].logsumexp(-1).tolist()

        batches = [
            np.array(self.indices[start : start + per_batch]) for start in range(0, len(self.indices), per_batch)
        ]
        scored = map_batches(score_positions, batches)
        by_position = chain.from_iterable(
            tqdm(scored, "Scoring", len(batches), leave=False, disable=not progress, delay=2)
        )
        by_index = {
            index: dict(zip(STANDARD, row, strict=True)) for index, row in zip(self.indices, by_position, strict=True)
        }

        def change(old: str, number: int, new: str) -> float:
            log_probabilities = by_index[number - self.offset - 1]
            return log_probabilities[new] - log_probabilities[old]

        totals = (math.nan if isinstance(mutant, Unscored) else sum(starmap(change, mutant)) for mutant in self.mutants)
        return np.fromiter(totals, float)

    def spearman(self, scores: np.ndarray) -> float:
        assert self.table.measurements is not None
        return spearman(scores, self.table.measurements)


def _every_substitution(residues: str, offset: int) -> list[str]:
    numbered = ((number, old) for number, old in enumerate(residues, offset + 1) if old in STANDARD)
    return [f"{old}{number}{new}" for number, old in numbered for new in sorted(STANDARD) if new != old]
