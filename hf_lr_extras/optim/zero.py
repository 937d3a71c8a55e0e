"""Muon's update under DeepSpeed ZeRO-1 and ZeRO-2.

ZeRO lays a parameter group's weights end to end, and gives each rank's optimizer an equal, flat fp32 partition of them.
A matrix that lies within one partition is updated there, with no communication. The ranks that share a matrix send each
other their parts of its direction.

A partition's state is AdamW's, which DeepSpeed knows how to save and load. In a hidden matrix, ``exp_avg`` holds Muon's
momentum and ``exp_avg_sq`` stays 0.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import choice, matrices
from hf_lr_extras.optim.kernels.coefficients import adamw_coefficients
from hf_lr_extras.optim.kernels.state import conform
from hf_lr_extras.optim.kernels.work import Batch, Piece
from hf_lr_extras.settings import InputError


class _Held(NamedTuple):
    """A weight of which this rank holds some elements."""

    param: Tensor
    span: slice
    """Where those elements lie in the partition."""
    lengths: dict[int, int]
    """How many elements each rank holds, for the ranks that hold any, in order."""


class Partition:
    """This rank's part of one parameter group. ``params`` are the model's weights, as views of ZeRO's flat buffer."""

    def __init__(self, flat: Tensor, params: list[Tensor], process_group: Any) -> None:
        if flat.dtype != torch.float32:
            raise InputError(f"muon needs DeepSpeed to keep fp32 master weights, but it keeps {flat.dtype}")
        if len({param.untyped_storage().data_ptr() for param in params}) != 1:
            raise InputError("muon cannot find its matrices in the partitions of this DeepSpeed configuration")
        self.flat, self.process_group = flat, process_group
        self.rank, self.device = process_group.rank(), params[0].device
        """The model's device, which orthogonalises also where the partition is offloaded to the host."""
        self.held: list[_Held] = []
        self.straddling: list[Tensor] = []
        """The weights that lie in more than one partition, on whichever ranks."""
        size = len(flat)
        for param in sorted(filter(Tensor.numel, params), key=Tensor.storage_offset):
            start = int(param.storage_offset())
            end = start + param.numel()
            ranks = range(start // size, (end - 1) // size + 1)
            lengths = {rank: min(end, (rank + 1) * size) - max(start, rank * size) for rank in ranks}
            if len(lengths) > 1:
                self.straddling.append(param)
            if self.rank in lengths:
                first = max(start - self.rank * size, 0)
                self.held.append(_Held(param, slice(first, first + lengths[self.rank]), lengths))

    def update(self, state: dict[str, Any], group: Mapping[str, Any], hidden: Collection[Tensor]) -> None:
        """One step, from the gradient that DeepSpeed has reduced and clipped. Every rank has to call it."""
        if not state:
            conform(state, self.flat, 32)
        state["step"] += 1
        self._update_by_adamw([each for each in self.held if each.param not in hidden], state, group)
        held = [each for each in self.held if each.param in hidden]
        self._update_whole([each for each in held if len(each.lengths) == 1], state["exp_avg"], group)
        if any(param in hidden for param in self.straddling):
            self._update_shared([each for each in held if len(each.lengths) > 1], state["exp_avg"], group)

    def _update_by_adamw(self, held: list[_Held], state: dict[str, Any], group: Mapping[str, Any]) -> None:
        weights, grads = self.flat, self.flat.grad
        assert grads is not None
        first, second = state["exp_avg"], state["exp_avg_sq"]
        if pieces := [Piece(weights[span], grads[span], first[span], second[span], None, 0) for _, span, _ in held]:
            table, coefficients = np.array([piece.row() for piece in pieces]), adamw_coefficients(group, state["step"])
            batch = Batch(weights.device, weights.dtype, 32, coefficients, None, table, pieces.copy)
            choice.update(group["kernel"], batch)

    def _directions(self, spans: list[slice], momentum: Tensor, group: Mapping[str, Any]) -> Tensor:
        assert self.flat.grad is not None
        grads, momenta = [self.flat.grad[span] for span in spans], [momentum[span] for span in spans]
        directions = matrices.nesterov_directions(grads, momenta, group)
        return directions.to(self.device, matrices.working_dtype(group, self.device))

    def _update_whole(self, held: list[_Held], momentum: Tensor, group: Mapping[str, Any]) -> None:
        by_shape = defaultdict(list)
        for each in held:
            by_shape[each.param.shape].append(each.span)
        for shape, spans in by_shape.items():
            for stack in matrices.in_stacks(spans, matrices.stack_size(shape, self.device)):
                directions = matrices.orthogonalize(self._directions(stack, momentum, group).view(-1, *shape), group)
                matrices.descend([self.flat[span] for span in stack], directions.flatten(1), shape, group)

    def _update_shared(self, held: list[_Held], momentum: Tensor, group: Mapping[str, Any]) -> None:
        """A rank shares at most two matrices, at the ends of its partition. Each holder orthogonalises them whole."""
        own_parts = [self._directions([each.span], momentum, group)[0] for each in held]
        nothing = torch.empty(0, dtype=matrices.working_dtype(group, self.device), device=self.device)
        sent, lengths = [nothing] * self.process_group.size(), [0] * self.process_group.size()
        for each, own_part in zip(held, own_parts, strict=True):
            for rank in each.lengths.keys() - {self.rank}:
                sent[rank], lengths[rank] = own_part, each.lengths[rank]
        received = nothing.new_empty(sum(lengths))
        torch.distributed.all_to_all_single(
            received, torch.cat(sent), lengths, list(map(len, sent)), group=self.process_group
        )
        parts = list(received.split(lengths))
        for each, own_part in zip(held, own_parts, strict=True):
            parts[self.rank] = own_part
            whole = torch.cat([parts[rank] for rank in each.lengths]).view(1, *each.param.shape)
            by_rank = matrices.orthogonalize(whole, group).view(1, -1).split(list(each.lengths.values()), dim=1)
            direction = by_rank[list(each.lengths).index(self.rank)]
            matrices.descend([self.flat[each.span]], direction, each.param.shape, group)
