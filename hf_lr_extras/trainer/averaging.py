"""The weight average of a Trainer's run, from its first update to the final model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_lr_extras.ema import saving
from hf_lr_extras.ema.average import WeightAverage
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.engines import sharding_engine
from hf_lr_extras.trainer.sharding import free_gathered_weights

LOG_KEY = "eval_ema_updates"
"""Logged with every evaluation of an average, so that no reader of the logs takes its loss for the raw one."""


class Averaging(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.average: WeightAverage | None = None
        self.updates_in_final_model = 0

    def check(self) -> None:
        """Refuse, before training, an engine that holds the weights in a form that the average cannot follow."""
        engine, start = sharding_engine(self.trainer.accelerator.state), self.trainer.resumed_checkpoint
        has_average = self.trainer.plan.flags.ema_decay or (start and start.manifest.get("average"))
        if has_average and engine not in (None, "FSDP2"):
            raise InputError(f"ema_decay cannot run under {engine}, which flattens the weights. Use DDP or FSDP2")

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        decay = self.trainer.plan.flags.ema_decay
        if decay and callable(getattr(unwrap(self.trainer.optimizer), "eval", None)):
            raise InputError("this optimizer evaluates an average of its own, so ema_decay cannot be used with it")
        if decay and self.average is None:
            self.average = WeightAverage(self.trainer.model, decay)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.average is not None and not self.trainer.accelerator.optimizer_step_was_skipped:
            self.average.update(unwrap(self.trainer.optimizer).state)

    @property
    def has_average(self) -> bool:
        return self.average is not None and self.average.updates > 0

    @contextmanager
    def showing(self, average_in_model: bool) -> Iterator[None]:
        """Inside this block, the model holds the average, or else the raw weights."""
        if self.average is None or self.average.is_in_model == average_in_model:
            yield
            return
        self._show(average_in_model)
        try:
            yield
        finally:
            self._show(not average_in_model)

    def _show(self, average_in_model: bool) -> None:
        assert self.average is not None
        free_gathered_weights(self.trainer.model)
        self.average.show(average_in_model)

    def finish(self) -> None:
        """Leave the average in the model for good."""
        if self.average is not None:
            self._show(True)
            self.updates_in_final_model, self.average = self.average.updates, None

    def log_entries(self) -> dict[str, int]:
        updates = self.average.updates if self.average else self.updates_in_final_model
        return {LOG_KEY: updates} if updates else {}

    # Checkpoints. Their model is the average, and the raw weights lie beside it.

    def manifest_entries(self) -> dict[str, Any]:
        return {"average": saving.describe(self.average)} if self.average and self.has_average else {}

    def save(self, folder: Path) -> None:
        if self.average and self.has_average and not self.trainer.args.save_only_model:
            saving.save(self.average, folder, self.trainer.args.should_save)

    def load(self) -> None:
        """Go on from a checkpoint's raw weights, also in a run that keeps no average itself."""
        start, decay = self.trainer.resumed_checkpoint, self.trainer.plan.flags.ema_decay
        if start is not None and (described := start.manifest.get("average")):
            free_gathered_weights(self.trainer.model)
            average = WeightAverage(self.trainer.model, decay)
            saving.load(average, start.folder, described)
            self.average = average if decay else None
