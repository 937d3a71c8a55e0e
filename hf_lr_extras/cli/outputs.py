"""The files that commands write."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hf_lr_extras.files import write_whole
from hf_lr_extras.settings import InputError

_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?%?|-inf|-")


def check_output(path: Path, suffixes: Iterable[str], inputs: Iterable[Any] = ()) -> None:
    """Refuse an output before any work is done. ``inputs`` are the files that the command reads, or ``None``."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"output: {path} should end in {' or '.join(suffixes)}")
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"output: cannot write {path}: it is a folder, or its folder does not exist")
    for file in (Path(each).expanduser() for each in inputs if each):
        if path.exists() and file.exists() and path.samefile(file):
            raise InputError(f"output: {path} is one of the inputs ({file}), and would be overwritten. Choose another")


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    try:
        with write_whole(path) as file:
            yield file
    except OSError as error:
        raise InputError(f"output: cannot write {path}: {error.strerror or error}") from None
    print(f"Wrote {path}")


def _as_text(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    is_formula = (
        isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell.strip())
    )
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Bytes that were read with ``surrogateescape`` are written back as they were."""
    with writing(path) as file, io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
        csv.writer(text).writerows(map(_as_text, row) for row in rows)
