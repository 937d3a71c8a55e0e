"""``without_gpus.py [NAME=VALUE ...] MODULE ... [--then ...]`` runs modules with the libraries' GPU checks lifted.

Several commands share one launch, because starting the processes takes longer than most runs.
"""

import os
import runpy
import sys
from contextlib import nullcontext
from itertools import groupby
from unittest.mock import patch

import torch
import transformers.training_args
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.fsdp._flat_param import FlatParamHandle

THEN = "--then"
initialise = AcceleratorState.__init__


def initialise_as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
    initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:  # Accelerate keeps its plugin only where the processes have accelerators.
        self.fsdp_plugin = fsdp_plugin
        self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        self.device = PartialState._shared_state["device"] = torch.device("cpu")  # FSDP1 refuses "cpu:0".
        if self._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self._mixed_precision)


def run(words):
    with patch.dict(os.environ):
        while "=" in words[0]:
            os.environ.update([words.pop(0).split("=", 1)])
        sys.argv = words
        runpy.run_module(words[0], run_name="__main__")


if __name__ == "__main__":
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor  # FSDP2 pins the shards that it offloads.
    if os.environ.get("FSDP_VERSION") == "1":  # FSDP1 frees or reuses a buffer once it has "moved" it to the CPU.
        FlatParamHandle.to_cpu = lambda handle: nullcontext()
        torch.Tensor.cpu = lambda tensor: tensor.clone()
    AcceleratorState.__init__ = initialise_as_on_gpus
    *earlier, last = (list(words) for is_then, words in groupby(sys.argv[1:], THEN.__eq__) if not is_then)
    for command in earlier:
        with patch.object(PartialState, "destroy_process_group"):
            run(command)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    run(last)
