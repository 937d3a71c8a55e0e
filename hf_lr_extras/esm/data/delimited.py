"""The rows of CSV and TSV text. ``csv`` parses them; this keeps a stray quote from swallowing any."""

import csv
from collections.abc import Iterable, Iterator

from hf_lr_extras.esm.data.text import MOST_TEXT
from hf_lr_extras.settings import InputError

SEPARATORS = "\t,;|"

NumberedCells = tuple[int, list[str]]


def loose_rows(lines: list[str], separator: str) -> Iterator[NumberedCells]:
    """Each row with the number of its first line, and no errors: for a first look, before the header is known."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_TEXT))  # There is no limit for one reader alone.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 1
    for cells in reader:
        yield number, cells
        number = reader.line_num + 1


def checked_rows(lines: Iterable[str], separator: str, width: int, number: int, source: str) -> Iterator[NumberedCells]:
    """The rows of a table of ``width`` columns, from line ``number`` on. Blank lines are not rows."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    def is_whole_row(line: str) -> bool:
        in_sentences = 0 if separator == "\t" else line.count(separator + " ")
        return width > 1 and line.count(separator) - in_sentences >= width - 1

    def swallowed_rows() -> bool:
        """A real cell with line breaks leaves only a part of its row on the first line, or on the last."""
        return is_whole_row(taken[0]) and is_whole_row(taken[-1])

    reader = csv.reader(take(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
            stray_quote = (len(taken) > 1 or (separator == "\t" and len(cells) < width)) and swallowed_rows()
        except StopIteration:
            return
        except csv.Error:
            stray_quote = True

        if not stray_quote:
            if len(cells) > 1 or not taken[0].isspace():
                yield number, cells
        elif separator == "\t" and is_whole_row(taken[0]):  # Many programs write TSV without any quoting.
            literal = csv.reader(taken, delimiter=separator, quoting=csv.QUOTE_NONE)
            yield from ((row, cells) for row, cells in enumerate(literal, number) if cells)
        elif len(taken) == 1 and taken[0].count('"') % 2 == 0:  # Text after a closing quote, which loses nothing.
            yield from ((number, cells) for _, cells in loose_rows(taken, separator))
        else:
            raise InputError(f'{source}, row {number}: a quote (") opens a cell and is not closed in that row')
        number += len(taken)
        taken.clear()
