"""The one reader behind every command: files, folders and datasets, as cleaned proteins."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from hf_lr_extras.esm.data import columns
from hf_lr_extras.esm.data.cleaning import BYTES_PER_RESIDUE, Record, cleaned
from hf_lr_extras.esm.data.fasta import fasta_entries, has_headers
from hf_lr_extras.esm.data.origin import Origin
from hf_lr_extras.esm.data.table import Table, header_with
from hf_lr_extras.esm.data.table_formats import TABLE_SUFFIXES, dataset_table, read_table
from hf_lr_extras.esm.data.text import NotText, format_suffix, reading
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError, unknown

_FORMATS = (
    "The formats are FASTA, a2m, a3m, PIR, one sequence a line, CSV, TSV, JSON Lines (.jsonl), Parquet and Excel "
    "(.xlsx); plain, or compressed with gzip, bzip2, xz, zstd or zip"
)
_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fsa", ".mfa", ".afa", ".pep", ".pro", ".aa", ".seq")
_IN_FOLDERS = {*_FASTA_SUFFIXES, ".a2m", ".a3m", ".pir", ".txt", *TABLE_SUFFIXES} - {".json"}


def file_version(path: Path) -> list[Any]:
    """Changes whenever the file does, even if its modification time is put back."""
    with reading(path):
        status = path.stat()
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class Source:
    """Files and folders of them, or else a dataset on the Hub or in a folder."""

    files: tuple[Path, ...] = ()
    dataset_name: str | None = None
    sequence_column: str | None = None
    allow_nucleotides: bool = False
    alphabet: str = "esm2"
    id_column: str | None = None

    def __post_init__(self) -> None:
        if self.alphabet not in BYTES_PER_RESIDUE:
            raise unknown("alphabet", self.alphabet, BYTES_PER_RESIDUE)

    def __str__(self) -> str:
        return self.dataset_name or ", ".join(map(str, self.files))

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset(self.dataset_name, split="train")
        except Exception as error:  # Whatever the reader of its format raises.
            raise InputError(f"cannot read {self.dataset_name}: {error.__cause__ or error}") from error

    @cached_property
    def paths(self) -> list[Path]:
        """The files that are read, with each folder replaced by its sequence files."""
        return [file for path in self.files for file in (_files_in(path) if path.is_dir() else [path])]

    def version(self) -> list[Any]:
        """All that the records depend on."""
        files = [Path(file["filename"]) for file in self._dataset.cache_files] if self.dataset_name else self.paths
        return [*map(file_version, files), self.sequence_column, self.allow_nucleotides, self.alphabet, self.id_column]

    def parts(self) -> list["Source"]:
        """One source for each file or folder that was given."""
        return [replace(self, files=(path,)) for path in self.files] if len(self.files) > 1 else [self]

    def records(self, one_each: bool = False, quiet: bool = False) -> Iterator[Record]:
        """Stream each protein's id and residues. Every file is read on its own, in the order given.

        With ``one_each``, a record that would be skipped or split into chains is an error. ``quiet`` logs nothing.
        """
        if self.dataset_name:
            yield from self._table_records(dataset_table(self.dataset_name, self._dataset), one_each, quiet)
        for path in self.paths:
            try:
                yield from self._file_records(path, one_each, quiet)
            except (NotText, columns.NoProteinColumn) as error:
                raise InputError(f"{error}. {_FORMATS}") from None

    def _file_records(self, path: Path, one_each: bool, quiet: bool) -> Iterator[Record]:
        # A pipe can be read only once, so its start cannot be inspected: it has to be FASTA.
        if is_fasta(path) or (not path.is_file() and format_suffix(path) not in TABLE_SUFFIXES):
            origin = Origin(str(path), one_each, quiet)
            return cleaned(fasta_entries(path, origin), origin, self.alphabet, self.allow_nucleotides)
        find_header = header_with(self.sequence_column) if self.sequence_column else columns.find_header
        return self._table_records(read_table(path, find_header, errors="replace"), one_each, quiet)

    def _table_records(self, table: Table, one_each: bool, quiet: bool) -> Iterator[Record]:
        if not table.header:
            raise InputError(f"{table.source} has no sequences: it is empty")
        if self.sequence_column:
            column = table.column(self.sequence_column)
        else:
            column = columns.protein_column(table, self.allow_nucleotides)
        origin = Origin(table.source, one_each, quiet, table.skipped)
        entries = columns.table_entries(table, column, self.id_column, origin)
        return cleaned(entries, origin, self.alphabet, self.allow_nucleotides)


def is_fasta(path: Path) -> bool:
    return path.is_file() and format_suffix(path) not in TABLE_SUFFIXES and has_headers(path)


def _files_in(folder: Path) -> list[Path]:
    """The sequence files of a folder, in the order of their names."""
    with reading(folder):
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    files, others = [], []
    for name in names:
        is_about_the_data = name.lower().startswith(("readme", "license", "md5"))
        if format_suffix(folder / name) in _IN_FOLDERS and not is_about_the_data and not (folder / name).is_dir():
            files.append(folder / name)
        else:
            others.append(name)
    if not files:
        raise InputError(f"{folder} has no files that end in {', '.join(sorted(_IN_FOLDERS))}")
    if others:
        logger.info("%s: skipped other files and folders: %d, such as %s.", folder, len(others), ", ".join(others[:5]))
    return files


def read_sequences(
    path: str | PathLike[str], column: str | None = None, *, alphabet: str = "esm2", allow_nucleotides: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield ``(id, sequence)`` for each protein of a file or folder in any format, cleaned as for training.

    ``column`` names a table's column of sequences. With ``alphabet="saprot"``, a sequence is SaProt's pairs.
    """
    for name, residues in Source((Path(path).expanduser(),), None, column, allow_nucleotides, alphabet).records():
        yield name, residues.decode()


def read_fasta(path: str | PathLike[str], allow_nucleotides: bool = False) -> Iterator[tuple[str, str]]:
    """``read_sequences`` for a FASTA file of any name. The id is the header's first word."""
    origin = Origin(str(path))
    for name, residues in cleaned(fasta_entries(Path(path).expanduser(), origin), origin, "esm2", allow_nucleotides):
        yield name, residues.decode()
