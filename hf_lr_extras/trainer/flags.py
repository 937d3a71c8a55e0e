"""The declarations of the flags that ``ArgumentsMixin`` adds or changes. No torch."""

import argparse
from dataclasses import dataclass

from hf_lr_extras import stock_declarations
from hf_lr_extras.optim import registry
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES
from hf_lr_extras.schedules.shapes import DECAY_SHAPES
from hf_lr_extras.trainer.fields import flag, stock_flag

_OPTIMIZERS = registry.names_by_flag() + stock_declarations.optimizer_names()
LIMIT_LEFT_OUT = -999
"""The default of ``save_total_limit``, for which ``None`` already means that every checkpoint is kept."""


@dataclass(init=False, repr=False, eq=False)
class TrainerFlags:
    max_steps: int | str | None = flag('The length of the run: steps, "2 epochs" or "5B tokens".', positional=True)
    learning_rate: float | None = flag("The peak rate. Default: the schedule's peak_lr, or 5e-5.", positional=True)
    lr_scheduler_type: str | None = flag(
        f"{', '.join([*SCHEDULES, *STOCK_SCHEDULES])}. Default: linear.", positional=True
    )
    warmup_steps: float | str | None = flag(
        'Steps, a share of the run ("10%"), "2 epochs" or "5B tokens".', positional=True
    )
    optim: str | None = flag(
        f"One of {', '.join(_OPTIMIZERS)}. Default: AdamW, ours for 16-bit weights.", positional=True
    )
    lr_scheduler_kwargs: dict | str | None = stock_flag("lr_scheduler_kwargs")
    adam_beta1: float | None = stock_flag("adam_beta1")
    adam_beta2: float | None = stock_flag("adam_beta2")
    adam_epsilon: float | None = stock_flag("adam_epsilon")
    weight_decay: float | None = stock_flag("weight_decay")
    num_train_epochs: float | None = stock_flag("num_train_epochs")
    max_grad_norm: float | None = stock_flag("max_grad_norm")
    per_device_train_batch_size: int | None = stock_flag("per_device_train_batch_size")
    gradient_accumulation_steps: int | None = stock_flag("gradient_accumulation_steps")
    seed: int | None = stock_flag("seed")
    logging_strategy: str | None = stock_flag("logging_strategy")
    logging_steps: float | None = stock_flag("logging_steps")
    eval_strategy: str | None = stock_flag("eval_strategy")
    save_strategy: str | None = stock_flag("save_strategy")
    save_steps: float | None = stock_flag("save_steps")
    save_total_limit: int | None = stock_flag("save_total_limit", default=LIMIT_LEFT_OUT)
    load_best_model_at_end: bool | None = stock_flag("load_best_model_at_end")

    optimizer_config: dict | str | None = flag("A YAML or JSON file with one optimizer and its learning_rate block.")
    lr_groups: dict | str | None = flag(
        "Maps regular expressions over parameter names to a rate multiplier or to a schedule of their own."
    )
    layerwise_lr_decay: float | None = flag("Each layer's rate is this share of the rate of the layer above it.")
    tokens_per_step: int | None = flag("Tokens in one update over all devices; it allows lengths in tokens.")
    cooldown: float | str | None = flag("With a checkpoint: go from its rate down to 0 over this length, and end.")
    cooldown_shape: str | None = flag(f"One of {', '.join(DECAY_SHAPES)}. Default: linear.")
    ema_decay: float | str | None = flag('Evaluate and save a running average of the weights: a decay, or "auto".')
    # For each filled field, "typed" is the user's value or None, and "shown" is the value in effect. As a field, the
    # list survives to_dict() and dataclasses.replace().
    written_flags: dict | str | None = flag(argparse.SUPPRESS)
