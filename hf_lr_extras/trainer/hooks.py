"""Every private name of the stock Trainer and of Accelerate that we use. ``tests/trainer/test_hooks.py`` pins them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from hf_lr_extras.log import logger
from hf_lr_extras.radam.optimizer import RAdam
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer import checkpoints, groups, replay, resuming
from hf_lr_extras.trainer.arguments import ArgumentsMixin, Name, flags_of
from hf_lr_extras.trainer.preemption import EXIT_STATUS, Preemption, on_any_process

_Stock = transformers.Trainer if TYPE_CHECKING else object
MOST_SKIPS_IN_A_ROW = 20
"""Enough for an fp16 loss scale to come down from its start at 2**16."""


@contextmanager
def changed(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


class Hooks(_Stock):  # type: ignore[misc, valid-type]
    """The half of ``TrainerMixin`` that reaches into the training loop."""

    control: Any
    optimizer: Any
    preemption: Preemption | None = None
    collator: replay.ReplayCollator | None = None
    grouping: str | None = None
    group_settings: list[dict[str, Any]] | None = None
    last_checkpoint: str | None = None
    step_loss: Any = 0.0
    skipped_in_a_row = 0
    _stop_deferred = False
    _loading_from = ""

    def own_scheduler(self, scheduler: Any) -> None:
        """Use ``scheduler`` for this run only, so that the next ``train()`` starts a fresh curve."""
        self.lr_scheduler, self._created_lr_scheduler = scheduler, True

    def _hp_search_setup(self, trial: Any) -> None:
        if trial is not None and isinstance(self.args, ArgumentsMixin):
            # A trial's value is cast to the type of the old one, and the stock enums would refuse our names.
            self.args.fill(**{k: Name(getattr(self.args, k).value) for k in ("optim", "lr_scheduler_type")})
        super()._hp_search_setup(trial)

    # Clipping, and updates that must not be made.

    def _folding_optimizer(self) -> RAdam | None:
        """RAdam, unless the engine clips for itself."""
        engine_clips = self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2)
        optimizer = unwrap(self.optimizer)
        return optimizer if isinstance(optimizer, RAdam) and not engine_clips else None

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return None if self._folding_optimizer() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        scaled, radam = self.accelerator.scaler is not None, self._folding_optimizer()
        if radam:
            self.accelerator.unscale_gradients()
            limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
            grad_norm = radam.clip_next_step(limit, model.parameters())
        else:
            grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        loss, self.step_loss = self.step_loss, 0.0
        guarded = isinstance(unwrap(self.optimizer), RAdam)
        if not (guarded or scaled):
            return grad_norm

        if self.is_deepspeed_enabled:  # It has stepped, or skipped the step, already.
            bad = self.optimizer.step_was_skipped
        else:
            [bad] = on_any_process([not math.isfinite(grad_norm + (loss if guarded else 0))], self.args.device)
            if bad and guarded:
                model.zero_grad()
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if bad else 0
        step = self.state.global_step + 1
        if guarded and self.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"Stopped at step {step}: the loss or gradient has not been finite for {MOST_SKIPS_IN_A_ROW} steps. "
                f"None of them changed the weights. Last good checkpoint: {self.last_checkpoint or 'none'}"
            )
        if bad and not scaled:
            logger.warning("Skipping step %d: its loss or gradient is not finite.", step)
        return grad_norm

    def _get_learning_rate(self) -> float:
        """The loop calls this between the optimizer's step and the scheduler's."""
        if not self.is_deepspeed_enabled and hasattr(self.optimizer, "_is_overflow"):
            self.optimizer._is_overflow = self.skipped_in_a_row > 0  # Accelerate cannot see a fused optimizer skip.
        labelled = (group for group in self.optimizer.param_groups if groups.KEY in group)
        self.group_rates = {f"learning_rate/{group[groups.KEY]['label']}": float(group["lr"]) for group in labelled}
        first = self.optimizer.param_groups[0].get(groups.KEY)
        return super()._get_learning_rate() / (first["factor"] if first and first["rule"] < 0 else 1)

    # Saving.

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The loop calls this after every step and every epoch."""
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        if self.preemption is None or self.control.should_training_stop:
            return
        stop, overdue = self.preemption.poll(self.args.device)
        if not (stop or overdue):
            return
        self._stop_deferred = float(self.state.epoch).is_integer() and not self._stop_deferred
        if self._stop_deferred:  # An epoch's own evaluation comes first; a resumed run would leave it out.
            return
        if self.last_checkpoint != str(self._checkpoint_folder(trial)):
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        if stop:
            logger.warning("Stopped by SIGTERM at step %d, saved in %s.", self.state.global_step, self.last_checkpoint)
            if not self.args.enable_jit_checkpoint:
                raise SystemExit(EXIT_STATUS)
            self.control.should_training_stop = True

    def _checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def _collator_file(self, folder: str | Path) -> Path:
        return Path(folder, f"collator_rng_{self.args.process_index}.pth")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        args, folder = self.args, self._checkpoint_folder(trial)
        if args.should_save:
            checkpoints.begin(folder)
        self.accelerator.wait_for_everyone()
        try:
            # Nothing may be deleted or uploaded before every process has written its part.
            with changed(args, save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            if self.collator is not None and not args.save_only_model:
                self.collator.save(self._collator_file(folder))
            self.accelerator.wait_for_everyone()
            if args.should_save:
                torch.save(args, folder / "training_args.bin")
                checkpoints.finish(folder, self._record())
        except Exception:
            if args.should_save:  # On a full disk, that gives the space back.
                checkpoints.discard(folder)
            raise
        if args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if args.should_save:
            checkpoints.rotate(folder, args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        self.last_checkpoint = str(folder)
        if self.preemption is not None:
            self.preemption.saved_at = time.monotonic()

    def _record(self) -> dict[str, Any]:
        given, defaults = flags_of(self.args)
        return {
            "optim": getattr(self.args.optim, "value", self.args.optim),
            "grouping": self.grouping,
            "position": getattr(self.lr_scheduler, "last_epoch", None),
            "flags": given | {"max_steps": self.state.max_steps, "steps_per_epoch": self.steps_per_epoch},
            "defaults": defaults,
        }

    # Loading.

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # How often to log, evaluate and save, as given now.
        return position

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        self._loading_from = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading_from = self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        left = resuming.reload_renamed(
            self.accelerator.unwrap_model(self.model), self._loading_from, missing, unexpected
        )
        tied = getattr(self.model, "all_tied_weights_keys", {})  # They are saved once, under their twin's key.
        unexplained = [key for key in left if key not in tied]
        super()._issue_warnings_after_load(type(load_result)(unexplained, unexpected if left == missing else []))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        resuming.check_continues(checkpoint, self._record()["optim"], self.grouping)
        # On several CPU processes, transformers 5.17 asks for the device "cpu:0", which torch.load refuses.
        with changed(
            self.args, _setup_devices=torch.device("cpu") if self.args.device.type == "cpu" else self.args.device
        ):
            super()._load_optimizer_and_scheduler(checkpoint)
        if self.group_settings is not None:
            resuming.restore_settings(self.optimizer, self.group_settings, self.lr_scheduler)
        if self.collator is not None and not self.args.ignore_data_skip:
            self.collator.load(self._collator_file(checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        collator, state = self.collator, replay.host_state()
        super()._load_rng_state(checkpoint)
        if collator is not None:
            if collator.replayed:  # It has set the checkpoint's state already, and later batches have drawn from it.
                replay.set_host_state(state)
            collator.pending, collator.replayed = None, False
