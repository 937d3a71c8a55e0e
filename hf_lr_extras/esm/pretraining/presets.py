"""The sizes of ESM-2 with the paper's settings for each, and shapes of one's own. No torch."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from hf_lr_extras.settings import InputError, Number, Settings, Whole, parse_mapping, read_mapping, unknown


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int


class Preset(NamedTuple):
    shape: Shape | None
    peak_lr: float = 4e-4
    tokens_per_step: int = 2_000_000
    steps: int | None = 500_000
    weight_decay: float = 0.01
    max_length: int = 1024


PRESETS = {
    "tiny": Preset(Shape(2, 128, 4), peak_lr=2e-3, tokens_per_step=2048, steps=2000, max_length=256),
    "8M": Preset(Shape(6, 320, 20)),
    "35M": Preset(Shape(12, 480, 20)),
    "150M": Preset(Shape(30, 640, 20)),
    "650M": Preset(Shape(33, 1280, 20)),
    "3B": Preset(Shape(36, 2560, 40)),
    "15B": Preset(Shape(48, 5120, 40), peak_lr=1.6e-4, tokens_per_step=3_200_000, steps=270_000, weight_decay=0.1),
}
CONTINUING = Preset(None, peak_lr=1e-4, tokens_per_step=32_768, steps=None)
"""For ``--model_name_or_path``, whose model has its own shape."""


_Share = Annotated[Number, Field(ge=0, lt=1)]
_Positive = Annotated[Number, Field(gt=0)]


class _Shape(Settings):
    num_hidden_layers: Annotated[Whole, Field(ge=1, le=1000)]
    hidden_size: Annotated[Whole, Field(ge=2, le=65_536)]
    num_attention_heads: Annotated[Whole, Field(ge=1)]
    intermediate_size: Annotated[Whole, Field(ge=1, le=524_288)] | None = None
    position_embedding_type: Literal["rotary", "absolute"] | None = None
    hidden_dropout_prob: _Share | None = None
    attention_probs_dropout_prob: _Share | None = None
    layer_norm_eps: _Positive | None = None
    initializer_range: _Positive | None = None
    is_decoder: Literal[False] | None = None


def shape_settings(typed: Mapping[str, Any]) -> dict[str, Any]:
    """What ``--model_size`` says of a new model's config: a preset's shape, or settings in a file or as JSON."""
    size = str(typed.get("model_size") or "tiny")
    if (shape := PRESETS[size].shape if size in PRESETS else None) is not None:
        return {"num_hidden_layers": shape.layers, "hidden_size": shape.width, "num_attention_heads": shape.heads}
    if not (size.startswith("{") or size.lower().endswith((".json", ".yaml", ".yml"))):
        raise unknown("model_size", size, PRESETS)
    settings = parse_mapping(size, "model_size") if size.startswith("{") else read_mapping(size)
    checked = _Shape.parse({key: settings[key] for key in settings.keys() & _Shape.model_fields}, size)
    if checked.hidden_size % (2 * checked.num_attention_heads):
        raise InputError(f"{size}: hidden_size should be a multiple of twice num_attention_heads, for rotary positions")
    return settings | checked.model_dump(exclude_none=True)


def model_label(typed: Mapping[str, Any]) -> str:
    """``--model_size`` as it is recorded. A file may move or change, so its content is recorded."""
    size = str(typed.get("model_size") or "tiny")
    return size if size in PRESETS else json.dumps(shape_settings(typed), sort_keys=True, default=str)


def preset_of(typed: Mapping[str, Any]) -> Preset:
    """A shape of one's own is trained as the preset nearest to it in size."""
    if typed.get("model_name_or_path") is not None:
        return CONTINUING
    settings = shape_settings(typed)
    shape = Shape(settings["num_hidden_layers"], settings["hidden_size"], settings["num_attention_heads"])

    def distance(preset: Preset) -> float:
        assert preset.shape is not None
        return abs(math.log(preset.shape.layers * preset.shape.width**2 / (shape.layers * shape.width**2)))

    return min(PRESETS.values(), key=distance)._replace(shape=shape)
