"""The Trainer that builds our optimizers and schedules from the flags."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import has_length

from hf_lr_extras.log import logger
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.schedules import Run
from hf_lr_extras.trainer import building, engines, groups, targets
from hf_lr_extras.trainer.arguments import ArgumentsMixin, flags_of, recipe_of
from hf_lr_extras.trainer.checkpoints import resuming, store
from hf_lr_extras.trainer.checkpoints.replay import Replay, can_replay
from hf_lr_extras.trainer.checkpoints.saving import Saver
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.hooks import Hooks
from hf_lr_extras.trainer.overriding import overriding
from hf_lr_extras.trainer.recipe import Recipe


class TrainerMixin(Hooks):
    """Adds our optimizers, schedules and safe checkpoints to a subclass of ``transformers.Trainer``. List it first."""

    steps_per_epoch: float | None = None
    optimizer: Any
    _built: tuple[Any, Recipe] | None = None
    _trainable: list[torch.nn.Parameter] | None = None
    _resumed_from: Path | None = None
    _warmup_basis: int | None = None
    _batch_weights: list[torch.Tensor] | None = None
    _batch_weight: torch.Tensor | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list TrainerMixin before its other bases")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        engines.check_launch(self.args.world_size)
        engines.check_engine(recipe_of(self.args), self.accelerator.state)
        if resume_from_checkpoint is None and trial is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        self._resumed_from = checkpoint = self.choose_checkpoint(resume_from_checkpoint)
        self.guard, self.saver = StepGuard(self), Saver(self, self.seconds_between_saves)
        self.group_settings = None
        if checkpoint:
            logger.info("Resuming from %s.", checkpoint)
            self.saver.note(checkpoint)
        if self.model_init is None:
            self._forget_what_was_built_for_other_parameters()

        if jit := self.pop_callback(JITCheckpointCallback):  # It saves in mid-step, which does not resume exactly.
            jit.on_train_end(self.args, self.state, self.control)
        try:
            with self.saver.listening():
                return super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
        finally:
            if self.replay is not None:
                self.replay.feed.close()
            self.replay = None

    def _forget_what_was_built_for_other_parameters(self) -> None:
        """An earlier run's optimizer and DDP wrapper know only the parameters that were trainable then."""
        before, self._trainable = self._trainable, [p for p in self.model.parameters() if p.requires_grad]
        if before is None or list(map(id, before)) == list(map(id, self._trainable)) or self.is_fsdp_enabled:
            return
        self.model_wrapped = self.model
        if self._built and self._built[0] is unwrap(self.optimizer):
            self.optimizer = None

    # Checkpoints.

    def choose_checkpoint(self, request: Any) -> Path | None:
        return resuming.choose_checkpoint(request, Path(self.args.output_dir))

    def saving(self, folder: Path) -> AbstractContextManager[None]:
        return self.saver.saving(folder)

    def pushing(self) -> AbstractContextManager[None]:
        """Surrounds the upload of a checkpoint to the Hub."""
        return nullcontext()

    def is_healthy(self) -> bool:
        """Whether the model is worth going on from. Every process calls this at each save, and all must agree."""
        return self.guard.weights_work(self.model)

    def advice_after_divergence(self) -> str:
        return f"Last good checkpoint: {self.saver.last_healthy or 'none'}"

    def checkpoint_record(self) -> dict[str, Any]:
        given, defaults = flags_of(self.args)
        return {
            "optim": getattr(self.args.optim, "value", self.args.optim),
            "grouping": self.grouping,
            "position": getattr(self.lr_scheduler, "last_epoch", None),
            "flags": given | {"max_steps": self.state.max_steps, "steps_per_epoch": self.steps_per_epoch},
            "defaults": defaults,
            "warmup_basis": self._warmup_basis,
            "data": self.replay.record() if self.replay else {},
        }

    # The optimizer and the schedule.

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        self.steps_per_epoch = values[1] if has_length(dataloader) else None
        skips_for_itself = _overridden(self, "get_resumed_dataloader", transformers.Trainer)
        self.replay = Replay(dataloader, args) if can_replay(dataloader) and not skips_for_itself else None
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
        fresh, named = self.optimizer is None, self.optimizer_cls_and_kwargs
        given = flags_of(self.args)[0] if isinstance(self.args, ArgumentsMixin) else {}
        with overriding(self, optimizer_cls_and_kwargs=named and building.with_flags(named, recipe, given)):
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
        if self._resumed_from is not None:
            run = recipe.continuing(run, store.earlier_run(self._resumed_from))
        self._warmup_basis = run.warmup_basis
        stock, stock_warmup = None, recipe.stock_warmup(run)
        if recipe.schedule is None:
            with recipe.building_stock_schedule(), overriding(self.args, get_warmup_steps=lambda _: stock_warmup):
                stock = super().create_scheduler(num_training_steps, optimizer)
        self.own_scheduler(building.build_scheduler(recipe, optimizer, run, stock))
        self.group_settings = resuming.settings_of(optimizer)
        self.schedule_text = building.announce(recipe, optimizer, run, stock_warmup)
        return self.lr_scheduler

    # A step.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._batch_weights, across_ranks = None, self.args.world_size > 1 and self.args.average_tokens_across_devices
        labels = [found for batch in batches if (found := targets.labels_of(batch)) is not None]
        if not labels or len(labels) < len(batches) or not self._loss_is_the_models:
            return batches, count
        source = targets.loss_source(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        if not targets.returns_batch_mean(source, labels[0], count_is_passed=count is not None):
            return batches, count
        shifted = self.loss_shifts_labels or "shift_labels" in source
        self._batch_weights = targets.batch_weights(labels, shifted, self.accelerator, across_ranks)
        return batches, None  # With no count, the stock step averages over micro-batches and ranks.

    @property
    def _loss_is_the_models(self) -> bool:
        overridden = _overridden(self, "compute_loss", TrainerMixin, transformers.Trainer)
        split_sequences = self.get_cp_size() > 1 or self.get_sp_size() > 1
        return not (
            overridden or split_sequences or self.compute_loss_func or getattr(self, "loss_is_scaled_for_ga", 0)
        )

    def training_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        labels = targets.labels_of(inputs)
        with overriding(self, _batch_weight=self._batch_weights.pop(0) if self._batch_weights else None):
            loss = super().training_step(model, inputs, *args, **kwargs)
        if labels is None or self.current_gradient_accumulation_steps * self.args.world_size == 1:
            return loss
        # The mean over no targets is NaN, although its gradient is 0.
        return loss.masked_fill(loss.isnan() & labels.eq(targets.IGNORED).all().to(loss.device), 0)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(*args, **kwargs)
        return loss if self._batch_weight is None else loss * self._batch_weight.to(loss)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs:
            logs.update(getattr(self, "group_rates", {}))
        super().log(logs, *args, **kwargs)


def _overridden(trainer: Any, method: str, *known: type) -> bool:
    """Whether anything but the ``known`` classes defines the method."""
    return any(method in vars(owner) for owner in (trainer, *type(trainer).__mro__) if owner not in known)


class Trainer(TrainerMixin, transformers.Trainer):
    """``transformers.Trainer`` with our schedules and optimizers."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer`` with our schedules and optimizers."""
