"""Which engine a run is under, and whether that engine can carry out the plan."""

import os
from typing import Any

import torch

from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.deepspeed_launch import zero_stage


def replicas(trainer: Any) -> Any:
    """The process group of DDP, whose ranks all hold the same weights and gradients; ``None`` under anything else."""
    otherwise_parallel = getattr(trainer.accelerator, "parallelism_config", None) or trainer.get_tp_size() > 1
    plain = not (sharding_engine(trainer.accelerator.state) or otherwise_parallel)
    return torch.distributed.group.WORLD if plain and torch.distributed.is_initialized() else None


def sharding_engine(state: Any) -> str | None:
    if getattr(state, "deepspeed_plugin", None):
        return "DeepSpeed"
    return f"FSDP{state.fsdp_plugin.fsdp_version}" if getattr(state, "fsdp_plugin", None) else None


def check_engine(plan: Plan, state: Any) -> None:
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and state.distributed_type != "FSDP":
        raise InputError("FSDP was asked for, but Accelerate shards only on accelerators; launch without it")
    engine, (kind, settings, _) = sharding_engine(state), plan.optimizer
    name = f"DeepSpeed ZeRO-{zero_stage(state)}" if engine == "DeepSpeed" else engine
    if name and kind and (reason := kind.refuses(settings, name)):
        raise InputError(f"{kind.name} cannot run under {name}: {reason}")
    if engine != "DeepSpeed":
        return
    grouped = plan.rules or plan.flags.layerwise_lr_decay != 1
    for section, ours in {"optimizer": kind, "scheduler": plan.schedule}.items():
        if (ours or grouped) and section in state.deepspeed_plugin.deepspeed_config:
            raise InputError(f"the DeepSpeed config's {section!r} section would override the flags; remove it")
