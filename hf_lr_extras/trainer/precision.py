"""The weights that the Trainer evaluates, saves and hands over: the average, or 16-bit ones rounded without bias."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hf_lr_extras.log import logger
from hf_lr_extras.optim.adapting import has_16_bit_weights
from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.trainer.checkpoints.generators import Generators
from hf_lr_extras.trainer.sharding import free_gathered_weights


def lacks_fp32_copy(trainer: Any) -> bool:
    """Whether some trainable weights are 16-bit, with no fp32 copy in DeepSpeed or FSDP."""
    has_copy = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and trainer.accelerator.mixed_precision != "no")
    return trainer.model is not None and has_16_bit_weights(trainer.model) and not has_copy


def warn_if_updates_are_lost(trainer: Any) -> None:
    optimizer = unwrap(trainer.optimizer)
    if lacks_fp32_copy(trainer) and not isinstance(optimizer, KernelOptimizer):
        logger.warning(
            "Training 16-bit weights with %s's %s, as asked. An optimizer with no fp32 copy rounds small updates "
            'away, so the weights may not move; optim="adamw" keeps those updates.',
            *(type(optimizer).__module__.partition(".")[0], type(optimizer).__name__),
        )


def _optimizer_with_remainders(trainer: Any) -> KernelOptimizer | None:
    if not isinstance(optimizer := unwrap(trainer.optimizer), KernelOptimizer) or trainer.is_deepspeed_enabled:
        return None
    free_gathered_weights(trainer.model)
    return optimizer


@contextmanager
def unbiased_weights(trainer: Any) -> Iterator[None]:
    if trainer.averaging.has_average:
        with trainer.averaging.showing(average_in_model=True):
            yield
    elif optimizer := _optimizer_with_remainders(trainer):
        with optimizer.unbiased_weights():
            yield
            free_gathered_weights(trainer.model)
    else:
        yield


@contextmanager
def evaluating(trainer: Any) -> Iterator[None]:
    """With 16-bit weights, an evaluation leaves no trace in training, not even in the random generators.

    Otherwise it draws from them as it does in the stock Trainer, whose runs ours then equal.
    """
    leaves_no_trace = trainer.is_in_train and _optimizer_with_remainders(trainer) and lacks_fp32_copy(trainer)
    generators, device = Generators(), trainer.args.device
    states = generators.states() if leaves_no_trace else {}
    with unbiased_weights(trainer), torch.random.fork_rng([device] if device.type == "cuda" else [], bool(states)):
        yield
    generators.restore(states)


def restore_after_loading(trainer: Any) -> None:
    trainer.averaging.load()
    if optimizer := _optimizer_with_remainders(trainer):
        optimizer.restore_nearest_weights()


def finish(trainer: Any) -> None:
    if optimizer := _optimizer_with_remainders(trainer):
        optimizer.finish()
    trainer.averaging.finish()
