"""How many tokens fit a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer.deepspeed_launch import zero_stage
from hf_lr_extras.trainer.engines import sharding_engine

_CPU_TOKENS, _MOST_GPU_TOKENS = 3072, 65_536


def bytes_per_token(config: Any, recompute: bool, wide: bool) -> int:
    """What the backward pass keeps of one token: about 36 bytes for each unit of width and layer in 16 bits."""
    per_layer = 64 if wide else 36
    return config.hidden_size * (
        4 * config.num_hidden_layers + 3 * per_layer if recompute else per_layer * (config.num_hidden_layers + 2)
    )


def fixed_bytes(parameters: int, state: Any) -> float:
    """A GPU's weights, gradients and moments in fp32, and the bf16 weights and gradients."""
    stage = zero_stage(state)
    whole = {0: 20, 1: 4, 2: 2, 3: 0}[stage] if stage is not None else 0 if sharding_engine(state) else 20
    return parameters * (whole + (20 - whole) / state.num_processes)


def tokens_per_batch(args: PretrainArguments, model: Any, state: Any) -> int:
    """The flag, or what fills about 70% of a GPU. It goes by total memory, so that a resumed run splits steps alike."""
    assert args.max_length
    if args.tokens_per_batch is not None:
        return args.tokens_per_batch
    if args.device.type != "cuda":
        return max(_CPU_TOKENS, args.max_length)
    memory = torch.cuda.get_device_properties(args.device).total_memory
    room = 0.7 * memory - fixed_bytes(model.num_parameters(), state)
    fit = room / bytes_per_token(model.config, bool(args.gradient_checkpointing), args.mixed_precision == "no")
    return max(min(int(fit) // 1024 * 1024, _MOST_GPU_TOKENS), args.max_length)


@contextmanager
def within_memory(args: PretrainArguments, tokens: int) -> Iterator[None]:
    """Say what to give if the GPU's memory runs out. The split of a step does not change its result."""
    assert args.max_length
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = f"--tokens_per_batch {max(min(tokens, args.tokens_per_step or tokens) // 2, args.max_length)}"
        if tokens <= args.max_length:
            advice = "a launch that shards the model" if args.gradient_checkpointing else "--gradient_checkpointing"
        raise RunError(
            f"The GPU ran out of memory with {tokens:,} tokens in a batch. Run the same command with {advice}; "
            "it continues from its last checkpoint"
        ) from error
