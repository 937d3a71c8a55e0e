"""Which row of a table is its header, and which columns hold its proteins and their ids.

Where the file leaves doubt, the error names the flag that settles it.
"""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile

from hf_lr_extras.esm.data import screening
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.data.screening import LONG, PEPTIDE, is_plain_protein
from hf_lr_extras.esm.data.table import Grid, Table, extent, header_with, listed, plain_name
from hf_lr_extras.settings import InputError

_HEADER_NAMES = ("sequence", "sequences", "seq", "peptide")
_SEQUENCE_NAMES = (*_HEADER_NAMES, "text")
"""Below the first row, "text" is as likely to be a value as a column's name."""
_ID_NAMES = ("id", "accession", "entry", "name")
_NAMES_IN_CAPITALS = {name.upper() for name in (*_HEADER_NAMES, *_ID_NAMES)}
_ABOUT_SEQUENCES = re.compile(r"(?i:sequence|protein|peptide|epitope|cdr\w?\d|(?<![a-z])(seqs?|aa)(?![a-z]))|Seq")
_SECONDARY_STRUCTURE = b"HGIEBTSCLP"
_LINE_WIDTHS = (50, 60, 70, 75, 80, 100, 120)


class NoProteinColumn(InputError):
    """Nothing in the file looks like proteins, so it may be of a format that is not read."""


def _is_filled(cell: str) -> bool:
    return bool(cell.strip()) and not screening.is_placeholder(cell.strip())


def _mostly(cells: list[str], test: Callable[[str], bool], share: float = 0.5) -> bool:
    """Whether more than ``share`` of the filled cells pass the test."""
    filled = list(filter(_is_filled, cells))
    return sum(map(test, filled)) > share * len(filled)


def find_header(rows: Grid) -> int | None:
    """The header is the row with a usual name, or else the last row of other text above the first protein.

    ``protein_column`` refuses a header of the second kind if it could be data.
    """

    def has_no_protein(row: list[str]) -> bool:
        return not any(map(is_plain_protein, row)) or not _NAMES_IN_CAPITALS.isdisjoint(map(str.strip, row))

    top = list(takewhile(has_no_protein, rows))
    named = header_with(*_HEADER_NAMES)(top) or header_with(*_SEQUENCE_NAMES)(rows[:1])
    if len(top) == len(rows):
        return named
    first_row = rows[len(top)]

    def is_title(number: int) -> bool:
        return extent(rows[number - 1]) == 1 < extent(first_row)

    if named and not is_title(named):
        return named
    protein = max(filter(is_plain_protein, first_row), key=len)
    column, shortest = first_row.index(protein), PEPTIDE if len(protein) >= LONG else 3

    def may_be_header(row: list[str]) -> bool:
        if len(row) <= column or _ABOUT_SEQUENCES.search(row[column]) or _has_id_name(row):
            return extent(row) > 0
        return _is_filled(row[column]) and not is_plain_protein(row[column], shortest)

    def preference(number: int) -> tuple[bool, bool, int]:
        return not is_title(number), not any(map(screening.is_number, rows[number - 1])), number

    return max((number for number, row in enumerate(top, 1) if may_be_header(row)), key=preference, default=0)


def _has_id_name(row: list[str]) -> bool:
    return any(plain_name(cell) in _ID_NAMES for cell in row)


def _holds_proteins(label: str, cells: list[str], is_only_column: bool) -> bool:
    """The less a column's name says, the longer its sequences have to be."""
    if plain_name(label) in _SEQUENCE_NAMES:  # If it is empty so far, its proteins may come later.
        return not any(map(_is_filled, cells)) or _mostly(cells, screening.may_be_protein)
    shortest = PEPTIDE if is_only_column or _ABOUT_SEQUENCES.search(label) else LONG
    cells = [cell for cell in cells if not cell.startswith("# ")]
    return (
        _mostly(cells, lambda cell: is_plain_protein(cell, shortest))
        and _mostly(cells, lambda cell: is_plain_protein(cell, 1), 0.7)  # Not names and sequences on alternate lines.
        and bool(screening.letters_of("".join(cells)).translate(None, _SECONDARY_STRUCTURE))
    )


