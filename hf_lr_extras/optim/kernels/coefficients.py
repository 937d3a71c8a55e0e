"""The scalars of one update, which every kernel shares. No torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


def rectification(update: int, beta2: float) -> float | None:
    """The paper's ``r`` at an update (from 1), or ``None`` while the variance is still intractable."""
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * update * beta2**update / (1 - beta2**update)
    if rho < 5:
        return None
    return math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))


class Coefficients(NamedTuple):
    """The scalars of ``reference.update``, all floats so that a kernel can take them as they are."""

    l2: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    keep: float
    step_size: float
    eps: float
    rectified: float


def radam_coefficients(group: Mapping[str, Any], update: int) -> Coefficients:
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
