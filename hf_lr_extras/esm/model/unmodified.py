"""Whether a module still computes what transformers wrote, and nothing else."""

from torch import nn
from torch.nn.modules import module as torch_module
from transformers.models.esm import modeling_esm as stock

STOCK_MODULES = {nn.Dropout, nn.Embedding, nn.LayerNorm, nn.Linear, nn.ModuleList, nn.Sigmoid, nn.Tanh} | {
    value for value in vars(stock).values() if isinstance(value, type) and value.__module__ == stock.__name__
}
_OUTPUT_RECORDER = "transformers.utils.output_capturing"
"""The hooks of this module stay on a model after a call with ``output_hidden_states``, and change no result."""


def is_unmodified(module: nn.Module) -> bool:
    """For one module, without its children."""
    hooks = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
    )
    return (
        type(module) in STOCK_MODULES
        and "forward" not in vars(module)  # Accelerate replaces forward to offload weights or move inputs.
        and all(getattr(hook, "__module__", None) == _OUTPUT_RECORDER for hook in hooks)
        and all(type(weight) is nn.Parameter for weight in module.parameters(recurse=False))  # Not quantised.
    )
