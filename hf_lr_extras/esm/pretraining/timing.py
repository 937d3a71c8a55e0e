"""Turning a length in time into steps, by trial steps that cannot change a weight."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list

from hf_lr_extras.esm.pretraining import recipes
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer, score_batch
from hf_lr_extras.optim.adam import AdamW
from hf_lr_extras.optim.muon import Muon
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import engines, launch
from hf_lr_extras.trainer.deepspeed_launch import zero_stage

_MOST_BATCHES = 2
"""At most this many batches of a step are timed."""
_SAVED_BYTES = 12
"""For each parameter: its weight and two moments."""


class Speed(NamedTuple):
    """In seconds."""

    step: float
    evaluation: float
    save: float

    def per_step(self, trainer: EsmTrainer) -> float:
        """A step's time with its share of the evaluations and saves that come at intervals."""
        args, seconds = trainer.args, self.step
        if args.eval_strategy == "steps" and args.eval_steps >= 1:
            seconds += self.evaluation / args.eval_steps
        if args.save_strategy == "steps" and args.save_steps >= 1:
            seconds += self.save / min(args.save_steps, math.ceil(trainer.seconds_between_saves / self.step) or 1)
        return seconds

    def once(self, trainer: EsmTrainer) -> float:
        """The evaluations and saves whose number does not depend on the steps, and writing the results."""
        args = trainer.args
        evaluations = 1 / args.eval_steps if args.eval_strategy == "steps" and args.eval_steps < 1 else 1
        saves = 1 / args.save_steps if args.save_strategy == "steps" and args.save_steps < 1 else 1
        return (evaluations + args.eval_on_start) * self.evaluation + (saves + 0.5) * self.save + 1


def turn_time_into_steps(
    trainer: EsmTrainer, plan_for: Callable[[Record], Plan], first_step: int, started: float
) -> None:
    """Give the trainer a plan that ends when its time, counted from ``started``, is up."""
    state, seconds = trainer.accelerator.state, trainer.plan.timeline.seconds
    if zero_stage(state) == 3 or engines.sharding_engine(state) == "FSDP1":  # Their models run only once started.
        raise InputError("max_steps: a length in time cannot be measured under ZeRO-3 or FSDP1; give tokens")
    speed = measure(trainer, first_step, seconds)
    if not first_step:  # The default size of a step may depend on how many tokens fit into the time.
        tokens = steps_in(seconds, speed, trainer) * trainer.args.tokens_per_step
        if (resized := recipes.with_step_for_length(trainer.plan.record, tokens=tokens)) != trainer.plan.record:
            trainer.apply_plan(plan_for(resized))
            speed = measure(trainer, first_step, seconds)
    [spent] = broadcast_object_list([time.monotonic() - started])
    steps = first_step + steps_in(seconds - spent, speed, trainer)
    trainer.apply_plan(plan_for(replace(trainer.plan.record, fixed_steps=steps)))


def measure(trainer: EsmTrainer, first_step: int, seconds: float) -> Speed:
    """Spend up to 5% of a run of so many ``seconds`` on trial steps. All ranks get the same result."""
    model, args = trainer.model, trainer.args
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = _idle_optimizer(trainer)
    rounds: list[list[float]] = []
    started = _now(trainer)
    with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
        while True:
            rounds.append(_trial_step(trainer, optimizer, first_step + len(rounds)))
            has_had_its_time = _now(trainer) - started > min(0.05 * seconds, 60)
            if all(launch.on_any_process([has_had_its_time, len(rounds) >= 3], args.device)):
                break
    settled = rounds[(len(rounds) + 1) // 3 :]  # The first rounds compile kernels and fill caches.
    step, forward_per_token = map(mean, zip(*settled, strict=True))
    held_out = sum(each.tokens for each in trainer.eval_dataset.values()) if trainer.eval_dataset else 0
    save = _seconds_to_write(args.output_dir, _SAVED_BYTES * trainer.parameter_count)
    assay = trainer.assay.tokens * args.world_size if trainer.assay else 0
    times = torch.tensor([step, (held_out + assay) * forward_per_token, save], device=args.device)
    return Speed(*trainer.accelerator.reduce(times, "mean").tolist())


def _idle_optimizer(trainer: EsmTrainer) -> torch.optim.Optimizer | None:
    """An optimizer at a rate of 0 that takes as long as the run's. Under DeepSpeed, its whole state might not fit."""
    if trainer.is_deepspeed_enabled:
        return None
    kind, settings = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    params = [param for param in trainer.model.parameters() if param.requires_grad]
    if kind is Muon:
        return Muon(params, lr=0, process_group=engines.replicas(trainer))
    return AdamW(params, lr=0, state_bits=settings.get("state_bits", 32))


def _trial_step(trainer: EsmTrainer, optimizer: Any, number: int) -> list[float]:
    """The seconds of a step of the usual size, and of a forward pass for each of its tokens."""
    model, started = trainer.model.train(), _now(trainer)
    step = trainer.train_dataset[number]
    timed, forward, fetched = step.batches[:_MOST_BATCHES], 0.0, _now(trainer)
    for batch in timed:
        before = _now(trainer)
        with trainer.accelerator.autocast():
            loss, _ = score_batch(model, batch.to(trainer.args.device))
        forward += _now(trainer) - before
        loss.backward()
    passes, timed_tokens = _now(trainer) - fetched, max(step.tokens, 1) * len(timed) / len(step.batches)
    if engines.replicas(trainer) is not None:
        torch.distributed.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    if optimizer is not None:
        model.zero_grad(set_to_none=False)  # Even at a rate of 0, a gradient that overflowed would write NaN.
        optimizer.clip_next_step(1.0)
        optimizer.step()
    model.zero_grad()
    besides_passes = _now(trainer) - started - passes
    return [besides_passes + passes * trainer.args.tokens_per_step / timed_tokens, forward / timed_tokens]


def _now(trainer: EsmTrainer) -> float:
    if trainer.args.device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def _seconds_to_write(folder: str, size: int) -> float:
    sample, started = bytes(min(size, 1 << 26)), time.perf_counter()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(sample)
        file.flush()
        os.fsync(file.fileno())
    return 0.05 + (time.perf_counter() - started) * size / len(sample)


def steps_in(seconds: float, speed: Speed, trainer: EsmTrainer) -> int:
    return max(math.floor((seconds - speed.once(trainer)) / speed.per_step(trainer)), 1)
