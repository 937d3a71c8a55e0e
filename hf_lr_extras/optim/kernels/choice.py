"""Choosing the kernel for a batch of tensors, and replacing one that cannot be compiled on this machine."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_lr_extras.log import logger
from hf_lr_extras.optim.kernels import fused, reference
from hf_lr_extras.optim.kernels.work import Batch
from hf_lr_extras.settings import InputError

_ONE_PASS = {"cpu": "numba", "cuda": "triton"}
_works: dict[tuple[str, str, torch.device], bool] = {}
"""By library, function and device: whether the first call succeeded."""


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
    is_allowed = kernel in ("auto", library) and dtype != torch.float64
    return library if library and is_allowed and _is_installed(library) else None


def _call(kernel: str, library: str | None, function: str, work: Any, device: torch.device, plain: ModuleType) -> Any:
    """Call the library's ``function``, or that of the module ``plain`` where the library's cannot run.

    Both libraries compile at the first call, before they write anything. That call fails where, for instance, Triton
    finds no C compiler.
    """
    if library is not None and (kernel != "auto" or _works.get((library, function, device), True)):
        try:
            result = getattr(_load(library), function)(work)
        except Exception as error:
            if kernel != "auto" or (library, function, device) in _works or isinstance(error, torch.OutOfMemoryError):
                raise
            _works[library, function, device] = False
            logger.warning(
                "The optimizer's %s kernel cannot run here, so the slower %s kernel is used. %s: %s",
                *(library, "fused" if plain is fused else "torch", type(error).__name__, error),
            )
        else:
            _works[library, function, device] = True
            return result
    return getattr(plain, function)(work)


def update(kernel: str, batch: Batch) -> None:
    """Update a batch. What no faster kernel serves goes to the readable update."""
    plain = fused if kernel != "torch" and fused.serves(batch) else reference
    _call(kernel, _one_pass_library(kernel, batch.device, batch.dtype), "run", batch, batch.device, plain)


def squared_norm(kernel: str, tensors: list[Tensor]) -> Tensor:
    """The sum of squares of contiguous tensors of one dtype on one device. On a GPU, torch's own takes one pass."""
    device = tensors[0].device
    on_numba = _one_pass_library(kernel, device, tensors[0].dtype) == "numba"
    return _call(kernel, "numba" if on_numba else None, "squared_norm", tensors, device, reference)
