"""A padding-free forward pass over the weights of a stock ``EsmModel``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EsmConfig
from transformers.models.esm import modeling_esm as stock

from hf_lr_extras.esm.model.alphabets import PAD
from hf_lr_extras.esm.model.attention import Spans, attend
from hf_lr_extras.esm.model.packed import Packed
from hf_lr_extras.esm.model.rotary import ComplexRotation, Rotation
from hf_lr_extras.esm.model.unmodified import STOCK_MODULES, is_unmodified
from hf_lr_extras.log import logger

_USUALLY_MASKED = 0.15 * 0.8
"""The share of masks that ESM's token dropout is scaled for, whatever a model is trained with."""
_TOO_FEW_FOR_ONEDNN = 20_480
"""torch gives a convolution over at most this many values to a slow kernel of its own."""


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In fp32 on the CPU, ``F.linear`` runs on MKL, which leaves half of a recent AMD core idle. As a 1x1 convolution
    over channels-last tokens, the same product runs on oneDNN with no copy."""
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (x.is_cpu and in_fp32) or torch.compiler.is_compiling() or x.numel() <= _TOO_FEW_FOR_ONEDNN:
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, *x.shape).permute(0, 3, 1, 2)
    # The dilation changes no value; without it, a single thread would go back to MKL.
    return F.conv2d(image, weight[:, :, None, None], bias, dilation=2).permute(0, 2, 3, 1).reshape(len(x), -1)


def _dense(part: Any, x: Tensor) -> Tensor:
    return linear(x, part.dense.weight, part.dense.bias)


def _project(layer: Any, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from one product. The queries' scale is folded into their weights."""
    attention = layer.attention.self
    heads, size = attention.num_attention_heads, attention.attention_head_size

    def joined(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return torch.cat([rotation.arrange(query) * size**-0.5, rotation.arrange(key), value])

    weight = joined(attention.query.weight, attention.key.weight, attention.value.weight)
    bias = joined(attention.query.bias, attention.key.bias, attention.value.bias)
    q, k, v = linear(layer.attention.LayerNorm(hidden), weight, bias).view(-1, 3, heads, size).unbind(1)
    return rotation.turn(q), rotation.turn(k), v


def _mix(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + _dense(layer.attention.output, attended)
    wide = _dense(layer.intermediate, layer.LayerNorm(hidden))
    # A second tensor of this size would make the C library hand memory back and fetch it again in every layer.
    return hidden + _dense(layer.output, F.gelu(wide) if wide.requires_grad else torch.ops.aten.gelu_(wide))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves every layer and every number of tokens. Where it cannot be built, ``function`` runs as it is."""
    fastest = torch.compile(function, dynamic=True)

    def run(*args: Any) -> Any:
        nonlocal fastest
        try:
            return fastest(*args)
        except torch._dynamo.exc.BackendCompilerFailed as error:  # For instance, there is no C compiler.
            logger.warning("torch.compile cannot run here, so the layers run uncompiled: %s", str(error).split("\n")[0])
            fastest = function
            return function(*args)

    return run


class Layout:
    """What all layers need to know about a batch. FSDP would cast the tensors of a tuple or dataclass to bf16."""

    def __init__(self, batch: Packed, frequencies: Tensor, heads: int, compiled: bool) -> None:
        device = batch.input_ids.device
        self.tokens, self.rows = Spans(batch.lengths, device), batch.rows
        self.queries = Spans(batch.row_counts, device) if batch.row_counts else self.tokens
        kind = ComplexRotation if device.type == "cpu" and not compiled else Rotation
        self.rotation = kind(batch.positions[:, None] * frequencies, heads)
        self.project: Callable[..., Any] = _compiled(_project) if compiled else _project
        self.mix: Callable[..., Any] = _compiled(_mix) if compiled else _mix


def _run_layer(layer: Any, hidden: Tensor, layout: Layout, last: bool) -> Tensor:
    q, k, v = layout.project(layer, hidden, layout.rotation)
    if last and layout.rows is not None:  # From here on only the wanted rows matter.
        q, hidden = q.index_select(0, layout.rows), hidden.index_select(0, layout.rows)
    attended = attend(q, k, v, layout.queries if last else layout.tokens, layout.tokens)
    return layout.mix(layer, hidden, attended.flatten(1))


class EsmLayer(stock.EsmLayer):
    """A layer that runs the packed pass when called, as sharding and recomputation need. FSDP finds it by name."""

    def forward(
        self, hidden: Tensor, *args: Any, layout: Layout | None = None, last: bool = False, **kwargs: Any
    ) -> Any:
        return super().forward(hidden, *args, **kwargs) if layout is None else _run_layer(self, hidden, layout, last)


def rotary_of(esm: stock.EsmModel) -> Any:
    return next((module for module in esm.children() if hasattr(module, "inv_freq")), None)


def encode(
    esm: stock.EsmModel,
    batch: Packed,
    compiled: bool = False,
    head: Callable[[Tensor], Tensor] | None = None,
    layers: int | None = None,
) -> Tensor:
    """The last hidden states at the batch's rows, or what ``head`` makes of them.

    With ``layers``, only so many run, and the result is the stock ``hidden_states[layers]``.
    """
    if can_pack(esm):
        return encode_packed(esm, batch, compiled, head, layers)
    with _cut_after(esm.encoder, layers):
        hidden = call_padded(esm, batch, "last_hidden_state")
    return head(hidden) if head else hidden


def packs_exactly(config: EsmConfig) -> bool:
    """Whether the packed pass computes the architecture that ``config`` describes."""
    plain = not (config.emb_layer_norm_before or config.is_decoder)
    dropout = config.hidden_dropout_prob or config.attention_probs_dropout_prob
    return plain and not dropout and config.position_embedding_type == "rotary"


def can_pack(model: Any) -> bool:
    """Whether the packed pass gives what calling ``model`` would.

    The pass reads weights without calling their modules, so it would miss an adapter, a quantised format or a hook.
    """
    if not packs_exactly(model.config):
        return False
    adopted = [module for module in model.modules() if isinstance(module, EsmLayer)]
    if adopted:  # Pretraining calls each layer, which runs the wrappers and hooks that shard the layer.
        return all(type(part) in STOCK_MODULES for layer in adopted for part in layer.modules() if part is not layer)
    linears = (module for module in model.base_model.encoder.modules() if isinstance(module, torch.nn.Linear))
    return all(map(is_unmodified, model.modules())) and all(module.bias is not None for module in linears)


@contextmanager
def _cut_after(encoder: Any, layers: int | None) -> Iterator[None]:
    """Take out the later layers and the final norm for a while, so that the stock pass does not run them."""
    all_layers, norm = encoder.layer, encoder.emb_layer_norm_after
    if layers is None or layers == len(all_layers):
        yield
        return
    encoder.layer, encoder.emb_layer_norm_after = all_layers[:layers], torch.nn.Identity()
    try:
        yield
    finally:
        encoder.layer, encoder.emb_layer_norm_after = all_layers, norm


def call_padded(model: Any, batch: Packed, output: str) -> Tensor:
    """Call ``model`` as usual on a padded batch, and take the batch's rows from the output of that name."""
    owners = batch.owners()
    padded = batch.input_ids.new_full((len(batch.lengths), max(batch.lengths)), PAD)
    padded[owners, batch.positions] = batch.input_ids
    values = model(padded, attention_mask=padded != PAD, return_dict=True)[output]
    values = values.to(padded.device)[owners, batch.positions]  # With a device_map, the last layer may be elsewhere.
    return values if batch.rows is None else values[batch.rows]


def encode_packed(
    esm: stock.EsmModel,
    batch: Packed,
    compiled: bool = False,
    head: Callable[[Tensor], Tensor] | None = None,
    layers: int | None = None,
) -> Tensor:
    """``encode`` for a model that ``can_pack``. It changes nothing in the model, so several threads may call it."""
    wanted = len(batch.input_ids if batch.rows is None else batch.rows)
    if batch.input_ids.is_cpu:  # oneDNN builds and keeps a kernel for every shape, which fragments the heap.
        batch = batch.filled(tokens=64, rows=32)
    layout = Layout(batch, rotary_of(esm).inv_freq.float(), esm.config.num_attention_heads, compiled)
    hidden = esm.embeddings.word_embeddings(batch.input_ids)
    if esm.config.token_dropout:  # Masks are zeroed, and each protein is rescaled by its own share of them.
        kept = batch.input_ids != esm.config.mask_token_id
        running = F.pad(kept.cumsum(0), (1, 0))
        kept_share = running[layout.tokens.bounds].diff() / layout.tokens.bounds.diff()
        scale = kept * (1 - _USUALLY_MASKED) / kept_share.clamp(min=1e-6)[batch.owners()]
        hidden = (hidden * scale[:, None]).to(hidden.dtype)
    to_run = list(esm.encoder.layer)[:layers]
    for layer in to_run:
        last = layer is to_run[-1]
        if type(layer) is stock.EsmLayer:
            hidden = _run_layer(layer, hidden, layout, last)
        else:  # Our EsmLayer, which FSDP1 or activation checkpointing may have wrapped.
            hidden = layer(hidden, layout=layout, last=last)
    if len(to_run) == len(esm.encoder.layer):
        hidden = esm.encoder.emb_layer_norm_after(hidden)
    return (head(hidden) if head else hidden)[:wanted]
