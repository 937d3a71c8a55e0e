"""A model and a tokenizer: new from a preset, or released weights."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils import cached_file

from hf_lr_extras.esm.model.alphabets import ALPHABETS, ESM2, PAD, Alphabet
from hf_lr_extras.settings import InputError, unknown
from hf_lr_extras.trainer.checkpoints import store

SUPPORTED_MODELS = "Supported are ESM-2, ESM-1b, ESM-1v and SaProt as transformers saves them, not ESM-C or ESM3"
_MODEL_FILES = ("config.json", "vocab.txt", "model*.safetensors*", "pytorch_model*.bin*", "adapter_*")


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


def custom_config(settings: dict[str, Any], alphabet: Alphabet) -> transformers.EsmConfig:
    """ESM-2's config, with whatever ``settings`` change in it."""
    config = new_config(
        settings["num_hidden_layers"], settings["hidden_size"], settings["num_attention_heads"], alphabet
    )
    # A saved config also says how it was saved, and has keys that the model does not read.
    ignored = {
        "_name_or_path",
        "architectures",
        "dtype",
        "torch_dtype",
        "transformers_version",
        "hidden_act",
        "classifier_dropout",
    }
    known = config.to_dict()
    for key in settings.keys() - ignored:
        if key not in known:
            raise InputError(f"model_size: {unknown('setting', key, known)}")
        if key in ("model_type", "vocab_size", "mask_token_id", "pad_token_id") and settings[key] != known[key]:
            raise InputError(
                f"model_size: {key} is {settings[key]}, but with the alphabet {alphabet.name} it is {known[key]}"
            )
        try:
            setattr(config, key, settings[key])
        except StrictDataclassError as error:
            raise InputError(f"model_size: {' '.join(str(error).split())}") from None
    return config


def window(config: transformers.EsmConfig) -> int:
    """The most tokens that a model was made for, with ``<cls>`` and ``<eos>``."""
    return config.max_position_embeddings - 2


def describe(name: str, alphabet_name: str | None = None) -> tuple[transformers.EsmConfig, Alphabet]:
    """The config and the alphabet of a model on the Hub or in a folder. A damaged checkpoint is refused."""
    _refuse_damaged(name)
    try:
        settings, _ = transformers.EsmConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        cause = f"cannot be loaded{'' if Path(name).is_dir() else ' from the Hub, and is no folder'}"
        raise _not_supported(name, f"{cause}: {str(error).splitlines()[0]}") from None
    if settings.get("model_type") != "esm" or settings.get("is_folding_model"):
        kind = "ESMFold" if settings.get("is_folding_model") else settings.get("model_type")
        cause = f"is a model of the type {kind!r}" if kind else "has no config.json with a model_type"
        raise _not_supported(name, f"{cause}. {SUPPORTED_MODELS}")
    config = transformers.EsmConfig.from_dict(settings)
    config.name_or_path = name
    return config, alphabet_of(config, alphabet_name)


def _not_supported(name: str, cause: str) -> InputError:
    if _find_file(name, "adapter_config.json"):
        cause = (
            "holds only an adapter. Load it with peft, call merge_and_unload(), and save the result; or pass the "
            "loaded model to esm.score or esm.embed"
        )
    return InputError(f"model_name_or_path: {name} {cause}")


def _refuse_damaged(name: str) -> None:
    if (Path(name) / store.UNFINISHED).exists():
        raise InputError(f"model_name_or_path: the save of {name} was interrupted")
    for pattern in _MODEL_FILES if Path(name).is_dir() else ():
        if damage := store.damage(Path(name), only=pattern):
            raise InputError(f"model_name_or_path: {name}: {damage}")


def _find_file(name: str, file: str, download: bool = True) -> Path | None:
    """A model's file, in its folder or in the Hub's cache."""
    try:
        return Path(path) if (path := cached_file(name, file, local_files_only=not download)) else None
    except (OSError, ValueError):
        return None


def files_of(name: str) -> list[Path]:
    """The files on this machine that a loaded model was read from."""
    config = _find_file(name, "config.json", download=False)
    return [file for pattern in _MODEL_FILES for file in config.parent.glob(pattern)] if config else []


def alphabet_of(config: transformers.EsmConfig, expected: str | None = None) -> Alphabet:
    """The alphabet of the model's tokenizer, or for a model without one, the alphabet with as many tokens."""
    name = config.name_or_path
    if vocabulary := _find_file(name, "vocab.txt"):
        tokens = vocabulary.read_text("utf-8", "replace").split()
    else:
        tokens = next((list(each.tokens) for each in ALPHABETS.values() if len(each.tokens) == config.vocab_size), [])
    try:
        alphabet = Alphabet.of_vocabulary(tokens + [f"<added_{n}>" for n in range(len(tokens), config.vocab_size)])
    except InputError as error:
        raise InputError(f"model_name_or_path: {name}: {error}") from None
    if len(alphabet.tokens) != config.vocab_size or (config.token_dropout and config.mask_token_id != alphabet.mask):
        raise InputError(f"model_name_or_path: the tokenizer of {name} does not fit its config")
    if expected not in (None, alphabet.name):
        raise InputError(f"alphabet is {expected}, but that of {name} is {alphabet.name}")
    return alphabet


def released_model(name: str, config: transformers.EsmConfig, with_head: bool = True) -> Any:
    """The weights are memory-mapped, so they take no private memory until they are changed."""
    try:
        model, report = transformers.EsmForMaskedLM.from_pretrained(
            name, config=config, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"model_name_or_path: cannot load the weights of {name}: {error}") from None
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    optional = ("contact_head", "inv_freq") if with_head else ("contact_head", "inv_freq", "lm_head")
    if needed := sorted(key for key in absent if not any(part in key for part in optional)):
        raise InputError(f"model_name_or_path: {name} has no weights that fit {needed[0]}, so those would be random")
    for key, weight in model.named_parameters():
        if not all(map(math.isfinite, weight.detach().aminmax())):
            raise InputError(f"model_name_or_path: {name} is damaged or has diverged: {key} is not finite")
    return model


def build_tokenizer(alphabet: Alphabet = ESM2) -> transformers.EsmTokenizer:
    with TemporaryDirectory() as folder:
        vocabulary = Path(folder, "vocab.txt")
        vocabulary.write_text("\n".join(alphabet.tokens))
        return transformers.EsmTokenizer(str(vocabulary))
