"""Saving a checkpoint on all processes together: when it is due, on a signal, or when the last one is too old."""

import io
import math
import pickle
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_lr_extras.log import logger
from hf_lr_extras.plan import record
from hf_lr_extras.settings import converted
from hf_lr_extras.trainer.checkpoints import saved_arguments, store
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint
from hf_lr_extras.trainer.checkpoints.choice import CheckpointCheck
from hf_lr_extras.trainer.checkpoints.preemption import EXIT_STATUS, Listener
from hf_lr_extras.trainer.checkpoints.rises import LossWatch
from hf_lr_extras.trainer.launch import on_any_process
from hf_lr_extras.trainer.overriding import overriding

_MOST_UNREAD_LOSSES = 500
_WRITER = re.compile(r"(?:/__|pp_rank_|_state_)(\d+)[_.]")
"""The rank in the name of a file that each process writes for itself."""


def resuming_processes() -> CheckpointCheck:
    """All processes, about to resume. One process on each machine reads the whole checkpoint."""
    return CheckpointCheck(gather_object, verify_checksums=PartialState().is_local_main_process, needs_optimizer=True)


class Reasons(NamedTuple):
    """Why a checkpoint may be needed before it is due."""

    terminated: bool
    interrupted: bool
    overdue: bool


class Saver:
    def __init__(self, trainer: Any, seconds_between_saves: float = math.inf) -> None:
        self.trainer, self.seconds_between_saves = trainer, seconds_between_saves
        self._device = trainer.args.device  # That property is too slow to read at each step.
        self.is_saving = False
        self.last: Path | None = None
        self.last_healthy: Path | None = None
        self._listener, self._saved_at = Listener(), time.monotonic()
        self.loss_watch = LossWatch()
        self._unread_losses: dict[int, torch.Tensor] = {}
        self._summed_before: torch.Tensor | float = 0.0
        self._noted_step = 0
        self.voted: Reasons | None = None
        """What all processes have agreed on during this step, if they have voted."""

    @property
    def _run_saves(self) -> bool:
        return self.trainer.args.enable_jit_checkpoint or self.trainer.args.save_strategy != "no"

    def listening(self) -> AbstractContextManager[None]:
        return self._listener.listening() if self._run_saves else nullcontext()

    def resume(self, start: Checkpoint) -> None:
        """Go on from a checkpoint, and say so if the loss had risen before it was saved."""
        folder, self._noted_step = start.folder, start.step
        self._note_saved(folder)
        self.loss_watch = converted("loss_watch", LossWatch, start.manifest.get("loss_watch", {}))
        for rise in self.loss_watch.worth_keeping():
            if rise.checkpoint and (folder.parent / rise.checkpoint).is_dir():
                logger.warning(
                    "%s, before %s was saved. To go back to before the rise, resume from %s.",
                    *(rise, folder, folder.parent / rise.checkpoint),
                )

    @contextmanager
    def noting_loss(self, summed_loss: torch.Tensor) -> Iterator[None]:
        """Surrounds the logging after a step. ``summed_loss`` is the loop's sum, which a log sets back to 0."""
        step = self.trainer.state.global_step
        if not self._run_saves or step in (self._noted_step, 0):
            yield
            return
        self._noted_step, self._unread_losses[step] = step, summed_loss - self._summed_before
        if len(self._unread_losses) >= _MOST_UNREAD_LOSSES:
            self._read_losses()
        yield
        self._summed_before = summed_loss.clone()

    def _read_losses(self) -> None:
        """Losses wait on the device, so that a step does not wait for its own."""
        if self._unread_losses:
            losses = self.trainer.accelerator.reduce(torch.stack([*self._unread_losses.values()]), "mean")
            self.loss_watch.extend(zip(self._unread_losses, losses.tolist(), strict=True))
            self._unread_losses = {}

    def _checkpoints_before_rises(self, run_dir: Path) -> list[Path]:
        self._read_losses()
        rises = self.loss_watch.worth_keeping()
        for rise in rises:
            if rise.checkpoint is None and (good := store.newest_healthy(run_dir, before_step=rise.step - 1)):
                rise.checkpoint = good.name
                logger.warning("%s. %s is the last checkpoint before that, and is kept.", rise, good)
        return [run_dir / rise.checkpoint for rise in rises if rise.checkpoint]

    def _note_saved(self, folder: Path) -> None:
        """Take ``folder`` as the run's newest checkpoint."""
        self.last, self._saved_at = folder, time.monotonic()
        if not store.diverged(folder):
            self.last_healthy = folder

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        """Surround the stock save. Nothing is deleted or uploaded before every process has written its part."""
        trainer, args = self.trainer, self.trainer.args
        before_rises = self._checkpoints_before_rises(folder.parent)
        entries = {**trainer.manifest_entries(), "healthy": trainer.is_healthy(), "loss_watch": asdict(self.loss_watch)}
        if args.should_save:
            store.begin(folder)
        trainer.accelerator.wait_for_everyone()
        try:
            with overriding(args, save_total_limit=None, push_to_hub=False), overriding(self, is_saving=True):
                yield
            if trainer.replay is not None and not args.save_only_model:
                trainer.replay.save(folder)
            sealed = self._seal_shards(folder)
            if args.should_save:
                torch.save(args, folder / saved_arguments.FILE)
                trainer.plan.record.save(folder)
                store.finish(folder, entries, sealed)
        except Exception:
            if args.should_save:  # On a full disk, discarding gives the space back.
                store.discard(folder)
            raise
        if args.should_save:
            store.rotate(folder, args.save_total_limit, trainer.state.best_model_checkpoint, before_rises)
        trainer.accelerator.wait_for_everyone()
        self._note_saved(folder)

    def _seal_shards(self, folder: Path) -> dict[str, str]:
        """Each process flushes the files that it wrote and takes their checksums, while they are in its page cache."""
        args = self.trainer.args
        if args.world_size == 1:
            return {}
        self.trainer.accelerator.wait_for_everyone()
        writers = {name: _WRITER.search(name) for name in store.file_names(folder)}
        own = [name for name, writer in writers.items() if writer and int(writer[1]) == args.process_index]
        return dict(gather_object(list(store.seal(folder, own).items())))

    def _own_reasons(self) -> Reasons:
        received, overdue = self._listener.received, time.monotonic() - self._saved_at >= self.seconds_between_saves
        return Reasons(signal.SIGTERM in received, signal.SIGINT in received, overdue)

    def vote_beside(self, flag: torch.Tensor) -> bool:
        """Whether any process has set ``flag``. The reasons to save share that vote, so a step needs no second one."""
        is_set, *reasons = on_any_process([flag, *self._own_reasons()], self._device)
        self.voted = Reasons(*reasons)
        return is_set

    def save_if_interrupted_or_overdue(self, folder_of_step: Callable[[], Path], save: Callable[[], None]) -> None:
        """Every process calls this between steps. After a signal, the run stops once it is saved."""
        trainer = self.trainer
        if not self._run_saves or trainer.control.should_training_stop:
            return
        voted, self.voted = self.voted, None
        terminated, interrupted, overdue = voted or on_any_process(self._own_reasons(), self._device)
        if (terminated or interrupted or overdue) and self.last != folder_of_step():
            save()
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        if not (terminated or interrupted):
            return
        cause = "Ctrl-C" if interrupted else "SIGTERM"
        logger.warning("Stopped by %s at step %d, saved in %s.", cause, trainer.state.global_step, self.last)
        if interrupted:
            raise KeyboardInterrupt
        if not trainer.args.enable_jit_checkpoint:
            raise SystemExit(EXIT_STATUS)
        trainer.control.should_training_stop = True

    def save_record(self, folder: Path) -> None:
        """Put the run's record beside a saved model, unless a file of the user's has that name."""
        is_free = record.read_saved(folder) or not (folder / record.FILE).exists()
        if self.trainer.args.should_save and is_free and hasattr(self.trainer, "plan"):
            folder.mkdir(parents=True, exist_ok=True)
            self.trainer.plan.record.save(folder)

    def leave_logs(self, run_dir: Path) -> None:
        """A run that saved no checkpoint at its end leaves its logs and flags, for ``compare`` and ``forecast``."""
        state, args = self.trainer.state, self.trainer.args
        if not args.should_save or (self.last and self.last.name.endswith(f"-{state.global_step}")):
            return
        try:
            pickled = io.BytesIO()
            torch.save(args, pickled)
            run_dir.mkdir(parents=True, exist_ok=True)
            state.save_to_json(str(run_dir / store.TRAINER_STATE))
            (run_dir / saved_arguments.FILE).write_bytes(pickled.getvalue())
        except (OSError, TypeError, AttributeError, pickle.PicklingError) as error:  # The trained model matters more.
            logger.warning("The run's logs were not saved in %s: %s", run_dir, error)
