"""The Trainer that builds our optimizers and schedules from the flags."""

import math
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from functools import partial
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
from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.plan import advice
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import building, engines
from hf_lr_extras.trainer.accumulation.shares import MicroBatches
from hf_lr_extras.trainer.accumulation.weighting import LossWeighting
from hf_lr_extras.trainer.arguments import ArgumentsMixin, plan_of
from hf_lr_extras.trainer.checkpoints import resuming, store
from hf_lr_extras.trainer.checkpoints.replay import Replay, can_replay
from hf_lr_extras.trainer.checkpoints.saving import Saver
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.hooks import Hooks
from hf_lr_extras.trainer.overriding import overriding, static_or_bound


class TrainerMixin(Hooks):
    """Adds our optimizers, schedules and safe checkpoints to a subclass of ``transformers.Trainer``. List it first."""

    plan: Plan
    """That of the run in progress, or of the last one."""
    optimizer: Any
    model_wrapped: Any
    _own_optimizer: Optimizer | None = None
    _built_from: Any = None
    _earlier: dict[str, Any] | None = None
    _planned_run = _plan_in_use = False
    _micro_batches = MicroBatches()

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
        self.group_settings = None
        self.loss_weighting = LossWeighting(self, (self._earlier or {}).get("loss_weighting"))
        if checkpoint:
            logger.info("Resuming from %s.", checkpoint)
            self.saver.resume(checkpoint)

        if jit := self.pop_callback(JITCheckpointCallback):  # It saves in mid-step, which does not resume exactly.
            jit.on_train_end(self.args, self.state, self.control)
        try:
            with self.saver.listening():
                return super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
        finally:
            if self.replay is not None:
                self.replay.feed.close()
            self.replay, self._earlier, self._planned_run = None, None, False
            self._micro_batches = MicroBatches()

    # Checkpoints.

    def choose_checkpoint(self, request: Any) -> Path | None:
        return resuming.choose_checkpoint(request, Path(self.args.output_dir))

    def saving(self, folder: Path) -> AbstractContextManager[None]:
        return self.saver.saving(folder)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self.unbiased_weights(), nullcontext() if self.saver.is_saving else engines.gathering_weights(self):
            super().save_model(*args, **kwargs)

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
        record = {"grouping": self.grouping, "position": position, "data": data}
        if hasattr(optimizer := unwrap(self.optimizer), "hidden_names"):
            record["hidden_matrices"] = optimizer.hidden_names() or []
        return self.plan.record() | record | {"loss_weighting": self.loss_weighting.state()}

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
        default = registry.default_for(
            plan.defaults.get("optim", ""), plan.flags.optim_args, self._has_only_16_bit_copy
        )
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

    @static_or_bound
    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, Any]:
        """Static in transformers, but a method of the instance in other trainers. It can be called either way."""
        in_use = not isinstance(self, type) and args is self.args and self._plan_in_use
        other = super(TrainerMixin, self).get_optimizer_cls_and_kwargs  # noqa: UP008
        return building.class_and_settings(self.plan if in_use else plan_of(args), args, model, other)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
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
        with overriding(self, optimizer_cls_and_kwargs=named, _plan_in_use=True):
            optimizer = super().create_optimizer(*args, **kwargs)
        engines.keep_optimizer_when_offloading(self.accelerator.state, optimizer)
        groups.split_groups(optimizer, self.model, plan.rules, flags.layerwise_lr_decay)
        self._warn_if_updates_are_lost(optimizer)
        if fresh:
            self._own_optimizer, self.grouping = optimizer, resuming.fingerprint(optimizer, self.model)
            if hasattr(optimizer, "arrange_for"):
                self._split_for_muon(optimizer)
        return optimizer

    def _split_for_muon(self, optimizer: Any) -> None:
        """A resumed run keeps the split that it began with."""
        optimizer.arrange_for(self.model, engines.replicas(self))
        if self._earlier is None or self._earlier.get("optim") != self.plan.flags.optim:
            return
        if "hidden_matrices" not in self._earlier:  # Version 2 took its fingerprint after the split.
            optimizer.continue_split(None)
            self.grouping = resuming.fingerprint(optimizer, self.model)
        elif self._earlier["hidden_matrices"]:
            optimizer.continue_split(self._earlier["hidden_matrices"])

    @property
    def _has_only_16_bit_copy(self) -> bool:
        """Whether some trainable weights are 16-bit, with no fp32 copy in DeepSpeed or FSDP."""
        has_copy = self.is_deepspeed_enabled or (self.is_fsdp_enabled and self.accelerator.mixed_precision != "no")
        return has_16_bit_weights(self.model) and not has_copy

    def _warn_if_updates_are_lost(self, optimizer: Optimizer) -> None:
        if self._has_only_16_bit_copy and not isinstance(unwrap(optimizer), KernelOptimizer):
            logger.warning(
                "Training 16-bit weights with %s, as asked. An optimizer with no fp32 copy rounds small updates away, "
                'so the weights may not move; optim="adamw" keeps those updates.',
                ".".join([type(unwrap(optimizer)).__module__.partition(".")[0], type(unwrap(optimizer)).__name__]),
            )

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        self._plan_outside_a_run(num_training_steps)
        optimizer, stock = optimizer or self.optimizer, None
        assert optimizer is not None
        plan = self.plan
        if plan.steps != num_training_steps:  # A subclass has its own idea of the length.
            plan = plan.sized(plan.run.steps_per_epoch, self._earlier, steps=num_training_steps)
        rates = building.unscaled_rates(optimizer)
        if unwrap(optimizer) is not self._own_optimizer or plan.run.peak_lr not in rates:
            plan = plan.at_peak(max(rates))
        self.plan = plan
        if plan.schedule is None and plan.cooldown is None:
            shown = {
                "get_warmup_steps": lambda _: plan.stock_warmup(),
                "lr_scheduler_kwargs": plan.stock_settings(in_steps=True),
            }
            with plan.building_stock_schedule(), overriding(self.args, **shown):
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
        self._micro_batches = MicroBatches(batches)
        return self._micro_batches, count

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.loss_weighting.applies_to(self._micro_batches):
            return super().training_step(*args, **kwargs)
        # Set on the instance, the weighting also surrounds a compute_loss that a subclass defines.
        weighted = partial(self.loss_weighting.weighted_loss, self._micro_batches, self.compute_loss)
        with overriding(self, compute_loss=weighted):
            return super().training_step(*args, **kwargs)

    # Evaluation.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.unbiased_weights():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self.unbiased_weights():
            return super().predict(*args, **kwargs)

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
