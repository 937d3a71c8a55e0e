"""Making a step's loss the mean over all its targets, however they are spread over micro-batches and ranks.

Many stock models return the mean over their own batch, and ignore the count that the Trainer passes them.
"""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100


@cache
def _stock_source(forward: Any) -> str:
    """The source of a forward pass of transformers. What loss any other returns is not known."""
    forward = inspect.unwrap(forward)
    return inspect.getsource(forward) if getattr(forward, "__module__", "").startswith("transformers.") else ""


def loss_source(model: nn.Module) -> str:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    return _stock_source(type(model).forward)


def returns_batch_mean(source: str, labels: Tensor, count_is_passed: bool) -> bool:
    """Whether a forward pass averages over these labels without regard to the step's count."""
    if "num_items_in_batch" in source:
        return False
    if "self.loss_function(" not in source:
        return "CrossEntropyLoss(" in source
    hands_count_on = re.search(r"self\.loss_function\((?:[^()]|\([^()]*\))*\*\*", source)
    # The shared losses for regression and for several labels a row take the count, and drop it.
    return not (count_is_passed and hands_count_on) or labels.is_floating_point()


def labels_of(batch: Any) -> Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, Tensor) else None


def batch_weights(labels: list[Tensor], shifted: bool, accelerator: Any, across_ranks: bool) -> list[Tensor]:
    """Each micro-batch's targets over the average number of them, which is exactly 1 where all have as many."""
    counts = torch.stack([(each[..., 1:] if shifted else each).ne(IGNORED).sum() for each in labels])
    counts = counts.to(accelerator.device)
    every = accelerator.gather(counts) if across_ranks else counts
    return list(counts * len(every) / every.sum().clamp(min=1))
