"""What a DeepSpeed launch has decided by its config, and what it would silently replace."""

import os
from functools import partial
from typing import Any

import torch
from accelerate.utils import compare_versions

from hf_lr_extras.optim.kernels.state import gradients
from hf_lr_extras.optim.zero import Partition
from hf_lr_extras.settings import InputError, parse_mapping, read_mapping
from hf_lr_extras.trainer.launch import on_any_process

_ZERO_3_ALWAYS_CHECKS = "0.20.4"
"""From this release on, ZeRO-3 skips bad steps in every precision. In 0.19.0 it does so only in fp16."""


def zero_stage(state: Any) -> int | None:
    plugin = getattr(state, "deepspeed_plugin", None)
    return plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0) if plugin else None


def precision(config: Any) -> str | None:
    """``"bf16"``, ``"fp16"`` or ``"no"`` if the launch has decided that. ``config`` is the ``deepspeed`` flag."""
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


def keep_optimizer_when_offloading(state: Any, optimizer: Any) -> None:
    """Accelerate would replace any optimizer with DeepSpeed's CPU Adam, which is the same only for AdamW."""
    if zero_stage(state) is not None and type(optimizer) is not torch.optim.AdamW:
        state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False


def skip_bad_steps(engine: Any) -> None:
    """Make the engine skip a step whose gradient is not finite, and say so in its optimizer's ``overflow``."""
    optimizer = engine.optimizer
    if hasattr(optimizer, "check_grad_overflow"):  # ZeRO-1 and ZeRO-2 have it off in fp32, and in bf16 on 0.19.0.
        optimizer.check_grad_overflow = True
    elif engine.zero_optimization_stage() == 3:
        if not engine.fp16_enabled() and compare_versions("deepspeed", "<", _ZERO_3_ALWAYS_CHECKS):
            optimizer.step = partial(_check_and_step, optimizer, optimizer.step)
    elif not hasattr(optimizer, "overflow"):  # Stage 0 in fp32, and stage 1 with fp32 accumulation of bf16 gradients.
        optimizer.overflow, optimizer.step = False, partial(_step_if_finite, engine, optimizer.step)


def _check_and_step(optimizer: Any, step: Any) -> None:
    optimizer.check_overflow()
    step()


def _step_if_finite(engine: Any, step: Any) -> None:
    optimizer = engine.optimizer
    grads = getattr(optimizer, "fp32_groups_gradients_flat", None) or gradients(list(engine.parameters()))
    is_finite = torch.stack([grad.isfinite().all() for grad in grads]).all()
    [optimizer.overflow] = on_any_process([~is_finite], engine.device)
    if not optimizer.overflow:
        step()


def partitions(engine: Any) -> list[Partition]:
    """This rank's part of each parameter group, for an optimizer that has to find its matrices in them."""
    zero = engine.optimizer
    weights = getattr(zero, "bit16_groups", None) or getattr(zero, "bf16_groups", None)
    if engine.zero_optimization_stage() not in (1, 2) or engine.autotp_size() > 1 or not weights:
        raise InputError("muon runs under DeepSpeed only with ZeRO-1 or ZeRO-2, and without tensor parallelism")
    flats = [group["params"][0] for group in zero.param_groups]
    return list(map(Partition, flats, weights, zero.real_dp_process_group))
