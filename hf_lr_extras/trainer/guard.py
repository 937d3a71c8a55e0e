"""Clipping, and the rule for every optimizer: a step is made if, and only if, its gradient is finite."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_lr_extras.log import logger
from hf_lr_extras.optim.kernels.norm import global_norm
from hf_lr_extras.optim.kernels.state import gradients, local
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer.launch import on_any_process

MOST_SKIPS_IN_A_ROW = 20
"""Enough for an fp16 loss scale to come down from its start at 2**16."""


class StepGuard:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.skipped_in_a_row = 0
        self._is_only_process = trainer.args.world_size == 1
        self._steps_all = False
        self._frozen: dict[str, nn.Parameter] = {}
        self._statistics: list[Tensor] = []
        self._statistics_before: list[Tensor] = []

    def watch(self, model: nn.Module) -> None:
        """Note, as the loop starts, what the optimizer leaves out and what a forward pass changes."""
        stepped = {param for group in self.trainer.optimizer.param_groups for param in group["params"]}
        self._frozen = {k: p for k, p in model.named_parameters() if not p.requires_grad and p not in stepped}
        self._steps_all = all(param in stepped for param in model.parameters() if param.requires_grad)
        norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
        self._statistics = [buffer for module in norms for buffer in module.buffers(recurse=False)]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]

    @property
    def _engine_clips(self) -> bool:
        trainer = self.trainer
        return trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)

    @property
    def _folds_clipping(self) -> bool:
        """Whether the optimizer clips within its own step."""
        return hasattr(unwrap(self.trainer.optimizer), "clip_next_step") and not self._engine_clips

    def clip_and_check(self, model: nn.Module, stock_clip: Callable[[], Any]) -> Any:
        """Clip, return the gradient norm, and decide whether the coming ``step`` is skipped."""
        trainer, limit = self.trainer, self.trainer.args.max_grad_norm
        if self._folds_clipping:
            trainer.accelerator.unscale_gradients()
            params = None if self._steps_all else model.parameters()  # Walking a model takes longer than a small step.
            norm = unwrap(trainer.optimizer).clip_next_step(limit if limit > 0 else math.inf, params)
        elif limit > 0 or self._engine_clips:
            norm = stock_clip()
        else:  # transformers would "clip" at infinity, which turns a gradient whose norm overflows into NaN.
            trainer.accelerator.unscale_gradients()
            norm = global_norm(gradients(list(model.parameters())), "torch")
        for name, param in self._frozen.items():
            if param.grad is not None:
                raise RunError(
                    f"{name} was unfrozen during the run, but the optimizer holds only what was trainable at its "
                    "start. Call train() again after unfreezing, or give that part a rate of 0 at first with lr_groups"
                )

        skip = self._vote_on_skipping(model, norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skip else 0
        if skip:
            self._skip(model)
        elif self._statistics:
            torch._foreach_copy_(self._statistics_before, self._statistics)
        return norm

    def _vote_on_skipping(self, model: nn.Module, norm: Any) -> bool:
        """The step's one vote and one wait for the device. The saver's questions are settled in the same vote."""
        trainer = self.trainer
        if trainer.is_deepspeed_enabled:  # DeepSpeed has stepped, or skipped the step, already.
            return trainer.optimizer.step_was_skipped
        norm = local(torch.as_tensor(norm))
        if self._is_only_process:
            norm_is_not_finite = not math.isfinite(norm.item())
        else:
            norm_is_not_finite = trainer.saver.vote_beside(~norm.isfinite().all())
        # The norm of a finite gradient may overflow, so then the elements decide.
        return norm_is_not_finite and on_any_process([not _all_finite(model)], trainer.args.device)[0]

    def _skip(self, model: nn.Module) -> None:
        trainer, step = self.trainer, self.trainer.state.global_step + 1
        model.zero_grad()
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._statistics_before)
        if self.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"Stopped at step {step}: the gradient has not been finite for {MOST_SKIPS_IN_A_ROW} steps, none of "
                f"which changed the weights. {trainer.advice_after_divergence()}"
            )
        if trainer.accelerator.scaler is None:  # Under a loss scaler, an overflow now and then is normal.
            logger.warning("Skipping step %d: its gradient is not finite.", step)

    def step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Stands in for the optimizer's ``step``. A loss scaler has to see a skipped step too, to lower its scale."""
        skips = self.skipped_in_a_row > 0
        if not skips or self.trainer.accelerator.scaler is not None:
            optimizer_step(*args, **kwargs)
        self.trainer.set_step_skipped(skips)

    def weights_work(self, model: nn.Module) -> bool:
        """False once the weights are not finite, or give no finite gradient step after step."""
        weights = [param.detach() for param in model.parameters() if param.requires_grad]
        stuck = self.skipped_in_a_row > 1 and self.trainer.accelerator.scaler is None
        return not on_any_process(
            [stuck or not math.isfinite(global_norm(weights, "torch"))], self.trainer.args.device
        )[0]


def _all_finite(model: nn.Module) -> bool:
    return all(local(grad).isfinite().all() for grad in gradients(list(model.parameters())))
