"""The scalars of one update, which every kernel shares. No torch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

_SMALLEST_EPS = 1e-37
"""With an eps of 0, a gradient that has always been 0 would give 0/0."""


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


def adamw_coefficients(group: Mapping[str, Any], update: int) -> Coefficients:
    """Work out one update (from 1) of a parameter group, in double precision."""
    lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    correction = math.sqrt(1 - beta2**update)
    return Coefficients(
        l2=0.0,
        beta1=beta1,
        gain1=1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        keep=1 - lr * float(group["weight_decay"]),
        step_size=lr * correction / (1 - beta1**update),
        eps=max(float(group["eps"]) * correction, _SMALLEST_EPS),
        rectified=1.0,
    )


def radam_coefficients(group: Mapping[str, Any], update: int) -> Coefficients:
    adamw = adamw_coefficients(group, update)
    r = rectification(update, adamw.beta2)
    factor = float(group["degenerated_to_sgd"]) if r is None else r * math.sqrt(1 - adamw.beta2**update)
    radam = adamw._replace(
        step_size=float(group["lr"]) * factor / (1 - adamw.beta1**update),
        eps=max(float(group["eps"]), _SMALLEST_EPS),
        rectified=float(r is not None),
    )
    return radam if group["decoupled_weight_decay"] else radam._replace(l2=float(group["weight_decay"]), keep=1.0)
