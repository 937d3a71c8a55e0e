"""Checkpoint folders on the disk: marking, checking, listing and rotating them."""

import json
import re
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64

from hf_lr_extras.files import flush, read_json, write_json
from hf_lr_extras.plan import record
from hf_lr_extras.settings import InputError

FORMAT_VERSION = 3
MANIFEST, CHECKSUMS, TRAINER_STATE = "hf_lr_extras.json", "checksums.json", "trainer_state.json"
UNFINISHED = "UNFINISHED"
"""This file is in a folder from before its first byte is written until all processes have finished."""

TENSOR_FILES = (".pt", ".pth", ".safetensors", ".distcp")

_SET_ASIDE, _TRASH = "replaced-", ".deleting-"
_PARTS = {
    "weights": ("*.safetensors", "*/*.safetensors", "pytorch_model*", "adapter_model*", "global_step*"),
    "optimizer state (optimizer.pt)": ("optimizer*", "global_step*"),
    "scheduler state (scheduler.pt)": ("scheduler.pt", "global_step*"),
    TRAINER_STATE: (TRAINER_STATE,),
}


def read_manifest(folder: Path) -> dict[str, Any]:
    """What we record beside the stock files; empty for a checkpoint of the stock Trainer."""
    try:
        manifest = read_json(folder / MANIFEST)
    except ValueError:
        raise InputError(f"{folder / MANIFEST} is cut short or damaged") from None
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a later hf-lr-extras; upgrade to open it")
    return manifest


def _checksum(file: Path) -> str:
    digest, block = xxh3_64(), memoryview(bytearray(1 << 18))
    with file.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(_checksum, (folder / name for name in names)), strict=True))


def damage(folder: Path, only: str = "*") -> str | None:
    """Which file, of those that match ``only``, is no longer what was saved. ``None`` if there are no checksums."""
    try:
        saved = {name: digest for name, digest in read_json(folder / CHECKSUMS).items() if Path(name).match(only)}
    except ValueError:
        return f"{CHECKSUMS} is cut short or damaged"
    found = checksums(folder, (name for name in saved if (folder / name).is_file()))
    for name, digest in saved.items():
        if found.get(name) != digest:
            return f"{name} is missing, damaged or edited: it does not match {CHECKSUMS}"
    return None


def defect(folder: Path, verify_checksums: bool = True, needs_optimizer: bool = True) -> str | None:
    """Why a run cannot be resumed from ``folder``, or ``None`` if it can."""
    if not folder.is_dir():
        return "there is no such folder"
    if (folder / UNFINISHED).exists():
        return "its save was interrupted"
    for part, patterns in _PARTS.items():
        if (needs_optimizer or part == TRAINER_STATE) and not any(any(folder.glob(pattern)) for pattern in patterns):
            return f"it has no {part}"
    if found := damage(folder) if verify_checksums else damage(folder, MANIFEST) or damage(folder, record.FILE):
        return found
    for file in folder.iterdir():
        try:
            if file.name in (MANIFEST, TRAINER_STATE):
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                safe_open(file, "numpy")
            elif file.suffix in (".pt", ".pth", ".bin") and not (folder / CHECKSUMS).exists():
                with zipfile.ZipFile(file) as archive:
                    if verify_checksums and archive.testzip():
                        raise zipfile.BadZipFile
        except (ValueError, SafetensorError, zipfile.BadZipFile):
            return f"{file.name} is cut short or damaged"
    manifest = read_manifest(folder)
    if manifest.get("format_version", 0) >= 2 and not (folder / CHECKSUMS).exists():
        return f"it has no {CHECKSUMS}"
    for name, size in manifest.get("files", {}).items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or has changed size"
    return None


def diverged(folder: Path) -> bool:
    """Whether a whole checkpoint was saved from a model that had stopped working."""
    return not read_manifest(folder).get("healthy", True)


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def newest_first(run_dir: Path) -> list[Path]:
    """Every checkpoint folder of a run, whole or not. A folder that was set aside comes after its replacement."""
    named = [path for path in run_dir.glob("*") if re.fullmatch(rf"({_SET_ASIDE})?checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, named), key=lambda folder: (-step_of(folder), folder.name))


def newest_healthy(run_dir: Path, before_step: int) -> Path | None:
    earlier = (folder for folder in newest_first(run_dir) if step_of(folder) < before_step)
    return next(
        (folder for folder in earlier if not defect(folder, verify_checksums=False) and not diverged(folder)), None
    )


def begin(folder: Path) -> None:
    """Start an empty, marked folder. A whole checkpoint of the same name is kept aside until ``rotate``."""
    if defect(folder, verify_checksums=False) is None:
        aside = folder.with_name(_SET_ASIDE + folder.name)
        discard(aside)
        folder.rename(aside)
    discard(folder)
    folder.mkdir(parents=True)
    (folder / UNFINISHED).touch()


def file_names(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != UNFINISHED)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def seal(folder: Path, names: list[str]) -> dict[str, str]:
    """Flush files to the disk, and work out their checksums during that wait."""
    with ThreadPoolExecutor(4) as threads:
        flushed = threads.map(flush, [folder / name for name in names])
        digests = checksums(folder, names)
        list(flushed)
    return digests


def finish(folder: Path, entries: dict[str, Any], sealed: dict[str, str]) -> None:
    """Write the manifest, seal every file that is not ``sealed`` yet, and only then remove the mark."""
    sizes = {name: (folder / name).stat().st_size for name in file_names(folder)}
    large = {name: size for name, size in sizes.items() if name.endswith(TENSOR_FILES)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **entries, "files": large})
    names = [*sizes, MANIFEST]
    digests = sealed | seal(folder, [name for name in names if name not in sealed])
    write_json(folder / CHECKSUMS, {name: digests[name] for name in names})
    (folder / UNFINISHED).unlink()
    flush(folder)
    flush(folder.parent)


def discard(folder: Path) -> None:
    """Delete a folder so that no half of it is ever seen under its name."""
    if folder.exists():
        trash = folder.with_name(_TRASH + folder.name)
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(folder.rename(trash), ignore_errors=True)


def rotate(newest: Path, limit: int | None, best: str | None, before_rises: Sequence[Path] = ()) -> None:
    """Clear away interrupted saves, and keep ``limit`` checkpoints.

    The whole ``newest``, the best and the newest healthy one stay, even where that is more than the limit. So does
    the first of ``before_rises``; the others stay if that makes no more than one checkpoint over the limit.
    """
    run_dir = newest.parent
    for trash in run_dir.glob(f"{_TRASH}*checkpoint-*"):
        shutil.rmtree(trash, ignore_errors=True)
    for folder in newest_first(run_dir):
        if (folder / UNFINISHED).exists():
            discard(folder)

    others = [folder for folder in newest_first(run_dir) if folder != newest]
    others.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
    usable = [folder for folder in others if defect(folder, verify_checksums=False) is None and not diverged(folder)]
    kept = {newest, *(folder for folder in others if best and folder.resolve() == Path(best).resolve())}
    if diverged(newest):
        kept.add(next((folder for folder in usable if damage(folder) is None), newest))
    for number, folder in enumerate(folder for folder in before_rises if folder in others):
        if number == 0 or len(kept) <= (limit or 0):
            kept.add(folder)

    replaced = newest.with_name(_SET_ASIDE + newest.name)
    if replaced not in kept:
        discard(replaced)
    if limit and limit > 0:
        spare = [folder for folder in dict.fromkeys(usable + others) if folder not in kept and folder != replaced]
        for folder in spare[max(limit - len(kept), 0) :]:
            discard(folder)
