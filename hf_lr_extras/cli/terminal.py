"""Curves and their stages as text."""

import shutil
import sys
from collections.abc import Mapping
from itertools import cycle, pairwise

import plotille

from hf_lr_extras.cli.curves import Drawing
from hf_lr_extras.schedules.plot import Points, trace

_COLOURS = ("blue", "red", "green", "magenta", "cyan", "yellow")
_HEIGHT, _MARGIN = 14, 12


def _shown(text: str) -> str:
    """Users' names and patterns, without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _width() -> int:
    return max(min(shutil.get_terminal_size().columns, 140) - _MARGIN - 2, 20)


def _height_at(points: Points, place: float) -> float:
    for (left, before), (right, after) in pairwise(points):
        if left <= place < right:
            return before + (after - before) * (place - left) / (right - left)
    return points[-1][1]


def chart(lines: Mapping[str, Points], unit: str, from_zero: bool = True, lettered: bool = True) -> list[str]:
    """With ``lettered``, each line carries its label's first letter at places of its own, so equal ones all show."""
    width, values = _width(), [value for points in lines.values() for _, value in points]
    right = max(position for points in lines.values() for position, _ in points) or 1
    bottom = 0.0 if from_zero else min(values)
    top = max(values) if max(values) > bottom else bottom + 1
    # A dot on the upper or right edge would fall off the canvas.
    canvas = plotille.Canvas(width, _HEIGHT, 0, bottom, right * 1.001, top + (top - bottom) * 0.001)
    colours = [colour if sys.stdout.isatty() else None for colour, _ in zip(cycle(_COLOURS), lines)]
    for points, colour in zip(lines.values(), colours, strict=True):
        for start, end in pairwise([points[0], *points]):
            canvas.line(*start, *end, color=colour)
    for number, ((label, points), colour) in enumerate(zip(lines.items(), colours, strict=True) if lettered else ()):
        places = [right * (column + 0.5) / width for column in range(2 * number, width, max(2 * len(lines), 12))]
        (first, _), (last, _) = points[0], points[-1]
        for place in [each for each in places if first <= each <= last] or [max(last - number * right / width, 0)]:
            canvas.point(place, _height_at(points, place), color=colour, marker=label[0])
    marks = {0: f"{top:.3g}", _HEIGHT // 2: f"{(top + bottom) / 2:.3g}", _HEIGHT - 1: f"{bottom:.3g}"}
    rows = [f"{marks.get(index, ''):>{_MARGIN - 2}} │{row}" for index, row in enumerate(canvas.plot().splitlines())]
    legend = (plotille.color(f"── {_shown(label)}", fg=colour) for label, colour in zip(lines, colours, strict=True))
    indent = " " * (_MARGIN - 1)
    return [
        *rows,
        f"{indent}└{'─' * width}",
        f"{indent} 0{f'{right:,} {unit}':>{width - 1}}",
        indent + "  ".join(legend),
    ]


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    rows = [list(map(_shown, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows]


def _table(run: Drawing) -> list[str]:
    key_steps = [(start, label) for start, label in run.outline if start < run.steps]
    key_steps.append((run.steps - 1, "last update"))
    if run.position is not None:
        key_steps.append((run.position, "checkpoint"))
    main = next(iter(run.curves))
    rows = [["stage", "step", *(_shown(label.removeprefix(main).strip()) or "rate" for label in run.curves)]]
    for step, label in sorted(key_steps, key=lambda key_step: key_step[0]):
        rows.append([label, f"{step:,}", *(f"{curve(step):.6g}" for curve in run.curves.values())])
    return ["", _shown(run.title), *(f"  {line}" for line in aligned(rows)), *map(_shown, run.notes)]


def render(runs: list[Drawing]) -> str:
    lines = {label: trace(curve, run.steps, 4 * _width()) for run in runs for label, curve in run.curves.items()}
    return "\n".join([*chart(lines, "steps", lettered=False), *(line for run in runs for line in _table(run))])
