"""The Trainer that builds our optimizers and schedules from the flags."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import Trainer as StockTrainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import has_length

from hf_lr_extras.log import logger
from hf_lr_extras.optim import groups
from hf_lr_extras.plan import advice, stock
from hf_lr_extras.plan.continuation import with_checkpoint
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.spinning import sharing_the_cores
from hf_lr_extras.trainer import building, deepspeed_launch, engines, launch, planning, precision, sharding
from hf_lr_extras.trainer.accumulation.shares import MicroBatches
from hf_lr_extras.trainer.accumulation.weighting import LossWeighting
from hf_lr_extras.trainer.arguments import ArgumentsMixin, record_of
from hf_lr_extras.trainer.averaging import Averaging
from hf_lr_extras.trainer.checkpoints import choice, optimizer_state
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint
from hf_lr_extras.trainer.checkpoints.replay import Replay, can_replay
from hf_lr_extras.trainer.checkpoints.saving import Saver, resuming_processes
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.hooks import Hooks
from hf_lr_extras.trainer.overriding import overriding, static_or_bound


class TrainerMixin(Hooks):
    """Adds our optimizers, schedules and safe checkpoints to a subclass of ``transformers.Trainer``. List it first."""

    plan: Plan
    """The plan of the run in progress, or of the last one."""
    optimizer: Any
    model_wrapped: Any
    hidden_matrices: str | None = None
    """A subclass's default for Muon's setting of that name."""
    _own_optimizer: Optimizer | None = None
    _optimizer_inputs: Any = None
    _stock_count: Any = None
    _is_running = _is_creating_optimizer = False
    _micro_batches = MicroBatches()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if StockTrainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"{cls.__name__} must list TrainerMixin before its other bases")

    @cached_property
    def averaging(self) -> Averaging:
        return Averaging(self)

    def create_accelerator_and_postprocess(self) -> None:
        self.args._has_our_trainer = True
        super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        launch.check_launch(self.args.world_size)
        if resume_from_checkpoint is None and trial is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        output = Path(self.args.output_dir)
        start = choice.choose(choice.read_request(resume_from_checkpoint), output, resuming_processes())
        self.plan_from_flags(start)
        if start is not None:
            planning.log_inheritance(self, start.record, self.plan)
            if self.plan.flags.cooldown is not None:
                choice.check_cooldown_abandons_nothing(start, output)
            self.plan = self.plan.with_record(origin=start.origin_of_run_in(output))
        result = self.train_from(start, trial, *args, **kwargs)
        if trial is None:
            self.saver.leave_logs(output)
        return result

    def train_from(self, start: Checkpoint | None, *args: Any, **kwargs: Any) -> Any:
        """Carry out ``self.plan``, from a checkpoint that has been checked or from the beginning."""
        self.guard, self.saver = StepGuard(self), Saver(self, self.seconds_between_saves)
        self.loss_weighting = LossWeighting(self, start.manifest.get("loss_weighting") if start else None)
        self.group_settings, self.averaging = None, Averaging(self)
        if start is not None:
            logger.info("Resuming from %s.", start.folder)
            self.saver.resume(start)
        if jit := self.pop_callback(JITCheckpointCallback):  # It saves in mid-step, which does not resume exactly.
            jit.on_train_end(self.args, self.state, self.control)
        self.add_callback(self.averaging)
        for_this_run: dict[str, Any] = {
            "resumed_checkpoint": start,
            "_is_running": True,
            "_micro_batches": MicroBatches(),
        }
        for_this_run["get_batch_samples"] = partial(self._fetch_step, self.get_batch_samples)
        try:
            with self.saver.listening(), overriding(self, **for_this_run), sharing_the_cores(self.args.device):
                return super().train(start and str(start.folder), *args, **kwargs)
        finally:
            self.remove_callback(self.averaging)
            if self.replay is not None:
                self.replay.feed.close()
            self.replay = None

    # Checkpoints.

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        with self.saver.saving(folder):
            yield
            self.averaging.save(folder)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with precision.unbiased_weights(self), nullcontext() if self.saver.is_saving else sharding.gathering(self):
            if not self.saver.is_saving and self.state.global_step:
                self.saver.save_record(Path(output_dir or self.args.output_dir))
            super().save_model(output_dir, *args, **kwargs)

    def pushing(self) -> AbstractContextManager[None]:
        """Surrounds the upload of a checkpoint to the Hub."""
        return nullcontext()

    def is_healthy(self) -> bool:
        """Whether the raw weights still train, so that a checkpoint is safe to resume. Every process calls this."""
        with self.averaging.showing(average_in_model=False):
            return self.weights_work()

    def weights_work(self) -> bool:
        return self.guard.weights_work(self.model)

    def advice_after_divergence(self) -> str:
        return f"Last good checkpoint: {self.saver.last_healthy or 'none'}"

    def manifest_entries(self) -> dict[str, Any]:
        """What a checkpoint holds beside the run's record and the stock files. Every process has to call this."""
        entries: dict[str, Any] = {"optim": self.plan.flags.optim, "grouping": self.grouping}
        if hasattr(optimizer := unwrap(self.optimizer), "hidden_names"):
            entries["hidden_matrices"] = optimizer.hidden_names() or []
        return entries | {
            **self.averaging.manifest_entries(),
            "position": getattr(self.lr_scheduler, "last_epoch", None),
            "data": self.replay.position() if self.replay else {},
            "loss_weighting": self.loss_weighting.state(),
        }

    # The plan, the optimizer and the schedule.

    def plan_from_flags(self, start: Checkpoint | None) -> None:
        self.apply_plan(planning.plan_of_trainer(self, start.record if start else None))

    def apply_plan(self, plan: Plan) -> None:
        """Store the plan, and write its effective values into ``self.args``."""
        self.plan = plan
        if isinstance(self.args, ArgumentsMixin):
            with self.following_arguments():
                self.args.fill_from(plan)

    def steps_per_epoch(self, dataloader: DataLoader) -> int | Fraction | None:
        if not has_length(dataloader):
            return None
        return max(math.ceil(len(dataloader) * self.get_sp_size() / self.args.gradient_accumulation_steps), 1)

    def _with_checkpoint(self, plan: Plan) -> Plan:
        return with_checkpoint(
            plan,
            self.resumed_checkpoint.progress(with_rates=plan.flags.cooldown is not None)
            if self.resumed_checkpoint
            else None,
        )

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        """The size of the data is first known here, and so is the length of the run."""
        self.apply_plan(self._with_checkpoint(self.plan.with_record(steps_per_epoch=self.steps_per_epoch(dataloader))))
        engines.check_engine(self.plan, self.accelerator.state)
        self.averaging.check()
        skips_for_itself = _overridden(self, "get_resumed_dataloader")
        self.replay = Replay(dataloader, args) if can_replay(dataloader) and not skips_for_itself else None
        return super().set_initial_training_values(args, dataloader)

    @static_or_bound
    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, Any]:
        """Static in transformers, but a method of the instance in other trainers. It can be called either way."""
        plan = self.plan if self._is_creating_optimizer and args is self.args else Plan.of(record_of(args))
        other = super(TrainerMixin, self).get_optimizer_cls_and_kwargs  # noqa: UP008
        return building.class_and_settings(plan, args, model, other)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        if not self._is_running:
            self.plan_from_flags(None)
        self._drop_outdated_optimizer()
        is_new, given = self.optimizer is None, self.optimizer_cls_and_kwargs
        if given:
            given = building.with_flags(given, self.plan, counts_as_typed=isinstance(self.args, ArgumentsMixin))
        with overriding(self, optimizer_cls_and_kwargs=given, _is_creating_optimizer=True):
            optimizer = super().create_optimizer(*args, **kwargs)
        deepspeed_launch.keep_optimizer_when_offloading(self.accelerator.state, optimizer)
        groups.split_groups(optimizer, self.model, self.plan.rules, self.plan.flags.layerwise_lr_decay)
        precision.warn_if_updates_are_lost(self)
        if is_new:
            self._own_optimizer, self.grouping = optimizer, optimizer_state.fingerprint(optimizer, self.model)
            if hasattr(optimizer, "arrange_for"):
                self._split_for_muon(optimizer)
        return optimizer

    def _drop_outdated_optimizer(self) -> None:
        """Other flags need a new optimizer. Other trainable weights need a new DDP wrapper too."""
        trainable = [] if self.is_fsdp_enabled else [id(p) for p in self.model.parameters() if p.requires_grad]
        flags = self.plan.flags.model_dump(exclude={"ema_decay", "max_steps", "num_train_epochs", "warmup_steps"})
        inputs = trainable, self.plan.optimizer, flags
        if self._optimizer_inputs not in (None, inputs):
            self.model_wrapped = self.model_wrapped if self._optimizer_inputs[0] == trainable else self.model
            self.optimizer = None if unwrap(self.optimizer) is self._own_optimizer else self.optimizer
        self._optimizer_inputs = inputs

    def _split_for_muon(self, optimizer: Any) -> None:
        """A resumed run keeps the split that it began with."""
        optimizer.defaults["hidden_matrices"] = optimizer.defaults["hidden_matrices"] or self.hidden_matrices
        optimizer.arrange_for(self.model, engines.replicas(self), under_zero=self.is_deepspeed_enabled)
        saved = self.resumed_checkpoint.manifest if self.resumed_checkpoint else {}
        if saved.get("hidden_matrices"):
            optimizer.continue_split(saved["hidden_matrices"])
        elif saved.get("optim") == self.plan.flags.optim and "hidden_matrices" not in saved:
            optimizer.continue_split(None)  # A checkpoint of version 2, whose fingerprint was taken after the split.
            self.grouping = optimizer_state.fingerprint(optimizer, self.model)

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        if not self._is_running:
            self.plan_from_flags(None)
            if self.train_dataset is not None and has_length(self.train_dataset):
                self.plan = self.plan.with_record(steps_per_epoch=self.steps_per_epoch(self.get_train_dataloader()))
        plan, optimizer, stock_scheduler = self.plan, optimizer or self.optimizer, None
        assert optimizer is not None
        if plan.steps != num_training_steps:  # A subclass or a direct caller has its own idea of the length.
            plan = self._with_checkpoint(plan.with_record(fixed_steps=num_training_steps))
        rates = building.unscaled_rates(optimizer)
        if unwrap(optimizer) is not self._own_optimizer or plan.peak_lr not in rates:
            plan = replace(plan, peak_lr=max(rates))  # The optimizer brings rates of its own.
        if plan.schedule is None and plan.record.cooldown is None:
            warmup, settings = stock.warmup_steps(plan.flags, plan.run), stock.settings(plan.flags, plan.run)
            in_steps = overriding(self.args, get_warmup_steps=lambda _: warmup, lr_scheduler_kwargs=settings)
            with stock.explaining_errors(plan.flags), in_steps:
                stock_scheduler = super().create_scheduler(plan.run.steps, optimizer)
        self.plan = plan
        self.use_scheduler_for_this_run(building.build_scheduler(plan, optimizer, stock_scheduler))
        self.group_settings = optimizer_state.settings_of(optimizer)
        logger.info("Schedule for %s steps: %s", f"{num_training_steps:,}", plan.schedule_text())
        for caution in advice.cautions(plan, num_training_steps):
            logger.warning(caution)
        return self.lr_scheduler

    # A step.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, self._stock_count = super().get_batch_samples(*args, **kwargs)
        return batches, self._stock_count

    def _fetch_step(self, get_batch_samples: Any, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Surrounds a subclass's ``get_batch_samples`` too. One that counts for itself keeps its own weighting."""
        self._stock_count = NotImplemented
        with self.loss_weighting.without_stock_gather():
            batches, count = get_batch_samples(*args, **kwargs)
        self._micro_batches = MicroBatches(batches if count is self._stock_count else ())
        return self._micro_batches or batches, self.loss_weighting.items_of_step(self._micro_batches, count)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.loss_weighting.applies_to(self._micro_batches):
            return super().training_step(*args, **kwargs)
        # Set on the instance, the weighting also surrounds a compute_loss that a subclass defines.
        weighted = partial(self.loss_weighting.weighted_loss, self._micro_batches, self.compute_loss)
        with overriding(self, compute_loss=weighted):
            return super().training_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs:
            logs.update(self.group_rates)
        if any(key.startswith("eval_") for key in logs):
            logs.update(self.averaging.log_entries())
        super().log(logs, *args, **kwargs)

    # Evaluation.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with precision.evaluating(self), sharing_the_cores(self.args.device):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with precision.evaluating(self), sharing_the_cores(self.args.device):
            return super().predict(*args, **kwargs)


def _overridden(trainer: Any, method: str) -> bool:
    """Whether anything but the stock Trainer defines the method."""
    return any(method in vars(owner) for owner in (trainer, *type(trainer).__mro__) if owner is not StockTrainer)


class Trainer(TrainerMixin, StockTrainer):
    """``transformers.Trainer`` with our schedules and optimizers."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """``transformers.Seq2SeqTrainer`` with our schedules and optimizers."""
