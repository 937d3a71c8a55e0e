"""Splitting an optimizer's groups by name pattern and by layer. Each part keeps its group's other settings."""

import re
from collections import defaultdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.recipe import Recipe

KEY = "lr_group"
"""In a split group: its ``label``, the index of its ``rule``, its rate ``factor`` and the ``unscaled_lr``."""


def layers_below_top(model: nn.Module) -> dict[str, tuple[int, str]]:
    """For each parameter, how many times the layer-wise decay applies to it, and the name of its level.

    Layers are the entries of the outermost module lists, in order. Embeddings registered before them are below the
    first; whatever follows the last, such as the head, is the top.
    """
    layers: list[str] = []
    embeddings = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(layers)):
            layers += [f"{name}.{index}." for index in range(len(module))]
        elif not layers and (isinstance(module, nn.Embedding) or "embed" in name.lower()):
            embeddings.append(f"{name}.")
    if not layers:
        raise InputError("layerwise_lr_decay needs a model whose layers are in a torch.nn.ModuleList")

    levels, passed = {}, 0
    for name, _ in model.named_parameters():
        inside = next((number for number, prefix in enumerate(layers, 1) if name.startswith(prefix)), None)
        passed = inside or passed
        if inside or 0 < passed < len(layers):
            levels[name] = len(layers) + 1 - passed, f"layer_{passed - 1}"
        else:
            levels[name] = (len(layers) + 1, "embeddings") if name.startswith(tuple(embeddings)) else (0, "")
    return levels


def split_groups(optimizer: Optimizer, model: nn.Module, recipe: Recipe) -> None:
    """Apply ``lr_groups`` and ``layerwise_lr_decay`` to an optimizer that has not stepped. The first match wins."""
    rules, decay = recipe.rules, recipe.flags.layerwise_lr_decay
    if (not rules and decay == 1) or KEY in optimizer.param_groups[0]:
        return
    names = {param: name for name, param in model.named_parameters()}
    levels = layers_below_top(model) if decay != 1 else {}
    parts: dict[tuple[int, int, str, int], list[nn.Parameter]] = defaultdict(list)
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            name = names.get(param, "")
            rule = next((number for number, rule in enumerate(rules) if re.search(rule.pattern, name)), -1)
            parts[rule, *levels.get(name, (0, "")), index].append(param)

    for unused in sorted(set(range(len(rules))) - {rule for rule, *_ in parts}):
        trained = [name for param, name in names.items() if param.requires_grad]
        shadowed = any(re.search(rules[unused].pattern, name) for name in trained)
        problem = (
            "matches only parameters that an earlier pattern took" if shadowed else "matches no trainable parameter"
        )
        raise InputError(
            f"lr_groups: {rules[unused].pattern!r} {problem}. Names run from {trained[0]} to {trained[-1]}"
        )

    groups: list[dict[str, Any]] = []
    for (rule, depth, level, index), params in sorted(parts.items(), key=lambda part: part[0]):
        source = optimizer.param_groups[index]
        factor = decay**depth * (rules[rule].multiplier if rule >= 0 else 1.0)
        label = "/".join(filter(None, [rules[rule].pattern if rule >= 0 else "", level])) or "default"
        about = {"label": label, "rule": rule, "factor": factor, "unscaled_lr": float(source["lr"])}
        groups.append({**source, "params": params, "lr": source["lr"] * factor, KEY: about})
    optimizer.param_groups[:] = groups


def labelled_rates(optimizer: Optimizer) -> dict[str, float]:
    """What is logged for the groups that ``split_groups`` made."""
    return {f"learning_rate/{g[KEY]['label']}": float(g["lr"]) for g in optimizer.param_groups if KEY in g}


def main_rate(optimizer: Optimizer, first_rate: float) -> float:
    """The main curve's rate, from that of the first group, which may be a layer with a share of it."""
    first = optimizer.param_groups[0].get(KEY)
    return first_rate / (first["factor"] if first and first["rule"] < 0 else 1)
