"""``without_gpus.py MODULE ...`` runs a module with the libraries' checks for a GPU lifted."""

import runpy
import sys

import transformers.training_args
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

transformers.training_args.is_torch_bf16_gpu_available = lambda: True
initialise = AcceleratorState.__init__


def initialise_as_on_gpus(self, *args, fsdp_plugin=None, **kwargs):
    initialise(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:  # Accelerate keeps its plugin only where the processes have accelerators.
        self.fsdp_plugin = fsdp_plugin
        self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        if self._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self._mixed_precision)


if __name__ == "__main__":
    AcceleratorState.__init__ = initialise_as_on_gpus
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
