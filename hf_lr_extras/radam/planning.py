"""Sorting a group's parameters into batches for the kernels. It changes no weight, so it may still refuse a step."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_lr_extras.radam import formats
from hf_lr_extras.radam.coefficients import coefficients
from hf_lr_extras.radam.state import conform, extra_key, local
from hf_lr_extras.radam.work import Batch, Piece, addresses
from hf_lr_extras.settings import InputError


class Plan(NamedTuple):
    params: list[Tensor]
    states: list[dict[str, Any]]
    batches: Iterable[Batch]
    irregular: list[tuple[Batch, Piece]]
    """Pieces whose tensors lie differently in memory, each with the batch whose update it takes."""


class _Checked(NamedTuple):
    """What held when a parameter's state was last checked. Kernels write to raw addresses, so any change to ``look``
    means another check."""

    look: tuple[Any, ...]
    extra: str | None
    sharded: bool
    place: str
    strides: tuple[int, ...] | None
    """``None`` if the weight and its moments have different layouts."""


def dense(grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        raise RuntimeError("RAdam does not take sparse gradients; use sparse=False, or SparseAdam for that parameter")
    return grad


def reduced_gradient(param: Any) -> Tensor:
    """A DTensor's gradient may still be a sum to be taken over ranks, or be split otherwise than its weight."""
    if hasattr(param.grad, "placements") and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return param.grad


def _piece(param: Tensor, grad: Tensor, state: dict[str, Any], extra: str | None, sharded: bool, key: int) -> Piece:
    tensors: Any = (param, grad, state["exp_avg"], state["exp_avg_sq"], extra and state[extra], key)
    return tuple(map(local, tensors)) if sharded else tensors  # type: ignore[return-value]


class Planner:
    def __init__(self) -> None:
        self._checked: dict[int, _Checked] = {}

    def plan(self, group: dict[str, Any], all_states: Any, first_index: int, grad_factor: Tensor | None) -> Plan:
        """On a GPU this loop, not the kernel, bounds a small model's step, so it asks little of each tensor."""
        params, states, irregular, bits = [], [], [], group["state_bits"]
        batches: dict[tuple[str, int], Batch] = {}
        for index, param in enumerate(group["params"], first_index):
            if (grad := param.grad) is None:
                continue
            if type(grad) is not Tensor:
                grad = reduced_gradient(param)
            state, dtype, checked = all_states[param], param.dtype, self._checked.get(id(param))
            if checked is None or not state:
                checked = self._check(param, grad, state, bits)
            update = state["step"] + 1
            key = formats.noise_key(update, index) if bits == 8 else 0
            piece = _piece(param, dense(grad), state, checked.extra, checked.sharded, key)
            row = addresses(piece)
            if (row, dtype, piece[0].stride(), bits) != checked.look:
                checked = self._check(param, grad, state, bits)
                piece = _piece(param, grad, state, checked.extra, checked.sharded, key)
                row = addresses(piece)
            grad = piece[1]
            if grad.dtype is not dtype or grad.numel() != row[0]:
                raise InputError(f"a {grad.dtype} gradient of shape {tuple(grad.shape)} does not match its parameter")
            params.append(param)
            states.append(state)
            if not row[0]:
                continue

            if (batch := batches.get((checked.place, update))) is None:
                factor = None if grad_factor is None else grad_factor.to(grad.device)
                batch = Batch(grad.device, dtype, bits, coefficients(group, int(update)), factor)
                batches[checked.place, update] = batch
            if grad.stride() == checked.strides:
                batch.pieces.append(piece)
                batch.table += (*row, grad.data_ptr(), key)
            else:
                irregular.append((batch, piece))
        return Plan(params, states, batches.values(), irregular)

    def _check(self, param: Tensor, grad: Tensor, state: dict[str, Any], bits: int) -> _Checked:
        conform(state, param, bits)
        extra, sharded = extra_key(param.dtype, bits), hasattr(param, "to_local")
        weight, _, exp_avg, *_ = piece = _piece(param, grad, state, extra, sharded, 0)
        strides = weight.stride()
        self._checked[id(param)] = checked = _Checked(
            look=(addresses(piece), param.dtype, strides, bits),
            extra=extra,
            sharded=sharded,
            place=f"{weight.device} {weight.dtype}",
            strides=strides if strides == exp_avg.stride() else None,
        )
        return checked
