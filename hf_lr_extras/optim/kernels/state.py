"""A parameter's optimizer state: creating it, and bringing a loaded or outdated one into the form in use."""

import math
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.settings import InputError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def local(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor; any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sharded_like(param: Any, shard: Tensor) -> Tensor:
    """Wrap ``shard`` as a DTensor that is split as ``param`` is. Its rows may have another shape than the weight's.

    ``DTensor.from_local`` would move the shard to the mesh's device, away from an offloaded weight. It moves no meta
    tensor, so it is asked only for the description.
    """
    has_same_rows = shard.shape == local(param).shape
    whole = param if has_same_rows else torch.empty(len(param), *shard.shape[1:], device="meta")
    dtensor, layout = type(param.data), {"shape": whole.shape, "stride": whole.stride()}
    described = dtensor.from_local(shard.to("meta"), param.device_mesh, param.placements, **layout)
    return dtensor(shard, described._spec, requires_grad=False)


def dense_gradient(param: Any) -> Tensor:
    """A DTensor's gradient may still be a sum to be taken over ranks, or be split otherwise than its weight."""
    if param.grad.layout is not torch.strided:
        raise RuntimeError("this optimizer takes no sparse gradients; use sparse=False, or SparseAdam for that weight")
    if hasattr(param.grad, "placements") and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return param.grad


def gradients(params: list[Tensor]) -> list[Tensor]:
    """The gradients that exist. A DTensor's gradient is redistributed to its weight's placement."""
    grads = [grad for param in params if (grad := param.grad) is not None]
    if set(map(type, grads)) <= {Tensor}:
        return grads
    return [dense_gradient(param) for param in params if param.grad is not None]


def _check_fit(held: Tensor | None, param: Tensor) -> None:
    if param.dtype not in DTYPES:
        raise InputError(f"this optimizer takes fp32, bf16, fp16 and fp64 parameters, not {param.dtype}")
    if held is not None and held.shape != param.shape:
        raise InputError(
            f"the optimizer's state has shape {tuple(held.shape)}, but its parameter has {tuple(param.shape)}: "
            "it belongs to another model"
        )


def conform_momentum(state: dict[str, Any], param: Tensor) -> None:
    """The state of a matrix under Muon: its momentum, and the remainder of a 16-bit weight."""
    _check_fit(state.get("momentum_buffer"), param)
    if param.dtype not in formats.DROPPED_BITS:
        state.pop("remainder", None)
    dtypes = _with_remainder({"momentum_buffer": torch.promote_types(param.dtype, torch.float32)}, param)
    for key, dtype in dtypes.items():
        if key not in state:
            state[key] = torch.zeros_like(param, dtype=dtype)
        elif (state[key].dtype, state[key].device) != (dtype, param.device):
            state[key] = state[key].to(param.device, dtype)


def _with_remainder(dtypes: dict[str, torch.dtype], param: Tensor) -> dict[str, torch.dtype]:
    return dtypes | {"remainder": torch.int16} if param.dtype in formats.DROPPED_BITS else dtypes


def conform(state: dict[str, Any], param: Tensor, bits: int) -> None:
    """Give ``state`` the tensors that the kernels expect for ``param``, keeping what it has learnt."""
    _check_fit(state.get("exp_avg"), param)
    if bits == 8 and param.dtype == torch.float64:
        raise InputError("8-bit state cannot hold the moments of fp64 parameters")
    if hasattr(param, "to_local"):
        return _conform_shard(state, param, bits)
    _convert_moments(state, param, bits)

    wide = torch.promote_types(param.dtype, torch.float32)
    full = _with_remainder({"exp_avg": wide, "exp_avg_sq": wide}, param)
    dtypes = {"exp_avg": torch.int8, "exp_avg_sq": torch.uint8} if bits == 8 else full
    if "remainder" not in dtypes:
        state.pop("remainder", None)
    # Blocks follow the logical order, so that a saved state does not depend on the weight's memory layout.
    layout = torch.contiguous_format if bits == 8 else torch.preserve_format
    for key, dtype in dtypes.items():
        wanted, held = torch.empty_like(param, dtype=dtype, memory_format=layout), state.get(key)
        if held is None:
            state[key] = wanted.zero_()
        elif (held.dtype, held.device, held.stride()) != (dtype, wanted.device, wanted.stride()):
            state[key] = wanted.copy_(held)
    if bits == 8:
        scales = state.get("scales", torch.zeros(math.ceil(param.numel() / formats.BLOCK), 2))
        state["scales"] = scales.to(param.device, torch.float32).contiguous()
    state["step"] = int(state.get("step", 0))


def first_element(param: Any) -> int | None:
    """Where this rank's part of a weight begins, if every rank's begins with a block of 8-bit state.

    That holds on any number of ranks for a weight that is split by rows, each of which is whole blocks.
    """
    splits = [(axis, each) for axis, each in enumerate(getattr(param, "placements", ())) if not each.is_replicate()]
    if not splits:
        return 0
    (axis, placement), *others = splits
    if others or type(placement).__name__ != "Shard" or placement.dim or param.shape[1:].numel() % formats.BLOCK:
        return None
    rows_each = math.ceil(len(param) / param.device_mesh.size(axis))
    return param.device_mesh.get_local_rank(axis) * rows_each * param.shape[1:].numel()


def _conform_shard(state: dict[str, Any], param: Any, bits: int) -> None:
    """Split the state as its weight is split. A weight whose shards are not whole blocks gets 32-bit moments."""
    own = {key: local(value) for key, value in state.items()}
    in_rows = param.dim() > 1 and param.shape[1:].numel() % formats.BLOCK == 0 and first_element(param) is not None
    conform(own, shard := local(param).detach(), bits if in_rows else 32)
    state.clear()
    for key, value in own.items():
        if key == "scales":
            value = value.view(len(shard), param.shape[1:].numel() // formats.BLOCK, 2)
        state[key] = sharded_like(param, value) if key in formats.STATE_TENSORS else value


def _convert_moments(state: dict[str, Any], param: Tensor, bits: int) -> None:
    if "exp_avg" not in state or ("scales" in state) == (bits == 8):
        return
    first, second = state["exp_avg"].flatten(), state["exp_avg_sq"].flatten()
    if bits == 8:
        first, second, state["scales"] = formats.encode_moments(first.float(), second.float(), 0.5, 0.5)
    else:
        first, second = formats.decode_moments(first, second, state.pop("scales").view(-1, 2))
    state["exp_avg"], state["exp_avg_sq"] = first.view(param.shape), second.view(param.shape)
