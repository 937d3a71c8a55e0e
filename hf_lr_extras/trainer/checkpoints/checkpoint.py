"""A checkpoint as a run reads it: its record, its manifest and its place in the run."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from hf_lr_extras.files import read_json
from hf_lr_extras.plan import record as records
from hf_lr_extras.plan.continuation import Progress
from hf_lr_extras.plan.record import Origin, Record
from hf_lr_extras.trainer.checkpoints import migration, store


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    manifest: dict[str, Any]
    record: Record

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """A checkpoint of any release or of the stock Trainer, or the output folder of a finished run."""
        step = read_json(folder / store.TRAINER_STATE).get("global_step", 0)
        return cls(folder, step, store.read_manifest(folder), records.load(folder) or migration.record_of(folder))

    def progress(self, with_rates: bool = False) -> Progress:
        """Reading the rates imports torch."""
        if not with_rates:
            return Progress(self.record, self.step, self.manifest.get("position", self.step) or 0, [])
        saved = import_module("torch").load(self.folder / "scheduler.pt", weights_only=True)
        return Progress(self.record, self.step, saved["last_epoch"], list(map(float, saved["_last_lr"])))

    def is_in(self, run_dir: Path) -> bool:
        return self.folder.resolve().parent == run_dir.resolve()

    def as_origin(self) -> Origin:
        """The checksum covers the weights and the optimizer's state, so a run that is trained anew has another."""
        names = [name for name in store.file_names(self.folder) if name.endswith(store.TENSOR_FILES)]
        digests = read_json(self.folder / store.CHECKSUMS) or store.checksums(self.folder, names)
        checksum = xxh3_64_hexdigest(repr([digests.get(name) for name in names]).encode())
        return Origin(str(self.folder.resolve()), checksum)

    def origin_of_run_in(self, run_dir: Path) -> Origin | None:
        """The origin of a run that goes on from this checkpoint into ``run_dir``."""
        return self.record.origin if self.is_in(run_dir) else self.as_origin()
