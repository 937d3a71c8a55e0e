"""The global gradient norm in one pass, without touching the gradients."""

from collections import defaultdict
from operator import attrgetter, countOf
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import choice
from hf_lr_extras.optim.kernels.state import local

_DTYPE, _DEVICE = attrgetter("dtype"), attrgetter("device")


def _are_plain_and_alike(tensors: list[Tensor]) -> bool:
    """Whether all tensors are dense and contiguous, with one dtype and device. This usual case needs no sorting."""
    if not tensors or countOf(map(type, tensors), Tensor) < len(tensors) or not all(map(Tensor.is_contiguous, tensors)):
        return False
    first = tensors[0]
    return all(countOf(map(ask, tensors), ask(first)) == len(tensors) for ask in (_DTYPE, _DEVICE))


def _sorted_by_kind(tensors: list[Tensor]) -> list[tuple[list[Tensor], Any]]:
    """Contiguous shards of one dtype on one device, with the mesh and placements of their DTensors."""
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        sharding = (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None  # type: ignore[attr-defined]
        shard = tensor.coalesce().values() if tensor.is_sparse else local(tensor)
        if not shard.is_contiguous():  # Order does not matter to a norm, and in memory order most tensors need no copy.
            shard = shard.permute(sorted(range(shard.dim()), key=shard.stride, reverse=True)).contiguous()
        alike[shard.device, shard.dtype, sharding].append(shard)
    return [(shards, sharding) for (_, _, sharding), shards in alike.items()]


def global_norm(tensors: list[Tensor], kernel: str) -> Tensor:
    """The 2-norm of all tensors, summed over the processes that hold the shards of a DTensor."""
    sums: list[Tensor] = []
    for shards, sharding in [(tensors, None)] if _are_plain_and_alike(tensors) else _sorted_by_kind(tensors):
        total = choice.squared_norm(kernel, shards)
        if sharding is not None:
            mesh, placements = sharding
            total = total.to(mesh.device_type)  # Offloaded shards are on the host, which NCCL cannot read.
            for dimension, placement in enumerate(placements):
                if not placement.is_replicate():
                    torch.distributed.all_reduce(total, group=mesh.get_group(dimension))
        sums.append(total.to(sums[0].device if sums else shards[0].device))
    return sum(sums[1:], sums[0]).sqrt() if sums else torch.zeros(())
