"""A user's file of mutants: its rows, and which columns hold the mutants and the measurements."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hf_lr_extras.esm.data import screening
from hf_lr_extras.esm.data.fasta import fasta_entries
from hf_lr_extras.esm.data.origin import Origin
from hf_lr_extras.esm.data.skipped import Skipped
from hf_lr_extras.esm.data.sources import is_fasta
from hf_lr_extras.esm.data.table import Grid, Row, Table, extent, header_with, listed, plain_name
from hf_lr_extras.esm.data.table_formats import read_table
from hf_lr_extras.esm.measurements import read_measurements
from hf_lr_extras.esm.mutations import is_substitution
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_MUTANT_COLUMNS = (
    *("mutant", "mutants", "mutation", "mutations", "variant", "hgvs_pro"),
    *("mutated_sequence", "mutant_sequence", "variant_sequence", "sequence"),
)
_SCORE_COLUMNS = ("DMS_score", "DMSscore", "score", "scores.score")
"""ProteinGym's name, and MaveDB's names in a single download and in its whole archive."""


@dataclass(frozen=True)
class AssayTable:
    source: str
    header: list[str]
    rows: Grid
    row_names: list[str]
    """Such as ``row 3``, for messages."""
    mutant_column: int = 0
    score_column: int | None = None
    measurements: np.ndarray | None = None
    """The numbers of the score column, with NaN for a cell that has none."""

    @classmethod
    def listing(cls, source: str, mutants: list[str]) -> "AssayTable":
        """Of mutants that come from no file."""
        return cls(source, ["mutant"], [[text] for text in mutants], [f"index {at}" for at in range(len(mutants))])

    @classmethod
    def read(cls, path: Path, mutation_column: str | None, score_column: str | None) -> "AssayTable":
        """From a table, a list of mutants without a header, or FASTA. The log says which columns are used."""
        table = _fasta_table(path) if is_fasta(path) else _open_table(path, mutation_column)
        mutants = table.column(mutation_column) if mutation_column else _usual_column(table, _MUTANT_COLUMNS)
        if mutants is None:
            raise InputError(
                f"{table.source}: none of its columns ({listed(table.header)}) is called mutant, hgvs_pro or "
                "mutated_sequence. Name the column of mutations with --mutation_column"
            )
        scores = table.column(score_column) if score_column else _usual_column(table, _SCORE_COLUMNS)
        rows = list(table.rows(None))
        if table.has_row_names:
            _refuse_split_mutants(table.source, rows, mutants)
        if table.skipped:
            logger.info("%s: skipped %s.", table.source, table.skipped)
        row_names = [f"{'row' if table.header_is_a_row else 'record'} {row.number}" for row in rows]
        read = cls(table.source, table.header, [row.cells for row in rows], row_names, mutants, scores)
        logger.info("%s: the mutants are in column %r, and %s.", read.source, read.header[mutants], read._score_note())
        return read if scores is None else replace(read, measurements=read._numbers_in(scores))

    @property
    def places(self) -> list[str]:
        return [f"{self.source}, {name}" for name in self.row_names]

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def _score_note(self) -> str:
        if self.score_column is not None:
            return f"the measurements in column {self.header[self.score_column]!r}"
        numeric = [name for column, name in enumerate(self.header) if any(map(screening.is_number, self.cells(column)))]
        hint = f". For a Spearman correlation, give --score_column: there are numbers in {listed(numeric)}"
        return f"no column is called DMS_score or score{hint if numeric else ''}"

    def _numbers_in(self, column: int) -> np.ndarray:
        cells, missing = self.cells(column), Skipped()
        values = read_measurements(cells, self.places)
        for index in np.flatnonzero(np.isnan(values)):
            if text := cells[index].strip():
                missing.add("not a number", f"{text[:20]!r} in {self.row_names[index]}")
            else:
                missing.add("blank", self.row_names[index])
        if missing:
            logger.info("%s: measurements left out of the correlation: %s.", self.source, missing)
        return values


def _usual_column(table: Table, names: tuple[str, ...]) -> int | None:
    """The column with the earliest of ``names``. Two columns of that name are an error."""
    index = table.first_column_of(names)
    return None if index is None else table.column(plain_name(table.header[index]))


def _open_table(path: Path, mutation_column: str | None) -> Table:
    def find_header(rows: Grid) -> int | None:
        if mutation_column:
            return header_with(mutation_column)(rows)
        # A row with a whole protein is data, or a note above the table, even if one of its cells says "sequence".
        texts = [[] if any(screening.is_plain_protein(cell, screening.LONG) for cell in row) else row for row in rows]
        return header_with(*_MUTANT_COLUMNS)(texts) or (0 if _is_bare_list(rows) else None)

    # Bytes that are not UTF-8 are kept as they are, and written back as they were.
    table = read_table(path, find_header, errors="surrogateescape", cells_are_lists=True)
    if not table.header:
        raise InputError(f"{table.source} has no mutations: it is empty")
    if table.header == [""]:
        logger.info("%s has no header: each line is taken for a mutant.", table.source)
        table.header = ["mutant"]
    return table


def _is_bare_list(rows: Grid) -> bool:
    """Whether there is one column, which begins with a mutant."""
    rows = list(filter(extent, rows))
    if not rows or any(len(row) > 1 for row in rows):
        return False
    [first] = rows[0]
    parts = re.split("[:;,+/]", first.strip().removeprefix("p."))
    return all(map(is_substitution, parts)) or screening.is_plain_protein(first, screening.LONG)


def _fasta_table(path: Path) -> Table:
    origin = Origin(str(path))
    entries = enumerate(fasta_entries(path, origin), 1)
    rows = [Row(number, [name, "".join(text.split())]) for number, (name, text, _) in entries]
    return Table(str(path), ["id", "mutated_sequence"], [], lambda columns: iter(rows), origin.skipped)


def _refuse_split_mutants(source: str, rows: list[Row], index: int) -> None:
    """Unquoted commas between substitutions give every row an extra cell, which looks like R's row names."""
    for row in rows:
        if is_substitution(before := row.cells[index - 1]) and before not in row.cells[index]:
            raise InputError(
                f"{source}, row {row.number}: {before} stands in a cell of its own. "
                "Join a mutant's substitutions with ':'"
            )
