"""The one adapter from schedules to torch."""

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from hf_lr_extras.log import logger
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES, Run, Schedule
from hf_lr_extras.schedules.lengths import parse_warmup_flag
from hf_lr_extras.settings import InputError, Number, Settings, Whole, parse_mapping, unknown

STATE_VERSION = 1


class Scheduler(LambdaLR):
    """Sets each group's rate to ``scale * curve(updates made)``.

    Only the position is loaded from a saved state, so the settings given now hold from the first resumed update.
    Loading leaves the rates alone while they are another scheduler's, as they may be in torch's combinators.
    """

    def __init__(self, optimizer: Optimizer, curves: Sequence[Callable[[int], float]], scales: Sequence[float]) -> None:
        self.curves, self.scales = list(curves), [float(scale) for scale in scales]
        self._told_of_ranks, self._has_new_update, self._repeats_left = False, False, 0
        self._gave_way_at: int | None = None
        super().__init__(optimizer, self.curves)
        # An optimizer's state holds the old rates too, and may be loaded before or after ours.
        before, after = (
            weakref.WeakMethod(self._before_optimizer_loads),
            weakref.WeakMethod(self._after_optimizer_loads),
        )
        unwrap(optimizer).register_load_state_dict_pre_hook(lambda *_: (method := before()) and method())
        unwrap(optimizer).register_load_state_dict_post_hook(lambda _: (method := after()) and method())

    def count_updates_only(self) -> None:
        """Ignore the extra steps that ``accelerator.prepare`` causes: after each update, one for each further rank."""
        note_update = weakref.WeakMethod(self._note_update)
        unwrap(self.optimizer).register_step_post_hook(lambda *_: (method := note_update()) and method())

    def _note_update(self) -> None:
        self._has_new_update, self._repeats_left = True, 0

    def step(self, epoch: int | None = None) -> None:
        if self._repeats_left and epoch is None:
            if not self._told_of_ranks:
                logger.info("Our schedules take one step for each update: do not multiply their lengths by the ranks.")
            self._told_of_ranks, self._repeats_left = True, self._repeats_left - 1
            return
        self._displaced: list[float] | None = None
        super().step(epoch)

    def _in_charge(self) -> bool:
        """Whether the rates in the optimizer are ours."""
        has_its_turn = self.last_epoch not in (-1, self._gave_way_at)
        return has_its_turn and self._optimizer_rates() == [float(rate) for rate in self._last_lr]

    def _optimizer_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _before_optimizer_loads(self) -> None:
        self._was_in_charge = self._in_charge()

    def _after_optimizer_loads(self) -> None:
        if self._was_in_charge:
            self._displaced = self._optimizer_rates()
            self.apply()

    def get_lr(self) -> list[float | Tensor]:
        if len(self.curves) != len(self.optimizer.param_groups):
            raise InputError("a parameter group was added after the scheduler was built; build a new scheduler")
        if self._has_new_update:  # Every way to advance comes here, a combinator's handing over too.
            self._has_new_update, self._repeats_left = False, _ranks_of_accelerate() - 1
        rates: list[float | Tensor] = []
        previous, rate = None, 0.0
        for curve, scale in zip(self.curves, self.scales, strict=True):
            if curve is not previous:
                previous, rate = curve, float(curve(self.last_epoch))
                if not 0 <= rate < math.inf and isinstance(curve, Schedule):
                    raise InputError(f"{curve} gives the rate {rate} at step {self.last_epoch}")
            rates.append(scale * rate)
        return rates

    def apply(self) -> None:
        """Write the rates of the current position into the optimizer."""
        self._write(self.get_lr())
        self._last_lr = list(self._optimizer_rates())

    def _write(self, rates: Sequence[float | Tensor]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def state_dict(self) -> dict[str, Any]:
        """Plain values, with the keys of ``LambdaLR`` so that the stock Trainer can resume from them too."""
        return {
            "format_version": STATE_VERSION,
            "last_epoch": self.last_epoch,
            "in_charge": self._in_charge(),
            "_last_lr": [float(rate) for rate in self.get_last_lr()],
            "base_lrs": [float(rate) for rate in self.base_lrs],
            "lr_lambdas": [None] * len(self.curves),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format_version", 0) > STATE_VERSION:
            raise InputError("the scheduler state was saved by a later hf-lr-extras; upgrade to load it")
        if "lr_lambdas" not in state_dict:
            raise InputError("the saved scheduler is not one that counts updates, so its position cannot be continued")
        self.last_epoch = state_dict["last_epoch"]
        self._gave_way_at = None if state_dict.get("in_charge", self.last_epoch >= 0) else self.last_epoch
        if self._gave_way_at is not None:
            self._last_lr = list(state_dict["_last_lr"])
            self._write(self._displaced or self._optimizer_rates())
            return
        self.apply()
        for old, new in zip(state_dict["_last_lr"], self.get_last_lr(), strict=False):
            if not math.isclose(old, new, rel_tol=1e-12):
                logger.warning(
                    "Resuming at step %d with the rate %g; it would have been %g.", self.last_epoch, new, old
                )
                break

    def _repr_svg_(self) -> str | None:
        return self.curves[0]._repr_svg_() if isinstance(self.curves[0], Schedule) else None


def _ranks_of_accelerate() -> int:
    state = sys.modules.get("accelerate.state")  # A program that uses Accelerate has imported it.
    return state.PartialState().num_processes if state and state.is_initialized() else 1


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and DeepSpeed."""
    return unwrap(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def peak_and_ratios(rates: Sequence[float]) -> tuple[float, list[float]]:
    """The largest rate and each one's ratio to it. If all are 0, all follow the curve."""
    peak = max(rates)
    return peak, [rate / peak if peak else 1.0 for rate in rates]


def initial_rate(group: dict[str, Any]) -> float:
    """A group's rate before any scheduler changed it."""
    return float(group.get("initial_lr", group["lr"]))


class _Units(Settings):
    steps_per_epoch: Annotated[Number, Field(gt=0)] | None = None
    tokens_per_step: Annotated[Whole, Field(gt=0)] | None = None


def get_scheduler(
    name: str,
    optimizer: Optimizer,
    num_warmup_steps: int | float | str | None = None,
    num_training_steps: int | None = None,
    scheduler_specific_kwargs: dict[str, Any] | None = None,
) -> LRScheduler:
    """Like ``transformers.get_scheduler``, which gets the stock names.

    For lengths in epochs or tokens, add ``steps_per_epoch`` or ``tokens_per_step`` to ``scheduler_specific_kwargs``.
    For our names a step is one update on any number of ranks, also after ``accelerator.prepare``.
    """
    if name in STOCK_SCHEDULES:
        import transformers

        return transformers.get_scheduler(
            name, optimizer, num_warmup_steps, num_training_steps, scheduler_specific_kwargs
        )
    if name not in SCHEDULES:
        raise unknown("schedule", name, [*SCHEDULES, *STOCK_SCHEDULES])
    if num_training_steps is not None and num_training_steps < 1:
        raise InputError(f"num_training_steps is {num_training_steps}, but it should be at least 1")
    settings = parse_mapping(scheduler_specific_kwargs, "scheduler_specific_kwargs")
    units = _Units.parse({key: settings.pop(key, None) for key in _Units.model_fields}, name)
    peak, ratios = peak_and_ratios([initial_rate(group) for group in optimizer.param_groups])
    run = Run(peak, num_training_steps, **dict(units))
    schedule = SCHEDULES[name].parse(settings, name)
    if num_warmup_steps is not None:
        schedule = schedule.with_warmup(parse_warmup_flag(num_warmup_steps), run)
    scheduler = Scheduler(optimizer, [schedule.resolve(run)] * len(ratios), ratios)
    scheduler.count_updates_only()
    return scheduler
