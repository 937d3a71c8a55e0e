"""Reading MMseqs2's cluster table: a representative and a member on each line."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from hf_lr_extras.esm.data.table import Grid
from hf_lr_extras.esm.data.table_formats import DELIMITED, TABLE_SUFFIXES, read_table
from hf_lr_extras.esm.data.text import MOST_TEXT, format_suffix, open_binary
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_BLOCK_BYTES, _BLOCK_ROWS = 1 << 18, 10_000
_PLAIN_ROWS = re.compile(rb"[\r\n]*(?:[!$-~][!#-~]*\t[!#-~]+(?:[\r\n]+|\Z))*")
"""Rows as MMseqs2 writes them: two ASCII ids with a tab between, and no space, quote or leading ``#``."""


def id_blocks(path: Path) -> Iterator[list[bytes]]:
    """The ids of some rows at a time: a representative, its member, the next representative and so on."""
    if _is_plain(path):
        yield from map(bytes.split, _blocks_of_lines(path))
        return
    rows = numbered_pairs(path)
    while ids := [name.encode() for _, *pair in islice(rows, _BLOCK_ROWS) for name in pair]:
        yield ids


def _is_plain(path: Path) -> bool:
    """Whether the file holds only plain rows, in which the reader of tables would find nothing to skip or refuse."""
    is_text = format_suffix(path) in DELIMITED or format_suffix(path) not in TABLE_SUFFIXES
    return is_text and all(len(block) < MOST_TEXT and _PLAIN_ROWS.fullmatch(block) for block in _blocks_of_lines(path))


def _blocks_of_lines(path: Path) -> Iterator[bytes]:
    with open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES):
            yield (block + file.readline(MOST_TEXT)).removeprefix(BOM_UTF8)


def _ids(cells: list[str]) -> list[str]:
    """A row's ids, which may also be set apart by spaces. A comment has none."""
    ids = list(filter(None, map(str.strip, cells)))
    if ids and ids[0].startswith("#"):
        return []
    return ids[0].split() if len(ids) == 1 else ids


def _has_pairs(rows: Grid) -> int | None:
    """A header is read as a row, which does no harm: its names match no protein."""
    counts = list(dropwhile(lambda count: count != 2, filter(None, (len(_ids(cells)) for cells in rows))))
    return 0 if counts.count(2) > len(counts) / 2 else None


def numbered_pairs(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each row's number, representative and member."""
    table = read_table(path, _has_pairs, errors="replace")
    expected = "is not a representative, a tab and a member"
    if len(_ids(table.header)) not in (0, 2):
        raise InputError(f"{path}: {' '.join(table.header)[:80]!r} {expected}")
    may_be_a_title = not any(table.header)
    for row in table.rows(None):
        ids = _ids(row.cells)
        if len(ids) == 2:
            may_be_a_title = False
            yield row.number, ids[0], ids[1]
        elif ids and not may_be_a_title:
            raise InputError(f"{path}, row {row.number}: {' '.join(ids)[:80]!r} {expected}")
        elif not row.blank:
            table.skipped.add("titles" if ids else "comment lines", f"row {row.number}")
    if table.skipped:
        logger.info("%s: skipped %s.", path, table.skipped)
