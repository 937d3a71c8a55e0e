"""The Trainer of masked-LM pretraining: its loss, its metrics, and what it does when a run diverges."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.model import initial, loading
from hf_lr_extras.esm.model.encoder import packs_exactly
from hf_lr_extras.esm.pretraining import progress, recipes, sizing
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.batches import EvaluationSteps, Packer, TrainingSteps
from hf_lr_extras.esm.pretraining.masking import IGNORED, Masked, Tally, diverged_loss, perplexity
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM, ModelSpec
from hf_lr_extras.esm.pretraining.proteins import Data
from hf_lr_extras.esm.pretraining.publishing import writing
from hf_lr_extras.log import logger
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.settings import InputError, RunError
from hf_lr_extras.trainer import engines, sharding
from hf_lr_extras.trainer.guard import MOST_SKIPS_IN_A_ROW
from hf_lr_extras.trainer.overriding import overriding
from hf_lr_extras.trainer.token_steps import Step, TokenBudgetTrainer
from hf_lr_extras.weight_files import write_weights


def score_batch(model: torch.nn.Module, batch: Masked) -> tuple[Tensor, Tensor]:
    """The summed loss of a batch's targets, and how many it predicts right."""
    logits = model(packed=batch.packed).float()
    return F.cross_entropy(logits, batch.labels, reduction="sum"), (logits.argmax(-1) == batch.labels).sum()


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """transformers raises these for flags that clash, or that need another package."""
    try:
        yield
    except (ImportError, RuntimeError, ValueError) as error:
        if isinstance(error, RuntimeError) and "install" not in str(error):
            raise
        raise InputError(str(error).strip()) from error


