"""Choosing the kernel for a batch of tensors, and replacing one that cannot be compiled on this machine."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from hf_lr_extras.log import logger
from hf_lr_extras.optim.kernels import fused, reference
from hf_lr_extras.optim.kernels.work import Batch
from hf_lr_extras.settings import InputError

T = TypeVar("T")
_ONE_PASS = {"cpu": "numba", "cuda": "triton"}
_works: dict[tuple[str, torch.device], bool] = {}
"""By library and device: whether the first call under ``kernel="auto"`` succeeded."""


@cache
def _is_installed(library: str) -> bool:
    return find_spec(library) is not None


@cache
def _load(library: str) -> ModuleType:
    return import_module(f"hf_lr_extras.optim.kernels.{library}")


def check_installed(kernel: str) -> None:
    if kernel in _ONE_PASS.values() and not _is_installed(kernel):
        raise InputError(f"kernel={kernel!r} needs the {kernel} package: pip install {kernel}")


def _one_pass_library(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """``"numba"`` or ``"triton"``, if ``kernel`` allows that library and it serves such tensors."""
    library = _ONE_PASS.get(device.type)
    if kernel == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        library = "triton"
    if kernel in _ONE_PASS.values() and kernel != library:
        raise InputError(f"kernel={kernel!r} does not run on {device.type} tensors; kernel='auto' takes one that does")
    if library is None or dtype == torch.float64 or not _is_installed(library):
        return None
    return library if kernel == library or (kernel == "auto" and _works.get((library, device), True)) else None


def choose(kernel: str, batch: Batch) -> ModuleType:
    """The module whose ``run`` takes this batch. What no faster kernel serves goes to the readable update."""
    if library := _one_pass_library(kernel, batch.device, batch.dtype):
        return _load(library)
    return fused if kernel != "torch" and fused.serves(batch) else reference


def update(kernel: str, batch: Batch) -> None:
    library = _one_pass_library(kernel, batch.device, batch.dtype)
    _with_trial(kernel, library, batch.device, lambda: choose(kernel, batch).run(batch))


def squared_norm(kernel: str, tensors: list[Tensor]) -> Tensor:
    """The sum of squares of contiguous tensors of one dtype on one device. On a GPU, torch's own takes one pass."""
    device, dtype = tensors[0].device, tensors[0].dtype

    def library() -> str | None:
        return "numba" if _one_pass_library(kernel, device, dtype) == "numba" else None

    return _with_trial(kernel, library(), device, lambda: _load(library() or "reference").squared_norm(tensors))


def ran_on_numba(kernel: str, weight: Tensor, call: Callable[[ModuleType], object]) -> bool:
    """Make ``call`` with the numba kernels, if ``kernel`` allows them and they serve such a weight on this machine."""

    def serves() -> bool:
        return _one_pass_library(kernel, weight.device, weight.dtype) == "numba"

    if serves():
        _with_trial(kernel, "numba", weight.device, lambda: serves() and call(_load("numba")))
    return serves()


def _with_trial(kernel: str, library: str | None, device: torch.device, call: Callable[[], T]) -> T:
    """Make ``call``. If it is the library's first and fails, rule the library out and make the call again.

    Both libraries compile at the first call, before they write anything. Triton fails there without a C compiler.
    """
    if kernel != "auto" or library is None or (library, device) in _works:
        return call()
    try:
        result = call()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _works[library, device] = False
        logger.warning(
            "The optimizer's %s kernel cannot run here (%s: %s). It uses the 'fused' kernel for fp32 weights, and "
            "the slower 'torch' kernel for the rest.",
            *(library, type(error).__name__, error),
        )
        return call()
    _works[library, device] = True
    return result
