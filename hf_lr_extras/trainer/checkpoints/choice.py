"""Choosing the checkpoint to go on from. The Trainer and every command choose by this one rule. No torch."""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint


class CheckpointCheck(NamedTuple):
    """How to verify a checkpoint: across which processes, and with or without its checksums and optimizer."""

    gather: Callable[[list[Any]], list[Any]] = list
    """Joins the lists of all processes."""
    verify_checksums: bool = False
    needs_optimizer: bool = False
    """True for a resume."""

    def defect(self, folder: Path) -> str | None:
        """Why any process cannot use ``folder``."""
        found = self.gather([store.defect(folder, self.verify_checksums, self.needs_optimizer)])
        return next(filter(None, found), None)


FOR_READING = CheckpointCheck()
"""One process that wants only a checkpoint's record."""


def read_request(flag: Any) -> Path | bool | None:
    """``resume_from_checkpoint`` as a folder, a switch or nothing. From the command line, a switch comes as text."""
    switches = {"none": None, "false": False, "true": True}
    return switches.get(str(flag).lower(), Path(str(flag)).expanduser())


def choose(request: Path | bool | None, run_dir: Path, check: CheckpointCheck) -> Checkpoint | None:
    """The checkpoint that is named, which has to be whole; or for ``True``, the run's newest."""
    if not request:
        return None
    if request is True:
        if (checkpoint := newest(run_dir, check)) is None:
            raise InputError(f"No valid checkpoint found in output directory ({run_dir})")
        return checkpoint
    if defect := check.defect(request):
        raise InputError(f"cannot resume from {request}: {defect}")
    return Checkpoint.open(request)


def newest(run_dir: Path, check: CheckpointCheck) -> Checkpoint | None:
    """The newest checkpoint that is whole and healthy, or else the newest whole one. A resume logs why."""
    diverged, log = [], logger.warning if check.needs_optimizer else logger.debug
    for name in check.gather([[folder.name for folder in store.newest_first(run_dir)]])[0]:
        folder = run_dir / name
        if defect := check.defect(folder):
            log("Skipping %s: %s.", folder, defect)
        elif store.diverged(folder):
            log("%s was saved after the run had diverged; looking for an earlier one.", folder)
            diverged.append(folder)
        else:
            return Checkpoint.open(folder)
    return Checkpoint.open(diverged[0]) if diverged else None


def check_cooldown_abandons_nothing(start: Checkpoint, run_dir: Path) -> None:
    """In the run's own folder, a cooldown's checkpoints would replace the later ones, or rotate them out."""
    if not start.is_in(run_dir) or start.record.cooldown:
        return
    for later in takewhile(lambda folder: folder.name != start.folder.name, store.newest_first(run_dir)):
        if not store.defect(later, verify_checksums=False) and not store.diverged(later):
            raise InputError(f"a cooldown from {start.folder} would abandon {later}; give it another output_dir")
