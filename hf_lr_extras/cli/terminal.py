"""Charts and tables as text."""

import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle, pairwise, zip_longest
from typing import Literal

import plotille

from hf_lr_extras.cli.curves import Drawing
from hf_lr_extras.schedules.plot import Points, log_axis_bottom, trace

Scale = Literal["linear", "from zero", "log"]
_COLOURS = ("blue", "red", "green", "magenta", "cyan", "yellow")
_HEIGHT, _MARGIN, _WIDEST_CELL = 14, 12, 32


def write(lines: Iterable[str]) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # A pipe's encoding may lack a chart's dots.
    print("\n".join(lines))


def printable(text: str) -> str:
    """Users' names and patterns, without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _page_width() -> int:
    return min(shutil.get_terminal_size().columns, 140)


def _chart_width() -> int:
    return max(_page_width() - _MARGIN - 2, 20)


def _height_at(points: Points, place: float) -> float:
    for (left, before), (right, after) in pairwise(points):
        if left <= place < right:
            return before + (after - before) * (place - left) / (right - left)
    return points[-1][1]


def chart(lines: Mapping[str, Points], unit: str, scale: Scale, lettered: bool = False) -> list[str]:
    """The lines over a legend; or, if ``lettered``, each marked with its label's first letter in place of a legend.

    Each line's letters have columns of their own, so that equal lines all show.
    """
    if scale == "log":
        lowest = log_axis_bottom(lines)
        lines = {label: [(x, math.log10(max(y, lowest))) for x, y in points] for label, points in lines.items()}
    width, values = _chart_width(), [value for points in lines.values() for _, value in points]
    right = max(position for points in lines.values() for position, _ in points) or 1
    bottom = 0.0 if scale == "from zero" else min(values)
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
    heights = {0: top, _HEIGHT // 2: (top + bottom) / 2, _HEIGHT - 1: bottom}
    marks = {row: f"{10**height if scale == 'log' else height:.3g}" for row, height in heights.items()}
    rows = [f"{marks.get(index, ''):>{_MARGIN - 2}} │{row}" for index, row in enumerate(canvas.plot().splitlines())]
    indent = " " * (_MARGIN - 1)
    rows += [f"{indent}└{'─' * width}", f"{indent} 0{f'{right:,} {unit}':>{width - 1}}"]
    legend = (plotille.color(f"── {printable(label)}", fg=colour) for label, colour in zip(lines, colours, strict=True))
    return rows if lettered else [*rows, *(indent + entry for entry in legend)]


def aligned(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([label.ljust(first), *map(str.rjust, cells, others)]).rstrip() for label, *cells in rows]


def folded(rows: list[list[str]]) -> list[str]:
    """A table that fits the terminal: long cells take several lines, and further columns go into a table below."""
    wrapped: list[tuple[str, ...]] = []
    for label, *cells in rows:
        cell_lines = (textwrap.wrap(cell, _WIDEST_CELL) for cell in cells)
        wrapped += zip_longest([label], *cell_lines, fillvalue="")
    labels, *columns = zip(*wrapped, strict=True)
    blocks, room = [], 0
    for column in columns:
        width = 2 + max(map(len, column))
        if width > room:
            blocks.append([labels])
            room = _page_width() - max(map(len, labels))
        blocks[-1].append(column)
        room -= width
    return [line for block in blocks for line in ("", *aligned(list(map(list, zip(*block, strict=True)))))][1:]


def _stage_table(run: Drawing) -> list[str]:
    key_steps = [(start, label) for start, label in run.outline if start < run.steps]
    key_steps.append((run.steps - 1, "last update"))
    if run.position is not None:
        key_steps.append((run.position, "checkpoint"))
    main = next(iter(run.curves))
    rows = [["stage", "step", *(printable(label.removeprefix(main).strip()) or "rate" for label in run.curves)]]
    for step, label in sorted(key_steps, key=lambda key_step: key_step[0]):
        rows.append([label, f"{step:,}", *(f"{curve(step):.6g}" for curve in run.curves.values())])
    return ["", printable(run.title), *(f"  {line}" for line in aligned(rows)), *map(printable, run.notes)]


def render(runs: list[Drawing]) -> str:
    lines = {label: trace(curve, run.steps, 4 * _chart_width()) for run in runs for label, curve in run.curves.items()}
    return "\n".join([*chart(lines, "steps", "from zero"), *(line for run in runs for line in _stage_table(run))])
