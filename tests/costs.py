"""Counting on the CPU what a GPU would pay: waits for the device, collectives and memory."""

import gc
from collections import Counter
from contextlib import ExitStack
from itertools import accumulate

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class Waits(TorchFunctionMode):
    """Counts the calls that make the host wait for a GPU: reading a tensor, or making one there from Python values."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        uploads = name == "new_tensor" or (name == "tensor" and kwargs.get("device") is not None)
        indexes_by_list = name in ("__getitem__", "__setitem__") and isinstance(args[1], list)
        if name in _READS or uploads or indexes_by_list:
            self.calls[name] += 1
        return func(*args, **kwargs)


class Collectives(TorchDispatchMode):
    """Records the name of each collective, and the devices of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace in ("c10d", "_c10d_functional"):
            self.calls[func.__name__] += 1
            leaves = torch.utils._pytree.tree_leaves(args)
            self.devices |= {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
        return func(*args, **(kwargs or {}))


class CostOfAStep(transformers.TrainerCallback):
    """The waits and collectives from the end of step 2 to the end of step 3."""

    def __init__(self):
        self.waits, self.collectives, self._counting = Waits(), Collectives(), ExitStack()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2:
            self._counting.enter_context(self.waits)
            self._counting.enter_context(self.collectives)
        else:
            self._counting.close()

    def counts(self):
        return {"waits": dict(self.waits.calls), "collectives": dict(self.collectives.calls)}


def peak_bytes(function):
    """The most that torch's allocator held during the call, beyond what it held before."""
    gc.collect()  # Freeing what an earlier measurement allocated would count as a gain.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    changes = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
