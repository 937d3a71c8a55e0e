"""The Trainer for token-budget steps: one item of the loader is one update, in as many batches as it needs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import TrainerCallback

from hf_lr_extras.esm import alphabet, folder
from hf_lr_extras.esm.batches import EvaluationSteps, Packed
from hf_lr_extras.esm.metrics import diverged_loss, no_context_perplexity_of_targets, perplexity
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer.checkpoints.preemption import PatientLoader
from hf_lr_extras.trainer.guard import MOST_SKIPS_IN_A_ROW
from hf_lr_extras.trainer.overriding import overriding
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


class _LogLastStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"


class EsmTrainer(Trainer):
    seconds_between_saves = 30 * 60
    control: Any

    def __init__(self, *args: Any, no_context_perplexity: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.no_context_perplexity = no_context_perplexity
        self.evaluated: tuple[int, dict[str, float]] | None = None
        self.add_callback(_LogLastStep)
        self._flops_per_token = 6 * self.model.num_parameters(exclude_embeddings=True)
        self._lost_in_a_row = 0
        self._start_interval()

    def _start_interval(self) -> None:
        self._correct = torch.zeros((), dtype=torch.int64, device=self.args.device)
        self._tokens = self._targets = 0
        self._losses: list[float] = []
        self._started: float | None = None

    def get_train_dataloader(self) -> DataLoader:
        args = self.args
        return PatientLoader(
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
        loss = self.accelerator.reduce(torch.stack(losses).sum(), "mean")
        self._note_loss(loss.item(), inputs["targets"])
        return loss

    def _note_loss(self, loss: float, targets: int) -> None:
        if targets and math.isfinite(loss):
            self._losses.append(loss)
        self._lost_in_a_row = 0 if loss <= diverged_loss(self.model.config) else self._lost_in_a_row + 1
        if self._lost_in_a_row > MOST_SKIPS_IN_A_ROW:
            raise self.divergence(loss)

    def divergence(self, loss: float) -> RunError:
        return RunError(
            f"The run has diverged: at step {self.state.global_step} its loss is {loss:.3g}, where uniform guessing "
            f"gives {math.log(self.model.config.vocab_size):.2f}. {self.advice_after_divergence()}"
        )

    def advice_after_divergence(self) -> str:
        last = self.saver.last_healthy
        return (
            f"Try a --learning_rate well below {self.args.learning_rate:g}, or a longer --warmup_steps. The same "
            f"command then {f'continues from the last good checkpoint, {last}' if last else 'starts anew'}."
        )

    @torch.no_grad()
    def current_loss(self) -> float:
        """The loss of the weights as they are now, on one batch of the coming step."""
        batch = self.train_dataset[self.state.global_step]["batches"][0].to(self.args.device)
        self.model_wrapped.eval()
        with self.accelerator.autocast():
            loss = _score(self.model_wrapped, batch)[0]
        loss, targets = self.accelerator.reduce(torch.stack([loss, batch.labels.ne(alphabet.IGNORED).sum()]), "sum")
        return (loss / targets.clamp(min=1)).item()

    def is_healthy(self) -> bool:
        return super().is_healthy() and self.current_loss() <= diverged_loss(self.model.config)

    def choose_checkpoint(self, request: Any) -> Path | None:
        return request or None  # The command has chosen and checked it.

    @contextmanager
    def saving(self, checkpoint: Path) -> Iterator[None]:
        with folder.writing(checkpoint), super().saving(checkpoint):
            yield

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """transformers uploads the output folder after copying the checkpoint's model into it, so it gets another."""
        uploaded = Path(self.args.output_dir, "_hub")
        uploaded.mkdir(exist_ok=True)
        with folder.writing(uploaded), overriding(self.args, output_dir=str(uploaded)):
            yield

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
            logs["loss"] = sum(self._losses) / len(self._losses) if self._losses else math.nan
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
        pairs = torch.zeros(2 * [self.model.config.vocab_size], dtype=torch.int64)
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        for index in tqdm(range(len(steps)), "Evaluating", leave=False, disable=quiet, delay=2):
            step = steps[index]
            with self.accelerator.autocast():
                scores = [torch.stack(_score(model, batch.to(self.args.device))) for batch in step["batches"]]
            sums += self.accelerator.reduce(torch.stack(scores).sum(0), "sum").cpu()
            for batch in step["batches"]:
                real = batch.labels != alphabet.IGNORED
                pairs.index_put_((batch.labels[real], batch.input_ids[batch.targets[real]]), torch.tensor(1), True)
            targets, tokens = targets + step["targets"], tokens + step["tokens"]
        loss, accuracy = (sums / max(targets, 1)).tolist()
        pairs = self.accelerator.reduce(pairs.to(self.args.device), "sum").cpu()
        metrics = {
            "eval_loss": loss,
            "eval_perplexity": perplexity(loss),
            "eval_no_context_perplexity": no_context_perplexity_of_targets(pairs.numpy()),
            "eval_accuracy": accuracy,
            "eval_samples": len(steps.proteins.members),
            "eval_targets": targets,
            "eval_tokens_per_second": round(tokens / (time.perf_counter() - started)),
        }
        self.evaluated = self.state.global_step, metrics
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
