"""The shapes in which a rate can decay."""

import math
from collections.abc import Callable

DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
"""Each shape maps the share of the decay that is done, from 0 to 1, to the share of the rate that is left."""
