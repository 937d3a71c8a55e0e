"""The global gradient norm in one pass, without touching the gradients."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.radam import kernels, update
from hf_lr_extras.radam.state import local


def global_norm(grads: Iterable[Tensor], kernel: str) -> Tensor:
    """The 2-norm of all gradients, summed over the processes that hold the shards of a DTensor."""
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for grad in grads:
        sharding = (grad.device_mesh, grad.placements) if hasattr(grad, "placements") else None  # type: ignore[attr-defined]
        shard = grad if sharding is None else local(grad)
        if not shard.is_contiguous():  # Order does not matter to a norm, and in memory order most tensors need no copy.
            shard = shard.permute(sorted(range(shard.dim()), key=shard.stride, reverse=True)).contiguous()
        alike[shard.device, shard.dtype, sharding].append(shard)

    sums = []
    for (device, dtype, sharding), shards in alike.items():
        module = kernels.one_pass(kernel, device, dtype)
        total = getattr(module, "squared_norm", update.squared_norm)(shards)
        if sharding is not None:
            mesh, placements = sharding
            for dimension, placement in enumerate(placements):
                if not placement.is_replicate():
                    torch.distributed.all_reduce(total, group=mesh.get_group(dimension))
        sums.append(total)
    return sum((total.to(sums[0].device) for total in sums[1:]), sums[0]).sqrt() if sums else torch.zeros(())
