"""The torch optimizer: it checks, sorts parameters into batches, and saves and loads. Kernels do the arithmetic."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hf_lr_extras.radam import formats, kernels
from hf_lr_extras.radam.coefficients import RAdamSettings, coefficients
from hf_lr_extras.radam.norm import global_norm
from hf_lr_extras.radam.staging import staged
from hf_lr_extras.radam.state import conform, extra_key, local
from hf_lr_extras.radam.work import Batch, Piece, addresses
from hf_lr_extras.settings import InputError

_STATE_TENSORS = ("exp_avg", "exp_avg_sq", "remainder", "scales")


class _Checked(NamedTuple):
    """What a parameter looked like when its state was last checked. Kernels write to raw addresses, so any change
    means another check."""

    row: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    bits: int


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
        self._checked: dict[int, _Checked] = {}
        self._grad_factor: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._checked, self._grad_factor = {}, None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({**param_group, **_validated({**self.defaults, **param_group})})

    @torch.no_grad()
    def clip_next_step(self, max_norm: float, params: Iterable[Tensor] | None = None) -> Tensor:
        """Return the gradient norm, and make the next ``step`` act as if ``clip_grad_norm_`` had been called.

        That saves the pass that rescales the gradients. The norm is over ``params``, by default the optimizer's own.
        """
        params = (p for group in self.param_groups for p in group["params"]) if params is None else params
        norm = global_norm([_dense(grad) for p in params if (grad := p.grad) is not None], self.defaults["kernel"])
        self._grad_factor = None if max_norm == torch.inf else (max_norm / (norm + 1e-6)).clamp(max=1.0).float()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._grad_factor = None
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Make one update. It is refused before anything changes if a gradient is sparse."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        plans, first_index = [], 0
        for group in self.param_groups:
            plans.append(self._plan(group, first_index))
            first_index += len(group["params"])
        self._grad_factor = None

        for group, (states, batches, irregular) in zip(self.param_groups, plans, strict=True):
            for batch in batches:
                if batch.pieces:
                    kernels.choose(group["kernel"], batch).run(batch)
                    torch.autograd.graph.increment_version([piece.weight for piece in batch.pieces])
            for batch, piece in irregular:
                for part in staged(piece, batch.bits):
                    single = replace(batch, pieces=[], table=[])
                    single.add(part, addresses(part.weight, part.exp_avg, part.exp_avg_sq, part.extra))
                    kernels.choose(group["kernel"], single).run(single)
            for state in states:
                state["step"] += 1
        return loss

    def _plan(
        self, group: dict[str, Any], first_index: int
    ) -> tuple[list[dict[str, Any]], Iterable[Batch], list[tuple[Batch, Piece]]]:
        """Sort a group's parameters into batches, and those that need staging into a list of their own."""
        states, irregular, bits = [], [], group["state_bits"]
        batches: dict[tuple[Any, ...], Batch] = {}
        for index, param in enumerate(group["params"], first_index):
            if (grad := param.grad) is None:
                continue
            state, grad = self.state[param], _dense(grad)
            tensors, seen = _look(param, state, bits)
            if seen is None or self._checked.get(id(param)) != seen:
                conform(state, param, bits)
                tensors, seen = _look(param, state, bits)
                assert seen is not None
                self._checked[id(param)] = seen
            weight, exp_avg, exp_avg_sq, extra = tensors
            grad = grad if weight is param else local(grad)
            update, device = state["step"] + 1, weight.device
            states.append(state)

            batch = batches.get((device, seen.dtype, update))
            if batch is None:
                factor = None if self._grad_factor is None else self._grad_factor.to(device)
                batch = Batch(device, seen.dtype, bits, coefficients(group, int(update)), factor)
                batches[device, seen.dtype, update] = batch
            if grad.dtype is not seen.dtype or grad.numel() != seen.row[0]:
                raise InputError(f"a {grad.dtype} gradient of shape {tuple(grad.shape)} does not match its parameter")
            key = formats.noise_key(update, index) if bits == 8 else 0
            piece = Piece(weight, grad, exp_avg, exp_avg_sq, extra, key)
            if seen.row[0] == 0:
                continue
            if grad.stride() == seen.strides == exp_avg.stride():
                batch.add(piece, seen.row)
            else:
                irregular.append((batch, piece))
        return states, batches.values(), irregular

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


def _dense(grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        raise RuntimeError("RAdam does not take sparse gradients; use sparse=False, or SparseAdam for that parameter")
    return grad


def _look(param: Tensor, state: dict[str, Any], bits: int) -> tuple[Any, _Checked | None]:
    """This process's weight, moments and extra tensor, and how they lie in memory; ``None`` if one is missing."""
    dtype = param.dtype
    extra = extra_key(dtype, bits)
    try:
        tensors: Any = (param, state["exp_avg"], state["exp_avg_sq"], extra and state[extra])
    except KeyError:
        return None, None
    if hasattr(param, "to_local"):
        tensors = tuple(map(local, tensors))
    return tensors, _Checked(addresses(*tensors), dtype, tensors[0].stride(), bits)
