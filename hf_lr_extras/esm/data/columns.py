"""Where a table's proteins are: under which row, and in which column."""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile, zip_longest

from hf_lr_extras.esm.data import screening
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.data.screening import LONG
from hf_lr_extras.esm.data.table import Grid, Table, extent, header_with, plain_name
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_CLEAR_NAMES = ("sequence", "sequences", "seq")
_SEQUENCE_NAMES = (*_CLEAR_NAMES, "text")
_ID_NAMES = ("id", "accession", "entry", "name")
_SUGGESTIVE_NAME = re.compile(r"seq|prot|pept|epitope|cdr|(?<![a-z])aa(?![a-z])", re.IGNORECASE)
_PEPTIDE = 7
"""With fewer capitals than this, a cell may well be a gene's name."""
_SEQUENCE_TEXT = re.compile(r"[A-Za-z#*.:\s-]+")
_RUN_OF_RESIDUES = re.compile(r"[A-Z]{12}|[A-Za-z]{20}")
_SECONDARY_STRUCTURE = b"HGIEBTSCLP"
_TITLE_ROWS = 5
_LINE_WIDTHS = (50, 60, 70, 75, 80, 100, 120)


class NoProteinColumn(InputError):
    """Nothing in the file looks like proteins, so it may be of a format that is not read."""


def _is_protein(cell: str, shortest: int) -> bool:
    """Whether a cell is plainly a protein. Cleaning accepts more, once the column is known."""
    cell = cell.strip()
    if len(cell) < shortest or not _SEQUENCE_TEXT.fullmatch(cell) or screening.is_placeholder(cell):
        return False
    if " " in cell and not all(screening.in_blocks(line.split()) for line in cell.splitlines() if line.strip()):
        return False
    letters = screening.letters_of(cell)
    if len(letters) >= LONG:
        return screening.rare_letters(letters) <= max(1, len(letters) / 20)
    return len(letters) >= shortest and cell.isupper() and b"O" not in letters


def _is_filled(cell: str) -> bool:
    return bool(cell.strip()) and not screening.is_placeholder(cell.strip())


def _mostly(cells: list[str], test: Callable[[str], bool], share: float = 0.5) -> bool:
    """Whether more than that share of the filled cells pass the test."""
    filled = list(filter(_is_filled, cells))
    return sum(map(test, filled)) > share * len(filled)


def _holds_proteins(label: str, cells: list[str], alone: bool) -> bool:
    """The less that a column's name says, the longer its sequences have to be."""
    shortest = _PEPTIDE if alone or _SUGGESTIVE_NAME.search(label) else LONG
    if not _mostly(cells, lambda cell: _is_protein(cell, shortest)):
        return False
    if not _mostly([cell for cell in cells if not cell.startswith("# ")], lambda cell: _is_protein(cell, 1), 0.7):
        return False  # Such as names and sequences on alternate lines.
    return bool(screening.letters_of("".join(cells)).translate(None, _SECONDARY_STRUCTURE))


def _is_label(row: list[str], index: int, above_long_proteins: bool) -> bool:
    """Whether a cell can be the name of a column of proteins, and not one of its values."""
    cell = row[index].strip() if index < len(row) else ""
    if not cell or cell.startswith(">") or _RUN_OF_RESIDUES.search(cell):
        return False
    if screening.is_placeholder(cell):
        return bool(_SUGGESTIVE_NAME.search(cell))
    if cell == "PEPTIDE" or not _is_protein(cell, 1):
        return True
    # Capitals, as in "ID,HEAVY,IC50", which only the rest of the row can tell from a peptide.
    has_no_digits = len(row) > 1 and not re.search(r"\d", "".join(row))
    return any(plain_name(other) in _ID_NAMES for other in row) or (above_long_proteins and has_no_digits)


def find_header(rows: Grid) -> int | None:
    """The header is the row with a usual name, or else the one above a column of proteins."""

    def above_proteins(shortest: int) -> Grid:
        return list(takewhile(lambda row: not any(_is_protein(cell, shortest) for cell in row), rows))

    alone = sum(extent(row) > 1 for row in rows) <= sum(extent(row) == 1 for row in rows) / 2
    # Below the first row, "text" is as likely to be a value. A name with nothing beside it may be a title.
    height = header_with(*_CLEAR_NAMES)(above_proteins(_PEPTIDE)) or header_with(*_SEQUENCE_NAMES)(rows[:1])
    if height and (alone or extent(rows[height - 1]) > 1):
        return height
    height = _header_above_proteins(rows, alone)
    return header_with(*_SEQUENCE_NAMES)(above_proteins(LONG)) if height is None else height


