"""The one readable update, in plain torch. It runs on any device, and every kernel is tested against it."""

import torch
from torch import Tensor

from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.optim.kernels.coefficients import Coefficients
from hf_lr_extras.optim.kernels.work import Batch, Piece

CHUNK = 1 << 18
"""Elements updated at once, which bounds the temporaries. A multiple of ``formats.BLOCK``."""


def update(p: Tensor, g: Tensor, m: Tensor, v: Tensor, c: Coefficients) -> None:
    """Update the weight ``p`` and the moments ``m`` and ``v`` in place."""
    if c.l2:
        g = g + c.l2 * p
    m.mul_(c.beta1).add_(g, alpha=c.gain1)
    v.mul_(c.beta2).addcmul_(g, g, value=c.gain2)
    direction = m / v.sqrt().add_(c.eps) if c.rectified else m
    p.mul_(c.keep).sub_(direction, alpha=c.step_size)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _update_chunk(batch: Batch, piece: Piece, span: slice) -> None:
    start, extra = span.start, piece.extra
    weight, grad, first, second = (
        _flat(each)[span] for each in (piece.weight, piece.grad, piece.exp_avg, piece.exp_avg_sq)
    )
    m, v, remainder, weight_noise = first, second, None, None
    if extra is not None and batch.bits == 8:
        scales = extra.view(-1, 2)[start // formats.BLOCK : span.stop // formats.BLOCK]
        m, v = formats.decode_moments(first, second, scales)
        weight_noise, m_noise, v_noise = formats.random_bits(piece.noise_key + start, len(weight), batch.device)
    elif extra is not None:
        remainder = _flat(extra)[span]
    p = formats.widen(weight, remainder) if batch.dtype in formats.DROPPED_BITS else weight
    g = grad.to(p.dtype)

    update(p, g if batch.grad_factor is None else g * batch.grad_factor, m, v, batch.coefficients)

    if p is not weight:
        rounded, left = formats.narrow(p, batch.dtype, weight_noise)
        weight.copy_(rounded)
        if remainder is not None:
            remainder.copy_(left)
    if batch.bits == 8:
        for held, new in zip((first, second, scales), formats.encode_moments(m, v, m_noise, v_noise), strict=True):
            held.copy_(new)


def run(batch: Batch) -> None:
    # A CPU wants chunks that fit its cache, an accelerator few launches. 8-bit state has the larger temporaries.
    size = CHUNK if batch.device.type == "cpu" or batch.bits == 8 else 8 * CHUNK
    for piece in batch.pieces():
        for start in range(0, piece.weight.numel(), size):
            _update_chunk(batch, piece, slice(start, start + size))


def squared_norm(grads: list[Tensor]) -> Tensor:
    """The sum of squares of contiguous gradients of one dtype on one device, in fp32 or wider."""
    if grads[0].is_cpu:  # There the norm of a 16-bit tensor makes an fp32 copy, and that of a long one drifts.
        grads = [chunk for grad in grads for chunk in (grad.view(-1).split(CHUNK) if grad.numel() > CHUNK else [grad])]
    wide = torch.promote_types(grads[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(grads, 2, dtype=wide)).square().sum()
