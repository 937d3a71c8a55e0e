"""The arguments of ``hf-lr-extras pretrain``: its flags, filled with the values in effect."""

import math
import os
from importlib.util import find_spec
from pathlib import Path

import torch
from huggingface_hub import constants

from hf_lr_extras.esm.pretraining import recipes
from hf_lr_extras.esm.pretraining.flags import PretrainFlags, check_flags
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer import deepspeed_launch
from hf_lr_extras.trainer.arguments import TrainingArguments


class PretrainArguments(PretrainFlags, TrainingArguments):
    """``TrainingArguments`` with the data and the model, and the paper's settings as defaults."""

    def record(self, resumes: bool = False) -> Record:
        typed = self.typed_flags()
        return Record(typed, typed.pop("run_defaults")) if "run_defaults" in typed else recipes.new_record(typed)

    def check(self, plan: Plan) -> None:
        check_flags(plan.record.typed)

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
        metric = self.metric_for_best_model and self.metric_for_best_model.removeprefix("eval_")
        unless_typed = {
            "bf16": launched == "bf16"
            or (cuda and not precision_chosen and torch.cuda.is_bf16_supported(including_emulation=False)),
            "greater_is_better": metric and metric in ("accuracy", "spearman"),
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
