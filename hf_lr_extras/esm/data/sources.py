"""Where sequences come from: FASTA files, and through ``datasets``, tables and Hub datasets."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hf_lr_extras.esm.data.cleaning import Record, cleaned
from hf_lr_extras.esm.data.fasta import fasta_records, open_text
from hf_lr_extras.settings import InputError, unknown

_TEXT_CELLS = {"na_filter": False, "encoding": "utf-8-sig", "encoding_errors": "replace", "skipinitialspace": True}
_TABLES = {".parquet": "parquet", ".csv": "csv", ".tsv": "csv"}
_SEQUENCE_COLUMNS = ("sequence", "sequences", "seq", "text")
_ID_COLUMNS = ("id", "accession", "entry", "name")


def file_version(path: Path) -> list[Any]:
    """Changes whenever the file does, even if its modification time is put back."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class Source:
    """Files, or else a dataset on the Hub or in a folder."""

    files: tuple[Path, ...] = ()
    dataset_name: str | None = None
    sequence_column: str | None = None
    allow_nucleotides: bool = False

    def __str__(self) -> str:
        return self.dataset_name or ", ".join(map(str, self.files))

    @cached_property
    def _dataset(self) -> Any:
        return _load(str(self), self.dataset_name)

    def version(self) -> list[Any]:
        files = [Path(file["filename"]) for file in self._dataset.cache_files] if self.dataset_name else self.files
        return [*map(file_version, files), self.sequence_column, self.allow_nucleotides]

    def records(self, scratch: Path) -> Iterator[Record]:
        if self.dataset_name:
            yield from self._rows(self._dataset, self.dataset_name)
        for path in self.files:
            table = next((_TABLES[suffix.lower()] for suffix in path.suffixes[-2:] if suffix.lower() in _TABLES), None)
            if table is None:
                yield from fasta_records(path, self.allow_nucleotides)
                continue
            with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as cache:
                # A link with a plain name, because datasets would read [, * and ? in the real one as a pattern.
                link = Path(cache, "table" + "".join(path.suffixes[-2:]))
                os.symlink(path.resolve(), link)
                options = {**_TEXT_CELLS, "sep": _separator(path)} if table == "csv" else {}
                dataset = _load(str(path), table, data_files=str(link), cache_dir=cache, **options)
                yield from self._rows(dataset, str(path))

    def _rows(self, dataset: Any, source: str) -> Iterator[Record]:
        columns = {name.strip().lower(): name for name in dataset.column_names}
        wanted = [self.sequence_column.lower()] if self.sequence_column else _SEQUENCE_COLUMNS
        sequence = next((columns[name] for name in wanted if name in columns), None)
        if sequence is None:
            error = unknown("column", wanted[0], dataset.column_names)
            raise InputError(f"{source}: {error} Name it with --sequence_column. The header must be the first line")
        identifier = next((columns[name] for name in _ID_COLUMNS if name in columns), None)

        def records() -> Iterator[tuple[str, str]]:
            row = 0
            for table in dataset.with_format("arrow").iter(10_000):
                names = table[identifier].to_pylist() if identifier else range(row + 1, row + 1 + len(table))
                yield from (
                    (str(n), str(text or "")) for n, text in zip(names, table[sequence].to_pylist(), strict=True)
                )
                row += len(table)

        return cleaned(records(), source, Counter(), self.allow_nucleotides)


def _separator(path: Path) -> str:
    """Spreadsheets save a .csv with commas, semicolons or tabs, by the user's region."""
    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
        if not any(line.strip() for line in file):
            raise InputError(f"{path} has no sequences: there is no row under a header")
    return max("\t,;", key=header.count)


def _load(source: str, name: str | None, **options: Any) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, split="train", **options)
    except Exception as error:  # Whatever the reader of that format raises.
        raise InputError(f"cannot read {source}: {error.__cause__ or error}") from error
