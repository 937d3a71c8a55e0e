"""The record of a run: everything that makes it this run and no other."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from hf_lr_extras.files import read_json, write_json
from hf_lr_extras.plan.cooldown import Cooldown
from hf_lr_extras.plan.stages import Stage
from hf_lr_extras.settings import InputError, converted

FILE, FORMAT_VERSION = "run.json", 2


@dataclass(frozen=True)
class DataSplit:
    """The data of a pretraining run, and its division into training and held-out proteins."""

    flags: dict[str, Any]
    """The flags that name the files, by absolute paths, and say how to read and divide them."""
    training_digest: str
    validation_digest: str | None = None
    """The digest of the validation files: empty if there are none, ``None`` if an older release did not record it."""
    boundary: int | None = None
    """Without validation files, the highest hash of a held-out protein or cluster."""


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run branched from."""

    path: str
    checksum: str | None = None


@dataclass(frozen=True)
class Record:
    typed: dict[str, Any]
    """The flags that were typed, when the run began or whenever it went on."""
    defaults: dict[str, Any]
    """The defaults that the run began with."""
    steps_per_epoch: int | Fraction | None = None
    fixed_steps: int | None = None
    """The length, where the flags do not decide it: a time that was turned into steps, or a trainer's own choice."""
    warmup_basis: int | None = None
    """The run's length before it was extended. A warm-up that is given as a share is computed from this length."""
    cooldown: Cooldown | None = None
    before_cooldown: "Record | None" = None
    """The record of the checkpoint that the cooldown started from."""
    origin: Origin | None = None
    named_start: str | None = None
    """A checkpoint of the run itself that a command has named, so that the same command can be given again."""
    model: str | None = None
    """For pretraining: the preset, the shape, or the name of the first weights."""
    stages: tuple[Stage, ...] = ()
    splits: tuple[DataSplit, ...] = ()
    """For pretraining: the data of the runs that this one branched from, and last its own."""

    @property
    def values(self) -> dict[str, Any]:
        return self.defaults | self.typed

    def save(self, folder: Path) -> None:
        fields = TypeAdapter(Record).dump_python(self, mode="json", fallback=str)
        # The key "data" marks a run.json as ours, and a value there marks a pretraining run.
        digest = self.splits[-1].training_digest if self.splits else None
        write_json(folder / FILE, {"format_version": FORMAT_VERSION, "data": digest, **fields})


def read_saved(folder: Path) -> dict[str, Any]:
    """The content of a ``run.json`` that any release wrote. Empty if there is none, or if it is someone else's."""
    try:
        saved = read_json(folder / FILE)
    except (ValueError, OSError):
        return {}
    if not (isinstance(saved, dict) and {"format_version", "data"} <= saved.keys()):
        return {}
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later hf-lr-extras; upgrade to open it")
    return saved


def load(folder: Path) -> Record | None:
    """The record in a folder, if it has one of the current version."""
    saved = read_saved(folder)
    return converted(str(folder / FILE), Record, saved) if saved.get("format_version") == FORMAT_VERSION else None
