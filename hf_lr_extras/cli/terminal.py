"""Curves and their stages as text."""

import shutil
import sys
from itertools import cycle, pairwise

import plotille

from hf_lr_extras.cli.curves import Drawing
from hf_lr_extras.schedules.plot import trace

_COLOURS = ("blue", "red", "green", "magenta", "cyan", "yellow")
_HEIGHT, _MARGIN = 14, 12


def _shown(text: str) -> str:
    """Users' names and patterns, without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _chart(runs: list[Drawing]) -> list[str]:
    width = max(min(shutil.get_terminal_size().columns, 140) - _MARGIN - 2, 20)
    lines = [(label, trace(curve, run.steps, 4 * width)) for run in runs for label, curve in run.curves.items()]
    steps, top = max(run.steps for run in runs), max(rate for _, points in lines for _, rate in points) or 1.0
    # A dot on the upper or right edge would fall off the canvas.
    canvas = plotille.Canvas(width, _HEIGHT, 0, 0, steps * 1.001, top * 1.001)
    coloured, legend = sys.stdout.isatty(), []
    for (label, points), colour in zip(lines, cycle(_COLOURS)):
        for start, end in pairwise(points):
            canvas.line(*start, *end, color=colour if coloured else None)
        legend.append(plotille.color(f"── {_shown(label)}", fg=colour if coloured else None))
    marks = {0: f"{top:.3g}", _HEIGHT // 2: f"{top / 2:.3g}", _HEIGHT - 1: "0"}
    rows = [f"{marks.get(index, ''):>{_MARGIN - 2}} │{row}" for index, row in enumerate(canvas.plot().splitlines())]
    indent = " " * (_MARGIN - 1)
    return [
        *rows,
        f"{indent}└{'─' * width}",
        f"{indent} 0{f'{steps:,} steps':>{width - 1}}",
        indent + "  ".join(legend),
    ]


def _table(run: Drawing) -> list[str]:
    key_steps = [(start, label) for start, label in run.outline if start < run.steps]
    key_steps.append((run.steps - 1, "last update"))
    if run.position is not None:
        key_steps.append((run.position, "checkpoint"))
    main = next(iter(run.curves))
    rows = [["stage", "step", *(_shown(label.removeprefix(main).strip()) or "rate" for label in run.curves)]]
    for step, label in sorted(key_steps, key=lambda key_step: key_step[0]):
        rows.append([label, f"{step:,}", *(f"{curve(step):.6g}" for curve in run.curves.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return ["", _shown(run.title), *(f"  {line}" for line in lines), *map(_shown, run.notes)]


def render(runs: list[Drawing]) -> str:
    return "\n".join([*_chart(runs), *(line for run in runs for line in _table(run))])
