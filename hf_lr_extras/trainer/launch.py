"""The processes of a launch: checking that they have joined up, voting among them, and ending together."""

import gc
import os
from collections.abc import Sequence

import torch
from accelerate import PartialState
from torch import Tensor

from hf_lr_extras.optim.transfer import to_device
from hf_lr_extras.settings import InputError


def on_any_process(flags: Sequence[bool | Tensor], device: torch.device) -> list[bool]:
    """For each flag, whether any process has set it. Every process has to call this.

    A flag may be a tensor on the device. The host waits for the device once, for the result.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return list(map(bool, flags))
    votes = torch.stack([to_device(torch.as_tensor(flag).int(), device) for flag in flags])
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
        gc.collect()  # Collecting drops DDP's reference to the group, and gives gloo's threads time to finish.
    state.destroy_process_group()
