"""Reading CSV, TSV, workbooks, JSON Lines, Parquet and datasets as tables of text."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from hf_lr_extras.esm.data import delimited
from hf_lr_extras.esm.data.delimited import NumberedCells
from hf_lr_extras.esm.data.table import FindHeader, Grid, Row, Table, extent, fitted, table_in_grid
from hf_lr_extras.esm.data.text import format_suffix, open_binary, read_lines, reading, take_sample
from hf_lr_extras.settings import InputError

DELIMITED = (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm")
JSON_LINES = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
TABLE_SUFFIXES = DELIMITED + WORKBOOKS + JSON_LINES + PARQUET

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_BATCH_ROWS = 1000


def read_table(path: Path, find_header: FindHeader, errors: str = "strict", cells_are_lists: bool = False) -> Table:
    """Open a table by its suffix; with an unknown one, as separated text.

    ``errors`` says what becomes of bytes that are not UTF-8, as for ``open``.
    """
    suffix = format_suffix(path)
    with reading(path):
        if suffix in WORKBOOKS:
            return _workbook(path, find_header)
        if suffix in JSON_LINES:
            return _json_lines(path, errors)
        if suffix in PARQUET:
            return _parquet(path)
        return _separated_text(path, find_header, errors, cells_are_lists)


def dataset_table(name: str, dataset: Any) -> Table:
    def batches(columns: list[str]) -> Iterable[pa.Table]:
        return dataset.select_columns(columns).with_format("arrow").iter(_BATCH_ROWS)

    return _arrow_table(name, dataset.features.arrow_schema, batches)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()  # JSON can spell half a character.
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict):
        return _text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def _separated_text(path: Path, find_header: FindHeader, errors: str, cells_are_lists: bool) -> Table:
    lines = read_lines(path, errors)
    first_lines = take_sample(lines, len)
    separators = delimited.SEPARATORS
    if declared := _SEPARATOR_LINE.fullmatch("".join(first_lines[:1])):
        separators, first_lines[0] = declared.group(1), "\n"

    grids = {mark: [cells for _, cells in delimited.loose_rows(first_lines, mark)] for mark in separators}
    # Of the separators that give the wanted table, the one that splits the most rows.
    ranked = sorted(separators, key=lambda mark: -sum(len(cells) > 1 for cells in grids[mark]))
    found = ((mark, height) for mark in ranked if (height := find_header(grids[mark])) is not None)
    separator, height = next(found, (ranked[0], None))
    if cells_are_lists and height and len(grids[separator][height - 1]) == 1 and not declared:
        separator = "\t"  # Under a single name, a comma or a semicolon is a part of the cell.

    def rest(height: int, width: int) -> Iterator[NumberedCells]:
        numbers = [number for number, _ in delimited.loose_rows(first_lines, separator)] + [len(first_lines) + 1]
        below = islice(chain(first_lines, lines), numbers[height] - 1, None)
        return delimited.checked_rows(below, separator, width, numbers[height], str(path))

    return table_in_grid(str(path), grids[separator], height, rest)


def _workbook(path: Path, find_header: FindHeader) -> Table:
    import openpyxl

    with open_binary(path) as file, warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles.
        book = openpyxl.load_workbook(BytesIO(file.read()), read_only=True, data_only=True)

    def rows_of(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the table short.
        with reading(path):
            for values in sheet.iter_rows(values_only=True):
                yield list(map(_text, values))

    def first_rows_of(sheet: Any) -> Grid:
        width = max(map(extent, rows_of(sheet)), default=0)  # A note may stand beside the table in any row.
        return [fitted(cells, width) for cells in take_sample(rows_of(sheet), len)]

    grids = {sheet.title: first_rows_of(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    found = {title: height for title, grid in grids.items() if (height := find_header(grid)) is not None}
    if len(found) > 1:
        raise InputError(f"{path} has such a table on several sheets ({', '.join(found)}). Save each as its own file")
    title = next(iter(found or grids))

    def rest(height: int, width: int) -> Iterator[NumberedCells]:
        for number, cells in islice(enumerate(rows_of(book[title]), 1), height, None):
            yield number, fitted(cells, width)

    return table_in_grid(f"{path}, sheet {title!r}", grids[title], found.get(title), rest)


def _json_lines(path: Path, errors: str) -> Table:
    lines = ((number, line) for number, line in enumerate(read_lines(path, errors), 1) if not line.isspace())

    def parse(number: int, line: str) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{path}, line {number}: {cause}. Each line must be one JSON object") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: each line must be one JSON object, not {line[:40]!r}")
        return record

    def size(numbered: tuple[int, str]) -> int:
        _, line = numbered
        return len(line)

    first_lines = take_sample(lines, size)
    first_records = [parse(number, line) for number, line in first_lines]
    header = list(dict.fromkeys(chain.from_iterable(first_records)))

    def rows(columns: Sequence[int] | None) -> Iterator[Row]:
        for number, line in chain(first_lines, lines):
            record, cells = parse(number, line), [""] * len(header)
            if columns is None and (late := record.keys() - header):
                raise InputError(f"{path}, line {number}: the key {min(late)!r} is new. Add it to the first line")
            for index in range(len(header)) if columns is None else columns:
                cells[index] = _text(record.get(header[index]))
            yield Row(number, cells)

    return Table(str(path), header, [[_text(record.get(key)) for key in header] for record in first_records], rows)


def _parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        with open_binary(path) as file:  # Without a buffer size, a whole row group is read at once.
            parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from parquet.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    with open_binary(path) as file:
        return _arrow_table(str(path), ParquetFile(file).schema_arrow, batches)


def _arrow_table(source: str, schema: pa.Schema, batches: Callable[[list[str]], Iterable[Any]]) -> Table:
    def texts(column: Any) -> list[str]:
        if pa.types.is_floating(column.type):  # Python would give a float32 digits that it never had.
            column = column.cast(pa.string())
        return list(map(_text, column.to_pylist()))

    def rows(columns: Sequence[int] | None) -> Iterator[Row]:
        names = schema.names if columns is None else list(dict.fromkeys(schema.names[index] for index in columns))
        done = 0
        with reading(source):
            for batch in batches(names):
                cells = [texts(batch[name]) if name in names else [""] * len(batch) for name in schema.names]
                for number, row in enumerate(zip(*cells, strict=True), done + 1):
                    yield Row(number, list(row))
                done += len(batch)

    flat = [index for index, column in enumerate(schema) if not pa.types.is_nested(column.type)]  # Not embeddings.
    return Table(source, schema.names, take_sample((row.cells for row in rows(flat)), len), rows)