class EsmTrainer(TokenBudgetTrainer):
    seconds_between_saves = 30 * 60
    hidden_matrices = r"\.layer\.\d+\.(?!.*embed)"
    """The fast recipe was tuned with the whole head under AdamW."""
    control: Any

    def __init__(self, args: PretrainArguments, plan: Plan, spec: ModelSpec, data: Data, assay: Assay | None) -> None:
        """A trainer with its model on the device. Without ``data.training``, it can only evaluate."""
        unset_hf_deepspeed_config()  # Or transformers would partition the models below for ZeRO-3 by itself.
        args.fill_from(plan)
        weights, model = spec.first_weights(args), EsmForMaskedLM.adopt(initial.empty_model(spec.config))
        model.compile_layers = args.compile_layers
        if not packs_exactly(spec.config):
            logger.info("This is not a plain ESM-2 model, so it runs on the stock, padded forward pass.")
        with _as_input_errors():
            self.get_optimizer_cls_and_kwargs(args, model)  # Its errors should not wait until train() is called.
            tokenizer = loading.build_tokenizer(spec.alphabet)
            super().__init__(model, args, eval_dataset=data.held_out or None, processing_class=tokenizer)
        self.remove_callback(PrinterCallback)
        if self.pop_callback(ProgressCallback):
            self.add_callback(progress.Bar)
        self.add_callback(progress.Lines)

        assert args.max_length
        tokens = sizing.tokens_per_batch(args, model, self.accelerator.state)
        self.packer = Packer(args.max_length, tokens, args.process_index, args.world_size, spec.alphabet)
        self.eval_dataset = {name: EvaluationSteps(each, self.packer) for name, each in data.held_out.items()}
        self.data, self.assay, self.parameter_count = data, assay, model.num_parameters()
        self.evaluations: dict[int, dict[str, float]] = {}
        self._diverged_steps = 0
        self._start_interval()
        if data.training is not None:
            engines.check_engine(plan, self.accelerator.state)
            self.apply_plan(plan)
        sharding.materialize(model, weights, self.accelerator, shard=data.training is not None)

    def apply_plan(self, plan: Plan) -> None:
        """Take the plan's flags, and the steps that it makes of the data."""
        super().apply_plan(plan)
        assert self.data.training is not None
        timeline, shares = plan.timeline, recipes.masking_of(plan.record)
        self.train_dataset = TrainingSteps(
            self.data.training, self.packer, timeline.stages, shares, plan.run.steps or 1, timeline.follows_tokens
        )

    def _start_interval(self) -> None:
        self._correct = torch.zeros((), dtype=torch.int64, device=self.args.device)
        self._targets = 0
        self._losses: list[float] = []

    def summed_loss(self, model: torch.nn.Module, batch: Masked) -> Tensor:
        loss, correct = score_batch(model, batch)
        self._correct += correct
        return loss

    def training_step(self, model: torch.nn.Module, step: Step, *_: Any, **__: Any) -> Tensor:
        mean_loss = super().training_step(model, step)
        loss = mean_loss.item()
        self._targets += step.targets
        if step.targets and math.isfinite(loss):
            self._losses.append(loss)
        self._diverged_steps = 0 if loss <= diverged_loss(self.model.config) else self._diverged_steps + 1
        if self._diverged_steps > MOST_SKIPS_IN_A_ROW:
            raise self.divergence(loss)
        return mean_loss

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
        batch = self.train_dataset[self.state.global_step].batches[0].to(self.args.device)
        self.model_wrapped.eval()
        with self.accelerator.autocast():
            loss = score_batch(self.model_wrapped, batch)[0]
        loss, targets = self.accelerator.reduce(torch.stack([loss, batch.labels.ne(IGNORED).sum()]), "sum")
        return (loss / targets.clamp(min=1)).item()

    def weights_work(self) -> bool:
        return super().weights_work() and self.current_loss() <= diverged_loss(self.model.config)

    def check_not_diverged(self) -> None:
        if not (loss := self.current_loss()) <= diverged_loss(self.model.config):
            raise self.divergence(loss)

    def manifest_entries(self) -> dict[str, Any]:
        return super().manifest_entries() | {"target_share": self.train_dataset.target_share(self.state.global_step)}

    @contextmanager
    def saving(self, checkpoint: Path) -> Iterator[None]:
        with writing(checkpoint), super().saving(checkpoint):
            yield

    def save_final_model(self, target: Path) -> None:
        """A stock fp32 model under any engine. Shards are gathered a file at a time."""
        state = self.accelerator.state
        if engines.sharding_engine(state) in (None, "FSDP1"):
            with overriding(self.args, push_to_hub=False):
                return self.save_model(str(target))
        weights = sharding.whole_weights(self.model, state)
        if not self.args.is_main_process:
            for _ in weights:
                pass
            return
        outline = {name: torch.empty(shape, device="meta") for name, shape in sharding.shapes(self.model).items()}
        write_weights(target, outline, weights)
        with overriding(self.model.config, dtype=torch.float32, architectures=["EsmForMaskedLM"]):
            self.model.config.save_pretrained(target)
        self.processing_class.save_pretrained(target)
        torch.save(self.args, target / "training_args.bin")

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """transformers copies a checkpoint's model into ``output_dir`` and uploads that, so it is given a subfolder."""
        uploaded = Path(self.args.output_dir, "_hub")
        uploaded.mkdir(exist_ok=True)
        with writing(uploaded), overriding(self.args, output_dir=str(uploaded)):
            yield

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs["loss"] = sum(self._losses) / len(self._losses) if self._losses else math.nan
            logs |= {
                "perplexity": perplexity(logs["loss"]),
                "no_context_perplexity": self.data.no_context,
                "accuracy": self.accelerator.reduce(self._correct, "sum").item() / max(self._targets, 1),
            }
            self._start_interval()
        super().log(logs, *args, **kwargs)

    def _tally(self, steps: EvaluationSteps) -> Tally:
        device, size = self.args.device, self.model.config.vocab_size
        sums, pairs = torch.zeros(2, dtype=torch.float64), torch.zeros(size, size, dtype=torch.int64)
        quiet = self.args.disable_tqdm or not self.is_world_process_zero()
        for index in tqdm(range(len(steps)), "Evaluating", leave=False, disable=quiet, delay=2):
            batches = steps[index].batches
            scores = [torch.stack(score_batch(self.model_wrapped, batch.to(device))) for batch in batches]
            sums += self.accelerator.reduce(torch.stack(scores).sum(0), "sum").cpu()
            for batch in batches:
                real, shown = batch.labels != IGNORED, batch.packed.input_ids[batch.packed.rows]
                pairs.index_put_((batch.labels[real], shown[real]), torch.tensor(1), accumulate=True)
        loss, correct = sums.tolist()
        return Tally(
            loss, correct, len(steps.proteins.members), self.accelerator.reduce(pairs.to(device), "sum").cpu().numpy()
        )

    @torch.no_grad()
    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """The mean loss over all held-out targets, however they are spread over files, batches and ranks."""
        self.model_wrapped.eval()
        alphabet, started = self.packer.alphabet, time.perf_counter()
        with self.accelerator.autocast():
            tallies = {name: self._tally(steps) for name, steps in self.eval_dataset.items()}
            metrics = reduce(Tally.plus, tallies.values()).metrics(alphabet, "eval")
            tokens = sum(steps.tokens for steps in self.eval_dataset.values())
            metrics["eval_tokens_per_second"] = round(tokens / (time.perf_counter() - started))
            if self.assay is not None:
                scores = self.assay.scores(
                    lambda batch: self.model_wrapped(packed=batch), self.args.device, self.packer.tokens_per_batch
                )
                metrics["eval_spearman"] = self.assay.spearman(scores)
        if len(tallies) > 1:
            for name, tally in tallies.items():
                metrics |= tally.metrics(alphabet, f"eval_{name}")
        metrics |= self.averaging.log_entries()
        self.evaluations = {self.state.global_step: metrics}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
