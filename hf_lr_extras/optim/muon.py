"""Muon (Jordan et al.), scaled as in Moonlight (arXiv 2502.16982) so that AdamW's rate and decay carry over."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from hf_lr_extras.optim import split
from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.optim.kernels.coefficients import adamw_coefficients
from hf_lr_extras.optim.kernels.newton_schulz import fast_dtype, orthogonalized
from hf_lr_extras.optim.kernels.state import conform_momentum, dense_gradient, local
from hf_lr_extras.optim.settings import MuonSettings
from hf_lr_extras.settings import InputError

_STACK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}
"""Matrices of one shape are updated together, up to what fits a CPU's cache or a small part of a GPU."""


class Muon(KernelOptimizer):
    """One optimizer for a whole model. Matrices get orthogonalised Nesterov momentum, and all else gets AdamW.

    Args:
        betas, eps, kernel: Those of the AdamW part.
        orthogonalize: Set it to ``False`` for the group of embeddings and heads, or call ``arrange_for``.
        hidden_matrices: For ``arrange_for``: a regular expression that finds them by name, in place of measuring.
        precision: That of the orthogonalisation. ``"auto"`` is bf16 where the device has it, and fp32 elsewhere.
        process_group: Ranks that hold the same weights and gradients, as under DDP. They divide the work.
    """

    settings = MuonSettings
    coefficients = staticmethod(adamw_coefficients)
    process_group: Any = None
    _pending_split: split.PendingSplit | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 1e-2,
        momentum: float = 0.95,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        orthogonalize: bool = True,
        hidden_matrices: str | None = None,
        precision: str = "auto",
        state_bits: int = 32,
        kernel: str = "auto",
        process_group: Any = None,
    ) -> None:
        for_matrices = {"momentum": momentum, "orthogonalize": orthogonalize, "precision": precision}
        for_matrices["hidden_matrices"] = hidden_matrices
        for_others = {"betas": betas, "eps": eps, "state_bits": state_bits, "kernel": kernel}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **for_matrices, **for_others)
        self.process_group = process_group

    def arrange_for(self, model: nn.Module, process_group: Any = None) -> None:
        """Split each group so that only the model's hidden matrices are orthogonalised. Call it before a first step.

        Unless ``hidden_matrices`` names them, they are found during the model's next call.
        """
        self.process_group = process_group or self.process_group
        if self._pending_split is None and split.saved_names(self.param_groups) is None:
            self._pending_split = split.PendingSplit(self, model)

    def continue_split(self, saved_names: list[str] | None) -> None:
        """Take the hidden matrices of a saved run, as ``hidden_names()`` gave them."""
        if self._pending_split is not None:
            self._pending_split.as_saved(saved_names)
            self._pending_split = None

    def hidden_names(self) -> list[str] | None:
        return split.saved_names(self.param_groups)

    def _finish_split(self) -> None:
        if self._pending_split is None:
            return
        if (pattern := self.defaults["hidden_matrices"]) is not None:
            self._pending_split.by_pattern(pattern)
        else:
            is_sharded = any(hasattr(param, "device_mesh") for group in self.param_groups for param in group["params"])
            self._pending_split.by_measurement(torch.distributed.group.WORLD if is_sharded else self.process_group)
        self._pending_split = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["state"]:
            self.continue_split(split.saved_names(state_dict["param_groups"]))
        super().load_state_dict(state_dict)

    def _update(self, grad_factor: Tensor | None) -> None:
        self._finish_split()
        stacks, others = [], []
        for group in self.param_groups:
            params = group["params"]
            others.append([param for param in params if not split.is_orthogonalized(param, group)])
            matrices = [param for param in params if split.is_orthogonalized(param, group) and param.grad is not None]
            stacks += [(stack, group) for stack in self._checked_stacks(matrices)]
        self._adam_update(others, grad_factor)
        for stack, group in stacks:
            self._update_stack(stack, group, grad_factor)

    def _checked_stacks(self, matrices: list[Tensor]) -> Iterator[list[Tensor]]:
        alike = defaultdict(list)
        for param in matrices:
            dense_gradient(param)
            conform_momentum(self.state[param], param)
            alike[
                param.shape,
                param.dtype,
                param.device,
                getattr(param, "device_mesh", None),
                getattr(param, "placements", None),
            ].append(param)
        for params in alike.values():
            ranks = mesh.size() if (mesh := self._mesh(params[0])) else 1
            count = ranks * max(_STACK_ELEMENTS.get(params[0].device.type, 1 << 24) // params[0].numel(), 1)
            yield from (params[start : start + count] for start in range(0, len(params), count))

    def _mesh(self, param: Tensor) -> Any:
        if hasattr(param, "device_mesh") or self.process_group is None:
            return getattr(param, "device_mesh", None)
        return torch.distributed.DeviceMesh.from_group(self.process_group, param.device.type)

    def _update_stack(self, params: list[Tensor], group: dict[str, Any], grad_factor: Tensor | None) -> None:
        states, weights = [self.state[param] for param in params], list(map(local, params))
        momenta = [local(state["momentum_buffer"]) for state in states]
        directions = torch.stack([local(param.grad) for param in params]).to(momenta[0].dtype)  # type: ignore[arg-type]
        if grad_factor is not None:
            directions *= grad_factor.to(directions.device)
        each = directions.unbind()
        torch._foreach_lerp_(momenta, each, 1 - group["momentum"])
        torch._foreach_lerp_(each, momenta, group["momentum"])  # Nesterov's look ahead.

        dtype = fast_dtype(directions.device) if group["precision"] == "auto" else getattr(torch, group["precision"])
        directions.copy_(_whole_matrices(directions.to(dtype), params[0], self._mesh(params[0])))

        rate = float(group["lr"])
        step_size = rate * 0.2 * math.sqrt(max(split.rows_and_columns(params[0].shape)))
        keep = 1 - rate * group["weight_decay"]
        if "remainder" in states[0]:
            remainders = [local(state["remainder"]) for state in states]
            exact = formats.widen(torch.stack(weights), torch.stack(remainders))
            rounded, left = formats.narrow(exact.mul_(keep).sub_(directions, alpha=step_size), weights[0].dtype)
            torch._foreach_copy_(weights, rounded.unbind())
            torch._foreach_copy_(remainders, left.unbind())
        else:
            torch._foreach_mul_(weights, keep)
            torch._foreach_sub_(weights, each, alpha=step_size)

    def _loaded(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        if not split.is_orthogonalized(param, group):
            return super()._loaded(saved, param, group)
        if "momentum_buffer" not in saved:
            raise InputError(f"Muon needs a matrix's momentum, but the saved state has {', '.join(saved)}")
        state: dict[str, Any] = {
            key: saved[key].to(param.device, copy=True) for key in ("momentum_buffer", "remainder") if key in saved
        }
        conform_momentum(state, param)
        return state


def _orthogonalize(stack: Tensor) -> Tensor:
    rows, columns = split.rows_and_columns(stack.shape[1:])
    matrices = stack.reshape(-1, rows, columns)
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-18)
    return (orthogonalized(matrices) if rows <= columns else orthogonalized(matrices.mT).mT).reshape(stack.shape)


def _whole_matrices(stack: Tensor, like: Any, mesh: Any) -> Tensor:
    """Orthogonalise a stack of replicas or shards. In between, each rank holds its share of the matrices whole."""
    if mesh is None:
        return _orthogonalize(stack)
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = getattr(like, "placements", [Replicate()])
    if not all(type(each) in (Shard, Replicate) for each in placements):
        raise InputError(f"Muon cannot gather a matrix that is placed as {placements}")
    spread = [Shard(each.dim + 1) if isinstance(each, Shard) else each for each in placements]
    divided, whole = [Shard(0)] * mesh.ndim, torch.empty(len(stack), *like.shape, device="meta")
    layout: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
    share = DTensor.from_local(stack, mesh, spread, **layout).redistribute(placements=divided).to_local()
    share = _orthogonalize(share).contiguous() if len(share) else share
    return DTensor.from_local(share, mesh, divided, **layout).redistribute(placements=spread).to_local()
