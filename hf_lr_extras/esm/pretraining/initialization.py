"""First weights that learn sooner than the stock ones. The architecture stays as it is.

``scaled``: matrices start at a size that keeps their outputs' near 1, and each layer starts by adding nothing.
``local``: besides, most attention heads start by looking at neighbours, which a model otherwise learns only slowly.
"""

from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.esm.model.initial import Weights

_DISTANCES = (1.5, 3.5, 7.0)
"""The next residues, and one and two turns of a helix."""
_SHARP, _BROAD = 2.0, 0.7
"""The size of the biases of a head with 32 dimensions."""


def initialized(stock: Weights, config: Any, kind: str) -> Weights:
    for name, tensor in stock:
        if kind != "stock" and tensor.dim() == 2 and "contact_head" not in name:
            tensor = _scaled(name, tensor / config.initializer_range, kind)
        elif kind == "local" and name.endswith(("query.bias", "key.bias")):
            layer = int(name.split(".")[3])
            tensor = _local_biases(config, layer, is_query="query" in name)
        yield name, tensor


def _scaled(name: str, standard_normal: Tensor, kind: str) -> Tensor:
    if "output.dense" in name:
        return torch.zeros_like(standard_normal)
    gain = 0.5 if "embeddings" in name or "intermediate" in name else 1.0
    if kind == "local" and ("query" in name or "key" in name):
        gain = 0.1  # At 0, a head without biases would never get a gradient.
    return standard_normal * (gain * standard_normal.shape[1] ** -0.5)


def _local_biases(config: Any, layer: int, is_query: bool) -> Tensor:
    """Of every four heads, one looks back, one ahead, one at the neighbourhood and one at the whole protein.

    Under rotary positions a constant query meets a constant key best at the distance by which it is turned.
    """
    heads = config.num_attention_heads
    size = config.hidden_size // heads
    roles = [role for far in _DISTANCES for role in ((-far, _SHARP), (far, _SHARP), (0.0, _BROAD), (0.0, 0.0))]
    distances, strengths = torch.tensor(list(islice(cycle(roles), layer * heads, (layer + 1) * heads))).T
    frequencies = getattr(config, "rope_theta", 10_000) ** (-torch.arange(0, size, 2) / size)
    angles = distances[:, None] * frequencies if is_query else torch.zeros(heads, size // 2)
    turned_ones = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()], 1)
    return (turned_ones * strengths[:, None] * (32 / size) ** 0.25).flatten()
