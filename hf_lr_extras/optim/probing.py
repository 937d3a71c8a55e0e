"""Running a model once more to measure something about it, without changing the run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. The modules' modes and the global random generators are put back."""
    modes = {module: module.training for module in model.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {param.device for param in model.parameters() if param.is_cuda}
    try:
        with torch.random.fork_rng(devices), torch.no_grad():
            for module in modes:
                module.training = False
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        random.setstate(python_state)
        np.random.set_state(numpy_state)
