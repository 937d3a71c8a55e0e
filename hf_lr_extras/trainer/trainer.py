"""The Trainer that builds our optimizers and schedules from the flags."""

import math
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import has_length

from hf_lr_extras.log import logger
from hf_lr_extras.optim import groups, registry
from hf_lr_extras.optim.adapting import has_16_bit_weights
from hf_lr_extras.plan import advice
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import building, engines, targets
from hf_lr_extras.trainer.arguments import ArgumentsMixin, plan_of
from hf_lr_extras.trainer.checkpoints import resuming, store
from hf_lr_extras.trainer.checkpoints.replay import Replay, can_replay
from hf_lr_extras.trainer.checkpoints.saving import Saver
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.hooks import Hooks
from hf_lr_extras.trainer.overriding import overriding


class TrainerMixin(Hooks):
    """Adds our optimizers, schedules and safe checkpoints to a subclass of ``transformers.Trainer``. List it first."""

    plan: Plan
    """That of the run in progress, or of the last one."""
    optimizer: Any
    model_wrapped: Any
    _own_optimizer: Optimizer | None = None
    _built_from: Any = None
    _earlier: dict[str, Any] | None = None
    _planned_run = False
    _loss_source: str | None = None
    _batch_weights: list[torch.Tensor] | None = None
    _batch_weight: torch.Tensor | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list TrainerMixin before its other bases")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        engines.check_launch(self.args.world_size)
        if resume_from_checkpoint is None and trial is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        checkpoint = self.choose_checkpoint(resume_from_checkpoint)
        cooling = getattr(self.args, "cooldown", None) is not None
        if cooling and not checkpoint:
            raise InputError("cooldown starts from a checkpoint; give resume_from_checkpoint")
        self._earlier = store.earlier_run(checkpoint, with_rates=cooling) if checkpoint else None
        if cooling and checkpoint:
            resuming.check_cooldown_abandons_nothing(checkpoint, Path(self.args.output_dir))
        self.guard, self.saver = StepGuard(self), Saver(self, self.seconds_between_saves)
        self.group_settings, self._loss_source = None, None
        if checkpoint:
            logger.info("Resuming from %s.", checkpoint)
            self.saver.note(checkpoint)

        if jit := self.pop_callback(JITCheckpointCallback):  # It saves in mid-step, which does not resume exactly.
            jit.on_train_end(self.args, self.state, self.control)
        try:
            with self.saver.listening():
                return super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
        finally:
            if self.replay is not None:
                self.replay.feed.close()
            self.replay, self._earlier, self._planned_run = None, None, False

    # Checkpoints.

    def choose_checkpoint(self, request: Any) -> Path | None:
        return resuming.choose_checkpoint(request, Path(self.args.output_dir))

    def saving(self, folder: Path) -> AbstractContextManager[None]:
        return self.saver.saving(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with nullcontext() if self.saver.is_saving else engines.gathering_weights(self):
            super().save_model(output_dir, _internal_call)

    def pushing(self) -> AbstractContextManager[None]:
        """Surrounds the upload of a checkpoint to the Hub."""
        return nullcontext()

    def is_healthy(self) -> bool:
        """Whether the model is worth going on from. Every process calls this at each save, and all must agree."""
        return self.guard.weights_work(self.model)

    def advice_after_divergence(self) -> str:
        return f"Last good checkpoint: {self.saver.last_healthy or 'none'}"

    def checkpoint_record(self) -> dict[str, Any]:
        position = getattr(self.lr_scheduler, "last_epoch", None)
        data = self.replay.record() if self.replay else {}
        return self.plan.record() | {"grouping": self.grouping, "position": position, "data": data}

    # The plan, the optimizer and the schedule.

    def steps_per_epoch(self, dataloader: DataLoader) -> int | Fraction | None:
        if not has_length(dataloader):
            return None
        return max(math.ceil(len(dataloader) * self.get_sp_size() / self.args.gradient_accumulation_steps), 1)

    def _read_plan(self) -> Plan:
        """A stopped run keeps the defaults that it began with."""
        if self._earlier is not None:
            return plan_of(self.args, self._earlier.get("defaults"))
        plan = plan_of(self.args)
        has_master = self.is_deepspeed_enabled or (self.is_fsdp_enabled and self.accelerator.mixed_precision != "no")
        rounds_updates = has_16_bit_weights(self.model) and not has_master
        default = registry.default_for(plan.defaults.get("optim", ""), plan.flags.optim_args, rounds_updates)
        return plan if "optim" in plan.typed else plan_of(self.args, {"optim": default})

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        """A run is planned here, where its trial's flags and the size of its data are first known."""
        self.plan = self._read_plan().sized(self.steps_per_epoch(dataloader), self._earlier)
        self._planned_run = self.is_in_train
        engines.check_engine(self.plan, self.accelerator.state)
        if isinstance(args, ArgumentsMixin):
            args.show(self.plan)
        skips_for_itself = _overridden(self, "get_resumed_dataloader", transformers.Trainer)
        self.replay = Replay(dataloader, args) if can_replay(dataloader) and not skips_for_itself else None
        return super().set_initial_training_values(args, dataloader)

    def _plan_outside_a_run(self, steps: int | None = None) -> None:
        if not self._planned_run:
            self.plan = self._read_plan()
            if isinstance(self.args, ArgumentsMixin):
                self.args.show(self.plan)
            if steps is not None:
                sized = self.train_dataset is not None and has_length(self.train_dataset)
                self.plan = self.plan.sized(
                    self.steps_per_epoch(self.get_train_dataloader()) if sized else None, steps=steps
                )

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        return building.class_and_settings(plan_of(args), args, model)

    def create_optimizer(self, model: Any = None) -> Optimizer:
        self._plan_outside_a_run()
        plan, flags = self.plan, self.plan.flags
        trainable = [] if self.is_fsdp_enabled else [id(p) for p in self.model.parameters() if p.requires_grad]
        inputs = trainable, plan.optimizer, flags.model_dump(exclude={"max_steps", "num_train_epochs", "warmup_steps"})
        if self._built_from not in (None, inputs):  # An earlier run's optimizer and DDP wrapper no longer fit.
            self.model_wrapped = self.model_wrapped if self._built_from[0] == trainable else self.model
            self.optimizer = None if unwrap(self.optimizer) is self._own_optimizer else self.optimizer
        self._built_from = inputs
        fresh, named = self.optimizer is None, self.optimizer_cls_and_kwargs
        if named:
            named = building.with_flags(named, plan, plan.typed if isinstance(self.args, ArgumentsMixin) else {})
        elif fresh and not _overridden(self, "get_optimizer_cls_and_kwargs", TrainerMixin, transformers.Trainer):
            named = building.class_and_settings(plan, self.args, self.model if model is None else model)
        with overriding(self, optimizer_cls_and_kwargs=named):
            optimizer = super().create_optimizer(model)
        if fresh and hasattr(optimizer, "arrange_for"):
            optimizer.arrange_for(self.model, engines.replicas(self))
        engines.keep_optimizer_when_offloading(self.accelerator.state, optimizer)
        groups.split_groups(optimizer, self.model, plan.rules, flags.layerwise_lr_decay)
        if fresh:
            self._own_optimizer, self.grouping = optimizer, resuming.fingerprint(optimizer, self.model)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        self._plan_outside_a_run(num_training_steps)
        optimizer, stock = optimizer or self.optimizer, None
        assert optimizer is not None
        plan = self.plan
        if plan.steps != num_training_steps:  # A subclass has its own idea of the length.
            plan = plan.sized(plan.run.steps_per_epoch, self._earlier, steps=num_training_steps)
        self.plan = plan = plan.at_peak(max(building.unscaled_rates(optimizer)))
        if plan.schedule is None and plan.cooldown is None:
            warmup = plan.stock_warmup()
            with plan.building_stock_schedule(), overriding(self.args, get_warmup_steps=lambda _: warmup):
                stock = super().create_scheduler(plan.run.steps, optimizer)
        self.own_scheduler(building.build_scheduler(plan, optimizer, stock))
        self.group_settings = resuming.settings_of(optimizer)
        logger.info("Schedule for %s steps: %s", f"{num_training_steps:,}", plan.schedule_text())
        for caution in advice.cautions(plan, num_training_steps):
            logger.warning(caution)
        return self.lr_scheduler

    # A step.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._batch_weights, across_ranks = None, self.args.world_size > 1 and self.args.average_tokens_across_devices
        labels = [found for batch in batches if (found := targets.labels_of(batch)) is not None]
        if not labels or len(labels) < len(batches) or not self._loss_is_the_models:
            return batches, count
        if self._loss_source is None:  # Once a run: Accelerate reads package metadata from disk at each unwrapping.
            self._loss_source = targets.loss_source(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        source = self._loss_source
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
