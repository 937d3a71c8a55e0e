"""Where a run stands in its data, and going back there."""

import math
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerState
from transformers.trainer_utils import has_length

from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.trainer.checkpoints.feeds import IndexedFeed, StreamFeed, unchanged
from hf_lr_extras.trainer.checkpoints.generators import plain
from hf_lr_extras.trainer.checkpoints.preemption import SignalIgnoringLoader

NO_EPOCH_LEFT = sys.maxsize, 0


def can_replay(loader: Any) -> bool:
    """Other kinds of loader, and those without automatic batching, look after their own position."""
    inner = getattr(loader, "base_dataloader", loader)
    return type(inner) in (DataLoader, SignalIgnoringLoader) and inner.batch_sampler is not None


class _Once(IterableDataset):
    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class Replay:
    def __init__(self, loader: Any, args: Any) -> None:
        self.args, self.length = args, len(loader) if has_length(loader) else None
        streamed = isinstance(loader.dataset, IterableDataset) or type(loader) is DataLoaderDispatcher
        seed = args.seed if args.data_seed is None else args.data_seed
        self.feed = (StreamFeed if streamed else IndexedFeed)(loader, seed, args.process_index)
        self.epoch_starts = [0]
        """The step at which each epoch began. Once an epoch has ended, with its evaluation, the next one is listed."""
        self.taken, self.exhausted, self._step = 0, False, 0
        self._at_epoch_end = False
        self.run_has_ended = False
        self._saved: dict[str, Any] = {}
        self._entered: Iterator[Any] | None = None

    def _batching(self) -> list[int | None]:
        args = self.args
        return [self.length, args.train_batch_size, args.gradient_accumulation_steps, args.world_size]

    def _file(self, folder: Path) -> Path:
        return folder / f"data_state_{self.args.process_index}.pth"

    def position(self) -> dict[str, Any]:
        return {"batching": self._batching(), "epoch_starts": self.epoch_starts, "at_epoch_end": self._at_epoch_end}

    def save(self, folder: Path) -> None:
        self.feed.generators.search()
        torch.save(plain({**self.feed.marks, "at_checkpoint": self.feed.generators.states()}), self._file(folder))

    def note_step_or_epoch_end(self, step: int, run_ends: bool) -> None:
        """Note the end of a step, or if no step has been made since the last call, the end of an epoch."""
        # An epoch that was stopped early is not recorded as ended, so a resume continues it.
        cut_short = run_ends and not self.exhausted and self.taken != self.length
        self._at_epoch_end, self._step = step == self._step, step
        if self._at_epoch_end and not cut_short:
            self.epoch_starts.append(step)

    def locate(self, folder: Path, state: TrainerState, run_has_ended: bool) -> tuple[int, int]:
        """The epoch that a checkpoint is in, and how many of its batches are done."""
        record, step = store.read_manifest(folder).get("data", {}), state.global_step
        self._step, self.run_has_ended = step, run_has_ended
        # All that can be left of a run that has ended is the evaluation of its last epoch.
        if run_has_ended and (record.get("at_epoch_end", True) or self.args.eval_strategy != "epoch"):
            return NO_EPOCH_LEFT
        accumulation = self.args.gradient_accumulation_steps
        if record.get("batching") == self._batching():
            self.epoch_starts = list(record["epoch_starts"])
            if self._file(folder).exists():
                self._saved = torch.load(self._file(folder), weights_only=True)
        elif self.length:
            self.epoch_starts = list(range(0, step + 1, math.ceil(self.length / accumulation)))
        if (version_1 := folder / f"collator_rng_{self.args.process_index}.pth").exists():
            states = torch.load(version_1, weights_only=True)[0]
            self._saved = {"before_last_fetch": dict(zip(("python", "numpy", "torch"), states, strict=True))}

        if self.args.ignore_data_skip:
            self.epoch_starts[-1] = step
        elif isinstance(self.feed, StreamFeed):
            self._read_again(self.feed, step)
        else:
            self.taken = self._batches_in(step - self.epoch_starts[-1])
        return len(self.epoch_starts) - 1, self.taken

    def _batches_in(self, steps: int) -> int:
        return min(steps * self.args.gradient_accumulation_steps, self.length or 2**63)

    def _read_again(self, feed: StreamFeed, step: int) -> None:
        """Go through every pass up to ``step``. Where a checkpoint does not list the passes, this finds them."""
        logger.info("Reading the iterable dataset up to step %d.", step)
        starts, epoch = self.epoch_starts, 0
        while starts[epoch] < step or epoch + 1 < len(starts):
            is_last = epoch + 1 == len(starts)
            wanted = self._batches_in((step if is_last else starts[epoch + 1]) - starts[epoch])
            batches = feed.batches(epoch, self._saved if is_last else None)
            taken = sum(1 for _ in islice(batches, wanted))
            reached = starts[epoch] + math.ceil(taken / self.args.gradient_accumulation_steps)
            if wanted and not taken:
                raise InputError(f"the dataset ends at step {reached}, before the checkpoint's step {step}")
            if is_last and reached == step:
                self._entered, self.taken = batches, taken
                return
            if is_last:
                starts.append(reached)
            epoch += 1

    def epoch(self, epoch: int, resumed: bool) -> Iterable[Any]:
        """What the stock loop takes the epoch's batches from."""
        if resumed:
            self.feed.restore(self._saved.get("at_checkpoint", {}))
        else:
            self.taken = 0
        self.exhausted, done = False, self.taken
        entered, self._entered = self._entered, None
        batches = iter(()) if self.run_has_ended else self._counted(epoch, entered)
        if not done:
            return batches
        # The stock loop skips the batches that are done, of a loader. It gets placeholders for them.
        padded = _Once(chain(repeat(None, done), batches))
        return DataLoader(padded, batch_size=None, collate_fn=unchanged, generator=torch.Generator())

    def _counted(self, epoch: int, entered: Iterator[Any] | None) -> Iterator[Any]:
        if isinstance(self.feed, IndexedFeed):
            batches = self.feed.batches(epoch, self.taken, self._saved)
        else:
            batches = entered or self.feed.batches(epoch)
        for batch in batches:
            self.taken += 1
            yield batch
        self.exhausted = True
