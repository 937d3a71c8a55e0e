"""What each of our optimizers can be given, by a parameter group, ``optim_args`` or ``optimizer_config``."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from hf_lr_extras.settings import InputError, NonNegative, Number, Settings

Beta = Annotated[Number, Field(ge=0, lt=1)]


class AdamSettings(Settings):
    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-7
    weight_decay: NonNegative = 0.0


class KernelSettings(AdamSettings):
    """The settings of every optimizer that runs on our kernels."""

    eps: NonNegative = 1e-8
    state_bits: Literal[8, 32] = 32
    kernel: Literal["auto", "torch", "fused", "numba", "triton"] = "auto"


class RAdamSettings(KernelSettings):
    decoupled_weight_decay: bool = True
    degenerated_to_sgd: bool = True

    @model_validator(mode="after")
    def _check_that_it_moves(self) -> Self:
        if not self.degenerated_to_sgd and self.betas[1] <= 2 / 3:
            raise InputError(f"with degenerated_to_sgd=False and beta2 {self.betas[1]} <= 2/3, no update is ever made")
        return self


def _compiles(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}") from None


class MuonSettings(KernelSettings):
    momentum: Beta = 0.95
    orthogonalize: bool = True
    hidden_matrices: Annotated[str, AfterValidator(_compiles)] | None = None
    iterations: Literal[3, 5] | None = None
    """``None`` is 3 for a new run, and the saved number for a resumed one."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    state_bits: Literal[32] = 32


class SgdSettings(Settings):
    lr: NonNegative = 1e-3
    momentum: NonNegative = 0.0


class AdagradSettings(Settings):
    lr: NonNegative = 1e-3
    eps: NonNegative = 0.0
