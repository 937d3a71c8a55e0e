"""The Trainer for token-budget steps: one item of the loader is one update, in as many batches as it needs."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from hf_lr_extras.esm.batches import EvaluationSteps, Packed
from hf_lr_extras.esm.metrics import perplexity
from hf_lr_extras.trainer.trainer import Trainer


class _RemainingSteps:
    """The steps from wherever the run stands when the loop starts."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __len__(self) -> int:
        return self.trainer.args.max_steps

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.trainer.state.global_step, len(self)))


def _as_it_is(step: Any) -> Any:
    return step


def _score(model: torch.nn.Module, batch: Packed) -> tuple[Tensor, Tensor]:
    """The summed loss of a batch's targets, and how many it predicts right."""
    logits = model(packed=batch).float()
    return F.cross_entropy(logits, batch.labels, reduction="sum"), (logits.argmax(-1) == batch.labels).sum()


class EsmTrainer(Trainer):
    seconds_between_saves = 30 * 60

    def __init__(self, *args: Any, no_context_perplexity: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.no_context_perplexity = no_context_perplexity
        self.evaluated: tuple[int, dict[str, float]] | None = None
        self._flops_per_token = 6 * self.model.num_parameters(exclude_embeddings=True)
        self._start_interval()

    def _start_interval(self) -> None:
        self._correct = torch.zeros((), dtype=torch.int64, device=self.args.device)
        self._tokens = self._targets = 0
        self._started: float | None = None

    def get_train_dataloader(self) -> DataLoader:
        args = self.args
        return DataLoader(
            self.train_dataset,
            batch_size=None,
            sampler=_RemainingSteps(self),
            collate_fn=_as_it_is,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            generator=torch.Generator(),  # Starting the loader must not draw from the generator of the dropout.
        )

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        order = self.train_dataset.order
        self.steps_per_epoch = order.tokens_per_epoch / order.tokens_per_step
        return values

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return self._flops_per_token * inputs["tokens"] // self.args.world_size

    def training_step(self, model: torch.nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        self._started = self._started or time.perf_counter()
        # Ranks average their gradients, so each weighs its own sum by their number.
        weight, losses = self.args.world_size / max(inputs["targets"], 1), []
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled  # They would have to keep whole gradients.
        for batch in inputs["batches"]:
            self.accelerator.sync_gradients = last = batch is inputs["batches"][-1]
            with nullcontext() if last or sharded else self.accelerator.no_sync(model):
                losses.append(super().training_step(model, {"weight": weight, "batch": batch}))
        self.state.num_input_tokens_seen += inputs["tokens"]
        self._tokens += inputs["tokens"]
        self._targets += inputs["targets"]
        return torch.stack(losses).sum()

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        loss, correct = _score(model, inputs["batch"].to(self.args.device))
        self._correct += correct
        return loss * inputs["weight"]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.pop("train_samples_per_second", None)  # The stock loop works it out from a batch size that we do not use.
        if "loss" in logs and self._started is not None:
            correct = self.accelerator.reduce(self._correct, "sum").item()
            speed = self._tokens / (time.perf_counter() - self._started)
            tokens_left = (self.state.max_steps - self.state.global_step) * self.args.tokens_per_step
            logs |= {
                "perplexity": perplexity(logs["loss"]),
                "no_context_perplexity": self.no_context_perplexity,
                "accuracy": correct / max(self._targets, 1),
                "tokens_per_second": round(speed),
                "seconds_left": round(tokens_left / speed),
            }
            self._start_interval()
        # To the stock loop the whole run is one epoch.
        epoch, self.state.epoch = (
            self.state.epoch,
            self.steps_per_epoch and self.state.global_step / self.steps_per_epoch,
        )
        super().log(logs, *args, **kwargs)
        self.state.epoch = epoch

    @torch.no_grad()
    def evaluate(self, eval_dataset: EvaluationSteps | None = None, *_: Any, **__: Any) -> dict[str, float]:
        """The mean loss over all held-out targets, however they are spread over batches and ranks."""
        steps, model, started = eval_dataset or self.eval_dataset, self.model_wrapped, time.perf_counter()
        model.eval()
        sums, targets, tokens = torch.zeros(2, dtype=torch.float64), 0, 0
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        for index in tqdm(range(len(steps)), "Evaluating", leave=False, disable=quiet, delay=2):
            step = steps[index]
            with self.accelerator.autocast():
                scores = [torch.stack(_score(model, batch.to(self.args.device))) for batch in step["batches"]]
            sums += self.accelerator.reduce(torch.stack(scores).sum(0), "sum").cpu()
            targets, tokens = targets + step["targets"], tokens + step["tokens"]
        loss, accuracy = (sums / max(targets, 1)).tolist()
        metrics = {
            "eval_loss": loss,
            "eval_perplexity": perplexity(loss),
            "eval_no_context_perplexity": self.no_context_perplexity,
            "eval_accuracy": accuracy,
            "eval_samples": len(steps.proteins.members),
            "eval_targets": targets,
            "eval_tokens_per_second": round(tokens / (time.perf_counter() - started)),
        }
        self.evaluated = self.state.global_step, metrics
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
