"""Optimizers by name. An ``OptimizerKind`` holds all that the rest of the package knows about one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from pydantic import create_model

from hf_lr_extras import stock_declarations
from hf_lr_extras.optim import settings
from hf_lr_extras.optim.kernels.coefficients import rectification
from hf_lr_extras.settings import InputError, Settings

TORCH_ADAMW = frozenset({"adamw_torch", "adamw_torch_fused"})
_ADAM_STATE = TORCH_ADAMW | {"adam", "adamw", "radam"}


@dataclass(frozen=True)
class OptimizerKind:
    name: str
    optimizer_class: Any
    """The class, or its ``module:name``, so that a description needs no torch."""
    settings: type[Settings]
    """The flags ``weight_decay``, ``adam_epsilon``, ``adam_beta1`` and ``adam_beta2`` feed the settings that exist."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the name fixes, as ``radam_8bit`` fixes ``state_bits``."""
    takes_adam_defaults: bool = True
    """Whether the ``adam_*`` flags hold even where they are not given, in place of the class's defaults."""
    by_flag: bool = True
    """False where the name has a stock meaning as a flag, and ours only in ``optimizer_config``."""
    continues: frozenset[str] = frozenset()
    """The other optimizers whose saved state this one can load."""
    saved_unless_given: frozenset[str] = frozenset()
    """The settings that a resumed run takes from its saved state if they are ``None``."""
    adapt: str | None = None
    """The ``module:name`` of a function that fits the class and the settings to the model."""
    refuses: Callable[[Mapping[str, Any], str], str | None] = lambda settings, engine: None
    """Why the optimizer cannot run with these settings under ``"FSDP1"``, ``"FSDP2"`` or ``"DeepSpeed ZeRO-N"``."""
    own_warmup: Callable[[Mapping[str, Any], int], float] | None = None
    """The share of the scheduled rate that the optimizer uses at an update (from 1)."""
    own_warmup_label: str = ""

    def class_and_settings(self, given: Mapping[str, Any], model: Any) -> tuple[Any, dict[str, Any]]:
        kind = resolve_name(self.optimizer_class) if isinstance(self.optimizer_class, str) else self.optimizer_class
        if self.adapt is not None and model is not None:
            return resolve_name(self.adapt)(kind, dict(given), model)
        return kind, dict(given)


def _refuses_to_shard_blocks(given: Mapping[str, Any], engine: str) -> str | None:
    flattened = given["state_bits"] == 8 and engine != "FSDP2"
    return "8-bit state cannot be sharded by this engine: its blocks would depend on the ranks" if flattened else None


def _refuses_flat_parameters(given: Mapping[str, Any], engine: str) -> str | None:
    if engine in ("FSDP2", "DeepSpeed ZeRO-1", "DeepSpeed ZeRO-2"):
        return None
    return "it needs whole matrices, which it cannot find under this engine. Use DDP, FSDP2, ZeRO-1 or ZeRO-2"


_RADAM: dict[str, Any] = {
    "optimizer_class": "hf_lr_extras.optim.adam:RAdam",
    "settings": settings.RAdamSettings,
    "continues": _ADAM_STATE | {"radam_8bit"},
    "refuses": _refuses_to_shard_blocks,
    "own_warmup": lambda given, update: rectification(update, given["betas"][1]) or 0.0,
    "own_warmup_label": "RAdam's r",
}
OPTIMIZERS = {
    kind.name: kind
    for kind in (
        OptimizerKind("radam", **_RADAM),
        OptimizerKind("radam_8bit", **_RADAM, fixed={"state_bits": 8}),
        OptimizerKind(
            "adamw",
            "hf_lr_extras.optim.adam:AdamW",
            settings.KernelSettings,
            continues=_ADAM_STATE | {"radam_8bit"},
            refuses=_refuses_to_shard_blocks,
        ),
        OptimizerKind(
            "muon",
            "hf_lr_extras.optim.muon:Muon",
            settings.MuonSettings,
            saved_unless_given=frozenset({"iterations"}),
            refuses=_refuses_flat_parameters,
        ),
        OptimizerKind(
            "adam",
            "torch.optim:Adam",
            settings.AdamSettings,
            continues=_ADAM_STATE,
            adapt="hf_lr_extras.optim.adapting:adam",
        ),
        OptimizerKind("sgd", "torch.optim:SGD", settings.SgdSettings, by_flag=False),
        OptimizerKind(
            "adagrad",
            "torch.optim:Adagrad",
            settings.AdagradSettings,
            by_flag=False,
            adapt="hf_lr_extras.optim.adapting:adagrad",
        ),
    )
}


def default_for(stock_default: str, optim_args: Any, rounds_updates: bool) -> str:
    """The optimizer where none is named. ``rounds_updates`` means 16-bit weights with no fp32 copy."""
    return (
        "adamw"
        if stock_default in TORCH_ADAMW and (rounds_updates or "state_bits" in str(optim_args))
        else stock_default
    )


def names_by_flag() -> list[str]:
    return [name for name, kind in OPTIMIZERS.items() if kind.by_flag]


def can_continue(name: str, saved_by: str) -> bool:
    others = OPTIMIZERS[name].continues if name in OPTIMIZERS else _ADAM_STATE if name in TORCH_ADAMW else frozenset()
    return saved_by == name or saved_by in others


def register_optimizer(name: str, optimizer_class: type) -> None:
    """Make a torch optimizer usable as ``optim=name``. ``optim_args`` may set whatever its signature has."""
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, resolve_name("torch.optim:Optimizer"))):
        raise TypeError(f"register_optimizer({name!r}, ...) takes a subclass of torch.optim.Optimizer")
    # The same class may register again, as when a notebook cell is run twice.
    holder = OPTIMIZERS[name].optimizer_class if name in OPTIMIZERS else optimizer_class
    if name in stock_declarations.optimizer_names() or repr(holder) != repr(optimizer_class):
        raise InputError(f"the optimizer name {name!r} is taken")
    fields: dict[str, Any] = {}
    for owner in optimizer_class.__mro__[:-2]:  # What a class takes as **kwargs is in the signature of its base.
        _params, *parameters = inspect.signature(owner).parameters.values()
        for each in parameters:
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                fields.setdefault(each.name, (Any, ... if each.default is each.empty else each.default))
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    if "lr" not in fields:
        raise InputError(f"{optimizer_class.__name__} takes no lr, so no schedule could set its rate")
    signature = create_model(f"{name} settings", __base__=Settings, **fields)
    OPTIMIZERS[name] = OptimizerKind(name, optimizer_class, signature, takes_adam_defaults=False)
