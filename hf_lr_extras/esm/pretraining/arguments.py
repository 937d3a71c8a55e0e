"""The flags of ``hf-lr-extras pretrain``."""

import argparse
import math
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from hf_lr_extras.esm.pretraining import presets, recipes
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError, unknown
from hf_lr_extras.trainer import deepspeed_launch
from hf_lr_extras.trainer.arguments import LIMIT_LEFT_OUT, TrainingArguments
from hf_lr_extras.trainer.fields import flag

_METRICS = ("loss", "perplexity", "accuracy", "spearman")
_BY_TOKENS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
REFUSED = {
    **dict.fromkeys((*_BY_TOKENS, "auto_find_batch_size"), "give --tokens_per_step, and --tokens_per_batch for memory"),
    **dict.fromkeys(("torch_compile_mode", "torch_compile_backend"), "use --torch_compile alone"),
    **dict.fromkeys(
        ("label_smoothing_factor", "neftune_noise_alpha", "train_sampling_strategy"),
        "the inputs, their order and the loss are ESM-2's",
    ),
}
"""Stock flags that a run could not honour, and what to do instead."""
WITHOUT_EFFECT = (
    *("average_tokens_across_devices", "use_liger_kernel", "liger_kernel_config", "use_cache", "do_predict"),
    *("include_num_input_tokens_seen", "eval_accumulation_steps", "prediction_loss_only", "eval_do_concat_batches"),
    *("eval_use_gather_object", "include_for_metrics", "batch_eval_metrics", "ignore_data_skip", "label_names"),
    *("dataloader_drop_last", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_in_order"),
    *("remove_unused_columns", "length_column_name", "bf16_full_eval", "fp16_full_eval", "logging_nan_inf_filter"),
)


@dataclass
class PretrainArguments(TrainingArguments):
    """``TrainingArguments`` with the data and the model, and the paper's settings as defaults."""

    train_file: list[str] | None = flag("Files or folders: FASTA, a3m, CSV, TSV, Excel, JSON Lines or Parquet.")
    validation_file: list[str] | None = flag("Files to evaluate on. Default: a share held out of the training data.")
    dataset_name: str | None = flag("A dataset on the Hub or in a folder, in place of --train_file.")
    model_size: str | None = flag(f"A new model: {', '.join(presets.PRESETS)}, or a config.json. Default: tiny.")
    recipe: str | None = flag("paper, or fast: the best settings that we have measured. Default: paper.")
    alphabet: str | None = flag("esm2, or saprot for residue and structure pairs. Default: the model's, or esm2.")
    initialization: str | None = flag("A new model's first weights: stock, scaled or local. Default: the recipe's.")
    mlm_probability: str | None = flag(
        'The share of targets: 0.15, or "0.4 to 0.2" over the run. Default: the recipe\'s.'
    )
    train_weights: list[float] | None = flag("Each --train_file's share of the tokens. Default: by their sizes.")
    wild_type: str | None = flag("A FASTA file with the protein of --mutations.")
    mutations: str | None = flag("An assay with measurements, whose Spearman correlation each evaluation reports.")
    mutation_column: str | None = flag("The assay's mutants. Default: mutant, hgvs_pro or mutated_sequence.")
    score_column: str | None = flag("The assay's measurements. Default: DMS_score or score.")
    offset: int = flag("The first residue of --wild_type has the number 1 + OFFSET in --mutations.", 0)
    model_name_or_path: str | None = flag("Weights to continue from, or with no training data, to evaluate.")
    max_steps: Any = flag(
        'The length of the run: steps, "2 epochs", "5B tokens" or "24 hours". Default: the preset\'s.'
    )
    max_length: int | None = flag("Longer proteins are cropped at random. Default: 1024 tokens; 256 for tiny.")
    tokens_per_step: int | None = flag("Tokens in one update, over all devices. Default: the preset's.")
    tokens_per_batch: int | None = flag("The most tokens that one device holds at once. Default: what fits its memory.")
    cluster_file: str | None = flag("MMseqs2's TSV: draw a cluster, then a member, and hold out whole clusters.")
    validation_share: float | None = flag("The share to hold out, up to 10,000 proteins or clusters. Default: 0.05.")
    max_eval_samples: int | None = flag("Evaluate on no more proteins than this.")
    sequence_column: str | None = flag("A table's column of sequences. Default: found by name or content.")
    allow_nucleotides: bool = flag("Accept a file that looks like DNA or RNA.", False)
    cache_dir: str | None = flag("Where prepared corpora are kept. Default: in the Hugging Face cache.")

    output_dir: str = flag("Where the model and its checkpoints go. Default: trainer_output.", "trainer_output")
    seed: int | None = flag("Decides the initial weights, the order and the masks. Default: 42.")
    resume_from_checkpoint: str | None = flag("A checkpoint to branch from. Default: the output folder's newest.")
    report_to: list[str] | str | None = flag("Trackers, such as wandb or tensorboard. Default: none.", "none")
    save_steps: float | None = flag("Steps between checkpoints, which are 30 minutes apart at most. Default: 500.")
    gradient_checkpointing: bool | None = flag("Recompute activations, to save memory.")
    lr_scheduler_kwargs: dict | str | None = flag("The schedule's settings, as '{\"min_lr\": 0}'.")
    optim_args: str | None = flag('The optimizer\'s other settings, as "state_bits=8".')
    learning_rate: float | None = flag("The peak rate. Default: the preset's; 1e-4 with --model_name_or_path.")
    lr_scheduler_type: str | None = flag("One of ours or a stock schedule. Default: esm2.")
    optim: str | None = flag("One of ours or a stock optimizer. Default: radam.")
    adam_beta2: float | None = flag("The second moment's decay. Default: 0.98.")
    weight_decay: float | None = flag("The weight decay; biases and norms get none. Default: the preset's.")
    num_train_epochs: float | None = flag("The length of the run in passes over the data, in place of --max_steps.")
    bf16: bool | None = flag("Compute in bf16. Default: on where a GPU supports it.")
    torch_compile: bool | None = flag("Compile the layers. Default: on with CUDA.")
    greater_is_better: bool | None = flag("For --metric_for_best_model. Default: only for accuracy.")
    eval_on_start: bool | None = flag("Evaluate the starting model. Default: with --model_name_or_path or --mutations.")
    logging_steps: float | None = flag("Steps between log lines. Default: 50, or fewer in a short run.")
    eval_strategy: str | None = flag("no, steps or epoch. Default: steps. The end of a run is always evaluated.")
    eval_steps: float | None = flag("Steps between evaluations. Default: 500.")
    save_total_limit: int | None = flag("How many checkpoints to keep; 0 keeps all. Default: 3.", LIMIT_LEFT_OUT)
    ddp_find_unused_parameters: bool | None = flag("Passed to DDP. Default: False.", False)
    ddp_broadcast_buffers: bool | None = flag("Passed to DDP. Default: False, since the buffers are constants.", False)
    run_defaults: dict | None = flag(argparse.SUPPRESS)
    """The defaults in the run's record. Without them, those of a new run with these flags hold."""

    def record(self, resumes: bool = False) -> Record:
        typed = self.typed_flags()
        return Record(typed, typed.pop("run_defaults")) if "run_defaults" in typed else recipes.new_record(typed)

    def check(self, plan: Plan) -> None:
        if not (self.train_file or self.dataset_name or (self.validation_file and self.model_name_or_path)):
            raise InputError(
                "give --train_file or --dataset_name; or, to evaluate, --model_name_or_path and --validation_file"
            )
        for name, advice in REFUSED.items():
            if name in plan.record.typed and plan.record.typed[name] != self.default_flags().get(name):
                raise InputError(f"--{name} does not apply here: {advice}")
        if self._metric and self._metric not in _METRICS:
            raise unknown("metric_for_best_model", self._metric, _METRICS)

    @property
    def _metric(self) -> str | None:
        return self.metric_for_best_model and self.metric_for_best_model.removeprefix("eval_")

    def fill_derived_flags(self) -> None:
        super().fill_derived_flags()
        deepspeed = self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        use_cpu = self.use_cpu or not (torch.accelerator.is_available() or deepspeed)
        cuda = torch.cuda.is_available() and not use_cpu
        launched = (
            deepspeed_launch.precision(self.deepspeed) or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
        )
        precision_chosen = self.fp16 or launched
        evaluates = bool(self.validation_file or self.validation_share)
        if self.mutations and not evaluates:
            raise InputError("--mutations is followed at each evaluation, so it needs proteins to evaluate on")
        unless_typed = {
            "bf16": launched == "bf16"
            or (cuda and not precision_chosen and torch.cuda.is_bf16_supported(including_emulation=False)),
            "greater_is_better": self._metric and self._metric in ("accuracy", "spearman"),
            "eval_strategy": "steps" if evaluates else "no",
            "logging_steps": 50,
            "eval_on_start": evaluates and bool(self.model_name_or_path or self.mutations),
        }
        typed = self.typed_flags()
        self.fill(
            **{name: value for name, value in unless_typed.items() if name not in typed},
            use_cpu=use_cpu,
            torch_compile=False,  # Compiling the whole model would start again for every batch of proteins.
            ignore_data_skip=True,  # A step's data follows from its number, so nothing has to be skipped.
            include_num_input_tokens_seen="no",  # TokenBudgetTrainer counts the tokens.
        )

    def fill_from(self, plan: Plan) -> None:
        super().fill_from(plan)
        typed, steps, per_epoch = self.typed_flags(), plan.steps, plan.run.steps_per_epoch
        if steps and per_epoch:
            interval = max(each for each in (1, 2, 5, 10, 25, 50) if each <= max(steps / 20, 1))
            self.fill(max_steps=steps, logging_steps=typed.get("logging_steps", interval))
        for event in ("logging", "eval", "save"):  # To the stock loop the whole run is one epoch.
            if per_epoch and typed.get(f"{event}_strategy") == "epoch":
                by_steps = type(getattr(self, f"{event}_strategy"))("steps")
                self.fill(**{f"{event}_strategy": by_steps, f"{event}_steps": math.ceil(per_epoch)})

    @property
    def place_model_on_device(self) -> bool:
        return False  # The model is built empty, and gets its weights once the engine is known.

    @property
    def compile_layers(self) -> bool:
        typed = self.typed_flags().get("torch_compile")
        return self.device.type == "cuda" and bool(find_spec("triton")) if typed is None else typed

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def corpus_cache(self) -> Path:
        if self.cache_dir:
            return Path(self.cache_dir).expanduser()
        shared = Path(constants.HF_ASSETS_CACHE, "hf_lr_extras")
        nearest = next(folder for folder in (shared, *shared.parents) if os.path.exists(folder))
        return shared if nearest.is_dir() and os.access(nearest, os.W_OK) else Path(self.output_dir, "_corpora")
