"""The plot and the model card in the output folder."""

import json
import math
import re
from pathlib import Path
from typing import Any

from hf_lr_extras.schedules.plot import draw

PLOT = "training.png"
_OPENING = "---\nlibrary_name: transformers\npipeline_tag: fill-mask\ntags: [esm, protein]\n---\n\n"


def plot_history(folder: Path, history: list[dict[str, Any]], no_context: float) -> None:
    def line(key: str) -> list[tuple[int, float]]:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    steps = [0, *(entry["step"] for entry in history[-1:])]
    losses = {"training": line("loss"), "validation": line("eval_loss")}
    losses["no context"] = [(step, math.log(no_context)) for step in steps]
    draw({"loss": losses, "learning rate": {"rate": line("learning_rate")}}, folder / PLOT, "png")


def write_card(folder: Path, recipe: dict[str, Any], results: dict[str, Any]) -> None:
    """The settings go in as JSON in a code block, so that no path or name is read as Markdown."""
    settings = json.dumps(recipe, indent=2, default=str)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", settings))])
    rows = "".join(
        f"| {name} | {value:,{'' if isinstance(value, int) else '.4g'}} |\n" for name, value in results.items()
    )
    card = folder / "README.md"
    if card.exists() and not card.read_text("utf-8", "replace").startswith(_OPENING):  # It is the user's own.
        card = folder / "model_card.md"
    card.write_text(
        f"{_OPENING}# ESM-2 protein language model\n\n"
        "Trained by masked language modelling with hf-lr-extras. It loads with `AutoModelForMaskedLM` and "
        "`AutoTokenizer` from transformers alone.\n\n"
        f"## Results\n\n| Measure | Value |\n|---|---|\n{rows}\n![Loss and learning rate]({PLOT})\n\n"
        f"## Recipe\n\n{fence}json\n{settings}\n{fence}\n",
        encoding="utf-8",
    )
