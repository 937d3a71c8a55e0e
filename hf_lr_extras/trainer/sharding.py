"""Bringing a model from the meta device onto the ranks, and its weights back, one tensor at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, nn

from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer.deepspeed_launch import zero_stage
from hf_lr_extras.trainer.engines import sharding_engine
from hf_lr_extras.trainer.overriding import overriding


def materialize(model: Any, weights: Iterable[tuple[str, Tensor]], accelerator: Any, shard: bool) -> None:
    """Give an empty model its ``weights``, on the device. With ``shard``, each rank keeps what its engine gives it."""
    under_fsdp2 = shard and sharding_engine(accelerator.state) == "FSDP2"
    under_zero3 = shard and zero_stage(accelerator.state) == 3
    stays_on_host = under_zero3 or (shard and sharding_engine(accelerator.state) == "FSDP1")
    if under_fsdp2:
        plugin = accelerator.state.fsdp_plugin
        if plugin.activation_checkpointing:  # Accelerate adds that only to a model that it shards itself.
            model.gradient_checkpointing_enable()
        plugin.activation_checkpointing = plugin.cpu_ram_efficient_loading = False
        fsdp2_prepare_model(accelerator, model)
        stays_on_host = isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy)
    elif shard and zero_stage(accelerator.state) is not None:
        model.to(accelerator.state.deepspeed_plugin.hf_ds_config.dtype())

    buffers = dict(model.named_buffers())
    model.to_empty(device="cpu" if stays_on_host else accelerator.device)  # Pages that nothing touches take no memory.
    if not under_fsdp2:
        model.tie_weights()
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(accelerator.device))
    if under_zero3:
        _partition(model, accelerator.state.deepspeed_plugin)

    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    unfilled = dict(model.named_parameters())
    with torch.no_grad():
        for name, whole in weights:
            if name in tensors:  # Tied weights are listed under their first name only.
                _fill(tensors[name], whole)
                unfilled.pop(name, None)
    if unfilled:
        raise RunError(
            f"{len(unfilled)} of the model's parameters got no first value, such as {next(iter(unfilled))}. "
            "This release of transformers may build the model in a way that hf-lr-extras does not know"
        )


def _partition(model: Any, plugin: Any) -> None:
    import deepspeed

    sizes = {"train_batch_size": torch.distributed.get_world_size()}
    stage = {key: value for key, value in plugin.deepspeed_config["zero_optimization"].items() if value != "auto"}
    deepspeed.zero.Init(model, config_dict_or_path=sizes | {"zero_optimization": stage}, dtype=model.dtype)
    deepspeed.utils.set_z3_leaf_modules(model, list(model._no_split_modules))  # A layer uses its parts' weights itself.


def _fill(tensor: Any, whole: Tensor) -> None:
    if hasattr(tensor, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(tensor, modifier_rank=0):
            tensor.copy_(whole)
    elif hasattr(tensor, "to_local"):
        from torch.distributed.tensor import distribute_tensor

        # Every rank has the same whole, so none has to send it.
        tensor.to_local().copy_(
            distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None).to_local()
        )
    else:
        tensor.copy_(whole)


@contextmanager
def gathering(trainer: Any) -> Iterator[None]:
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


def shapes(model: nn.Module) -> dict[str, torch.Size]:
    """What a saved model holds, with tied weights once."""
    saved = model.state_dict().keys()
    buffers = {name: buffer.shape for name, buffer in model.named_buffers() if name in saved}
    return {name: getattr(param, "ds_shape", param.shape) for name, param in model.named_parameters()} | buffers


def whole_weights(model: Any, state: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of ``shapes`` in fp32 on the host. Every process has to go through all of them."""
    free_gathered_weights(model)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name in shapes(model):
        tensor = tensors[name]
        if zero_stage(state) is not None and isinstance(tensor, nn.Parameter):
            tensor = _from_deepspeed(tensor)
        if hasattr(tensor, "full_tensor"):  # Offloaded shards are on the host, which NCCL cannot read.
            tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
        yield name, tensor.detach().float().cpu()


def _from_deepspeed(param: nn.Parameter) -> Tensor:
    """The optimizer's fp32 copy, where it has one."""
    import deepspeed

    if param.requires_grad and (exact := deepspeed.utils.safe_get_full_fp32_param(param)) is not None:
        return exact
    with deepspeed.zero.GatheredParameters(param):
        return param.detach().clone()
