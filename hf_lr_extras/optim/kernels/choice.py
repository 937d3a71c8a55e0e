"""Which kernel runs what."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from hf_lr_extras.optim.kernels import fused, reference
from hf_lr_extras.optim.kernels.work import Batch
from hf_lr_extras.settings import InputError

_ONE_PASS = {"cpu": "numba", "cuda": "triton"}


@cache
def _load(library: str) -> ModuleType | None:
    return import_module(f"hf_lr_extras.optim.kernels.{library}") if find_spec(library) else None


def check_installed(kernel: str) -> None:
    if kernel in _ONE_PASS.values() and not find_spec(kernel):
        raise InputError(f"kernel={kernel!r} needs the {kernel} package: pip install {kernel}")


def one_pass(kernel: str, device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """The numba or Triton module, if ``kernel`` allows it and it serves such tensors."""
    library = _ONE_PASS.get(device.type)
    if kernel == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        library = "triton"
    if kernel in _ONE_PASS.values() and kernel != library:
        raise InputError(f"kernel={kernel!r} does not run on {device.type} tensors; kernel='auto' takes one that does")
    return _load(library) if library and kernel in ("auto", library) and dtype != torch.float64 else None


def choose(kernel: str, batch: Batch) -> ModuleType:
    """The module whose ``run`` takes this batch. What a kernel cannot serve goes to the readable update."""
    fastest = one_pass(kernel, batch.device, batch.dtype)
    return fastest or (fused if kernel != "torch" and fused.serves(batch) else reference)
