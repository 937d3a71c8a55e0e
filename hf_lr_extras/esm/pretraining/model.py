"""The masked-LM head on the packed encoder. The class keeps the stock name, because saved configs go by name."""

from typing import Any, Self

from transformers.models.esm import modeling_esm as stock

from hf_lr_extras.esm.model.encoder import EsmLayer, encode, rotary_of
from hf_lr_extras.esm.model.packed import Packed


class EsmForMaskedLM(stock.EsmForMaskedLM):
    """``model(packed=batch)`` gives the logits at the batch's rows. Any other call is the stock one."""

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
        """The "original" keys would be TensorFlow's gamma and beta."""
        super().save_pretrained(*args, **{"save_original_format": False, **kwargs})

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Keep the rotary frequencies in fp32 when the model is cast."""
        rotary = rotary_of(self.esm)
        frequencies = rotary and rotary.inv_freq
        super()._apply(*args, **kwargs)
        if rotary is not None and not frequencies.is_meta:
            rotary.inv_freq = frequencies.to(rotary.inv_freq.device)
        return self

    def forward(self, *args: Any, packed: Packed | None = None, **kwargs: Any) -> Any:
        if packed is None:
            return super().forward(*args, **kwargs)
        return encode(self.esm, packed, self.compile_layers, self.lm_head)
