"""Writing files so that a crash or a full disk leaves the old one or the new one, never a part."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_CANNOT_FLUSH = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM, errno.EROFS)


def flush(path: Path) -> None:
    """Wait until a file or folder is on the disk, where the file system offers that. Any other failure is raised."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


@contextmanager
def write_whole(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for writing that gets the name ``path`` only once it is whole."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            yield file
        flush(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    with write_whole(path) as file:
        file.write(json.dumps(values, indent=2, default=str).encode())


def read_json(path: Path) -> Any:
    """The file's content; an empty dictionary if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}