def protein_column(table: Table, allow_nucleotides: bool) -> int:
    """The index of the one column that holds proteins."""
    columns = [[row[index] for row in table.sample] for index in range(len(table.header))]
    is_only_column = sum(map(any, columns)) == 1

    def is_refused_as_nucleotides(index: int) -> bool:
        return not allow_nucleotides and screening.is_mostly_nucleotides(screening.letters_of("".join(columns[index])))

    usual = [table.column(label) for label in table.header if plain_name(label) in _SEQUENCE_NAMES]
    if usual and table.has_row_names and not _mostly(columns[usual[0]], is_plain_protein):
        raise InputError(f"{table.source}: its rows have one cell more than its header. Name every column")
    found = [
        index for index, cells in enumerate(columns) if _holds_proteins(table.header[index], cells, is_only_column)
    ]
    # If no column is left, cleaning says what is wrong with the likeliest one.
    found = [index for index in found if not is_refused_as_nucleotides(index)] or usual[:1] or found
    if not found:
        raise NoProteinColumn(
            f"{table.source}: no column holds proteins, of {listed(table.header)}. If one does, name it with "
            "--sequence_column, or call it 'sequence' in a header"
        )
    if len(found) > 1:
        names = " and ".join(_described(table, index) for index in found)
        raise InputError(f"{table.source}: the columns {names} may all hold proteins. Name one with --sequence_column")
    [index] = found
    if index not in usual and not is_refused_as_nucleotides(index):
        if is_only_column:
            _refuse_wrapped_lines(table.source, columns[index])
        _refuse_doubtful_header(table, index, columns)
    return index


def _refuse_doubtful_header(table: Table, index: int, columns: list[list[str]]) -> None:
    """A first line such as ``heavy`` or ``gilgfvftl`` may be a column's name, and may be a peptide."""
    label = table.header[index].strip()
    is_name_above_numbers = any(
        screening.letters_of(name) and _is_filled(name) and _mostly(cells, screening.is_number)
        for name, cells in zip(table.header, columns, strict=True)
    )
    is_certain = (
        not label
        or not table.header_is_a_row
        or _ABOUT_SEQUENCES.search(label)
        or screening.is_plain_label(label)
        or _has_id_name(table.header)
        or is_name_above_numbers
    )
    if not is_certain:
        raise InputError(
            f"{table.source}: {label[:60]!r}, above the proteins, may be a header or a sequence. If it is a header, "
            "give it as --sequence_column. If it is a sequence, add a header that calls its column 'sequence'"
        )


def _refuse_wrapped_lines(source: str, lines: list[str]) -> None:
    lengths = [len(screening.letters_of(line)) for line in lines]
    width = max(lengths)
    if width in _LINE_WIDTHS and lengths[0] == width > min(lengths) and lengths.count(width) >= len(lengths) / 2:
        raise InputError(
            f"{source} has lines of {width} letters and shorter ones, as if sequences were wrapped. Give each a '>' "
            "header; or if each line is a protein, put the line 'sequence' above them"
        )


def _described(table: Table, index: int) -> str:
    return repr(table.header[index][:60]) if table.header[index] else str(index + 1)


def table_entries(table: Table, column: int, id_column: str | None, origin: Origin) -> Iterator[Entry]:
    """Each row's id and sequence. Without a column of ids, the ids are 1, 2, 3 and so on."""
    ids = table.column(id_column) if id_column else table.first_column_of(_ID_NAMES)
    header = f"the header is {', '.join(table.header)[:60]!r}" if any(table.header) else "there is no header"
    id_source = "count the rows from 1" if ids is None else f"are in column {_described(table, ids)}"
    origin.log(f"{header}; the sequences are in column {_described(table, column)}, and the ids {id_source}")

    for count, row in enumerate(table.rows([column] if ids is None else [column, ids]), 1):
        name, text = str(count) if ids is None else row.cells[ids].strip(), row.cells[column]
        if row.blank and len(row.cells) > 1:  # In a single column, a blank stands for a missing sequence.
            origin.skip_line(name, row.number, "blank rows")
        elif row.cells[0].startswith("# ") and not is_plain_protein(text, 1):
            origin.skip_record(name, row.number, "comment lines")  # The row has all its cells, so it may be a record.
        elif row.uneven and _is_shifted(text, row.cells):
            cause = f"its cells are shifted, so that {text[:40]!r} is under {table.header[column]!r}"
            raise origin.error(name, row.number, f"{cause}. Is a separator missing, or one in a cell without quotes?")
        else:
            yield name, text, row.number


def _is_shifted(text: str, cells: list[str]) -> bool:
    return _is_filled(text) and not is_plain_protein(text) and any(is_plain_protein(cell, LONG) for cell in cells)
