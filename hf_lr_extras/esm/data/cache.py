"""Files that are made once, and made again if they are found damaged. Each ends with a checksum of the rest."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from xxhash import xxh3_128, xxh3_128_hexdigest

from hf_lr_extras.files import write_whole
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError

_CHECKSUM_BYTES = 16
_BLOCK = 1 << 20


class _Summing(io.RawIOBase):
    """Passes what is written on to ``file``, and into a checksum."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.checksum = file, xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        return self.file.write(data)


def is_intact(path: Path) -> bool:
    """Whether the file exists and matches its checksum. It is read once, from start to end."""
    checksum = xxh3_128()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size - _CHECKSUM_BYTES
            for start in range(0, size, _BLOCK):
                checksum.update(file.read(min(_BLOCK, size - start)))
            return file.read() == checksum.digest()
    except OSError:
        return False


def cached(cache_dir: Path, key: Any, suffix: str, write: Callable[[io.RawIOBase], None]) -> Path:
    """The file for ``key``, written by ``write(file)`` if need be.

    It gets its name only when whole. Of several processes, one writes and the others wait.
    """
    path = cache_dir / (xxh3_128_hexdigest(json.dumps(key).encode()) + suffix)
    if is_intact(path):
        return path
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if is_intact(path):
                return path
            if path.exists():
                logger.warning("%s is damaged, and is prepared again.", path)
                path.unlink()
            with write_whole(path) as file:
                write(summing := _Summing(file))
                file.write(summing.checksum.digest())
    except OSError as error:  # The readers turn their own failures into InputError.
        raise InputError(f"cache_dir: cannot write to {cache_dir}: {error.strerror or error}") from None
    return path
