"""A model and a tokenizer: new from a preset, or released weights."""

from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from safetensors import SafetensorError

from hf_lr_extras.esm.model.alphabets import ESM2, PAD, Alphabet
from hf_lr_extras.settings import InputError


def new_config(layers: int, width: int, heads: int, alphabet: Alphabet = ESM2) -> transformers.EsmConfig:
    return transformers.EsmConfig(
        vocab_size=len(alphabet.tokens),
        mask_token_id=alphabet.mask,
        pad_token_id=PAD,
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        max_position_embeddings=1026,
        layer_norm_eps=1e-5,
        position_embedding_type="rotary",
        emb_layer_norm_before=False,
        token_dropout=True,
    )


def released_config(name: str, max_length: int) -> transformers.EsmConfig:
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"model_name_or_path: cannot load {name}: {str(error).splitlines()[0]}") from None
    expected = ("esm", len(ESM2.tokens), ESM2.mask)
    if tuple(getattr(config, key, None) for key in ("model_type", "vocab_size", "mask_token_id")) != expected:
        raise InputError(f"model_name_or_path: {name} is not an ESM model with ESM-2's 33 tokens")
    if config.position_embedding_type == "absolute" and max_length > (most := config.max_position_embeddings - 2):
        raise InputError(f"max_length is {max_length}, but {name} has positions for only {most} tokens")
    return config


def released_model(name: str, config: transformers.EsmConfig) -> transformers.EsmForMaskedLM:
    """Its tensors are mapped from the files, so they take no memory of this process's own until they are changed."""
    try:
        model, report = transformers.EsmForMaskedLM.from_pretrained(
            name, config=config, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"model_name_or_path: cannot load the weights of {name}: {error}") from None
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if needed := sorted(key for key in absent if "contact_head" not in key and "inv_freq" not in key):
        raise InputError(f"model_name_or_path: {name} has no weights that fit {needed[0]}, so those would be random")
    return model


def build_tokenizer(alphabet: Alphabet = ESM2) -> transformers.EsmTokenizer:
    with TemporaryDirectory() as folder:
        vocabulary = Path(folder, "vocab.txt")
        vocabulary.write_text("\n".join(alphabet.tokens))
        return transformers.EsmTokenizer(str(vocabulary))