def _header_above_proteins(rows: Grid, alone: bool) -> int | None:
    for index, column in enumerate(zip_longest(*rows, fillvalue="")):
        if not any(_is_protein(cell, _PEPTIDE) for cell in column):
            continue
        is_long = _mostly(list(column), lambda cell: _is_protein(cell, LONG))
        ranks = {}  # The last label wins, unless it is a title or only an earlier one suggests proteins.
        for number, (row, cell) in enumerate(zip(rows, column, strict=True), 1):
            if _is_label(row, index, is_long):
                ranks[number] = (alone or extent(row) > 1, bool(_SUGGESTIVE_NAME.search(cell)), number)
            elif _is_protein(cell, _PEPTIDE):
                break
        height = max(ranks, key=ranks.__getitem__, default=0)
        below = list(column[height:])
        text_above = sum(1 for row in rows[:height] if extent(row) and not row[0].startswith("#"))
        is_a_document = text_above > len(below) + _TITLE_ROWS
        if not is_a_document and _holds_proteins(column[height - 1] if height else "", below, alone):
            return height
    return None


def protein_column(table: Table, allow_nucleotides: bool) -> int:
    """The column with a usual name, unless it holds something else; or the only one that holds proteins."""
    columns = [[row[index] for row in table.sample] for index in range(len(table.header))]
    names = list(map(plain_name, table.header))
    usual = next((table.column(table.header[names.index(name)]) for name in _SEQUENCE_NAMES if name in names), None)

    def is_nucleotides(index: int) -> bool:
        return not allow_nucleotides and screening.is_mostly_nucleotides(screening.letters_of("".join(columns[index])))

    if usual is not None:
        if table.has_row_names and not _mostly(columns[usual], lambda cell: _is_protein(cell, _PEPTIDE)):
            raise InputError(f"{table.source}: its rows have one cell more than its header. Name every column")
        if not any(map(_is_filled, columns[usual])):  # Its proteins may come later.
            return usual
        if _mostly(columns[usual], lambda cell: _is_protein(cell, 1)) and not is_nucleotides(usual):
            return usual

    alone = sum(any(cells) for cells in columns) == 1
    sequences = [index for index, cells in enumerate(columns) if _holds_proteins(table.header[index], cells, alone)]
    found = [index for index in sequences if not is_nucleotides(index)]
    if not found and usual is not None:
        return usual
    found = found or sequences  # Cleaning says what is wrong with nucleotides.
    if not found:
        listed = ", ".join(repr(name[:30]) for name in table.header[:12])
        raise NoProteinColumn(
            f"{table.source}: no column holds proteins, of {listed}. If one does, name it with --sequence_column"
        )
    if usual is not None and usual not in found and not is_nucleotides(usual) and _may_be_proteins(columns[usual]):
        found.insert(0, usual)
    if len(found) > 1:
        listed = " and ".join(repr(table.header[index]) for index in found)
        raise InputError(f"{table.source}: the columns {listed} may all hold proteins. Name one with --sequence_column")
    if alone:
        _refuse_wrapped_lines(table.source, columns[found[0]])
    else:
        logger.info("%s: the proteins are in column %d, %r.", table.source, found[0] + 1, table.header[found[0]])
    return found[0]


def _may_be_proteins(cells: list[str]) -> bool:
    def survives_cleaning(cell: str) -> bool:
        letters = screening.letters_of(cell)
        return bool(letters) and not screening.is_prose(cell) and not screening.is_word_or_id(cell, letters)

    return _mostly(cells, survives_cleaning)


def _refuse_wrapped_lines(source: str, lines: list[str]) -> None:
    lengths = [len(screening.letters_of(line)) for line in lines]
    width = max(lengths)
    if width in _LINE_WIDTHS and lengths[0] == width > min(lengths) and lengths.count(width) >= len(lengths) / 2:
        raise InputError(
            f"{source} has lines of {width} letters and shorter ones, as if sequences were wrapped. Give each a '>' "
            "header; or if each line is a protein, put the line 'sequence' above them"
        )


def table_entries(table: Table, column: int, origin: Origin) -> Iterator[Entry]:
    """Each row's id and sequence. Without a column of ids, they are 1, 2, 3 and so on."""
    names = list(map(plain_name, table.header))
    ids = next((names.index(name) for name in _ID_NAMES if name in names), None)
    for count, (number, cells, uneven) in enumerate(table.rows([column] if ids is None else [column, ids]), 1):
        name, text = str(count) if ids is None else cells[ids].strip(), cells[column]
        if cells[0].startswith("# ") and not _is_protein(text, 1):
            origin.skip_record(name, number, "comment lines")  # It has all its cells, so it may be a record.
        elif uneven and _is_shifted(text, cells):
            cause = f"its cells are shifted, so that {text[:40]!r} is under {table.header[column]!r}"
            raise origin.error(name, number, f"{cause}. Is a separator missing, or one in a cell without quotes?")
        else:
            yield name, text, number


def _is_shifted(text: str, cells: list[str]) -> bool:
    if not _is_filled(text) or _is_protein(text, _PEPTIDE):
        return False
    return any(_is_protein(cell, LONG) for cell in cells)
