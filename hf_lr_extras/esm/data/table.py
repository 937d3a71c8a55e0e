"""A table of text cells, and how one is found in a grid of them. Nothing here knows of proteins."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from hf_lr_extras.esm.data.delimited import NumberedCells
from hf_lr_extras.esm.data.skipped import Skipped
from hf_lr_extras.settings import InputError, unknown

Grid = list[list[str]]
FindHeader = Callable[[Grid], int | None]
"""Given a file's first rows: how many come before the data, of which the last is the header.

0 is a table without a header, and ``None`` is not the table that is wanted.
"""


class Row(NamedTuple):
    number: int
    """From 1: the line of a text file, the row of a sheet, the record of Parquet."""
    cells: list[str]
    """One for each name in the header."""
    uneven: bool = False
    """Whether it was written with more or fewer cells than most rows."""
    blank: bool = False
    """Whether it is a row of a sheet or of separated text with no cell filled."""


@dataclass
class Table:
    source: str
    header: list[str]
    sample: Grid
    """The first rows, to judge the columns by."""
    rows: Callable[[Sequence[int] | None], Iterator[Row]]
    """Stream the rows, once. Given the indices of some columns, and not ``None``, it may leave the others empty."""
    skipped: Skipped = field(default_factory=Skipped)
    """What was not a row, by kind. It is complete once the rows are read."""
    has_row_names: bool = False
    """The header was one name short, as R writes it, so an empty name was put in front."""
    header_is_a_row: bool = False
    """The header was picked from the file's rows. Parquet and JSON record their names apart from the data."""

    def first_column_of(self, names: Iterable[str]) -> int | None:
        """The index of the column with the earliest of ``names`` that the table has, in any case."""
        present = list(map(plain_name, self.header))
        return next((present.index(name) for name in map(plain_name, names) if name in present), None)

    def column(self, name: str) -> int:
        """The index of the one column of that name, in any case."""
        found = [index for index, label in enumerate(self.header) if label == name]
        found = found or [index for index, label in enumerate(self.header) if plain_name(label) == plain_name(name)]
        if not found:
            raise InputError(f"{self.source}: {unknown('column', name, (label[:40] for label in self.header))}")
        if len(found) > 1:
            raise InputError(f"{self.source}: {len(found)} columns are called {name!r}. Rename all but one.")
        return found[0]


def plain_name(label: str) -> str:
    """One spelling for ``DMS_score``, ``dms score`` and R's ``DMS.score``."""
    return re.sub(r"[ .-]", "_", label.lstrip("#").strip().lower())


def listed(names: list[str]) -> str:
    """The first of some columns' names, for a message."""
    return ", ".join(repr(name[:30]) for name in names[:12])


def extent(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return len(cells) - len(list(takewhile(lambda cell: not cell.strip(), reversed(cells))))


def header_with(*names: str) -> FindHeader:
    """Find the header by any of these column names."""
    wanted = set(map(plain_name, names))

    def find(rows: Grid) -> int | None:
        # A title or a comment may have the name too.
        found = [index for index, cells in enumerate(rows) if wanted.intersection(map(plain_name, cells))]
        if not found:
            return None
        return 1 + max(found, key=lambda index: (not rows[index][0].startswith("# "), extent(rows[index])))

    return find


def table_in_grid(
    source: str, first_rows: Grid, height: int | None, rest: Callable[[int, int], Iterable[NumberedCells]]
) -> Table:
    """The table under the first ``height`` rows. ``rest(height, width)`` streams what follows those.

    Where no header was found, the first row is taken for it, so that an error can list its names.
    """
    if height is None:
        height = next((index + 1 for index, cells in enumerate(first_rows) if extent(cells)), 0)
    below = [cells for cells in first_rows[height:] if extent(cells)]
    usual = Counter(map(len, below)).most_common(1)[0][0] if below else 0
    header = first_rows[height - 1] if height else [""] * usual
    below = [cells for cells in below if not _is_comment(cells, len(header))]

    # With commas that merely trail, the last cells are all empty.
    one_name_short = all(len(cells) == len(header) + 1 for cells in below) and any(cells[-1] for cells in below)
    has_row_names = one_name_short and len({cells[0] for cells in below}) == len(below)
    names = ["", *header] if has_row_names else header
    sample = [fitted(cells, len(names)) for cells in below]
    skipped = Skipped()
    for cells in filter(extent, first_rows[: max(height - 1, 0)]):
        skipped.add("rows above the header", repr(" ".join(cells).strip()[:30]))
    rows = partial(_data_rows, source, rest(height, len(names)), header, len(names), usual, skipped)
    return Table(source, names, sample, lambda columns: rows(), skipped, has_row_names, header_is_a_row=True)


def fitted(cells: list[str], width: int) -> list[str]:
    """The row, cut or padded to ``width`` cells."""
    return cells[:width] + [""] * (width - len(cells))


def _is_comment(cells: list[str], width: int) -> bool:
    """A leading ``#`` is not enough for a comment: ``#12`` is an id, and ``#N/A`` a cell."""
    if cells[0].startswith("# "):
        return len(cells) != width or extent(cells) == 1
    return cells[0].startswith("#") and len(cells) == 1 and width > 1


def _data_rows(
    source: str, grid: Iterable[NumberedCells], header: list[str], width: int, usual: int, skipped: Skipped
) -> Iterator[Row]:
    names = [name for name in header if name]
    name_set = set(names)
    empty_rows: list[int] = []  # Empty rows at the end of the file are dropped.
    for number, cells in grid:
        if not any(map(str.strip, cells)):
            empty_rows.append(number)
        elif cells[0].startswith("#") and _is_comment(cells, width):
            skipped.add("comment lines", f"row {number}")
        elif (cells[0] in name_set or not cells[0]) and name_set == set(filter(None, cells)):  # Files joined with cat.
            if list(filter(None, cells)) != names:
                raise InputError(f"{source}, row {number}: a second header has the columns in another order")
            skipped.add("repeated headers", f"row {number}")
        elif len(cells) > width and extent(cells) > width:
            raise InputError(
                f"{source}, row {number}: it has {extent(cells)} cells, but the table has {width} columns. "
                "Name every column, and put quotes around a cell that holds the separator"
            )
        else:
            if empty_rows:
                yield from (Row(empty, [""] * width, blank=True) for empty in empty_rows)
                empty_rows.clear()
            yield Row(number, cells if len(cells) == width else fitted(cells, width), len(cells) != usual)
