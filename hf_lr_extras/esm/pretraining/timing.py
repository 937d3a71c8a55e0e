"""How long a run takes, from trial steps that change nothing."""

import math
import os
import tempfile
import time
from statistics import mean
from typing import Any, NamedTuple

import torch

from hf_lr_extras.esm.pretraining.trainer import EsmTrainer, score_batch
from hf_lr_extras.optim.adam import AdamW
from hf_lr_extras.optim.muon import Muon
from hf_lr_extras.trainer import engines

_MOST_BATCHES = 2
"""Of a step with more, only these are timed."""
_SAVED_BYTES = 12
"""For each parameter: its weight and two moments."""


class Speed(NamedTuple):
    """In seconds."""

    step: float
    evaluation: float
    save: float

    def per_step(self, trainer: EsmTrainer) -> float:
        """With its share of the evaluations and saves that come at intervals."""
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


def can_measure(state: Any) -> bool:
    """Under the other two, a model runs only once its engine has been started, with the run's length."""
    return engines.zero_stage(state) != 3 and engines.sharding_engine(state) != "FSDP1"


def measure(trainer: EsmTrainer, first_step: int, seconds: float | None, steps: int | None) -> Speed:
    """Spend up to 5% of a run of so many ``seconds``, or 1% of one of so many ``steps``. All ranks agree."""
    model, args = trainer.model, trainer.args
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = _idle_optimizer(trainer)
    rounds: list[list[float]] = []
    started = _now(trainer)
    with torch.random.fork_rng([args.device] if args.device.type == "cuda" else []):
        while True:
            rounds.append(_trial_step(trainer, optimizer, first_step + len(rounds)))
            spent, (step, _) = _now(trainer) - started, rounds[-1]
            allowed = min(0.05 * seconds, 60) if seconds else min(0.01 * step * (steps or 0), 10)
            if all(engines.on_any_process([spent > allowed, len(rounds) >= (3 if seconds else 2)], args.device)):
                break
    settled = rounds[(len(rounds) + 1) // 3 :]  # The first ones compile kernels and fill caches.
    step, forward_per_token = map(mean, zip(*settled, strict=True))
    held_out = sum(each.tokens for each in trainer.eval_dataset.values()) if trainer.eval_dataset else 0
    save = _seconds_to_write(args.output_dir, _SAVED_BYTES * trainer.parameter_count) if seconds else 0.0
    assay = trainer.assay.tokens * args.world_size if trainer.assay else 0
    times = torch.tensor([step, (held_out + assay) * forward_per_token, save], device=args.device)
    return Speed(*trainer.accelerator.reduce(times, "mean").tolist())


def _idle_optimizer(trainer: EsmTrainer) -> torch.optim.Optimizer | None:
    """One that takes as long as the run's, at a rate of 0. Under DeepSpeed its whole state might not fit."""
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
        (loss * 0).backward()  # Nothing can overflow, which a rate of 0 would not hide.
    passes, timed_tokens = _now(trainer) - fetched, max(step.tokens, 1) * len(timed) / len(step.batches)
    if engines.replicas(trainer) is not None:
        torch.distributed.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    if optimizer is not None:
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
