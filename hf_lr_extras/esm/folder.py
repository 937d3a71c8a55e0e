"""The output folder belongs to one run: the same command continues it, and no other may overwrite it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import newest_first

FORMAT_VERSION = 1
RUN, TRAIN_RESULTS, EVAL_RESULTS = "run.json", "train_results.json", "eval_results.json"
ORIGIN = "went_on_from"


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write the file whole or not at all."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    with unfinished.open("w") as file:
        json.dump(values, file, indent=2, default=str)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=5)
    except Timeout:
        raise InputError(
            f"another process is training into {folder}. Processes share a run only if `accelerate launch` or "
            "`torchrun` starts them together"
        ) from None
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {folder}: {error.strerror}") from None
    with lock:
        yield


def holds_a_model(folder: Path) -> bool:
    return bool(newest_first(folder)) or any((folder / name).exists() for name in (TRAIN_RESULTS, "config.json"))


def check_same_run(folder: Path, identity: dict[str, Any]) -> None:
    """Refuse a folder that holds the work of any run but this one."""
    if not holds_a_model(folder):
        return
    saved = read_json(folder / RUN)
    if not saved:
        raise InputError(
            f"{folder} already holds a model or checkpoints of another program; choose another --output_dir"
        )
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later hf-lr-extras; upgrade to continue it")
    if changes := [f"{key} was {saved[key]} and is now {now}" for key, now in identity.items() if saved[key] != now]:
        hint = " (the data is the training proteins, after clusters and validation)" * (
            saved["data"] != identity["data"]
        )
        raise InputError(f"{folder} holds a different run: {'; '.join(changes)}{hint}. Choose another --output_dir")


def claim(folder: Path, identity: dict[str, Any]) -> None:
    write_json(folder / RUN, {"format_version": FORMAT_VERSION, **identity})
