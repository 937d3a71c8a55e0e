"""Splitting an optimizer's groups by name pattern and by layer. Each part keeps its group's other settings."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from hf_lr_extras.settings import InputError

KEY = "lr_group"
NO_RULE = -1


class Split(NamedTuple):
    """How a group was made by splitting. The group keeps these fields as plain values, under ``KEY``."""

    label: str
    rule: int
    factor: float
    unscaled_lr: float

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "Split | None":
        return cls(**group[KEY]) if KEY in group else None

    @property
    def has_rule(self) -> bool:
        return self.rule != NO_RULE


class Level(NamedTuple):
    depth: int = 0
    """How many times the layer-wise decay applies."""
    name: str = ""


def layer_prefixes(model: nn.Module) -> list[str]:
    """A model's layers are the entries of its outermost module lists, in order."""
    layers: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(layers)):
            layers += [f"{name}.{index}." for index in range(len(module))]
    return layers


def plain_name(name: str) -> str:
    """A parameter's name without what activation checkpointing and ``torch.compile`` insert."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def levels_below_top(model: nn.Module) -> dict[str, Level]:
    """Embeddings that come before the layers are below the first; what follows the last, as a head, is the top."""
    layers, embeddings = layer_prefixes(model), []
    if not layers:
        raise InputError("layerwise_lr_decay needs a model whose layers are in a torch.nn.ModuleList")
    for name, module in model.named_modules():
        if layers[0].startswith(f"{name}.") and isinstance(module, nn.ModuleList):
            break
        if isinstance(module, nn.Embedding) or "embed" in name.lower():
            embeddings.append(f"{name}.")

    levels, passed = {}, 0
    for name, _ in model.named_parameters():
        inside = next((number for number, prefix in enumerate(layers, 1) if name.startswith(prefix)), None)
        passed = inside or passed
        if inside or 0 < passed < len(layers):
            levels[name] = Level(len(layers) + 1 - passed, f"layer_{passed - 1}")
        elif name.startswith(tuple(embeddings)):
            levels[name] = Level(len(layers) + 1, "embeddings")
    return levels


def split_groups(optimizer: Optimizer, model: nn.Module, rules: Sequence[Any], decay: float) -> None:
    """Apply ``lr_groups`` and ``layerwise_lr_decay`` to an optimizer that has not stepped. The first match wins."""
    if (not rules and decay == 1) or KEY in optimizer.param_groups[0]:
        return
    names = {param: name for name, param in model.named_parameters()}
    levels = levels_below_top(model) if decay != 1 else {}
    parts: dict[tuple[int, Level, int], list[nn.Parameter]] = defaultdict(list)
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            name = names.get(param, "")
            rule = next((number for number, rule in enumerate(rules) if re.search(rule.pattern, name)), NO_RULE)
            parts[rule, levels.get(name, Level()), index].append(param)

    if unused := sorted(set(range(len(rules))) - {rule for rule, _, _ in parts}):
        pattern, trained = rules[unused[0]].pattern, [name for param, name in names.items() if param.requires_grad]
        problem = "no trainable parameter"
        if any(re.search(pattern, name) for name in trained):
            problem = "only parameters that an earlier pattern took"
        raise InputError(f"lr_groups: {pattern!r} matches {problem}. Names run from {trained[0]} to {trained[-1]}")

    groups = []
    for rule, level, index in sorted(parts):
        source = optimizer.param_groups[index]
        pattern, multiplier = ("", 1.0) if rule == NO_RULE else (rules[rule].pattern, rules[rule].multiplier)
        label = "/".join(filter(None, [pattern, level.name])) or "default"
        split = Split(label, rule, decay**level.depth * multiplier, float(source["lr"]))
        groups.append(
            source | {"params": parts[rule, level, index], "lr": source["lr"] * split.factor, KEY: split._asdict()}
        )
    optimizer.param_groups[:] = groups


def labelled_rates(optimizer: Optimizer) -> dict[str, float]:
    """The rates to log for the groups that ``split_groups`` made."""
    groups = ((Split.of(group), group["lr"]) for group in optimizer.param_groups)
    return {f"learning_rate/{split.label}": float(rate) for split, rate in groups if split}


def main_rate(optimizer: Optimizer, first_rate: float) -> float:
    """The main curve's rate, from the first group's rate, which layer-wise decay may have scaled."""
    first = Split.of(optimizer.param_groups[0])
    return first_rate / first.factor if first and not first.has_rule else first_rate
