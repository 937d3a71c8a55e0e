"""Attention within packed proteins, forward and backward, on each of torch's back ends that runs on this device."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from common import DEVICE, SAMPLE, hardware, interleaved, spread, table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from hf_lr_extras.esm import read_sequences
from hf_lr_extras.esm.model.attention import Spans, attend
from hf_lr_extras.esm.pretraining.presets import PRESETS


def back_ends(lengths: list[int]) -> dict[str, Callable[..., Tensor]]:
    spans = Spans(lengths, torch.device(DEVICE))
    owners = torch.repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    blocks = create_block_mask(lambda b, h, q, k: owners[q] == owners[k], None, None, len(owners), len(owners), DEVICE)
    compiled_flex = torch.compile(flex_attention)

    def flex(*qkv: Tensor) -> Tensor:
        return compiled_flex(*(x.transpose(0, 1)[None] for x in qkv), block_mask=blocks, scale=1.0)[0].transpose(0, 1)

    def jagged(back_end: SDPBackend, *qkv: Tensor) -> Tensor:
        sizes = {"offsets": offsets, "min_seqlen": min(lengths), "max_seqlen": max(lengths)}
        nested = (torch.nested.nested_tensor_from_jagged(x, **sizes).transpose(1, 2) for x in qkv)
        with sdpa_kernel(back_end):
            return F.scaled_dot_product_attention(*nested, scale=1.0).transpose(1, 2).values()

    offsets = spans.bounds.long()
    return {
        "ours": partial(attend, queries=spans, keys=spans),
        "flash": partial(jagged, SDPBackend.FLASH_ATTENTION),
        "cuDNN": partial(jagged, SDPBackend.CUDNN_ATTENTION),
        "math" if DEVICE == "cpu" else "memory-efficient": partial(
            jagged, SDPBackend.MATH if DEVICE == "cpu" else SDPBackend.EFFICIENT_ATTENTION
        ),
        "flex": flex,
    }


def compare(size: str, tokens: int) -> None:
    lengths: list[int] = []
    for _, sequence in read_sequences(SAMPLE):
        if sum(lengths) < tokens:
            lengths.append(min(len(sequence) + 2, 1024))
    _, width, heads = PRESETS[size].shape
    shape = (sum(lengths), heads, width // heads)
    q, k, v = (torch.randn(shape, device=DEVICE).bfloat16().mul_(0.5).requires_grad_() for _ in range(3))

    def forward_and_backward(function: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(function(q, k, v), (q, k, v), v.detach())[0].float()

    runs, errors, rows = {}, {}, []
    for name, function in back_ends(lengths).items():
        try:
            gradient = forward_and_backward(function)
        except Exception as error:  # Which back ends take packed input depends on the device and on torch's version.
            rows.append([name, f"does not run: {str(error).splitlines()[0][:70]}", "", ""])
            continue
        runs[name] = partial(forward_and_backward, function)
        errors[name] = (gradient - runs["ours"]()).norm() / gradient.norm()
    for name, seconds in interleaved(runs, 5, 3).items():
        rows.append([name, f"{median(seconds) * 1e3:.2f}", spread(seconds), f"{errors[name]:.1%}"])
    table(f"{size}, bf16, {sum(lengths):,} tokens", ["back end", "ms", "spread", "gradient's distance from ours"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["150M", "650M"])
    parser.add_argument("--tokens", type=int, default=32_768 if DEVICE == "cuda" else 2048)
    options = parser.parse_args()
    print(f"\n## Attention ({hardware()})")
    for size in options.sizes:
        compare(size, options.tokens)
