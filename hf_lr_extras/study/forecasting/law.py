"""The law that gives the loss along a schedule: a power law in the progress made, plus noise that fades.

With ``r`` the rate and ``t`` the time, as shares of the fitted runs' highest rate and longest length:

    dW/dt = growth r^2 - shrinkage r W     The weights' squared norm. Updates raise it, and weight decay lowers it.
    e     = r / W^norm_power               The effective rate. Larger weights turn less for the same update.
    dP/dt = e^speed_power / (1 + harm R^2) Progress. R is the highest rate so far, and too high a one does lasting harm.
    dN/dt = k e (e^noise_power - N)        Noise follows the effective rate with a lag, at each of five speeds k.

    loss  = level + progress_gain (P^-a - 1)/a + data_gain (t^-a - 1)/a + noise_size (a weighted mean of the five N)
"""

from typing import Any, NamedTuple

import numpy as np

_RELATIVE_NOISE_SPEEDS = (1 / 25, 1 / 5, 1.0, 5.0, 25.0)


class Prior(NamedTuple):
    """A parameter's usual value and its standard deviation, which for a positive parameter is of its logarithm."""

    centre: float
    deviation: float
    positive: bool = True

    def value_at(self, deviations: np.ndarray) -> np.ndarray:
        offset = deviations * self.deviation
        return self.centre * np.exp(offset) if self.positive else self.centre + offset


class Parameters(NamedTuple):
    """Losses are in units of the fall that the fitted runs show."""

    level: Any = Prior(-1.0, 5.0, positive=False)
    progress_gain: Any = Prior(0.5, 2.0)
    data_gain: Any = Prior(0.015, 0.7)
    a: Any = Prior(0.53, 0.2)
    head_start: Any = Prior(0.002, 2.5)
    """Where ``P`` and ``t`` start: near 0 for a new model, and higher for one that is fine-tuned."""
    speed_power: Any = Prior(1.0, 0.07)
    harm: Any = Prior(0.0, 0.0)
    growth: Any = Prior(100.0, 1.5)
    shrinkage: Any = Prior(4.0, 1.2)
    norm_power: Any = Prior(0.5, 0.2)
    noise_size: Any = Prior(0.4, 1.0)
    noise_power: Any = Prior(0.72, 0.12)
    noise_speed: Any = Prior(50.0, 1.5)
    noise_tilt: Any = Prior(0.2, 0.15, positive=False)
    """Each of the five kinds of noise is weighted by its speed to this power."""


USUAL_PRIORS = Parameters()
"""From published curves of language models with 25M and 124M parameters."""
LOOSE_PRIORS = Parameters(*(prior._replace(deviation=2 * prior.deviation) for prior in USUAL_PRIORS))._replace(
    harm=Prior(0.5, 2.0), head_start=USUAL_PRIORS.head_start
)
"""For runs that the usual priors do not fit, such as a sweep whose highest peak does lasting harm."""


def loss_along(p: Parameters, durations: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The loss at the end of each stretch of a schedule, along the last axis. Other axes broadcast."""
    rates = np.maximum(rates, 1e-9)
    shrunk = p.shrinkage * rates * durations
    norm = np.exp(-np.cumsum(shrunk, -1)) + _lagging(p.growth / p.shrinkage * rates, shrunk)
    # Dividing by the norm after a whole run at the highest rate keeps the effective rate near 1.
    norm /= np.exp(-p.shrinkage) - p.growth / p.shrinkage * np.expm1(-p.shrinkage)
    effective_rate = rates / norm**p.norm_power

    slowdown = 1 + p.harm * np.maximum.accumulate(rates, -1) ** 2
    progress = p.head_start + np.cumsum(effective_rate**p.speed_power / slowdown * durations, -1)
    time = p.head_start + np.cumsum(durations, -1)
    noise_target, moved = effective_rate**p.noise_power, p.noise_speed * effective_rate * durations
    noise = sum(speed**p.noise_tilt * _lagging(noise_target, speed * moved) for speed in _RELATIVE_NOISE_SPEEDS)
    noise /= sum(speed**p.noise_tilt for speed in _RELATIVE_NOISE_SPEEDS)
    power_laws = p.progress_gain * (progress**-p.a - 1) + p.data_gain * (time**-p.a - 1)
    return p.level + power_laws / p.a + p.noise_size * noise


def _lagging(target: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
    """A value that starts at 0, and in each stretch closes ``1 - exp(-elapsed)`` of its gap to ``target``.

    The recurrence is solved as one cumulative sum, taken in logarithms so that it cannot overflow.
    """
    clock = np.cumsum(elapsed, -1)
    return np.exp(np.logaddexp.accumulate(np.log(-target * np.expm1(-elapsed)) + clock, -1) - clock)
