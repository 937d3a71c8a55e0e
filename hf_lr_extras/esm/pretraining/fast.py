"""``--recipe fast``: its settings by rule, from the model's width and the run's tokens. No torch.

The constants are those that did best on ``tiny`` at 2M tokens.
"""

import math
from typing import Any

_TUNED_WIDTH, _TUNED_TOKENS = 128, 2_000_000
_MOST_TOKENS_PER_STEP = 4_194_304


def settings(width: int) -> dict[str, Any]:
    """Weights start at a size of ``width ** -0.5``, so at this rate a step changes any model's by the same share."""
    return {
        "optim": "muon",
        "learning_rate": float(f"{1.5e-3 * math.sqrt(_TUNED_WIDTH / width):.2g}"),
        "lr_scheduler_type": "warmup_linear",
        "weight_decay": 0.01,
        "initialization": "local",
        "mlm_probability": "0.4 to 0.2",
    }


def tokens_per_step(tokens: float, max_length: int) -> int:
    """The batch grows with the square root of the run, as the number of steps then does."""
    wanted = 2048 * math.sqrt(tokens / _TUNED_TOKENS)
    return max(min(round(wanted / 256) * 256, _MOST_TOKENS_PER_STEP), 1024, 2 * max_length)


def tokens_in(steps: int) -> float:
    """The tokens of a run that has this many steps under the rule above."""
    return (2048 * steps) ** 2 / _TUNED_TOKENS
