"""Rectified updates of fp32 and fp64 weights on torch's fused AdamW kernel."""

import torch

from hf_lr_extras.optim.kernels.work import Batch


def serves(batch: Batch) -> bool:
    c = batch.coefficients
    wide = batch.dtype in (torch.float32, torch.float64) and batch.bits == 32
    return wide and batch.device.type in ("cpu", "cuda") and bool(c.rectified) and not c.l2


def run(batch: Batch) -> None:
    c = batch.coefficients
    weights, grads, exp_avgs, exp_avg_sqs, _, _ = zip(*batch.pieces(), strict=True)
    # step_size holds the bias corrections already. A huge step count makes the kernel's own corrections exactly 1.
    late = torch.full((), 1e18, dtype=torch.float32, device=batch.device)
    torch._fused_adamw_(
        weights,
        grads,
        exp_avgs,
        exp_avg_sqs,
        (),
        (late,) * len(weights),
        lr=c.step_size,
        beta1=c.beta1,
        beta2=c.beta2,
        weight_decay=(1 - c.keep) / c.step_size if c.step_size else 0.0,
        eps=c.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=None if batch.grad_factor is None else 1 / batch.grad_factor,
    )
