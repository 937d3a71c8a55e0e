"""The model that a run trains: its config and first weights, and the masked-LM head on the packed encoder."""

from typing import Any, NamedTuple, Self

import transformers
from transformers.models.esm import modeling_esm as stock

from hf_lr_extras.esm.model import initial, loading
from hf_lr_extras.esm.model.alphabets import ALPHABETS, Alphabet
from hf_lr_extras.esm.model.encoder import EsmLayer, encode, rotary_of
from hf_lr_extras.esm.model.packed import Packed
from hf_lr_extras.esm.pretraining import presets, recipes
from hf_lr_extras.esm.pretraining.initialization import initialized
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError


class ModelSpec(NamedTuple):
    config: Any
    alphabet: Alphabet

    @classmethod
    def of(cls, record: Record) -> "ModelSpec":
        if name := record.typed.get("model_name_or_path"):
            config, alphabet = loading.describe(name, record.typed.get("alphabet"))
        else:
            alphabet = ALPHABETS[record.values["alphabet"]]
            config = loading.custom_config(presets.shape_settings(record.typed), alphabet)
        longest = recipes.max_length(record.values)
        if config.position_embedding_type == "absolute" and longest > loading.window(config):
            raise InputError(f"max_length is {longest}, but the model has only {loading.window(config)} positions")
        return cls(config, alphabet)

    def first_weights(self, args: Any) -> initial.Weights:
        if args.model_name_or_path is None:
            return initialized(initial.seeded_weights(self.config, args.seed), self.config, args.initialization)
        transformers.set_seed(args.seed)  # The seed initialises the contact head, if the saved model has none.
        return iter(loading.released_model(args.model_name_or_path, self.config).state_dict().items())


class EsmForMaskedLM(stock.EsmForMaskedLM):
    """``model(packed=batch)`` gives the logits at the batch's rows. Any other call is the stock one.

    The class keeps the stock name, because a saved config names its class.
    """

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
