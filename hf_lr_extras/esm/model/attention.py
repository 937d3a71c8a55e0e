"""Attention within each protein of a packed batch, on whichever of torch's kernels is fastest."""

from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_lr_extras.optim.transfer import to_device

_SCORES_IN_CACHE = 1 << 21
_SHORT_PROTEIN = 128


class Spans:
    """How many tokens each protein has, on the host and as boundaries on the device."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.longest = lengths, max(lengths)
        self.bounds = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def _has_flash(q: Tensor) -> bool:
    small_heads = q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    return q.is_cuda and q.element_size() == 2 and small_heads and torch.cuda.get_device_capability(q.device) >= (8, 0)


def attend(q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans) -> Tensor:
    """All tensors are ``[tokens, heads, head size]``, and ``q`` is scaled already."""
    if _has_flash(q):
        # torch's varlen_attn calls this kernel too. From torch 2.14 on it prefers cuDNN on an H100 or B200, and cuDNN
        # builds and keeps a graph for every shape, while nearly every packed batch has a new shape.
        sizes = queries.bounds, keys.bounds, queries.longest, keys.longest
        options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False, "scale": 1.0}
        return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, **options)[0]

    # Each run of proteins that are alike in size takes one call.
    runs = [(len(list(alike)), *size) for size, alike in groupby(zip(queries.lengths, keys.lengths, strict=True))]
    proteins, query_sizes, key_sizes = zip(*runs, strict=True)

    def batches(x: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
        parts = x.split([count * size for count, size in zip(proteins, sizes, strict=True)])
        return [part.unflatten(0, (count, -1)).transpose(1, 2) for part, count in zip(parts, proteins, strict=True)]

    inputs = zip(batches(q, query_sizes), batches(k, key_sizes), batches(v, key_sizes), strict=True)
    return torch.cat([_attend_alike(*run).transpose(1, 2).flatten(0, 1) for run in inputs])


def _attend_alike(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All tensors are ``[proteins, heads, tokens, head size]``.

    On a CPU, plain products beat torch's fused kernel for short proteins, and by far for its backward pass in bf16.
    """
    trains_in_bf16 = q.dtype == torch.bfloat16 and q.requires_grad
    is_short = q.dtype == torch.float32 and not q.requires_grad and k.shape[2] <= _SHORT_PROTEIN
    if not (q.is_cpu and (trains_in_bf16 or is_short)):
        return F.scaled_dot_product_attention(q, k, v, scale=1.0)
    heads = max(_SCORES_IN_CACHE // (q.shape[2] * k.shape[2]), 1)
    parts = zip(*(x.contiguous().flatten(0, 1).split(heads) for x in (q, k, v)), strict=True)
    attended = [torch.bmm(torch.bmm(q, k.mT).softmax(-1), v) for q, k, v in parts]
    return (torch.cat(attended) if len(attended) > 1 else attended[0]).view(q.shape)
