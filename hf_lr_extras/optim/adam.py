"""RAdam and AdamW. They differ only in the coefficients of an update."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.optim.kernels.coefficients import adamw_coefficients, radam_coefficients
from hf_lr_extras.optim.settings import KernelSettings, RAdamSettings


class RAdam(KernelOptimizer):
    """Rectified Adam (Liu et al., arXiv 1908.03265). bf16 and fp16 weights follow the fp32 trajectory.

    Args:
        decoupled_weight_decay: Shrink the weights, as AdamW does. ``False`` adds the decay to the gradient.
        degenerated_to_sgd: Make the first updates, before the variance is tractable, with momentum SGD as in the
            paper. ``False`` lets them gather moments only.
        state_bits: 8 keeps block-wise 8-bit moments and rounds 16-bit weights stochastically.
        kernel: ``"auto"`` takes the fastest; ``"torch"``, ``"fused"``, ``"numba"`` or ``"triton"`` asks for one.
    """

    settings = RAdamSettings
    coefficients = staticmethod(radam_coefficients)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = True,
        degenerated_to_sgd: bool = True,
        state_bits: int = 32,
        kernel: str = "auto",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            degenerated_to_sgd=degenerated_to_sgd,
            state_bits=state_bits,
            kernel=kernel,
        )


class AdamW(KernelOptimizer):
    """``torch.optim.AdamW`` on RAdam's kernels, with its exact 16-bit weights, ``state_bits`` and ``kernel``."""

    settings = KernelSettings
    coefficients = staticmethod(adamw_coefficients)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        state_bits: int = 32,
        kernel: str = "auto",
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, state_bits=state_bits, kernel=kernel
        )


class Adam(AdamW):
    """``optim="adam"`` for 16-bit weights: Adam with the decay added to the gradient."""

    @staticmethod
    def coefficients(group: Any, update: int) -> Any:
        return adamw_coefficients(group, update)._replace(l2=float(group["weight_decay"]), keep=1.0)
