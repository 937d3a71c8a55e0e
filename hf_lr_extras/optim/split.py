"""Dividing a model's parameters between Muon's orthogonalised update and its AdamW part."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hf_lr_extras.log import logger
from hf_lr_extras.optim import dataflow
from hf_lr_extras.optim.dataflow import Role
from hf_lr_extras.optim.groups import layer_prefixes, plain_name
from hf_lr_extras.optim.kernels.matrices import is_pointwise, rows_and_columns
from hf_lr_extras.settings import InputError

NAMES = "hidden_names"
"""The key under which a parameter group saves the names of its hidden matrices."""
_HOW_TO_NAME = "Name them with the setting hidden_matrices, a regular expression over parameter names"


def is_orthogonalized(param: Tensor, group: Mapping[str, Any]) -> bool:
    """A pointwise convolution has the shape of a stack of vectors, so it counts only in a group split by a model."""
    is_matrix = param.dim() >= 2 and min(rows_and_columns(param.shape)) > 1
    return group["orthogonalize"] and is_matrix and (NAMES in group or not is_pointwise(param.shape))


class PendingSplit:
    """An optimizer's groups until the hidden matrices are known.

    A scheduler needs the number of groups before any batch is seen. So each group with matrices gets an empty AdamW
    partner at once, and the parameters move later.
    """

    def __init__(self, get_groups: Callable[[], list[dict[str, Any]]], model: nn.Module) -> None:
        """``get_groups`` returns the list of groups, which loading a state replaces."""
        self._get_groups, self.model = get_groups, model
        self.roles: dict[str, Role] | None = None
        groups = []
        for group in self.groups:
            if any(is_orthogonalized(param, group | {NAMES: ""}) for param in group["params"]):
                groups += [group | {NAMES: ""}, group | {"orthogonalize": False, "params": []}]
            else:
                groups.append(group | {"orthogonalize": False})
        self.groups[:] = groups
        self._hook = dataflow.at_first_forward(model, self._record_roles)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._get_groups()

    def _record_roles(self, roles: dict[str, Role]) -> None:
        self.roles = {plain_name(name): role for name, role in roles.items()}

    def _names(self) -> dict[Tensor, str]:
        return {param: plain_name(name) for name, param in self.model.named_parameters()}

    def by_measurement(self, process_group: Any) -> None:
        """Ranks may have seen different parts of the model, so all of them pool what they saw."""
        reports = [self.roles]
        if process_group is not None:
            reports *= torch.distributed.get_world_size(process_group)
            torch.distributed.all_gather_object(reports, self.roles, group=process_group)
        if None in reports:
            raise InputError(
                f"Muon finds the hidden matrices during a call of the model, and none was made. {_HOW_TO_NAME}"
            )
        roles = {name: role for role in reversed(Role) for seen in reports for name in _with_role(seen or {}, role)}
        self._move({name for name, role in roles.items() if role is Role.HIDDEN}, roles, "in no product")

    def by_pattern(self, pattern: str) -> None:
        self._move({name for name in self._names().values() if re.search(pattern, name)}, {}, "not named")

    def as_saved(self, names: Collection[str] | None) -> None:
        """The split of a saved run. Version 1 of the state lists no names, and has no empty groups."""
        self._move(_hidden_in_version_1(self.model) if names is None else names, {}, "as before")
        if names is None:
            self.groups[:] = [group for group in self.groups if group["params"]]

    def _move(self, hidden: Collection[str], roles: Mapping[str, Role], without_role: str) -> None:
        names, reasons = self._names(), defaultdict(list)
        pairs = [(group, partner) for group, partner in pairwise(self.groups) if group["orthogonalize"]]
        for group, _ in pairs:
            for param in group["params"]:
                if is_orthogonalized(param, group):
                    name = names.get(param, "a matrix outside the model")
                    reasons[Role.HIDDEN if name in hidden else roles.get(name, without_role)].append(name)
        chosen = set(reasons.pop(Role.HIDDEN, ()))
        others = "; ".join(f"{reason}: {_listed(listed)}" for reason, listed in reasons.items())
        if not chosen:
            found = others or "no matrix is trainable"
            raise InputError(f"Muon has no hidden matrix to train ({found}). {_HOW_TO_NAME}, or use adamw")
        self._hook.remove()
        for group, partner in pairs:
            partner["params"] = [param for param in group["params"] if names.get(param) not in chosen]
            group["params"] = [param for param in group["params"] if names.get(param) in chosen]
            group[NAMES] = " ".join(names[param] for param in group["params"])
        sizes = {True: 0, False: 0}
        for group in self.groups:
            sizes[group["orthogonalize"]] += sum(param.numel() for param in group["params"])
        logger.info(
            f"Muon updates {sizes[True]:,} parameters in hidden matrices (%s). AdamW updates the other "
            f"{sizes[False]:,} (%s).",
            _listed([name for name in names.values() if name in chosen]),
            "; ".join(filter(None, ["vectors", others])),
        )


def saved_names(groups: list[dict[str, Any]]) -> list[str] | None:
    names = [name for group in groups for name in group.get(NAMES, "").split()]
    return names or None


def _with_role(roles: Mapping[str, Role], wanted: Role) -> list[str]:
    return [name for name, role in roles.items() if role is wanted]


def _listed(names: list[str]) -> str:
    """Names for a log line. Those that differ only in their numbers stand once, with a star."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(
        f"{len(each)} x {pattern}" if len(each) > 2 else ", ".join(each) for pattern, each in alike.items()
    )


def _hidden_in_version_1(model: nn.Module) -> set[str]:
    """The rule by which release 0.2.0 split a model, which is needed to read the state that it saved."""
    layers = tuple(layer_prefixes(model))
    weights = {name: param for name, param in model.named_parameters() if param.dim() >= 2}
    tables = {p for each in model.modules() if isinstance(each, nn.Embedding | nn.Conv1d) for p in each.parameters()}
    names = [name for name in weights if name.startswith(layers)] if layers else list(weights)[:-1]
    kept = (name for name in names if weights[name] not in tables and not re.search("embed|bias|lm_head", name))
    return set(map(plain_name, kept))
