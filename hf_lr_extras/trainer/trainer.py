"""The Trainer that builds our optimizers and schedules from the flags."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import has_length

from hf_lr_extras.log import logger
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.schedules import Run
from hf_lr_extras.trainer import building, engines, groups, resuming
from hf_lr_extras.trainer.arguments import ArgumentsMixin, recipe_of
from hf_lr_extras.trainer.hooks import Hooks, changed
from hf_lr_extras.trainer.preemption import Preemption
from hf_lr_extras.trainer.recipe import Recipe
from hf_lr_extras.trainer.replay import ReplayCollator


class TrainerMixin(Hooks):
    """Adds our optimizers, schedules and safe checkpoints to a subclass of ``transformers.Trainer``. List it first."""

    seconds_between_saves = math.inf
    steps_per_epoch: float | None = None
    _built: tuple[Any, Recipe] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list TrainerMixin before its other bases")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        engines.check_launch(self.args.world_size)
        engines.check_engine(recipe_of(self.args), self.accelerator.state)
        if resume_from_checkpoint is None and trial is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        self.last_checkpoint = resuming.choose_checkpoint(resume_from_checkpoint, Path(self.args.output_dir))
        if self.last_checkpoint:
            logger.info("Resuming from %s.", self.last_checkpoint)
        self.skipped_in_a_row, self.step_loss, self.group_settings = 0, 0.0, None

        if jit := self.pop_callback(JITCheckpointCallback):  # It saves in mid-step, which does not resume exactly.
            jit.on_train_end(self.args, self.state, self.control)
        saves = self.args.enable_jit_checkpoint or self.args.save_strategy != "no"
        self.preemption = Preemption(self.seconds_between_saves) if saves else None
        with self.preemption.listening() if self.preemption else nullcontext():
            return super().train(self.last_checkpoint, trial, *args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        self.collator = None
        if self.args.dataloader_num_workers or isinstance(self.train_dataset, IterableDataset):
            if self.last_checkpoint:
                logger.info(
                    "With data workers or an iterable dataset, a collator's random masks do not resume exactly."
                )
            return super().get_train_dataloader()
        self.collator = ReplayCollator(self.data_collator)
        with changed(self, data_collator=self.collator):
            return super().get_train_dataloader()

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        self.steps_per_epoch = values[1] if has_length(dataloader) else None
        return values

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """For callers outside ``train()``, which makes the same two calls itself."""
        if self.train_dataset is not None and has_length(self.train_dataset):
            self.set_initial_training_values(self.args, self.get_train_dataloader())
        super().create_optimizer_and_scheduler(num_training_steps)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        recipe = recipe_of(args)
        if recipe.optimizer_settings is None:
            return transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return building.optimizer_class_and_settings(recipe, model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        recipe = recipe_of(self.args)
        if self._built and self._built[0] is unwrap(self.optimizer) and self._built[1] != recipe:
            self.optimizer = None  # The flags have changed since an earlier run.
        fresh = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        groups.split_groups(optimizer, self.model, recipe)
        if fresh:
            self._built = optimizer, recipe
            self.grouping = resuming.fingerprint(optimizer, self.model)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        recipe, optimizer = recipe_of(self.args), optimizer or self.optimizer
        assert optimizer is not None
        run = Run(recipe.flags.learning_rate, num_training_steps, self.steps_per_epoch, recipe.flags.tokens_per_step)
        if isinstance(self.args, ArgumentsMixin):
            self.args.steps_per_epoch = self.steps_per_epoch
        stock, stock_warmup = None, self.args.get_warmup_steps(num_training_steps)
        if recipe.schedule is None:
            with recipe.building_stock_schedule():
                stock = super().create_scheduler(num_training_steps, optimizer)
        self.own_scheduler(building.build_scheduler(recipe, optimizer, run, stock))
        self.group_settings = resuming.settings_of(optimizer)
        self.schedule_text = building.announce(recipe, optimizer, run, stock_warmup)
        return self.lr_scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self.step_loss = self.step_loss + loss
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs:
            logs.update(getattr(self, "group_rates", {}))
        super().log(logs, *args, **kwargs)


class Trainer(TrainerMixin, transformers.Trainer):
    """``transformers.Trainer`` with our schedules and optimizers."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer`` with our schedules and optimizers."""
