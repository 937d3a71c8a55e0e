"""Sorting a group's parameters into batches for the kernels. Sorting changes no weight, so it may refuse a step.

With small tensors the host, not the kernel, bounds a step. So the sorting is kept from one step to the next. Kernels
write to raw addresses, so every step checks that no tensor's address, layout, size or dtype has changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats, work
from hf_lr_extras.optim.kernels.coefficients import Coefficients
from hf_lr_extras.optim.kernels.staging import staged
from hf_lr_extras.optim.kernels.state import conform, dense_gradient, first_element, local
from hf_lr_extras.optim.kernels.work import Batch, Piece
from hf_lr_extras.settings import InputError

_ABSENT = torch.empty(0)
_GRAD, _DTYPE, _BYTES = map(attrgetter, ("grad", "dtype", "nbytes"))


class _Slot(NamedTuple):
    """A parameter whose state has been checked."""

    piece: Piece
    """The piece lacks its gradient, and its ``noise_key`` is the shard's offset in the whole weight. Its tensors keep
    their memory alive, so no other tensor can get one of their addresses."""
    row: list[int]
    bits: int
    in_one_layout: bool


@dataclass
class _Alike:
    """The parameters of one batch, by their places among those that have a gradient."""

    places: np.ndarray
    table: np.ndarray


def _properties(
    weights: list[Tensor], grads: list[Tensor], held: Iterable[Iterable[Tensor]], layout: Callable[[Tensor], Any]
) -> list[list[Any]]:
    """A list for each property, with an entry for each parameter."""
    return [
        *(list(map(ask, weights)) for ask in (Tensor.data_ptr, layout, _BYTES)),
        *(list(map(ask, grads)) for ask in (layout, _BYTES, _DTYPE, Tensor.get_device)),
        *(list(map(Tensor.data_ptr, tensors)) for tensors in held),
    ]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _check(param: Tensor, state: dict[str, Any], bits: int) -> _Slot:
    grad = local(dense_gradient(param))
    conform(state, param, bits)
    extra = state.get("scales", state.get("remainder"))
    weight, exp_avg, exp_avg_sq = (local(each).detach() for each in (param, state["exp_avg"], state["exp_avg_sq"]))
    if (grad.dtype, grad.device, grad.shape) != (weight.dtype, weight.device, weight.shape):
        raise InputError(f"a {grad.dtype} gradient of shape {tuple(grad.shape)} does not match its parameter")
    piece = Piece(
        weight,
        _ABSENT,
        exp_avg,
        exp_avg_sq,
        None if extra is None else local(extra).detach(),
        first_element(param) or 0,
    )
    if any(each is not None and each.device != weight.device for each in (exp_avg, exp_avg_sq, piece.extra)):
        raise RuntimeError(f"the state of a weight on {weight.device} is elsewhere, where no kernel can reach it")
    in_one_layout = weight.stride() == exp_avg.stride() == grad.stride()
    return _Slot(piece, piece.row(), 8 if "scales" in state else 32, in_one_layout)


class GroupBatches:
    """The batches of one parameter group."""

    def __init__(self) -> None:
        self._checked: dict[tuple[Any, ...], _Slot] = {}
        """Each checked parameter, by its signature at the time of the check."""
        self._params: list[Tensor] = []
        self._properties: list[list[Any]] | None = None
        self._steps: list[int] = []
        self._sharded, self._bits = False, 0
        self._state_keys: Sequence[str] = formats.STATE_TENSORS
        self._layout: Callable[[Tensor], Any] = Tensor.stride
        """What a step compares of each layout. If all tensors are contiguous, it is quicker to ask only for that."""

    def prepare(self, params: list[Tensor], first_index: int, all_states: Any, bits: int) -> None:
        """Check and sort the parameters that have a gradient."""
        self._grads = list(map(_GRAD, params))
        self._indices: Sequence[int] = range(first_index, first_index + len(params))
        if any(map(is_, self._grads, repeat(None))):
            present = [grad is not None for grad in self._grads]
            params, self._grads = list(compress(params, present)), list(compress(self._grads, present))
            self._indices = list(compress(self._indices, present))
        self._states = list(map(all_states.__getitem__, params))

        if not _are_same(params, self._params) or bits != self._bits:
            self._params, self._bits, self._properties = list(params), bits, None
            self._sharded = any(hasattr(param, "to_local") for param in params)
        if self._sharded:
            self._grads = [local(dense_gradient(param)) for param in params]
        if self._look_up(self._state_keys, self._layout) != self._properties or self._look_up_steps() != self._steps:
            self._properties = None  # If the sorting raises, the next step sorts again.
            self._sort()
            self._state_keys = tuple(
                key for key in formats.STATE_TENSORS if any(key in state for state in self._states)
            )
            is_usual = all(slot.in_one_layout and slot.piece.weight.is_contiguous() for slot in self._slots)
            self._layout = Tensor.is_contiguous if is_usual else Tensor.stride
            self._properties = self._look_up(self._state_keys, self._layout)

    def _look_up(self, state_keys: Sequence[str], layout: Callable[[Tensor], Any]) -> list[list[Any]]:
        weights = self._params
        held: list[Iterable[Tensor]] = [map(dict.get, self._states, repeat(key), repeat(_ABSENT)) for key in state_keys]
        if self._sharded:
            weights, held = list(map(local, weights)), [map(local, each) for each in held]
        return _properties(weights, self._grads, held, layout)

    def _look_up_steps(self) -> list[Any]:
        return list(map(dict.get, self._states, repeat("step")))

    def _signatures(self) -> list[tuple[Any, ...]]:
        """For each parameter, its identity and every property that ``_check`` depends on."""
        kinds_of_step = map(type, self._look_up_steps())
        properties = self._look_up(formats.STATE_TENSORS, Tensor.stride)
        return list(zip(map(id, self._params), repeat(self._bits), kinds_of_step, *properties, strict=False))

    def _sort(self) -> None:
        found = zip(self._params, self._states, self._signatures(), strict=True)
        self._slots = [self._checked.get(key) or _check(param, state, self._bits) for param, state, key in found]
        identities = set(map(id, self._params))
        self._checked = {key: slot for key, slot in self._checked.items() if key[0] not in identities}
        self._checked.update(zip(self._signatures(), self._slots, strict=True))

        self._staged = []
        places: dict[tuple[torch.device, torch.dtype, int, int], list[int]] = defaultdict(list)
        for place, (slot, state) in enumerate(zip(self._slots, self._states, strict=True)):
            if slot.row[work.SIZE] and slot.in_one_layout:
                places[slot.piece.weight.device, slot.piece.weight.dtype, slot.bits, state["step"]].append(place)
            elif slot.row[work.SIZE]:
                self._staged.append(place)
        self._alike = [
            _Alike(np.array(each), np.array([self._slots[place].row for place in each])) for each in places.values()
        ]
        self._steps = [state["step"] for state in self._states]

    def batches(self, coefficients: Callable[[int], Coefficients], grad_factor: Tensor | None) -> Iterator[Batch]:
        """Run each batch before asking for the next. The step is counted after the last batch."""
        grads, self._grads = self._grads, []  # Kept here, the gradients would outlive zero_grad.

        def noise_key(place: int) -> int:
            return formats.noise_key(self._steps[place] + 1, self._indices[place]) + self._slots[place].piece.noise_key

        def piece(place: int) -> Piece:
            return self._slots[place].piece._replace(grad=grads[place], noise_key=noise_key(place))

        def batch(places: Any, table: np.ndarray) -> Batch:
            slot, update = self._slots[places[0]], self._steps[places[0]] + 1
            device, dtype = slot.piece.weight.device, slot.piece.weight.dtype
            factor = None if grad_factor is None else grad_factor.to(device)
            return Batch(
                device, dtype, slot.bits, coefficients(update), factor, table, lambda: list(map(piece, places))
            )

        addresses = np.fromiter(map(Tensor.data_ptr, grads), np.int64, len(grads))
        for alike in self._alike:
            alike.table[:, work.GRAD] = addresses[alike.places]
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
