"""The flags of ``hf-lr-extras pretrain``: their declarations, and the values that are refused. No torch."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any

from hf_lr_extras import stock_declarations
from hf_lr_extras.esm.pretraining import presets
from hf_lr_extras.plan.flags import Flags
from hf_lr_extras.settings import InputError, present, unknown
from hf_lr_extras.trainer.fields import flag
from hf_lr_extras.trainer.flags import LIMIT_LEFT_OUT, TrainerFlags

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


@dataclass(init=False, repr=False, eq=False)
class PretrainFlags:
    """The flags that ``PretrainArguments`` adds or changes."""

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


AllFlags = make_dataclass(
    "AllFlags", [], bases=(PretrainFlags, TrainerFlags, stock_declarations.training_arguments()), init=False
)
"""A dataclass with the fields of ``PretrainArguments``, for reading names, types and help before torch is imported."""


def check_flags(typed: Mapping[str, Any]) -> None:
    """Refuse flags that a pretraining run cannot follow. The values have their annotated types."""
    evaluates = typed.get("validation_file") and typed.get("model_name_or_path")
    if not (typed.get("train_file") or typed.get("dataset_name") or evaluates):
        raise InputError(
            "give --train_file or --dataset_name; or, to evaluate, --model_name_or_path and --validation_file"
        )
    stock_fields = stock_declarations.training_arguments().__dataclass_fields__
    for name, value in present(typed).items():
        if name in REFUSED and value != stock_fields[name].default:
            raise InputError(f"--{name} does not apply here: {REFUSED[name]}")
        # The plan checks the optimizer and the schedule, which also take our names.
        if name not in Flags.model_fields and (choices := stock_declarations.choices(name)) and value not in choices:
            raise unknown(name, value, choices)
    if (metric := (typed.get("metric_for_best_model") or "").removeprefix("eval_")) and metric not in _METRICS:
        raise unknown("metric_for_best_model", metric, _METRICS)
