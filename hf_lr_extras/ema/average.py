"""The running average of a model's trainable weights."""

from collections.abc import Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_lr_extras.ema import exchange
from hf_lr_extras.ema.window import share_of_newest
from hf_lr_extras.optim.groups import plain_name
from hf_lr_extras.optim.kernels import choice, formats
from hf_lr_extras.optim.kernels.state import local

_BYTES = attrgetter("nbytes")


class _Alike(NamedTuple):
    """Weights of one dtype on one device, with their averages."""

    params: list[Tensor]
    averages: list[Tensor]
    is_sharded: bool


class WeightAverage:
    """In fp32, and sharded as the weights are. Buffers are not averaged: a batch norm's are running means already."""

    def __init__(self, model: nn.Module, decay: float | str) -> None:
        self.decay = decay
        self.params = {plain_name(name): param for name, param in model.named_parameters() if param.requires_grad}
        self.held = {name: _zeros_for(local(param)) for name, param in self.params.items()}
        """The average of each weight; or while ``is_in_model``, the raw weight."""
        self.is_in_model = False
        self.updates = self.last_averaged = 0
        alike: dict[Any, _Alike] = {}
        for param, average in zip(self.params.values(), self.held.values(), strict=True):
            is_sharded = hasattr(param, "to_local")
            group = alike.setdefault((average.device, param.dtype, is_sharded), _Alike([], [], is_sharded))
            group.params.append(param)
            group.averages.append(average)
        self._alike = list(alike.values())

    @torch.no_grad()
    def update(self, optimizer_state: Mapping[Tensor, Any]) -> None:
        """Call it after each update of the weights. The optimizer's state has the remainders of 16-bit weights."""
        self.updates += 1
        if not (share := share_of_newest(self.decay, self.updates, self.last_averaged)):
            return
        self.last_averaged = self.updates
        for group in self._alike:
            weights = list(map(local, group.params)) if group.is_sharded else group.params
            has_remainders = weights[0].dtype in formats.DROPPED_BITS
            states = [optimizer_state.get(param, ()) for param in group.params] if has_remainders else []
            if any("remainder" in state for state in states):
                # A weight that has had no gradient yet has no remainder either.
                pairs = zip(states, weights, strict=True)
                remainders = [
                    local(s["remainder"]) if "remainder" in s else torch.zeros_like(w, dtype=torch.int16)
                    for s, w in pairs
                ]
                _move(share, group.averages, weights, remainders)
            else:
                _move(share, group.averages, weights)

    @torch.no_grad()
    def show(self, in_model: bool) -> None:
        """Put the average into the model, or the raw weights back."""
        if in_model == self.is_in_model or not self.updates:
            return
        put = exchange.put_average_in if in_model else exchange.put_raw_weight_in
        for seed, name in enumerate(self.params):
            put(self.params[name], self.held[name], seed)
        self.is_in_model = in_model


def _zeros_for(weight: Tensor) -> Tensor:
    return torch.zeros(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)


def _move(share: float, averages: list[Tensor], *stored: list[Tensor]) -> None:
    """Move each average by ``share`` towards its exact weight. ``stored`` is the weights, and perhaps remainders."""
    first, tensors = stored[0][0], list(chain(*stored))
    # The kernel gets addresses, and a weight may have been resized or cast since the average was made.
    sizes = [average.numel() * first.itemsize for average in averages] * len(stored)
    fits = averages[0].is_cpu and list(map(_BYTES, tensors)) == sizes and all(map(Tensor.is_contiguous, tensors))
    if fits and choice.ran_on_numba("auto", first, lambda numba: numba.move_average(share, averages, *stored)):
        return
    if first.dtype in formats.DROPPED_BITS:
        _move_towards_16_bit(list(zip(averages, *stored, strict=True)), share)
    else:
        torch._foreach_lerp_(averages, stored[0], share)


def _move_towards_16_bit(pieces: list[tuple[Tensor, ...]], share: float) -> None:
    """Each piece is an average, its weight and perhaps a remainder. Small weights are widened together."""
    for chunks in _joined_up_to_a_chunk(pieces):
        averages, *stored = zip(*chunks, strict=True)
        weight, *remainder = (torch.cat([each.reshape(-1) for each in tensors]) for tensors in stored)
        exact = formats.widen(weight, remainder[0] if remainder else None)
        flat = [average.view(-1) for average in averages]
        torch._foreach_lerp_(flat, exact.split([len(each) for each in flat]), share)


def _joined_up_to_a_chunk(pieces: list[tuple[Tensor, ...]]) -> Iterator[list[tuple[Tensor, ...]]]:
    joined, size, limit = [], 0, exchange.chunk_size(pieces[0][0].device)
    for chunk in (chunk for piece in pieces for chunk in exchange.in_chunks(*piece)):
        joined.append(chunk)
        if (size := size + chunk[0].numel()) >= limit // 2:
            yield joined
            joined, size = [], 0
    if joined:
        yield joined
