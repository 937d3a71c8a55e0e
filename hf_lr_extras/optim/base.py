"""What our optimizers share: checked settings, the order of a step, folded clipping, saving and loading."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hf_lr_extras.optim.kernels import choice, formats
from hf_lr_extras.optim.kernels.batching import GroupBatches
from hf_lr_extras.optim.kernels.coefficients import Coefficients
from hf_lr_extras.optim.kernels.norm import global_norm
from hf_lr_extras.optim.kernels.rounding import round_without_bias
from hf_lr_extras.optim.kernels.state import conform, gradients
from hf_lr_extras.optim.settings import KernelSettings
from hf_lr_extras.settings import InputError

_UNBIASED = "weights_are_unbiased"
"""The key in each parameter group that says whether the weights saved with the state were rounded without bias."""


class KernelOptimizer(torch.optim.Optimizer):
    """An optimizer with Adam's two moments. A subclass gives its settings and the coefficients of an update."""

    settings: ClassVar[type[KernelSettings]]
    coefficients: Callable[[Mapping[str, Any], int], Coefficients]
    copies_loaded_state = True
    """False makes ``load_state_dict`` keep the tensors that it is given, so that the state is in memory only once."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, {**self._validated(defaults), "format_version": formats.VERSION, _UNBIASED: False})
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._batches: dict[int, GroupBatches] = defaultdict(GroupBatches)
        self._grad_factor: Tensor | None = None

    def _validated(self, group: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings.parse({key: group[key] for key in self.settings.model_fields}, type(self).__name__)
        choice.check_installed(settings.kernel)
        return {**dict(settings), "lr": group["lr"] if isinstance(group["lr"], Tensor) else settings.lr}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group({**param_group, **self._validated({**self.defaults, **param_group})})

    @torch.compiler.disable  # The kernels are compiled already, and work on addresses that no graph could follow.
    @torch.no_grad()
    def clip_next_step(self, max_norm: float, params: Iterable[Tensor] | None = None) -> Tensor:
        """Return the gradient norm, and make the next ``step`` act as if ``clip_grad_norm_`` had been called.

        That saves the pass that rescales the gradients. The norm is over ``params``, by default the optimizer's own.
        """
        params = [p for group in self.param_groups for p in group["params"]] if params is None else list(params)
        norm = global_norm(gradients(params), self.defaults["kernel"])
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
        grad_factor, self._grad_factor = self._grad_factor, None
        self.restore_nearest_weights()
        self._update(grad_factor)
        return loss

    def _update(self, grad_factor: Tensor | None) -> None:
        self._adam_update([group["params"] for group in self.param_groups], grad_factor)

    def _adam_update(self, params_by_group: list[list[Tensor]], grad_factor: Tensor | None) -> None:
        first_index = 0
        for number, (group, params) in enumerate(zip(self.param_groups, params_by_group, strict=True)):
            self._batches[number].prepare(params, first_index, self.state, group["state_bits"])
            first_index += len(group["params"])
        for number, group in enumerate(self.param_groups):
            for batch in self._batches[number].batches(partial(self.coefficients, group), grad_factor):
                choice.update(group["kernel"], batch)

    @contextmanager
    def unbiased_weights(self) -> Iterator[None]:
        """Evaluate or save the model inside this block, so that 16-bit weights show all that they have learnt.

        Between steps, a weight is the 16-bit value nearest to its exact one, so one that has moved by less than half
        a 16-bit step looks untrained. Inside, it is rounded stochastically with a fixed seed, which keeps small updates
        on average. Training is the same with or without the block.
        """
        is_outermost = not self._weights_are_unbiased
        self._round_weights(unbiased=True)
        try:
            yield
        finally:
            if is_outermost:
                self.restore_nearest_weights()

    def restore_nearest_weights(self) -> None:
        """Call it after loading a model and an optimizer that were both saved inside ``unbiased_weights``."""
        self._round_weights(unbiased=False)

    def finish(self) -> None:
        """Make the rounding of ``unbiased_weights`` final. Call it once, after the last step and checkpoint."""
        self._round_weights(unbiased=True)
        for _, _, remainder in self._remainders():
            remainder.zero_()
        for group in self.param_groups:
            group[_UNBIASED] = False

    @property
    def _weights_are_unbiased(self) -> bool:
        return self.param_groups[0].get(_UNBIASED, False)

    def _remainders(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each 16-bit weight that has a remainder, with its place among all parameters."""
        for index, param in enumerate(param for group in self.param_groups for param in group["params"]):
            if param.dtype in formats.DROPPED_BITS and "remainder" in self.state.get(param, ()):
                yield index, param, self.state[param]["remainder"]

    def _round_weights(self, unbiased: bool) -> None:
        if unbiased == self._weights_are_unbiased:
            return
        with torch.no_grad():
            for index, param, remainder in self._remainders():
                round_without_bias(param, remainder, seed=index, undo=not unbiased)
        for group in self.param_groups:
            group[_UNBIASED] = unbiased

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
                raise InputError(f"{type(self).__name__} cannot continue a run made with maximize or amsgrad")
            groups.append({**group, **saved_group, **{k: group[k] for k in ("state_bits", "kernel", "format_version")}})
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := saved_states.get(key):
                    states[param] = self._loaded(saved, param.detach(), groups[-1])
        super().load_state_dict({"param_groups": groups, "state": {}})
        self.state.update(states)

    def _beside(self, param: Tensor, saved: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
        return {key: saved[key].to(param.device, copy=self.copies_loaded_state) for key in keys if key in saved}

    def _loaded(self, saved: dict[str, Any], param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state, placed by hand because torch would cast the moments to the weight's dtype."""
        if not {"step", "exp_avg", "exp_avg_sq"} <= saved.keys():
            raise InputError(f"{type(self).__name__} needs Adam's moments, but the saved state has {', '.join(saved)}")
        state = self._beside(param, saved, formats.STATE_TENSORS)
        state["step"] = saved["step"]
        conform(state, param, group["state_bits"])
        return state
