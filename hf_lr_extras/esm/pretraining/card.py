"""The model card and its plot."""

import json
import math
import re
from itertools import chain, count
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from hf_lr_extras.esm.pretraining.folder import PLOT
from hf_lr_extras.schedules.plot import draw

_SIGNATURE = "<!-- hf-lr-extras rewrites this card only while it is unchanged: {} -->\n"


def plot_history(target: Path, history: list[dict[str, Any]], no_context: float) -> None:
    def line(key: str) -> list[tuple[int, float]]:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    steps = [0, *(entry["step"] for entry in history[-1:])]
    losses = {"training": line("loss"), "validation": line("eval_loss")}
    losses["no context"] = [(step, math.log(no_context)) for step in steps]
    files = {key for entry in history for key in entry if re.fullmatch("eval_.+_loss", key)}
    losses |= {key.removeprefix("eval_").removesuffix("_loss"): line(key) for key in sorted(files)}
    panels = {"loss": losses, "learning rate": {"rate": line("learning_rate")}}
    if spearman := line("eval_spearman"):
        panels["Spearman"] = {"assay": spearman}
    draw(panels, target / PLOT, "png")


def _signed(text: bytes) -> bytes:
    return text + _SIGNATURE.format(xxh3_64_hexdigest(text)).encode()


def card_name(output: Path) -> str:
    """The first file name that is free, or whose file is a card of ours that nobody has edited."""
    for name in chain(["README.md", "model_card.md"], (f"model_card_{number}.md" for number in count(2))):
        if not (output / name).exists():
            break
        text = (output / name).read_bytes()
        if text == _signed(text[: -len(_signed(b""))]):
            break
    return name


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4g}"


def write_card(card: Path, recipe: dict[str, Any], results: dict[str, Any]) -> None:
    """The settings go in as JSON in a code block, so that no path or name is read as Markdown."""
    settings = json.dumps(recipe, indent=2, default=str)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", settings))])
    has_start = "start_loss" in results

    def row(name: str) -> str:
        values = [results[name], results.get("start_" + name.removeprefix("eval_"))] if has_start else [results[name]]
        return f"| {name} | {' | '.join(map(_figure, values))} |\n"

    rows = "".join(row(name) for name in results if not name.startswith("start_"))
    header = "| Measure | Value | Starting model |\n|---|---|---|" if has_start else "| Measure | Value |\n|---|---|"
    text = (
        "---\nlibrary_name: transformers\npipeline_tag: fill-mask\ntags: [esm, protein]\n---\n\n"
        "# ESM-2 protein language model\n\n"
        "Trained by masked language modelling with hf-lr-extras. It loads with `AutoModelForMaskedLM` and "
        "`AutoTokenizer` from transformers alone.\n\n"
        f"## Results\n\n{header}\n{rows}\n![Loss and learning rate]({PLOT})\n\n"
        f"## Recipe\n\n{fence}json\n{settings}\n{fence}\n\n"
    )
    card.write_bytes(_signed(text.encode()))
