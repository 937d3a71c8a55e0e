"""A Trainer whose steps are budgets of tokens: an item of the dataset is an update, in as many batches as it needs."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hf_lr_extras.trainer.checkpoints.feeds import unchanged
from hf_lr_extras.trainer.checkpoints.preemption import SignalIgnoringLoader
from hf_lr_extras.trainer.overriding import overriding
from hf_lr_extras.trainer.trainer import Trainer


class Step(NamedTuple):
    batches: list[Any]
    """This rank's. Every rank has as many."""
    tokens: int
    """On all ranks, as ``targets`` are."""
    targets: int


class _RemainingSteps:
    """The steps from wherever the run stands when the loop starts."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __len__(self) -> int:
        return self.trainer.args.max_steps

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.trainer.state.global_step, len(self)))


class TokenBudgetTrainer(Trainer):
    """``train_dataset[s]`` is the ``Step`` number ``s``, and a subclass gives the ``summed_loss`` of a batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._flops_per_token = 6 * self.model.num_parameters(exclude_embeddings=True)
        self._tokens_since_log, self._clock_started = 0, 0.0

    def summed_loss(self, model: torch.nn.Module, batch: Any) -> Tensor:
        raise NotImplementedError

    def get_train_dataloader(self) -> DataLoader:
        return SignalIgnoringLoader(
            self.train_dataset,
            batch_size=None,
            sampler=_RemainingSteps(self),
            collate_fn=unchanged,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # Starting the loader must not draw from the generator of the dropout.
        )

    def get_batch_samples(self, epoch_iterator: Iterator[Step], *_: Any, **__: Any) -> tuple[list[Step], None]:
        """A step knows its targets on all ranks, so it needs none of the general Trainer's weighting."""
        return list(islice(epoch_iterator, 1)), None

    def steps_per_epoch(self, dataloader: DataLoader) -> Fraction:
        return self.train_dataset.steps_per_epoch

    def floating_point_ops(self, step: Step) -> int:
        return self._flops_per_token * step.tokens // self.args.world_size

    def training_step(self, model: torch.nn.Module, step: Step, *_: Any, **__: Any) -> Tensor:
        """Return the mean loss over the targets of all ranks."""
        self._clock_started = self._clock_started or time.perf_counter()
        # Ranks average their gradients, so each weighs its own sum by their number.
        weight, losses = self.args.world_size / max(step.targets, 1), []
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled  # They would have to keep whole gradients.
        for batch in step.batches:
            self.accelerator.sync_gradients = last = batch is step.batches[-1]
            with nullcontext() if last or sharded else self.accelerator.no_sync(model):
                losses.append(super().training_step(model, {"weight": weight, "batch": batch}))
        self.state.num_input_tokens_seen += step.tokens
        self._tokens_since_log += step.tokens
        return self.accelerator.reduce(torch.stack(losses).sum(), "mean")

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        return self.summed_loss(model, inputs["batch"].to(self.args.device)) * inputs["weight"]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("train_samples_per_second", None)  # The stock loop works it out from a batch size that we do not use.
        if "loss" in logs and self._clock_started:
            speed = self._tokens_since_log / (time.perf_counter() - self._clock_started)
            tokens_left = (self.state.max_steps - self.state.global_step) * self.args.tokens_per_step
            logs |= {"tokens_per_second": round(speed), "seconds_left": round(tokens_left / speed)}
            self._tokens_since_log, self._clock_started = 0, 0.0
        logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        # To the stock loop the whole run is one epoch.
        epoch = self.train_dataset and self.train_dataset.epochs_at(self.state.global_step)
        with overriding(self.state, epoch=epoch):
            super().log(logs, *args, **kwargs)
