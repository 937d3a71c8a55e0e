"""Every private name of the stock Trainer and of Accelerate that we use. Each call is handed on to its owner.

``tests/trainer/test_hooks.py`` pins them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from hf_lr_extras.optim import groups
from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.trainer import engines
from hf_lr_extras.trainer.accumulation.weighting import LossWeighting
from hf_lr_extras.trainer.arguments import taking_our_names
from hf_lr_extras.trainer.checkpoints import resuming, sharded
from hf_lr_extras.trainer.checkpoints.preemption import make_patient
from hf_lr_extras.trainer.checkpoints.replay import NO_EPOCH_LEFT, Replay
from hf_lr_extras.trainer.checkpoints.saving import Saver
from hf_lr_extras.trainer.guard import StepGuard
from hf_lr_extras.trainer.overriding import overriding

_Stock = transformers.Trainer if TYPE_CHECKING else object


class Hooks(_Stock):  # type: ignore[misc, valid-type]
    """The half of ``TrainerMixin`` that reaches into the training loop."""

    seconds_between_saves = math.inf
    replay: Replay | None = None
    grouping: str | None = None
    group_settings: list[dict[str, Any]] | None = None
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
    def unbiased_weights(self) -> Iterator[None]:
        """Surrounds every evaluation and save, so that 16-bit weights show all that they have learnt."""
        if not isinstance(optimizer := unwrap(self.optimizer), KernelOptimizer) or self.is_deepspeed_enabled:
            yield
            return
        engines.free_gathered_weights(self.model)
        with optimizer.unbiased_weights():
            yield
            engines.free_gathered_weights(self.model)

    def count_items(self, batch: Any) -> Any:
        """The ``num_items_in_batch`` of a step with only this batch."""
        return self._get_num_items_in_batch([batch], self.args.device)

    def loss_is_scaled(self, num_items_in_batch: Any) -> bool:
        """Whether the stock training step leaves the loss as it is. Otherwise it divides by the micro-batches."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return declared
        return bool(self.compute_loss_func or (self.model_accepts_loss_kwargs and num_items_in_batch is not None))

    def own_scheduler(self, scheduler: Any) -> None:
        """Use ``scheduler`` for this run only, so that the next ``train()`` starts a fresh curve."""
        self.lr_scheduler, self._created_lr_scheduler = scheduler, True

    @property
    def loss_shifts_labels(self) -> bool:
        return self._loss_shifts_labels

    def _hp_search_setup(self, trial: Any) -> None:
        with taking_our_names(self.args):
            super()._hp_search_setup(trial)

    # The loop.

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        # Workers that lived from one evaluation to the next would hold random state that no checkpoint has.
        persistent = self.args.dataloader_persistent_workers and kwargs.get("is_training", False)
        with overriding(self.args, dataloader_persistent_workers=persistent):
            loader = super()._get_dataloader(*args, **kwargs)
        make_patient(loader)
        return loader

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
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
        super()._run_epoch(**kwargs)

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return None if self.guard.folds_clipping else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        return self.guard.check(model, partial(super()._get_grad_norm, model, grad_norm=grad_norm))

    def _get_learning_rate(self) -> float:
        """The loop calls this between the optimizer's step and the scheduler's."""
        if not self.is_deepspeed_enabled and hasattr(self.optimizer, "_is_overflow"):
            self.optimizer._is_overflow = self.guard.after_step()  # That holds the schedule back.
        self.group_rates = groups.labelled_rates(self.optimizer)
        return groups.main_rate(self.optimizer, super()._get_learning_rate())

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The loop calls this after every step and every epoch."""
        if self.replay is not None:
            self.replay.reach(self.state.global_step, self.control.should_training_stop)
        shows_model = self.control.should_evaluate or self.control.should_save
        with self.saver.noting_loss(tr_loss), self.unbiased_weights() if shows_model else nullcontext():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self.saver.save_out_of_turn(self._checkpoint_folder(trial), partial(self._save_checkpoint, model, trial))

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("skip_scheduler") and self.state.global_step:  # A resumed run is past its eval_on_start.
            return None
        return super()._evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._tr_loss: Any = self.accelerator.reduce(self._tr_loss, "mean")  # Only logged losses are of all ranks.
        if isinstance(optimizer := unwrap(self.optimizer), KernelOptimizer):
            engines.free_gathered_weights(self.model)
            optimizer.finish()
        with overriding(self.args, save_total_limit=None):  # With a limit of 1, it would delete the newest checkpoint.
            return super()._finalize_training(*args, **kwargs)

    # Saving.

    def _checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any) -> None:
        folder = self._checkpoint_folder(trial)
        with self.unbiased_weights(), self.saving(folder):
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
        resuming.restore_callbacks(self.state, self.callback_handler.callbacks, self.control)
        ended = resuming.has_ended(self.state, self.callback_handler.callbacks)
        if self.replay is None:
            return NO_EPOCH_LEFT if ended else position
        return self.replay.locate(Path(resume_from_checkpoint), self.state, ended)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._loading_from = Path(resume_from_checkpoint)
        with nullcontext() if self.is_fsdp_enabled else resuming.parameters_kept(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._loading_from = Path(self.state.best_model_checkpoint)
        resuming.check_best(self._loading_from, Path(self._get_output_dir(trial=getattr(self, "_trial", None))))
        with nullcontext() if self.is_fsdp_enabled else resuming.parameters_kept(self.model):
            super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        left = resuming.reload_renamed(self.accelerator.unwrap_model(self.model), self._loading_from, *load_result)
        super()._issue_warnings_after_load(type(load_result)(*left))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        resuming.check_continues(Path(checkpoint), self.plan.flags.optim, self.grouping)
        # On several CPU processes, transformers 5.17 asks for the device "cpu:0", which torch.load refuses.
        device = torch.device("cpu") if self.args.device.type == "cpu" else self.args.device
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2 and Path(checkpoint, sharded.FOLDER).is_dir():
            sharded.load_optimizer(unwrap(self.optimizer), self.model, Path(checkpoint))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, "scheduler.pt"), weights_only=True))
        else:
            with overriding(self.args, _setup_devices=device):
                super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(optimizer := unwrap(self.optimizer), KernelOptimizer):
            optimizer.restore_nearest_weights()
        if self.group_settings is not None:
            resuming.restore_settings(
                self.optimizer, self.group_settings, self.lr_scheduler, self.plan.optimizer.settings
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.replay is None:  # Otherwise it is loaded before the epoch starts.
            super()._load_rng_state(checkpoint)
