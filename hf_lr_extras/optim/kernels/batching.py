"""Sorting a group's parameters into batches for the kernels. It changes no weight, so it may still refuse a step.

With small tensors the host, not the kernel, bounds a step. So the sorting is kept from one step to the next. Kernels
write to raw addresses, and whatever those depend on is therefore compared again at every step, a property at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats, work
from hf_lr_extras.optim.kernels.coefficients import Coefficients
from hf_lr_extras.optim.kernels.staging import staged
from hf_lr_extras.optim.kernels.state import conform, dense_gradient, local
from hf_lr_extras.optim.kernels.work import Batch, Piece
from hf_lr_extras.settings import InputError

_ABSENT = torch.empty(0)
_GRAD, _DTYPE, _BYTES = map(attrgetter, ("grad", "dtype", "nbytes"))


class _Slot(NamedTuple):
    """A parameter whose state has been checked."""

    properties: tuple[Any, ...]
    """What held then."""
    piece: Piece
    """It has no gradient. Its tensors are aliases that keep their memory, so an address cannot come to mean another."""
    row: list[int]
    bits: int
    in_one_layout: bool


@dataclass
class _Alike:
    """The parameters of one batch, by their places among those that have a gradient."""

    places: list[int]
    table: np.ndarray


def _properties(params: Sequence[Tensor], states: Sequence[dict[str, Any]], sharded: bool) -> list[list[Any]]:
    """A list for each property, with an entry for each parameter."""

    def shards(tensors: Any) -> list[Tensor]:
        return list(map(local, tensors) if sharded else tensors)

    weights, grads = shards(params), shards(map(dense_gradient if sharded else _GRAD, params))
    held = (shards(map(dict.get, states, repeat(key), repeat(_ABSENT))) for key in formats.STATE_TENSORS)
    return [
        *(list(map(ask, weights)) for ask in (Tensor.data_ptr, Tensor.stride, _BYTES)),
        *(list(map(ask, grads)) for ask in (Tensor.stride, _BYTES, _DTYPE, Tensor.get_device)),
        *(list(map(Tensor.data_ptr, tensors)) for tensors in held),
    ]


def _check(param: Tensor, state: dict[str, Any], bits: int) -> _Slot:
    grad = local(dense_gradient(param))
    conform(state, param, bits)
    extra = state.get("scales", state.get("remainder"))
    weight, exp_avg, exp_avg_sq = (local(each).detach() for each in (param, state["exp_avg"], state["exp_avg_sq"]))
    if (grad.dtype, grad.device, grad.shape) != (weight.dtype, weight.device, weight.shape):
        raise InputError(f"a {grad.dtype} gradient of shape {tuple(grad.shape)} does not match its parameter")
    piece = Piece(weight, _ABSENT, exp_avg, exp_avg_sq, None if extra is None else local(extra).detach(), 0)
    properties = next(zip(*_properties([param], [state], sharded=True), strict=True))
    in_one_layout = weight.stride() == exp_avg.stride() == grad.stride()
    return _Slot(properties, piece, piece.row(), 8 if "scales" in state else 32, in_one_layout)


class GroupBatches:
    """The batches of one parameter group."""

    def __init__(self) -> None:
        self._slots_by_id: dict[int, _Slot] = {}
        self._sorted_for: Any = None
        self._steps: list[int] = []
        self._sharded = False

    def prepare(self, params: list[Tensor], first_index: int, all_states: Any, bits: int) -> None:
        """Check and sort the parameters that have a gradient."""
        self._indices = [index for index, param in enumerate(params, first_index) if param.grad is not None]
        if len(self._indices) < len(params):
            params = [params[index - first_index] for index in self._indices]
        self._params, self._states = params, list(map(all_states.__getitem__, params))
        identities = list(map(id, params))
        if self._sorted_for is None or self._sorted_for[0] != identities:
            self._sharded = any(hasattr(param, "to_local") for param in params)
        found = identities, bits, _properties(params, self._states, self._sharded)
        if found != self._sorted_for or list(map(dict.get, self._states, repeat("step"))) != self._steps:
            self._sort(found[2], bits)
            self._sorted_for = identities, bits, _properties(params, self._states, self._sharded)

    def _sort(self, properties: list[list[Any]], bits: int) -> None:
        if self._sorted_for is not None and self._sorted_for[1] != bits:
            self._slots_by_id.clear()
        self._sorted_for, self._slots, self._staged = None, [], []
        places: dict[tuple[torch.device, torch.dtype, int, int], list[int]] = defaultdict(list)
        for place, (param, state, *now) in enumerate(zip(self._params, self._states, *properties, strict=True)):
            slot = self._slots_by_id.get(id(param))
            if slot is None or slot.properties != tuple(now) or type(state.get("step")) is not int:
                slot = self._slots_by_id[id(param)] = _check(param, state, bits)
            self._slots.append(slot)
            if slot.row[work.SIZE] and slot.in_one_layout:
                places[slot.piece.weight.device, slot.piece.weight.dtype, slot.bits, state["step"]].append(place)
            elif slot.row[work.SIZE]:
                self._staged.append(place)
        self._alike = [_Alike(each, np.array([self._slots[place].row for place in each])) for each in places.values()]
        self._steps = [state["step"] for state in self._states]

    def batches(self, coefficients: Callable[[int], Coefficients], grad_factor: Tensor | None) -> Iterator[Batch]:
        """Each has to be run before the next is asked for. After the last, the step is counted."""
        grads = list(map(_GRAD, self._params))
        grads = list(map(local, grads)) if self._sharded else grads

        def noise_key(place: int) -> int:
            return formats.noise_key(self._steps[place] + 1, self._indices[place])

        def piece(place: int) -> Piece:
            return self._slots[place].piece._replace(grad=grads[place], noise_key=noise_key(place))

        def batch(places: list[int], table: np.ndarray) -> Batch:
            slot, update = self._slots[places[0]], self._steps[places[0]] + 1
            device, dtype = slot.piece.weight.device, slot.piece.weight.dtype
            factor = None if grad_factor is None else grad_factor.to(device)
            return Batch(
                device, dtype, slot.bits, coefficients(update), factor, table, lambda: list(map(piece, places))
            )

        for alike in self._alike:
            alike.table[:, work.GRAD] = list(map(Tensor.data_ptr, map(grads.__getitem__, alike.places)))
            if self._slots[alike.places[0]].bits == 8:
                alike.table[:, work.NOISE_KEY] = list(map(noise_key, alike.places))
            yield batch(alike.places, alike.table)
        for place in self._staged:
            for part in staged(piece(place), self._slots[place].bits):
                yield replace(batch([place], np.array([part.row()])), pieces=[part].copy)

        self._steps = [step + 1 for step in self._steps]
        for state, step in zip(self._states, self._steps, strict=True):
            state["step"] = step
        torch.autograd.graph.increment_version(self._params)
