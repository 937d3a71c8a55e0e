"""The flags of ``hf-lr-extras pretrain``."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import constants

from hf_lr_extras.esm import presets
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.settings import InputError, unknown
from hf_lr_extras.trainer.arguments import TrainingArguments, flag

if TYPE_CHECKING:
    _Length = Any
else:
    _Length = int | str | None  # As typed; an int once the data is known.
_METRICS = ("loss", "perplexity", "accuracy")
_SET_BY_TOKENS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")


def _files(text: str) -> Any:
    return field(default=None, kw_only=True, metadata={"help": text})


@dataclass
class PretrainArguments(TrainingArguments):
    """``TrainingArguments`` with the data and the model, and the paper's settings as defaults."""

    train_file: list[str] | None = _files("Files or folders: FASTA, a3m, CSV, TSV, Excel, JSON Lines or Parquet.")
    validation_file: list[str] | None = _files("Files to evaluate on. Default: a share held out of the training data.")
    dataset_name: str | None = flag("A dataset on the Hub or in a folder, in place of --train_file.")
    model_size: str | None = flag(f"A new model: {', '.join(presets.PRESETS)}. Default: tiny.")
    model_name_or_path: str | None = flag("Weights to continue from, or with no training data, to evaluate.")
    max_steps: _Length = flag('The length of the run: steps, "2 epochs" or "5B tokens". Default: the preset\'s.')
    max_length: int | None = flag("Longer proteins are cropped at random. Default: 1024 tokens; 256 for tiny.")
    tokens_per_step: int | None = flag("Tokens in one update, over all devices. Default: the preset's.")
    tokens_per_batch: int | None = flag("The most tokens that one device holds at once. Default: what fits its memory.")
    cluster_file: str | None = flag("MMseqs2's TSV: draw a cluster, then a member, and hold out whole clusters.")
    validation_share: float = flag("The share to hold out, up to 10,000 proteins or clusters. Default: 0.05.", 0.05)
    max_eval_samples: int | None = flag("Evaluate on no more proteins than this.")
    sequence_column: str | None = flag("A table's column of sequences. Default: found by name or content.")
    allow_nucleotides: bool = flag("Accept a file that looks like DNA or RNA.", False)
    cache_dir: str | None = flag("Where prepared corpora are kept. Default: in the Hugging Face cache.")

    learning_rate: float | None = flag("The peak rate. Default: the preset's; 1e-4 with --model_name_or_path.")
    lr_scheduler_type: str | None = flag("One of ours or a stock schedule. Default: esm2.")
    optim: str | None = flag("radam, radam_8bit, adam or a stock optimizer. Default: radam.")
    adam_beta2: float | None = flag("The second moment's decay. Default: 0.98.")
    weight_decay: float | None = flag("The weight decay; biases and norms get none. Default: the preset's.")
    num_train_epochs: float | None = flag("The length of the run in passes over the data, in place of --max_steps.")
    bf16: bool | None = flag("Compute in bf16. Default: on where a GPU supports it.")
    torch_compile: bool | None = flag("Compile the layers. Default: on with CUDA.")
    greater_is_better: bool | None = flag("For --metric_for_best_model. Default: only for accuracy.")
    logging_steps: float | None = flag("Steps between log lines. Default: 50, or a twentieth of a shorter run.")
    eval_strategy: str | None = flag("no, steps or epoch. Default: steps. The end of a run is always evaluated.")
    eval_steps: float | None = flag("Steps between evaluations. Default: 500.", 500)
    save_total_limit: int | None = flag("How many checkpoints to keep; 0 keeps all. Default: 3.", 3)
    ddp_find_unused_parameters: bool | None = flag("Passed to DDP. Default: False.", False)

    alternatives = presets.ALTERNATIVES
    defaults_at_start = None  # Those of the run that is continued.

    def __post_init__(self) -> None:
        self._read_as_typed()
        if self.model_name_or_path is None:
            self.model_size = str(self.model_size or "tiny")
        self.max_length = self.preset.max_length if self.max_length is None else self.max_length
        self.tokens_per_step = self.preset.tokens_per_step if self.tokens_per_step is None else self.tokens_per_step
        self.logs_by_length = self.logging_steps is None
        self.logging_steps = 50 if self.logs_by_length else self.logging_steps
        self._check()

        # The stock fields get their real values once the data is known.
        self.length = self.max_steps if self.num_train_epochs is None else f"{self.num_train_epochs} epochs"
        self.evaluate_only = self.do_eval and not self.do_train and self.length is None and not self.model_size
        self.max_steps, self.num_train_epochs = -1, 1.0
        self.ignore_data_skip = True  # Our steps are found directly.
        self.include_num_input_tokens_seen = "no"  # We count them ourselves.
        self.eval_strategy = self.eval_strategy or ("steps" if self.validation_file or self.validation_share else "no")

        if self.metric_for_best_model is not None:
            if (metric := self.metric_for_best_model.removeprefix("eval_")) not in _METRICS:
                raise unknown("metric_for_best_model", metric, _METRICS)
            if self.greater_is_better is None:
                self.greater_is_better = metric == "accuracy"

        deepspeed = self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if not torch.accelerator.is_available() and not deepspeed:
            self.use_cpu = True
        cuda = torch.cuda.is_available() and not self.use_cpu
        if self.bf16 is None:
            chosen = self.fp16 or deepspeed or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
            self.bf16 = cuda and not chosen and torch.cuda.is_bf16_supported(including_emulation=False)
        self.compile_layers = cuda and bool(find_spec("triton")) if self.torch_compile is None else self.torch_compile
        self.torch_compile = False  # Compiling the whole model would start again for every batch of proteins.
        super().__post_init__()
        if self.n_gpu > 1:
            raise InputError(
                f"{self.n_gpu} GPUs are visible to one process. Use them all with `accelerate launch --multi_gpu -m "
                "hf_lr_extras.esm`, or choose one with CUDA_VISIBLE_DEVICES"
            )

    def _check(self) -> None:
        for a, b in self.alternatives:
            if getattr(self, a) is not None and getattr(self, b) is not None:
                raise InputError(f"give --{a} or --{b}, not both")
        if not (self.train_file or self.dataset_name or (self.validation_file and self.model_name_or_path)):
            raise InputError(
                "give --train_file or --dataset_name; or, to evaluate, --model_name_or_path and --validation_file"
            )
        for name in _SET_BY_TOKENS:
            if getattr(self, name) != self.__dataclass_fields__[name].default:
                raise InputError(
                    f"--{name} does not apply here: give --tokens_per_step, and --tokens_per_batch for memory"
                )
        least = {
            "max_length": 16,
            "tokens_per_step": self.max_length,
            "tokens_per_batch": self.max_length,
            "max_eval_samples": 1,
            "seed": 0,
        }
        for name, bound in least.items():
            if getattr(self, name) is not None and getattr(self, name) < bound:
                hint = ", the --max_length" * name.startswith("tokens")
                raise InputError(f"{name} is {getattr(self, name)}, but it should be at least {bound}{hint}")
        if not 0 <= self.validation_share < 1:
            raise InputError(f"validation_share is {self.validation_share}, but it should be from 0 to below 1")
        if self.torch_compile_mode or self.torch_compile_backend:
            raise InputError(
                "torch_compile_mode and torch_compile_backend do not apply here; use --torch_compile alone"
            )

    @property
    def preset(self) -> presets.Preset:
        return presets.preset(self.model_size if self.model_name_or_path is None else None)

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

    def default_flags(self) -> dict[str, Any]:
        today = presets.default_flags(self.preset, self.given_flags())
        coupled = {} if today["weight_decay"] else {"weight_decay": 0.0}
        return super().default_flags() | today | (self.defaults_at_start or {}) | coupled

    def source(self, files: str | list[str] | None, dataset_name: str | None = None) -> Source | None:
        paths = tuple(Path(file).expanduser() for file in ([files] if isinstance(files, str | Path) else files or ()))
        return (
            Source(paths, dataset_name, self.sequence_column, self.allow_nucleotides) if paths or dataset_name else None
        )
