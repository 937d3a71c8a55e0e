"""Which of a model's matrices are hidden, measured by following the tensors through one forward pass.

A matrix reads the input if no other matrix comes before it, and writes the output if none comes after it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from hf_lr_extras.optim.probing import without_side_effects

_LOOKUPS = {"embedding", "embedding_bag"}
_FILTERS = {"conv1d", "conv_transpose1d"}
_LAYERS = _FILTERS | {
    *("linear", "bilinear", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "convolution", "deform_conv2d"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    "multi_head_attention_forward",
}
"""Operations whose first argument is data, even where that is learnt, as a class token is."""
_PRODUCTS = _LAYERS | {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot"),
    *("grouped_mm", "_grouped_mm", "grouped_mm_fallback"),
}
_ONLY_FIRST_ARGUMENT = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
"""Operations that take no more than a dtype, a device or a shape from their other tensors."""


class Role(StrEnum):
    """A matrix with several roles, as a tied embedding has, takes the first of them."""

    INPUT = "input"
    OUTPUT = "output"
    FILTER = "1-D convolution"
    """Such a weight goes to AdamW, because Muon would take its three dimensions for a stack of matrices."""
    HIDDEN = "hidden"


@dataclass(eq=False)
class _Use:
    """One product with matrices, or one lookup in a table."""

    matrices: frozenset[str]
    reads_input: bool
    is_filter: bool
    feeds_another: bool = False

    def role(self, last_uses: frozenset["_Use"]) -> Role | None:
        """``last_uses`` are those that the model's outputs come from. ``None`` where the result is thrown away."""
        if self.reads_input:
            return Role.INPUT
        if self.feeds_another:
            return Role.FILTER if self.is_filter else Role.HIDDEN
        return Role.OUTPUT if self in last_uses else None


class _Origin(NamedTuple):
    """Where a tensor's values come from. A constant has the default."""

    matrices: frozenset[str] = frozenset()
    """The parameters that the tensor is computed from, if it does not depend on the data."""
    is_data: bool = False
    last_uses: frozenset[_Use] = frozenset()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _joined(origins: list[_Origin]) -> _Origin:
    if any(origin.is_data for origin in origins):
        return _Origin(is_data=True, last_uses=frozenset().union(*(origin.last_uses for origin in origins)))
    return _Origin(matrices=frozenset().union(*(origin.matrices for origin in origins)))


@dataclass(eq=False)
class _Tracer(TorchFunctionMode):
    model: nn.Module
    uses: list[_Use] = field(default_factory=list)
    origins: Any = field(default_factory=WeakTensorKeyDictionary)

    def origin(self, tensor: Tensor) -> _Origin:
        if isinstance(tensor, nn.Parameter) and tensor not in self.origins:  # FSDP2 swaps them during the pass.
            self.origins[tensor] = _Origin()
            for name, param in self.model.named_parameters():
                self.origins[param] = _Origin(frozenset([name] if param.dim() >= 2 else []))
        found = (self.origins.get(each) for each in (tensor, tensor._base) if each is not None)
        return _joined([origin for origin in found if origin is not None])

    def mark(self, value: Any, origin: _Origin) -> None:
        for tensor in _tensors(value):
            # Integers are positions or choices. Picking an expert's matrix by them leaves it a matrix.
            if (tensor.is_floating_point() or tensor.is_complex()) and not isinstance(tensor, nn.Parameter):
                self.origins[tensor] = origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        written = args[0] if name == "__setitem__" else result
        if next(_tensors(written), None) is None:
            return result
        origins = [self.origin(each) for each in _tensors(args[:1] if name in _ONLY_FIRST_ARGUMENT else (args, kwargs))]
        if name in _LAYERS and not origins[0].is_data:
            learnt = [_Use(origins[0].matrices, True, False)] if origins[0].matrices else []
            origins[0] = _Origin(is_data=True, last_uses=frozenset(learnt))
        origin, matrices = _joined(origins), frozenset().union(*(each.matrices for each in origins))
        if matrices and (name in _LOOKUPS or (name in _PRODUCTS and origin.is_data)):
            for earlier in origin.last_uses:
                earlier.feeds_another = True
            weights = map(self.model.get_parameter, matrices if name in _FILTERS else ())
            is_filter = any(weight.dim() == 3 and weight.shape[-1] > 1 for weight in weights)
            self.uses.append(_Use(matrices, name in _LOOKUPS or not origin.last_uses, is_filter))
            origin = _Origin(is_data=True, last_uses=frozenset(self.uses[-1:]))
        self.mark(written, origin)
        if args and written is args[0] and written._base is not None:  # A view was changed in place.
            self.mark(written._base, _joined([origin, self.origin(written._base)]))
        return result

    def bridge_kernel(self, _: nn.Module, inputs: Any, outputs: Any) -> None:
        """A module may fill its output with a kernel that torch does not see. The output then follows its input."""
        source = _joined([self.origin(tensor) for tensor in _tensors(inputs)])
        given = {tensor.shape for tensor in _tensors(inputs)}
        for tensor in _tensors(outputs):
            if source.is_data and tensor.shape in given and self.origin(tensor) == _Origin():
                self.mark(tensor, source)


@torch.compiler.disable
def measure_roles(model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Role]:
    """The role of each matrix, by name, that these inputs multiply by or look up in. It changes nothing."""
    tracer = _Tracer(model)
    hooks = [module.register_forward_hook(tracer.bridge_kernel) for module in model.modules()]
    try:
        with without_side_effects(model), tracer:
            tracer.mark((args, kwargs), _Origin(is_data=True))
            outputs = model.forward(*(dict(each) if type(each) is dict else each for each in args), **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    last_uses = _joined([tracer.origin(tensor) for tensor in _tensors(outputs)]).last_uses
    seen = defaultdict(set)
    for use in tracer.uses:
        for name in use.matrices if use.role(last_uses) else ():
            seen[name].add(use.role(last_uses))
    return _with_siblings(model, {name: next(role for role in Role if role in roles) for name, roles in seen.items()})


def _with_siblings(model: nn.Module, roles: dict[str, Role]) -> dict[str, Role]:
    """An expert or a head that this batch did not reach takes the role that the others in its list agree on."""
    lists = {name for name, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.ModuleDict)}

    def place(name: str) -> tuple[str, ...]:
        """The name without its index in the innermost list."""
        parts = name.split(".")
        index = max((at for at in range(len(parts)) if ".".join(parts[:at]) in lists), default=len(parts))
        return (*parts[:index], "*", *parts[index + 1 :])

    by_place = defaultdict(set)
    for name, role in roles.items():
        by_place[place(name)].add(role)
    agreed = {name: by_place[place(name)] for name, _ in model.named_parameters() if name not in roles}
    return roles | {name: found.copy().pop() for name, found in agreed.items() if len(found) == 1}


def at_first_forward(model: nn.Module, report: Callable[[dict[str, Role]], None]) -> Any:
    """Measure the roles on the inputs of the model's next call. Returns the hook's handle."""

    @torch.compiler.disable
    def measure(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        handle.remove()
        report(measure_roles(module, args, kwargs))

    handle = model.register_forward_pre_hook(measure, with_kwargs=True)
    return handle
