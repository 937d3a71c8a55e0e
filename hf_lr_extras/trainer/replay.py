"""Exact resume for collators that draw random numbers, such as those that mask tokens.

Accelerate collates one batch ahead. So the first batch after a checkpoint drew its numbers before the checkpoint's
random state was saved, and has to be given the earlier state again.
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


def host_state() -> list[Any]:
    return [random.getstate(), np.random.get_state(), torch.get_rng_state()]


def set_host_state(state: list[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


class ReplayCollator:
    """Wraps a collator that runs in the main process. It leaves the random numbers of an unbroken run as they are."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self.before_last: list[Any] | None = None
        self.pending: list[list[Any]] | None = None
        self.replayed = False

    def __call__(self, features: Any) -> Any:
        if self.pending is None:
            self.before_last = host_state()
            return self.collate(features)
        (self.before_last, at_checkpoint), self.pending, self.replayed = self.pending, None, True
        set_host_state(self.before_last)
        batch = self.collate(features)
        set_host_state(at_checkpoint)
        return batch

    def save(self, file: Path) -> None:
        if self.before_last is not None:
            states = self.before_last, host_state()
            torch.save(
                [[py, (kind, list(map(int, keys)), *rest), cpu] for py, (kind, keys, *rest), cpu in states], file
            )

    def load(self, file: Path) -> None:
        self.pending = torch.load(file, weights_only=True) if file.exists() else None
