"""Launches: refusing those that cannot give what the flags ask for, and ending them."""

import gc
import os
from typing import Any

import torch
from accelerate import PartialState

from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.recipe import Recipe


def on_any_process(flags: list[bool], device: torch.device) -> list[bool]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return flags
    votes = torch.tensor(flags, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(votes)
    return [count > 0 for count in votes.tolist()]


def check_launch(world_size: int) -> None:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if launched > 1 and world_size == 1:
        raise InputError(
            f"{launched} processes were launched, but they have not joined up, so each would train alone on the same "
            "data into the same folder. Without a GPU, set use_cpu=True."
        )


def leave_together() -> None:
    """Close the process group. A gloo thread that still frees tensors as Python exits would abort the process."""
    if (state := PartialState()).use_distributed:
        state.wait_for_everyone()
        gc.collect()  # It drops DDP's hold on the group, and outlasts the threads' work.
    state.destroy_process_group()


def check_engine(recipe: Recipe, accelerator_state: Any) -> None:
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and accelerator_state.distributed_type != "FSDP":
        raise InputError("FSDP was asked for, but Accelerate shards only on accelerators; launch without it")
    deepspeed = getattr(accelerator_state, "deepspeed_plugin", None)
    settings = recipe.optimizer_settings
    if (deepspeed or getattr(accelerator_state, "fsdp_plugin", None)) and (settings or {}).get("state_bits") == 8:
        raise InputError("radam_8bit cannot be sharded: its blocks would depend on the number of ranks. Use radam")
    if deepspeed is None:
        return
    grouped = recipe.rules or recipe.flags.layerwise_lr_decay != 1
    asked = {"optimizer": settings is not None or grouped, "scheduler": recipe.schedule is not None or grouped}
    for section, ours in asked.items():
        if ours and section in deepspeed.deepspeed_config:
            raise InputError(
                f"the DeepSpeed config's {section!r} section would override the flags; remove that section"
            )
