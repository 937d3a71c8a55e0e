"""Tiny models of the classes in the auto mappings of transformers, each with four rows that have uneven targets."""

import inspect
import re
from collections.abc import Callable

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

ROWS, LENGTH, IMAGE = 4, 12, 32
VOCABULARY, CLASSES, MELS, PATCH_VALUES = 97, 7, 20, 3 * 8 * 8
"""No inner layer has one of these sizes, so a matrix that has one reads the input or writes the output."""

_SIZES = {
    r"(\w+_)?vocab_size": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|embed_dim|word_embed_proj_dim|\w*_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|n_inner|d_inner|hidden_dim|dff|mlp_dim": 48,
    r"\w*proj_size|\w*codevector_dim": 48,
    r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers|depth": 2,
    r"(num_)?(en|de)coder_attention_heads|num_attention_heads|n_heads?|num_heads|num_key_value_heads": 2,
    r"head_dim|d_kv|d_head|kv_channels|v_head_dim|kv_lora_rank|q_lora_rank": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|num_conv_pos_embeddings|patch_size": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|num_conv_pos_embedding_groups": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions": 64,
    r"image_size": IMAGE,
    r"num_mel_bins|input_feat_per_channel|feature_projection_input_dim": MELS,
}


def _shrunk(default: transformers.PreTrainedConfig) -> dict:
    """The settings that make a config tiny and switch off what is random."""
    changes = {}
    for name, value in vars(default).items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = type(value)(**_shrunk(value))
        elif size and type(value) is int:
            changes[name] = size if name != "patch_size" else min(size, value)
        elif re.search("drop|jitter|mask_(time|feature)_prob", name) and type(value) is float:
            changes[name] = 0.0
        elif re.search("token_(id|index)$", name) and (name == "pad_token_id" or value is not None):
            changes[name] = value if type(value) is int and 0 <= value < 4 else 1 if name == "pad_token_id" else 2
        elif name in ("conv_dim", "tdnn_dim", "hidden_sizes", "depths") and isinstance(value, list | tuple):
            changes[name] = [1 if name == "depths" else 32] * len(value)
    return changes


def _text() -> dict:
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [5], [9], [7]])
    ids = torch.randint(4, VOCABULARY - 1, (ROWS, LENGTH)).masked_fill(~mask, 1)
    return {"input_ids": ids, "attention_mask": mask.long()}


def _token_labels(classes: int = VOCABULARY) -> torch.Tensor:
    kept = torch.arange(LENGTH) < torch.tensor([[LENGTH], [2], [7], [4]])
    return torch.randint(4, classes, (ROWS, LENGTH)).masked_fill(~kept, -100)


def _inputs(model: nn.Module) -> dict:
    config, takes = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return {"pixel_values": torch.randn(ROWS, *frames, 3, IMAGE, IMAGE)}
    if model.main_input_name == "input_values":
        shape = (config.max_length, MELS) if hasattr(config, "num_mel_bins") else (8000,)
        return {"input_values": torch.randn(ROWS, *shape)}
    if model.main_input_name == "input_features":
        channels_first = hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins")
        shape = (MELS, 2 * config.max_source_positions) if channels_first else (120, MELS)
        return {"input_features": torch.randn(ROWS, *shape)}
    return {key: value for key, value in _text().items() if key in takes}


def _class_labels(model: nn.Module) -> dict:
    inputs = _inputs(model)
    if model.config.is_encoder_decoder and "input_ids" in inputs:  # These classify at the end-of-sequence token.
        inputs["input_ids"][:, 4] = model.config.eos_token_id
    return inputs | {"labels": torch.randint(0, CLASSES, (ROWS,))}


def _choices(model: nn.Module) -> dict:
    both = {key: torch.stack([value, _text()[key]], 1) for key, value in _inputs(model).items()}
    return both | {"labels": torch.randint(0, 2, (ROWS,))}


def _pretraining(model: nn.Module) -> dict:
    takes, inputs = inspect.signature(model.forward).parameters, _inputs(model)
    pairs = {
        key: torch.randint(0, 2, (ROWS,)) for key in ("next_sentence_label", "sentence_order_label") if key in takes
    }
    if "input_ids" not in inputs:
        return inputs
    is_discriminator = model(**inputs)[0].dim() == 2
    return inputs | pairs | {"labels": torch.randint(0, 2, (ROWS, LENGTH)) if is_discriminator else _token_labels()}


def _segments(model: nn.Module) -> dict:
    ignored = torch.rand(ROWS, IMAGE, IMAGE) < torch.tensor([0.0, 0.9, 0.3, 0.6]).view(-1, 1, 1)
    return _inputs(model) | {"labels": torch.randint(0, CLASSES, ignored.shape).masked_fill(ignored, 255)}


def _boxes(model: nn.Module) -> dict:
    boxes = [{"class_labels": torch.arange(n), "boxes": 0.3 + 0.2 * torch.rand(n, 4)} for n in (3, 1, 2, 1)]
    return _inputs(model) | {"labels": boxes}


def _tokens(model: nn.Module) -> dict:
    return _inputs(model) | {"labels": _token_labels()}


TASKS: dict[str, Callable[[nn.Module], dict]] = {
    "CAUSAL_LM": _tokens,
    "MASKED_LM": _tokens,
    "SEQ_TO_SEQ_CAUSAL_LM": _tokens,
    "PRETRAINING": _pretraining,
    "SEQUENCE_CLASSIFICATION": _class_labels,
    "TOKEN_CLASSIFICATION": lambda model: _inputs(model) | {"labels": _token_labels(CLASSES)},
    "QUESTION_ANSWERING": lambda model: (
        _inputs(model) | {key: torch.randint(0, 5, (ROWS,)) for key in ("start_positions", "end_positions")}
    ),
    "MULTIPLE_CHOICE": _choices,
    "IMAGE_CLASSIFICATION": _class_labels,
    "VIDEO_CLASSIFICATION": _class_labels,
    "SEMANTIC_SEGMENTATION": _segments,
    "OBJECT_DETECTION": _boxes,
    "AUDIO_CLASSIFICATION": _class_labels,
    "AUDIO_XVECTOR": _class_labels,
    "CTC": _tokens,
    "SPEECH_SEQ_2_SEQ": _tokens,
}


def classes() -> dict[str, str]:
    """The task of each class, by the class's name. A class in several mappings takes the first."""
    found: dict[str, str] = {}
    for task in TASKS:
        for names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, task)
    return found


def build(name: str, **settings: object) -> tuple[nn.Module, dict]:
    """The model and its batch. Raises whatever transformers does if the class cannot be built this way."""
    kind = getattr(transformers, name)
    transformers.set_seed(0)
    outputs = {"num_labels": 2 if classes()[name] == "QUESTION_ANSWERING" else CLASSES, "use_cache": False}
    config = kind.config_class(**_shrunk(kind.config_class()) | outputs | settings)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 2
    with torch.device("meta"):
        if sum(param.numel() for param in kind(config).parameters()) > 8_000_000:
            raise MemoryError("the config does not shrink")
    model = kind(config).float()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # Batch statistics would couple the rows.
            module.eval().train = lambda mode=True, module=module: module
    return model, TASKS[classes()[name]](model)
