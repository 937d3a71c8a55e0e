"""Checkpoint folders that are whole or ignored: marking, checking, finding and rotating them."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_lr_extras.settings import InputError

FORMAT_VERSION = 1
MANIFEST = "hf_lr_extras.json"
UNFINISHED = "UNFINISHED"
"""This file is in a folder from before its first byte is written until all processes have finished."""

_SET_ASIDE, _TRASH = "replaced-", ".deleting-"
_ARCHIVES = (".pt", ".pth", ".bin")
_PARTS = {
    "weights": ("*.safetensors", "*/*.safetensors", "pytorch_model*", "adapter_model*", "global_step*"),
    "optimizer state (optimizer.pt)": ("optimizer*", "global_step*"),
    "scheduler state (scheduler.pt)": ("scheduler.pt", "global_step*"),
    "random state (rng_state.pth)": ("rng_state*.pth",),
    "trainer_state.json": ("trainer_state.json",),
}


def read_manifest(folder: Path) -> dict[str, Any]:
    """What we record beside the stock files; empty for a checkpoint of the stock Trainer."""
    manifest = json.loads((folder / MANIFEST).read_text()) if (folder / MANIFEST).exists() else {}
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a later hf-lr-extras; upgrade to open it")
    return manifest


def defect(folder: Path) -> str | None:
    """Why a run cannot be resumed exactly from ``folder``, or ``None`` if it can."""
    if not folder.is_dir():
        return "there is no such folder"
    if (folder / UNFINISHED).exists():
        return "its save was interrupted"
    for part, patterns in _PARTS.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return f"it has no {part}"
    for file in folder.iterdir():
        try:
            if file.name in (MANIFEST, "trainer_state.json"):
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                safe_open(file, "numpy")
            elif file.suffix in _ARCHIVES:
                zipfile.ZipFile(file).close()
        except (ValueError, SafetensorError, zipfile.BadZipFile):
            return f"{file.name} is cut short or damaged"
    for name, size in read_manifest(folder).get("files", {}).items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or has changed size"
    return None


def newest_first(run_dir: Path) -> list[Path]:
    """Every checkpoint folder of a run, whole or not."""
    named = ((re.fullmatch(rf"({_SET_ASIDE})?checkpoint-(\d+)", path.name), path) for path in run_dir.glob("*"))
    return [path for *_, path in sorted(((int(m[2]), not m[1], p) for m, p in named if m and p.is_dir()), reverse=True)]


def begin(folder: Path) -> None:
    """Start an empty, marked folder. A whole checkpoint of the same name is kept aside until ``rotate``."""
    if folder.exists() and defect(folder) is None:
        aside = folder.with_name(_SET_ASIDE + folder.name)
        discard(aside)
        folder.rename(aside)
    discard(folder)
    folder.mkdir(parents=True)
    (folder / UNFINISHED).touch()


def finish(folder: Path, record: dict[str, Any]) -> None:
    """Write the manifest, flush everything to the disk, and only then remove the mark."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    tensors = [path for path in files if path.suffix in (*_ARCHIVES, ".safetensors", ".distcp")]
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in tensors if path.name != "training_args.bin"}
    manifest = {"format_version": FORMAT_VERSION, **record, "files": sizes}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, default=str))
    for path in (*files, folder / MANIFEST):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    (folder / UNFINISHED).unlink()
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def discard(folder: Path) -> None:
    """Delete a folder so that no half of it is ever seen under its name."""
    if folder.exists():
        trash = folder.with_name(_TRASH + folder.name)
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(folder.rename(trash), ignore_errors=True)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Clear away interrupted saves and keep ``limit`` checkpoints, among them the best and the whole ``newest``."""
    for trash in newest.parent.glob(_TRASH + "*"):
        shutil.rmtree(trash, ignore_errors=True)
    discard(newest.with_name(_SET_ASIDE + newest.name))
    for folder in newest_first(newest.parent):
        if (folder / UNFINISHED).exists():
            discard(folder)
    if limit and limit > 0:
        kept = {newest.name, Path(best or newest).name}
        others = [folder for folder in newest_first(newest.parent) if folder.name not in kept]
        others.sort(key=lambda folder: (defect(folder) is None, folder.stat().st_mtime), reverse=True)
        for folder in others[max(limit - len(kept), 0) :]:
            discard(folder)
