"""How long a run is, and how many tokens fit a device."""

import math
from fractions import Fraction
from typing import Any

import torch

from hf_lr_extras.esm.arguments import PretrainArguments
from hf_lr_extras.log import logger
from hf_lr_extras.schedules import Run
from hf_lr_extras.schedules.lengths import parse_length
from hf_lr_extras.settings import InputError

MOST_PASSES = 100
_CPU_TOKENS, _MOST_GPU_TOKENS = 3072, 65_536


def run_length(args: PretrainArguments, tokens_per_epoch: int) -> int:
    """The number of steps. A preset's own length is for a cluster's data, so it is refused on little."""
    assert args.tokens_per_step and args.max_length
    steps_per_epoch = Fraction(tokens_per_epoch, args.tokens_per_step)
    if args.length is not None:
        try:
            steps = Run(0.0, None, steps_per_epoch, args.tokens_per_step).to_steps(parse_length(args.length), "it")
        except InputError as error:
            raise InputError(f"max_steps: {error}") from None
        if steps < 1:
            raise InputError(
                "max_steps should be at least 1; to evaluate only, give --validation_file and no training data"
            )
        if steps > MOST_PASSES * steps_per_epoch:
            logger.warning("This run passes over the data %.0f times.", steps / steps_per_epoch)
        return steps
    preset_steps = args.preset.steps
    if preset_steps and preset_steps <= MOST_PASSES * steps_per_epoch:
        return preset_steps

    tokens = min(max(2 ** int(math.log2(max(tokens_per_epoch / 200, 1))), 2 * args.max_length), args.tokens_per_step)
    cause = "--model_name_or_path comes with no length"
    if preset_steps:
        passes = float(preset_steps / steps_per_epoch)
        cause = (
            f"{preset_steps:,} steps of {args.tokens_per_step:,} tokens would pass over the data {passes:,.0f} times"
        )
    steps = math.ceil(10 * tokens_per_epoch / tokens)
    raise InputError(
        f"{cause}. Give the run's length with --max_steps or --num_train_epochs. For ten passes over these "
        f"{tokens_per_epoch:,} tokens: --tokens_per_step {tokens} --max_steps {steps}"
    )


def bytes_per_token(config: Any, recompute: bool, wide: bool) -> int:
    """What the backward pass keeps of one token: about 36 bytes for each unit of width and layer in 16 bits."""
    per_layer = 64 if wide else 36
    return config.hidden_size * (
        4 * config.num_hidden_layers + 3 * per_layer if recompute else per_layer * (config.num_hidden_layers + 2)
    )


def tokens_per_batch(args: PretrainArguments, model: torch.nn.Module) -> int:
    """The flag, or what fills about 70% of a GPU. It goes by total memory, so that a resumed run splits steps alike."""
    assert args.max_length
    if args.tokens_per_batch is not None:
        return args.tokens_per_batch
    if args.device.type != "cuda":
        return max(_CPU_TOKENS, args.max_length)
    sharded = args.fsdp or args.deepspeed_plugin or "fsdp" in str(args.distributed_state.distributed_type).lower()
    fixed = 20 * sum(p.numel() for p in model.parameters()) / (args.world_size if sharded else 1)
    room = 0.7 * torch.cuda.get_device_properties(args.device).total_memory - fixed
    fit = room / bytes_per_token(model.config, bool(args.gradient_checkpointing), args.mixed_precision == "no")
    return max(min(int(fit) // 1024 * 1024, _MOST_GPU_TOKENS), args.max_length)
