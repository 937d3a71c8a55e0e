"""A padding-free forward pass over the weights of a stock ``EsmForMaskedLM``.

The classes keep the stock names, because saved configs and FSDP's wrapping policy go by name.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EsmConfig
from transformers.models.esm import modeling_esm as stock

from hf_lr_extras.esm import alphabet
from hf_lr_extras.esm.attention import Spans, attend
from hf_lr_extras.esm.batches import Packed


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """In fp32 on the CPU, ``F.linear`` runs on MKL, which leaves half of a recent AMD core idle. As a 1x1 convolution
    over channels-last tokens, the same product runs on oneDNN with no copy."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    image = x.reshape(1, 1, *x.shape).permute(0, 3, 1, 2)
    # The dilation changes no value; without it, a single thread would go back to MKL.
    return F.conv2d(image, weight[:, :, None, None], bias, dilation=2).permute(0, 2, 3, 1).reshape(len(x), -1)


def _dense(part: Any, x: Tensor) -> Tensor:
    return linear(x, part.dense.weight, part.dense.bias)


def _project(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values from one product. The queries' scale is folded into their weights."""
    attention = layer.attention.self
    heads, size = attention.num_attention_heads, attention.attention_head_size
    weight = torch.cat([attention.query.weight * size**-0.5, attention.key.weight, attention.value.weight])
    bias = torch.cat([attention.query.bias * size**-0.5, attention.key.bias, attention.value.bias])
    q, k, v = linear(layer.attention.LayerNorm(hidden), weight, bias).view(-1, 3, heads, size).unbind(1)
    halves = (x.unflatten(-1, (2, -1)) for x in (q, k))
    q, k = (torch.addcmul(x * cos, x.flip(-2), sin).flatten(-2).to(v.dtype) for x in halves)
    return q, k, v


def _mix(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + _dense(layer.attention.output, attended)
    return hidden + _dense(layer.output, F.gelu(_dense(layer.intermediate, layer.LayerNorm(hidden))))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves every layer and every number of tokens."""
    return torch.compile(function, dynamic=True)


class Layout:
    """What all layers need to know about a batch. FSDP would cast the tensors of a tuple or dataclass to bf16."""

    def __init__(self, batch: Packed, frequencies: Tensor, compiled: bool) -> None:
        device = batch.input_ids.device
        self.tokens, self.queries = Spans(batch.lengths, device), Spans(batch.target_counts, device)
        self.targets = batch.targets
        angles = batch.positions[:, None, None] * frequencies
        self.cos, self.sin = torch.stack([angles.cos()] * 2, -2), torch.stack([-angles.sin(), angles.sin()], -2)
        self.project: Callable[..., Any] = _compiled(_project) if compiled else _project
        self.mix: Callable[..., Any] = _compiled(_mix) if compiled else _mix


class EsmLayer(stock.EsmLayer):
    def forward(
        self, hidden: Tensor, *args: Any, layout: Layout | None = None, last: bool = False, **kwargs: Any
    ) -> Any:
        if layout is None:
            return super().forward(hidden, *args, **kwargs)
        q, k, v = layout.project(self, hidden, layout.cos, layout.sin)
        if last:  # From here on only the targets matter.
            q, hidden = q.index_select(0, layout.targets), hidden.index_select(0, layout.targets)
        attended = attend(q, k, v, layout.queries if last else layout.tokens, layout.tokens)
        return layout.mix(self, hidden, attended.flatten(1))


def packs_exactly(config: EsmConfig) -> bool:
    plain = not (config.emb_layer_norm_before or config.is_decoder)
    dropout = config.hidden_dropout_prob or config.attention_probs_dropout_prob
    return plain and not dropout and config.position_embedding_type == "rotary"


class EsmForMaskedLM(stock.EsmForMaskedLM):
    """``model(packed=batch)`` gives the logits at the batch's targets. Any other call is the stock one."""

    compile_layers = False

    @classmethod
    def adopt(cls, model: stock.EsmForMaskedLM) -> Self:
        """Turn a stock model into one of these, in place. Its weights and their keys stay as they are."""
        model.__class__ = cls
        for layer in model.esm.encoder.layer:
            layer.__class__ = EsmLayer
        model.esm.contact_head.requires_grad_(False)  # It gets no gradient, which DDP would wait for.
        model._no_split_modules = ["EsmLayer"]  # FSDP must keep the tied embeddings with the root.
        return model

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Released weights keep their keys. A new model's "original" ones would be TensorFlow's gamma and beta."""
        super().save_pretrained(*args, **{"save_original_format": bool(self.name_or_path), **kwargs})

    def _rotary(self) -> Any:
        return next((module for module in self.esm.children() if hasattr(module, "inv_freq")), None)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Keep the rotary frequencies in fp32 when the model is cast."""
        rotary = self._rotary()
        frequencies = rotary and rotary.inv_freq
        super()._apply(*args, **kwargs)
        if rotary is not None and not frequencies.is_meta:
            rotary.inv_freq = frequencies.to(rotary.inv_freq.device)
        return self

    def forward(self, *args: Any, packed: Packed | None = None, **kwargs: Any) -> Any:
        if packed is None:
            return super().forward(*args, **kwargs)
        if not packs_exactly(self.config):
            owners = packed.owners()
            padded = packed.input_ids.new_full((len(packed.lengths), max(packed.lengths)), alphabet.PAD)
            padded[owners, packed.positions] = packed.input_ids
            logits = super().forward(padded, attention_mask=padded != alphabet.PAD).logits
            return logits[owners[packed.targets], packed.positions[packed.targets]]

        wanted = len(packed.targets)
        if packed.input_ids.is_cpu:  # oneDNN builds and keeps a kernel for every shape, which fragments the heap.
            packed = packed.filled(tokens=64, targets=32)
        layout = Layout(packed, self._rotary().inv_freq.float(), self.compile_layers)
        hidden = self.esm.embeddings.word_embeddings(packed.input_ids)
        if self.config.token_dropout:  # Masks are zeroed, and each protein is rescaled by its own share of them.
            kept = packed.input_ids != alphabet.MASK
            running = F.pad(kept.cumsum(0), (1, 0))
            kept_share = running[layout.tokens.bounds].diff() / layout.tokens.bounds.diff()
            scale = kept * (1 - alphabet.TARGET_SHARE * alphabet.MASKED) / kept_share[packed.owners()]
            hidden = (hidden * scale[:, None]).to(hidden.dtype)
        layers: nn.ModuleList = self.esm.encoder.layer
        for layer in layers:
            hidden = layer(hidden, layout=layout, last=layer is layers[-1])
        return self.lm_head(self.esm.encoder.emb_layer_norm_after(hidden))[:wanted]
