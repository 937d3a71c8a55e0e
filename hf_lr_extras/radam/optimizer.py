"""The torch optimizer: settings, the order of a step, saving and loading. Kernels do the arithmetic."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hf_lr_extras.radam import formats, kernels
from hf_lr_extras.radam.coefficients import RAdamSettings
from hf_lr_extras.radam.norm import global_norm
from hf_lr_extras.radam.planning import Planner, dense, reduced_gradient
from hf_lr_extras.radam.staging import staged
from hf_lr_extras.radam.state import conform
from hf_lr_extras.radam.work import addresses
from hf_lr_extras.settings import InputError

_STATE_TENSORS = ("exp_avg", "exp_avg_sq", "remainder", "scales")


class RAdam(torch.optim.Optimizer):
    """Rectified Adam (Liu et al., arXiv 1908.03265). bf16 and fp16 weights follow the fp32 trajectory.

    Args:
        decoupled_weight_decay: Shrink the weights, as AdamW does. ``False`` adds the decay to the gradient.
        degenerated_to_sgd: Make the first updates, before the variance is tractable, with momentum SGD as in the
            paper. ``False`` lets them gather moments only.
        state_bits: 8 keeps block-wise 8-bit moments and rounds 16-bit weights stochastically.
        kernel: ``"auto"`` takes the fastest; ``"torch"``, ``"fused"``, ``"numba"`` or ``"triton"`` asks for one.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = True,
        degenerated_to_sgd: bool = True,
        state_bits: int = 32,
        kernel: str = "auto",
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "degenerated_to_sgd": degenerated_to_sgd,
            "state_bits": state_bits,
            "kernel": kernel,
        }
        super().__init__(params, {**_validated(defaults), "format_version": formats.VERSION})
        self._planner = Planner()
        self._grad_factor: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._planner, self._grad_factor = Planner(), None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({**param_group, **_validated({**self.defaults, **param_group})})

    @torch.compiler.disable  # The kernels are compiled already, and work on addresses that no graph could follow.
    @torch.no_grad()
    def clip_next_step(self, max_norm: float, params: Iterable[Tensor] | None = None) -> Tensor:
        """Return the gradient norm, and make the next ``step`` act as if ``clip_grad_norm_`` had been called.

        That saves the pass that rescales the gradients. The norm is over ``params``, by default the optimizer's own.
        """
        params = (p for group in self.param_groups for p in group["params"]) if params is None else params
        norm = global_norm([dense(reduced_gradient(p)) for p in params if p.grad is not None], self.defaults["kernel"])
        self._grad_factor = None if max_norm == torch.inf else (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._grad_factor = None
        super().zero_grad(set_to_none)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one update. It is refused before anything changes if a gradient is sparse."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        plans, first_index = [], 0
        for group in self.param_groups:
            plans.append(self._planner.plan(group, self.state, first_index, self._grad_factor))
            first_index += len(group["params"])
        self._grad_factor = None

        for group, plan in zip(self.param_groups, plans, strict=True):
            for batch in plan.batches:
                if batch.pieces:
                    kernels.choose(group["kernel"], batch).run(batch)
            for batch, piece in plan.irregular:
                for part in staged(piece, batch.bits):
                    single = replace(batch, pieces=[part], table=[*addresses(part), part[1].data_ptr(), part[5]])
                    kernels.choose(group["kernel"], single).run(single)
            for state in plan.states:
                state["step"] += 1
            torch.autograd.graph.increment_version(plan.params)
        return loss

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for key, state in saved["state"].items():
            if hasattr(state.get("remainder"), "to_local"):  # Neither NCCL nor gloo can gather int16 shards.
                saved["state"][key] = {**state, "remainder": state["remainder"].int()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our own state, or that of ``torch.optim.RAdam``, ``Adam`` or ``AdamW``.

        ``state_bits`` and ``kernel`` stay as this optimizer has them; the moments are converted if need be.
        """
        saved_groups, saved_states = state_dict["param_groups"], state_dict["state"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise InputError("the saved optimizer state has other parameter groups than this optimizer")
        groups, states = [], {}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            if saved_group.get("format_version", 0) > formats.VERSION:
                raise InputError("the optimizer state was saved by a later hf-lr-extras; upgrade to load it")
            if saved_group.get("maximize") or saved_group.get("amsgrad"):
                raise InputError("RAdam cannot continue a run made with maximize or amsgrad")
            groups.append({**group, **saved_group, **{k: group[k] for k in ("state_bits", "kernel", "format_version")}})
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := saved_states.get(key):
                    if not {"step", "exp_avg", "exp_avg_sq"} <= saved.keys():
                        raise InputError(f"RAdam needs Adam's moments, but the saved state has {', '.join(saved)}")
                    # Placed by hand, because torch would cast the moments to the weight's dtype.
                    state = {k: saved[k].to(param.device, copy=True) for k in _STATE_TENSORS if k in saved}
                    states[param] = state = {**state, "step": saved["step"]}
                    conform(state, param.detach(), group["state_bits"])
        super().load_state_dict({"param_groups": groups, "state": {}})
        self.state.update(states)


def _validated(group: dict[str, Any]) -> dict[str, Any]:
    settings = RAdamSettings.parse({key: group[key] for key in RAdamSettings.model_fields}, "RAdam")
    kernels.check_installed(settings.kernel)
    return {**dict(settings), "lr": group["lr"] if isinstance(group["lr"], Tensor) else settings.lr}
