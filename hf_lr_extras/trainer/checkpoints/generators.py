"""The random generators that a data pipeline draws from: finding, saving, restoring and seeding them."""

import inspect
import random
from collections import deque
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

States = dict[str, Any]
_GLOBAL: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEEPEST, _MOST_ENTRIES = 8, 64
"""The search goes no deeper than this, and passes over larger containers, which hold data."""


class Generators:
    """The global generators of Python, NumPy and torch, and any that ``owners`` hold."""

    def __init__(self, **owners: Any) -> None:
        self.owners = owners
        self.search()

    def search(self) -> None:
        """Look for the owners' generators, again if they may have made one since."""
        self.own: dict[str, Any] = {}
        queue, seen = deque((name, owner, 0) for name, owner in self.owners.items()), {}
        while queue:
            path, value, depth = queue.popleft()
            if id(value) in seen or value is torch.default_generator or isinstance(value, random.SystemRandom):
                continue
            seen[id(value)] = value
            if isinstance(value, _GENERATORS):
                self.own[path] = value
            elif depth < _DEEPEST:
                queue.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts(value).items())

    def states(self) -> States:
        return {path: _state(generator) for path, generator in (_GLOBAL | self.own).items()}

    def restore(self, states: States) -> None:
        for path, generator in (_GLOBAL | self.own).items():
            if path in states:
                _set_state(generator, states[path])

    def seed(self, *key: int) -> None:
        """Give each generator a stream of its own that depends only on ``key``."""
        generators = _GLOBAL | self.own
        seeds = np.random.SeedSequence([part % 2**64 for part in key]).generate_state(len(generators)).tolist()
        for generator, seed in zip(generators.values(), seeds, strict=True):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed)


def without_globals(states: States) -> States:
    return {path: state for path, state in states.items() if path not in _GLOBAL}


def plain(state: Any) -> Any:
    """States with lists for NumPy's arrays, which ``torch.load`` refuses."""
    if isinstance(state, dict):
        return {key: plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _parts(value: Any) -> dict[Any, Any]:
    """What an object holds or refers to, by name."""
    if isinstance(value, dict | list | tuple):
        return {} if len(value) > _MOST_ENTRIES else dict(value if isinstance(value, dict) else enumerate(value))
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType) or inspect.isbuiltin(value):
        return {"self": value.__self__, "function": getattr(value, "__func__", None)}
    if isinstance(value, FunctionType):
        # Functions of other modules are not followed: a library's own generators are none of the pipeline's.
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        used = {k: v for k, v in used.items() if not inspect.isfunction(v) or v.__module__ == value.__module__}
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        return {**used, "closure": cells, "defaults": value.__defaults__, "keywords": value.__kwdefaults__}
    if isinstance(value, ModuleType | type | torch.Tensor) or not hasattr(value, "__dict__"):
        return {}
    members = {name: member for cls in reversed(type(value).__mro__) for name, member in vars(cls).items()}
    called = ("__call__", "__getitem__", "__getitems__")
    return {k: v for k, v in members.items() if k in called or isinstance(v, _GENERATORS)} | vars(value)


def _names(code: Any) -> list[str]:
    """The global names in a function, and in its comprehensions and inner functions."""
    return [*code.co_names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _names(inner))]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
