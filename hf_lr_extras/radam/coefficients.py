"""RAdam's settings, and the scalars of one update that every kernel shares. No torch."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from hf_lr_extras.settings import InputError, Number, Settings

NonNegative = Annotated[Number, Field(ge=0)]
Beta = Annotated[Number, Field(ge=0, lt=1)]


class RAdamSettings(Settings):
    """What a parameter group may set; see ``RAdam``."""

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = True
    degenerated_to_sgd: bool = True
    state_bits: Literal[8, 32] = 32
    kernel: Literal["auto", "torch", "fused", "numba", "triton"] = "auto"

    @model_validator(mode="after")
    def _check_that_it_moves(self) -> Self:
        if not self.degenerated_to_sgd and self.betas[1] <= 2 / 3:
            raise InputError(f"with degenerated_to_sgd=False and beta2 {self.betas[1]} <= 2/3, no update is ever made")
        return self


def rectification(update: int, beta2: float) -> float | None:
    """The paper's ``r`` at an update (from 1), or ``None`` while the variance is still intractable."""
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * update * beta2**update / (1 - beta2**update)
    if rho < 5:
        return None
    return math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


class Coefficients(NamedTuple):
    """The scalars of ``update.radam``, all floats so that a kernel can take them as they are."""

    l2: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    keep: float
    step_size: float
    eps: float
    rectified: float


def coefficients(group: Mapping[str, Any], update: int) -> Coefficients:
    """Work out one update (from 1) of a parameter group, in double precision."""
    lr, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), map(float, group["betas"])
    r = rectification(update, beta2)
    factor = float(group["degenerated_to_sgd"]) if r is None else r * math.sqrt(1 - beta2**update)
    decoupled = group["decoupled_weight_decay"]
    return Coefficients(
        l2=0.0 if decoupled else decay,
        beta1=beta1,
        gain1=1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        keep=1 - lr * decay if decoupled else 1.0,
        step_size=lr * factor / (1 - beta1**update),
        eps=max(float(group["eps"]), 1e-37),  # With eps 0, a gradient that has always been 0 would give 0/0.
        rectified=float(r is not None),
    )
