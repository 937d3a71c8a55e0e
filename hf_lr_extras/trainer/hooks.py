"""Where we reach into the stock training loop: its private methods and attributes, and those of Accelerate.

``tests/trainer/test_hooks.py`` fails if one of them moves.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from hf_lr_extras.optim import groups
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.trainer import deepspeed_launch, precision
from hf_lr_extras.trainer.accumulation.weighting import LossWeighting
from hf_lr_extras.trainer.arguments import ArgumentsMixin
from hf_lr_extras.trainer.checkpoints import callbacks, optimizer_state, sharded, weights
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint
from hf_lr_extras.trainer.checkpoints.preemption import make_workers_ignore_signals
from hf_lr_extras.trainer.checkpoints.replay import NO_EPOCH_LEFT, Replay
from hf_lr_extras.trainer.checkpoints.saving import Saver
from hf_lr_extras.trainer.fields import Name, plain
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.overriding import overriding

_Stock = transformers.Trainer if TYPE_CHECKING else object


class Hooks(_Stock):  # type: ignore[misc, valid-type]
    """The half of ``TrainerMixin`` that reaches into the training loop."""

    seconds_between_saves = math.inf
    resumed_checkpoint: Checkpoint | None = None
    replay: Replay | None = None
    grouping: str | None = None
    """The fingerprint of the optimizer's parameter groups."""
    group_settings: list[dict[str, Any]] | None = None
    """The groups' settings in this run, which win over those in a loaded state."""
    group_rates: Any = ()
    _loading_from: Path

    @cached_property
    def guard(self) -> StepGuard:
        return StepGuard(self)

    @cached_property
    def saver(self) -> Saver:
        return Saver(self, self.seconds_between_saves)

    @cached_property
    def loss_weighting(self) -> LossWeighting:
        return LossWeighting(self)

    @contextmanager
    def following_arguments(self) -> Iterator[None]:
        """The stock constructor copies the batch size and the seeds. Follow any change to them inside this block."""
        args = self.args
        batch_size, seeds = args.train_batch_size, (args.seed, args.data_seed)
        yield
        if args.train_batch_size != batch_size:
            self._train_batch_size = args.train_batch_size
        if (args.seed, args.data_seed) != seeds:
            transformers.set_seed(args.seed)
            self.accelerator.dataloader_config.data_seed = args.data_seed

    def set_step_skipped(self, step_was_skipped: bool) -> None:
        """Report a skipped step as an overflow, so that the stock loop does not advance the scheduler."""
        if not self.is_deepspeed_enabled:
            self.optimizer._is_overflow = step_was_skipped

    def count_items(self, batch: Any) -> Any:
        """The ``num_items_in_batch`` of a step with only this batch."""
        return self._get_num_items_in_batch([batch], self.args.device)

    def loss_is_scaled(self, num_items_in_batch: Any) -> bool:
        """Whether the stock training step leaves the loss as it is. Otherwise it divides by the micro-batches."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return declared
        return bool(self.compute_loss_func or (self.model_accepts_loss_kwargs and num_items_in_batch is not None))

    def use_scheduler_for_this_run(self, scheduler: Any) -> None:
        """Set the scheduler, and mark it as the Trainer's own so that the next ``train()`` builds a new one."""
        self.lr_scheduler, self._created_lr_scheduler = scheduler, True

    @property
    def loss_shifts_labels(self) -> bool:
        return self._loss_shifts_labels

    def _hp_search_setup(self, trial: Any) -> None:
        if trial is not None and isinstance(self.args, ArgumentsMixin):
            # A search casts a trial's value to the type of the old one, and the stock enums would refuse our names.
            self.args.__dict__.update(
                {key: Name(plain(getattr(self.args, key))) for key in ("optim", "lr_scheduler_type")}
            )
        super()._hp_search_setup(trial)
        if self.model_init is not None:  # The model and the trial's flags are new since train() was called.
            self.plan_from_flags(self.resumed_checkpoint)

    # The loop.

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        # Workers that lived from one evaluation to the next would hold random state that no checkpoint has.
        persistent = self.args.dataloader_persistent_workers and kwargs.get("is_training", False)
        with overriding(self.args, dataloader_persistent_workers=persistent):
            loader = super()._get_dataloader(*args, **kwargs)
        make_workers_ignore_signals(loader)
        return loader

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        if self.is_deepspeed_enabled:
            deepspeed_launch.skip_bad_steps(model)
            self.optimizer.__has_overflow__ = True  # Accelerate looked for the attribute before it was there.
            if hasattr(optimizer := unwrap(self.optimizer), "use_partitions"):
                optimizer.use_partitions(deepspeed_launch.partitions(model))
        self.guard.watch(self.model)
        return model, loader

    def _run_epoch(self, **kwargs: Any) -> None:
        if self.replay is not None and kwargs["train_dataloader"] is self.replay.feed.loader:
            checkpoint = kwargs["resume_from_checkpoint"] if kwargs["epoch"] == kwargs["epochs_trained"] else None
            super()._load_rng_state(checkpoint)
            kwargs["train_dataloader"] = self.replay.epoch(kwargs["epoch"], resumed=checkpoint is not None)
            self.control.should_training_stop |= self.replay.run_has_ended
        else:
            self.replay = None
        # With wraps, the step keeps the mark by which torch's schedulers know it.
        with overriding(self.optimizer, step=wraps(self.optimizer.step)(partial(self.guard.step, self.optimizer.step))):
            super()._run_epoch(**kwargs)

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        """Do nothing. The stock loop calls ``_get_grad_norm`` right afterwards, and our version of that clips."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        return self.guard.clip_and_check(model, partial(self._stock_clip, model))

    def _stock_clip(self, model: torch.nn.Module) -> Any:
        norm = super()._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
        return super()._get_grad_norm(model, grad_norm=norm)

    def _get_learning_rate(self) -> float:
        self.group_rates = groups.labelled_rates(self.optimizer)
        return groups.main_rate(self.optimizer, super()._get_learning_rate())

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The loop calls this after every step and every epoch."""
        if self.replay is not None:
            self.replay.note_step_or_epoch_end(self.state.global_step, self.control.should_training_stop)
        shows_model = self.control.should_evaluate or self.control.should_save
        with self.saver.noting_loss(tr_loss), precision.unbiased_weights(self) if shows_model else nullcontext():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if shows_model:  # A signal may have come meanwhile, or the save may have made an overdue one needless.
            self.saver.voted = None
        self.saver.save_if_interrupted_or_overdue(
            partial(self._checkpoint_folder, trial), partial(self._save_checkpoint, model, trial)
        )

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("skip_scheduler") and self.state.global_step:  # A resumed run is past its eval_on_start.
            return None
        return super()._evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._tr_loss: Any = self.accelerator.reduce(
            self._tr_loss, "mean"
        )  # The stock loop averages only logged losses.
        precision.finish(self)
        with overriding(self.args, save_total_limit=None):  # A limit of 1 would delete the newest checkpoint here.
            return super()._finalize_training(*args, **kwargs)

    # Saving.

    def _checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        folder = self._checkpoint_folder(trial)
        with precision.unbiased_weights(self), self.saving(folder):
            super()._save_checkpoint(model, trial, *args, **kwargs)
        if self.args.push_to_hub:
            with self.pushing():
                self._push_from_checkpoint(str(folder))

    # Loading.

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        if resume_from_checkpoint is None:
            return position
        self.state.compute_steps(self.args, max_steps)  # How often to log, evaluate and save, as given now.
        callbacks.restore_callbacks(self.state, self.callback_handler.callbacks, self.control)
        ended = callbacks.has_ended(self.state, self.callback_handler.callbacks)
        if self.replay is None:
            return NO_EPOCH_LEFT if ended else position
        return self.replay.locate(Path(resume_from_checkpoint), self.state, ended)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._loading_from = Path(resume_from_checkpoint)
        with nullcontext() if self.is_fsdp_enabled else weights.parameters_kept(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._loading_from = Path(self.state.best_model_checkpoint)
        weights.check_best(self._loading_from, Path(self._get_output_dir(trial=getattr(self, "_trial", None))))
        with nullcontext() if self.is_fsdp_enabled else weights.parameters_kept(self.model):
            super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        left = weights.reload_renamed(self.accelerator.unwrap_model(self.model), self._loading_from, *load_result)
        super()._issue_warnings_after_load(type(load_result)(*left))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer_state.check_continues(Path(checkpoint), self.plan.flags.optim, self.grouping)
        # On several CPU processes, transformers 5.17 asks for the device "cpu:0", which torch.load refuses.
        device = torch.device("cpu") if self.args.device.type == "cpu" else self.args.device
        optimizer, folder = unwrap(self.optimizer), Path(checkpoint)
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        with overriding(optimizer, copies_loaded_state=False), overriding(self.args, _setup_devices=device):
            if self.is_fsdp_enabled and sharded.needs_our_loader(folder, plugin):
                sharded.load_optimizer(optimizer, self.model, folder, plugin)
                self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))
            else:
                super()._load_optimizer_and_scheduler(checkpoint)
        precision.restore_after_loading(self)
        if self.group_settings is not None:
            optimizer_state.restore_settings(
                self.optimizer, self.group_settings, self.lr_scheduler, self.plan.optimizer.settings_over_saved
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.replay is None:  # With a replay, _run_epoch has loaded the state already.
            super()._load_rng_state(checkpoint)
