"""Launches and their engines: what they have decided, what they would silently change, and how they end."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState

from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.settings import InputError, parse_mapping, read_mapping
from hf_lr_extras.trainer.overriding import overriding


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


def replicas(trainer: Any) -> Any:
    """The process group of DDP, whose ranks all hold the same weights and gradients; ``None`` under anything else."""
    otherwise_parallel = getattr(trainer.accelerator, "parallelism_config", None) or trainer.get_tp_size() > 1
    plain = not (sharding_engine(trainer.accelerator.state) or otherwise_parallel)
    return torch.distributed.group.WORLD if plain and torch.distributed.is_initialized() else None


def sharding_engine(state: Any) -> str | None:
    if getattr(state, "deepspeed_plugin", None):
        return "DeepSpeed"
    return f"FSDP{state.fsdp_plugin.fsdp_version}" if getattr(state, "fsdp_plugin", None) else None


def zero_stage(state: Any) -> int | None:
    plugin = getattr(state, "deepspeed_plugin", None)
    return plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0) if plugin else None


def precision_of_deepspeed(config: Any) -> str | None:
    """``"bf16"``, ``"fp16"`` or ``"no"`` if a DeepSpeed launch has decided that; ``config`` is the flag's value."""
    if not (config or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"):
        return None
    config = config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if isinstance(config, str | os.PathLike):
        config = read_mapping(config) if os.path.isfile(config) else config if str(config).startswith("{") else None
    sections = parse_mapping(config, "deepspeed")
    enabled = {name: sections.get(name, {}).get("enabled") for name in ("bf16", "fp16")}
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    chosen = next((name for name, value in enabled.items() if value is True or name == launched), None)
    return chosen or ("no" if enabled["bf16"] is False else None)


@contextmanager
def gathering_weights(trainer: Any) -> Iterator[None]:
    """Under ZeRO-3, or FSDP with sharded checkpoints, the stock ``save_model`` would write no model."""
    state = trainer.accelerator.state
    if zero_stage(state) == 3:
        with overriding(trainer.model_wrapped, zero_gather_16bit_weights_on_model_save=lambda: True):
            yield
    elif trainer.is_fsdp_enabled:
        with overriding(state.fsdp_plugin, state_dict_type=torch.distributed.fsdp.StateDictType.FULL_STATE_DICT):
            yield
    else:
        yield


def free_gathered_weights(model: Any) -> None:
    """After a forward pass, FSDP2 keeps whole copies of some weights, which would hide a change to their shards."""
    if hasattr(model, "reshard"):
        for module in model.modules():
            getattr(module, "reshard", lambda: None)()


def keep_optimizer_when_offloading(state: Any, optimizer: Any) -> None:
    """Accelerate would put DeepSpeed's CPU Adam in the place of any optimizer. That is the same only for AdamW."""
    if zero_stage(state) is not None and type(optimizer) is not torch.optim.AdamW:
        state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False


def check_engine(plan: Plan, state: Any) -> None:
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and state.distributed_type != "FSDP":
        raise InputError("FSDP was asked for, but Accelerate shards only on accelerators; launch without it")
    engine, (kind, settings, _) = sharding_engine(state), plan.optimizer
    if engine and kind and (reason := kind.refuses(settings, engine)):
        raise InputError(f"{kind.name} cannot run under {engine}: {reason}")
    if engine != "DeepSpeed":
        return
    grouped = plan.rules or plan.flags.layerwise_lr_decay != 1
    for section, ours in {"optimizer": kind, "scheduler": plan.schedule}.items():
        if (ours or grouped) and section in state.deepspeed_plugin.deepspeed_config:
            raise InputError(f"the DeepSpeed config's {section!r} section would override the flags; remove it")
