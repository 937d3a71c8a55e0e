"""Muon (Jordan et al.), scaled as in Moonlight (arXiv 2502.16982) so that AdamW's rate and decay carry over."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from hf_lr_extras.optim import split
from hf_lr_extras.optim.base import KernelOptimizer
from hf_lr_extras.optim.kernels import matrices
from hf_lr_extras.optim.kernels.coefficients import adamw_coefficients
from hf_lr_extras.optim.kernels.state import conform_momentum, dense_gradient, local
from hf_lr_extras.optim.settings import MuonSettings
from hf_lr_extras.optim.zero import Partition
from hf_lr_extras.settings import InputError


class Muon(KernelOptimizer):
    """One optimizer for a whole model. Matrices get orthogonalised Nesterov momentum, and all else gets AdamW.

    Args:
        betas, eps, kernel: The settings of the AdamW part.
        orthogonalize: Set ``False`` for the group of embeddings and heads, or call ``arrange_for``.
        hidden_matrices: For ``arrange_for``: a regular expression over parameter names, in place of measuring.
        iterations: 3, the default, on equalised rows or columns; or the 5 of ``torch.optim.Muon``.
        precision: The dtype of the orthogonalisation. ``"auto"`` is bf16 where the device has it, and fp32 elsewhere.
        process_group: Ranks that hold the same weights and gradients, as under DDP. They divide the work.
    """

    settings = MuonSettings
    coefficients = staticmethod(adamw_coefficients)
    process_group: Any = None
    _pending_split: split.PendingSplit | None = None
    _unflattened_groups: list[dict[str, Any]] | None = None
    """Under ZeRO, a copy of the groups that still holds the model's weights. The split is made on that copy."""
    _partitions: dict[Tensor, Partition]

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
        iterations: int | None = None,
        precision: str = "auto",
        state_bits: int = 32,
        kernel: str = "auto",
        process_group: Any = None,
    ) -> None:
        for_matrices = {"momentum": momentum, "orthogonalize": orthogonalize, "precision": precision}
        for_matrices |= {"hidden_matrices": hidden_matrices, "iterations": iterations}
        for_others = {"betas": betas, "eps": eps, "state_bits": state_bits, "kernel": kernel}
        super().__init__(params, lr=lr, weight_decay=weight_decay, **for_matrices, **for_others)
        self.process_group = process_group

    def _validated(self, group: dict[str, Any]) -> dict[str, Any]:
        settings = super()._validated(group)
        return settings | {"iterations": settings["iterations"] or 3}

    def arrange_for(self, model: nn.Module, process_group: Any = None, under_zero: bool = False) -> None:
        """Split each group so that only the model's hidden matrices are orthogonalised. Call it before a first step.

        Unless ``hidden_matrices`` names the matrices, they are found during the model's next call. The Trainer sets
        ``under_zero`` if DeepSpeed is going to flatten the groups, and calls ``use_partitions`` once it has.
        """
        self.process_group = process_group or self.process_group
        if self._pending_split is None and self.hidden_names() is None:
            self._unflattened_groups = list(map(dict, self.param_groups)) if under_zero else None
            self._pending_split = split.PendingSplit(self._groups_of_weights, model)

    def use_partitions(self, partitions: list[Partition]) -> None:
        self._partitions = {partition.flat: partition for partition in partitions}

    def _groups_of_weights(self) -> list[dict[str, Any]]:
        return self._unflattened_groups or self.param_groups

    def continue_split(self, saved_names: list[str] | None) -> None:
        """Take the hidden matrices of a saved run, as ``hidden_names()`` gave them."""
        if self._pending_split is not None:
            self._pending_split.as_saved(saved_names)
            self._pending_split = None

    def hidden_names(self) -> list[str] | None:
        return split.saved_names(self._groups_of_weights())

    def _finish_split(self) -> None:
        if self._pending_split is None:
            return
        if (pattern := self.defaults["hidden_matrices"]) is not None:
            self._pending_split.by_pattern(pattern)
        else:
            has_dtensors = any(hasattr(p, "device_mesh") for group in self.param_groups for p in group["params"])
            is_sharded = has_dtensors or self._unflattened_groups is not None
            self._pending_split.by_measurement(torch.distributed.group.WORLD if is_sharded else self.process_group)
        self._pending_split = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["state"]:
            self.continue_split(split.saved_names(state_dict["param_groups"]))
        groups = [  # Before version 3 of the state, and in torch.optim.Muon, there are five iterations.
            group if group.get("format_version", 0) >= 3 else group | {"iterations": 5}
            for group in state_dict["param_groups"]
        ]
        super().load_state_dict(state_dict | {"param_groups": groups})

    def _update(self, grad_factor: Tensor | None) -> None:
        self._finish_split()
        if self._unflattened_groups is not None:
            return self._update_partitions(self._unflattened_groups)
        sets, others = [], []
        for group in self.param_groups:
            params = group["params"]
            others.append([param for param in params if not split.is_orthogonalized(param, group)])
            hidden = [param for param in params if split.is_orthogonalized(param, group) and param.grad is not None]
            sets += [(alike, group) for alike in self._checked_and_sorted(hidden)]
        self._adam_update(others, grad_factor)
        for alike, group in sets:
            update = self._update_shards if hasattr(alike[0], "device_mesh") else self._update_replicas
            update(alike, group, grad_factor)

    def _update_partitions(self, unflattened_groups: list[dict[str, Any]]) -> None:
        hidden = {p for group in unflattened_groups for p in group["params"] if split.is_orthogonalized(p, group)}
        for group in self.param_groups:
            [flat] = group["params"]
            self._partitions[flat].update(self.state[flat], group, hidden)

    def _checked_and_sorted(self, hidden: list[Tensor]) -> list[list[Tensor]]:
        """The matrices in lists that can be stacked: of one shape, dtype, device and sharding."""
        alike = defaultdict(list)
        for param in hidden:
            dense_gradient(param)
            conform_momentum(self.state[param], param)
            mesh, placements = getattr(param, "device_mesh", None), getattr(param, "placements", ())
            if not all(type(each).__name__ in ("Shard", "Replicate") for each in placements):
                raise InputError(f"Muon cannot gather a matrix that is placed as {placements}")
            alike[param.shape, param.dtype, param.device, mesh, placements].append(param)
        return list(alike.values())

    def _update_replicas(self, params: list[Tensor], group: dict[str, Any], grad_factor: Tensor | None) -> None:
        """In each round, every rank orthogonalises one stack. The stacks are then broadcast one at a time."""
        replicas, shape, device = self.process_group, params[0].shape, params[0].device
        rank, ranks = (0, 1) if replicas is None else (replicas.rank(), replicas.size())
        dtype = matrices.working_dtype(group, device)
        size = min(matrices.stack_size(shape, device), math.ceil(len(params) / ranks))
        for stacks in matrices.in_stacks(matrices.in_stacks(params, size), ranks):
            for owner, stack in enumerate(stacks):
                if owner == rank:
                    own = matrices.orthogonalize(self._directions(stack, group, grad_factor).to(dtype), group)
                else:
                    self._directions(stack, group, grad_factor)  # Every rank keeps every momentum.
            for owner, stack in enumerate(stacks):
                directions = own if owner == rank else torch.empty(len(stack), *shape, dtype=dtype, device=device)
                if ranks > 1:
                    torch.distributed.broadcast(directions, group=replicas, group_src=owner)
                self._descend(stack, directions, group)

    def _update_shards(self, params: list[Any], group: dict[str, Any], grad_factor: Tensor | None) -> None:
        """The ranks exchange shards so that each holds some matrices whole, orthogonalise those, and exchange back."""
        from torch.distributed.tensor import DTensor, Shard

        shape, mesh, placements = params[0].shape, params[0].device_mesh, params[0].placements
        device = torch.device(mesh.device_type)  # Also for offloaded weights, the mesh's device does the work.
        shards = math.prod(mesh.size(axis) for axis, placement in enumerate(placements) if placement.is_shard())
        by_shard = [Shard(each.dim + 1) if each.is_shard() else each for each in placements]
        by_matrix = [Shard(0)] * mesh.ndim
        for stack in matrices.in_stacks(params, shards * matrices.stack_size(shape, device)):
            whole = torch.empty(len(stack), *shape, device="meta")
            layout: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
            own = self._directions(stack, group, grad_factor).to(matrices.working_dtype(group, device))
            own = DTensor.from_local(own, mesh, by_shard, **layout).redistribute(placements=by_matrix).to_local()
            own = matrices.orthogonalize(own, group) if len(own) else own
            own = DTensor.from_local(own, mesh, by_matrix, **layout).redistribute(placements=by_shard).to_local()
            self._descend(stack, own, group)

    def _directions(self, params: list[Any], group: dict[str, Any], grad_factor: Tensor | None) -> Tensor:
        momenta = [local(self.state[param]["momentum_buffer"]) for param in params]
        return matrices.nesterov_directions([local(param.grad) for param in params], momenta, group, grad_factor)

    def _descend(self, params: list[Tensor], directions: Tensor, group: dict[str, Any]) -> None:
        remainders = [local(self.state[param]["remainder"]) for param in params if "remainder" in self.state[param]]
        matrices.descend(list(map(local, params)), directions, params[0].shape, group, remainders)

    def _loaded(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        if not split.is_orthogonalized(param, group):
            return super()._loaded(saved, param, group)
        if "momentum_buffer" not in saved:
            raise InputError(f"Muon needs a matrix's momentum, but the saved state has {', '.join(saved)}")
        state = self._beside(param, saved, ("momentum_buffer", "remainder"))
        conform_momentum(state, param)
        return state
