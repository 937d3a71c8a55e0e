"""Telling a loss that is a sum over its batch from one that is a mean, where the autograd graph does not show it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.log import logger
from hf_lr_extras.optim.probing import without_side_effects
from hf_lr_extras.trainer.accumulation.counts import tensors_in
from hf_lr_extras.trainer.accumulation.terms import IGNORED
from hf_lr_extras.trainer.launch import on_any_process


def doubles_with_batch(trainer: Any, loss_of: Callable[[Any, Any], Tensor], batch: Any) -> bool:
    """Whether two copies of one row have twice the loss of that row alone."""
    tensors = tensors_in(batch)
    is_packed = len({len(tensor) for tensor in tensors.values()}) != 1  # Such a batch has no row to take out.
    if on_any_process([is_packed], trainer.args.device)[0] or trainer.args.n_gpu > 1:
        return False
    rows = len(next(iter(tensors.values())))
    row = int(tensors["labels"].ne(IGNORED).reshape(rows, -1).sum(1).argmax()) if "labels" in tensors else 0

    def copies(count: int) -> dict[str, Any]:
        lists = {
            key: [value[row]] * count for key, value in batch.items() if type(value) is list and len(value) == rows
        }
        return {
            **batch,
            **lists,
            **{key: value[[row] * count].to(trainer.args.device) for key, value in tensors.items()},
        }

    try:
        with without_side_effects(trainer.model), torch.compiler.set_stance("force_eager"):
            once, twice = (loss_of(trainer.model, copies(count)) for count in (1, 2))
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError) as error:
        logger.warning("The loss is taken for a mean over its batch, since it fails on a single row: %s", error)
        return False
    return bool((twice / once - 2).abs() < 0.2)
