"""Opening files that may be compressed, with errors that name them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import IO, TypeVar
from zipfile import ZipFile

from xopen import xopen

from hf_lr_extras.settings import InputError

MOST_TEXT = 1 << 24
"""The most characters in a line, a cell or a FASTA record, gaps included."""
_SAMPLE_ITEMS, _SAMPLE_TEXT = 1000, 1 << 20
_COMPRESSED = (".gz", ".gzip", ".bgz", ".bz2", ".xz", ".zst", ".zstd", ".snappy", ".zip")
_ZEROED_BLOCK = "\0" * 512

Item = TypeVar("Item")


class NotText(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is a binary, damaged or UTF-16 file, not plain or UTF-8 text")


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ``.csv`` for ``a.CSV.gz``."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any failure to read ``source`` into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except EOFError:
        raise InputError(f"{source} is a truncated archive: it ends too early. Copy or download it again") from None
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8") from None
    except Exception as error:  # Each decompressor and parser has error types of its own.
        raise InputError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, decompressed. Failures inside the block count as failures to read it."""
    with reading(path):
        if path.suffix.lower() != ".zip":
            with xopen(path, "rb", threads=0) as file:
                yield file
            return
        with ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files, not one. Unpack it, and give the folder")
            with archive.open(names[0]) as member:
                yield member


def read_blocks(path: Path, size: int) -> Iterator[str]:
    """The text in blocks, with every line end as a newline."""
    with open_binary(path) as binary, TextIOWrapper(binary, "utf-8", "replace") as file:
        while block := file.read(size):
            yield block.replace("\ufeff", "")  # Files joined with cat have byte order marks inside, too.


def read_lines(path: Path, errors: str) -> Iterator[str]:
    """The lines with their own ends. ``errors`` is as for ``open``."""
    with open_binary(path) as binary, TextIOWrapper(binary, "utf-8", errors, newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, MOST_TEXT + 1), ""), 1):
            if "\0" in line and (number == 1 or _ZEROED_BLOCK in line):
                raise NotText(path)
            if len(line) > MOST_TEXT:
                raise InputError(f"{path}, line {number}: longer than the limit of {MOST_TEXT:,} characters")
            yield line.removeprefix("\ufeff")


def take_sample(items: Iterator[Item], size: Callable[[Item], int]) -> list[Item]:
    """Take the first items: enough to judge a file by, and few enough to hold."""
    sample, total = [], 0
    for item in items:
        sample.append(item)
        total += size(item)
        if len(sample) == _SAMPLE_ITEMS or total >= _SAMPLE_TEXT:
            break
    return sample
