"""Points of a curve that keep its extremes, and pictures of them."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

Curve = Callable[[int], float]
Points = list[tuple[int, float]]

_SAMPLES = 16
_GOLDEN = 0.6180339887498949


@dataclass(frozen=True)
class Scaled:
    """A curve times a factor that changes slowly, if at all."""

    curve: Curve
    factor: Curve

    def __call__(self, step: int) -> float:
        return self.curve(step) * self.factor(step)

    def turning_points(self, start: int, stop: int) -> Iterable[int]:
        return turning_points(self.curve, start, stop)


def turning_points(curve: Curve, start: int, stop: int) -> Iterable[int]:
    return curve.turning_points(start, stop) if hasattr(curve, "turning_points") else ()


def trace(curve: Curve, steps: int, columns: int) -> Points:
    """The first, lowest, highest and last point in each of ``columns`` slices of the steps from 0 to ``steps``."""
    points: dict[int, float] = {}
    for start, stop in pairwise(sorted({steps * column // columns for column in range(columns + 1)})):
        # Samples at golden-ratio offsets do not alias with a periodic curve that lists no turning points.
        tried = {start, stop, *(start + int((stop - start) * (k * _GOLDEN % 1)) for k in range(_SAMPLES))}
        tried.update(
            step for turn in turning_points(curve, start, stop) for step in (turn - 1, turn) if start < step < stop
        )
        rates = {step: curve(step) for step in tried}
        for step in (start, stop, min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)):
            points[step] = rates[step]
    return sorted(points.items())


def log_axis_bottom(lines: Mapping[str, Points]) -> float:
    """Where a logarithmic axis of rates starts. Rates fall to 0, so the lowest peak decides, not the lowest rate."""
    return min(peak for points in lines.values() if (peak := max(rate for _, rate in points)) > 0) / 30


@contextmanager
def picture_of_panels(
    quantities: Sequence[str], file: Any, kind: str, x_label: str = "step", heights: Sequence[float] | None = None
) -> Iterator[Any]:
    """Matplotlib axes, one above the other, which are then written as a PNG or SVG. Labels are drawn as plain text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = heights or [1] * len(quantities)
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(7.5, 1 + 2.6 * sum(heights)), layout="constrained")
        column = figure.subplots(len(quantities), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, quantity in zip(column, quantities, strict=True):
            axes.set_ylabel(quantity)
            axes.grid(alpha=0.3)
        column[-1].set_xlabel(x_label)
        yield column
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight")  # The picture grows to hold the legend.


def place_legend(axes: Any, lines_by_label: Mapping[str, Any]) -> None:
    """Put a legend to the right of the panels."""
    labels = [textwrap.fill(label, 90, max_lines=4) for label in lines_by_label]
    axes.figure.legend(list(lines_by_label.values()), labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def line_styles(count: int) -> list[dict[str, Any]]:
    """A different style for each line. Up to ten lines get thinner in turn, so that equal curves all show."""
    from matplotlib import colormaps

    if count <= 10:
        thinning = min(1.3, 4 / max(count, 1))
        return [{"color": f"C{index}", "linewidth": 1.2 + thinning * (count - 1 - index)} for index in range(count)]
    dashes = ("-", "--", ":")  # Neighbours on the colour map are alike, so their dashes differ.
    return [
        {"color": colormaps["turbo"](index / (count - 1)), "linestyle": dashes[index % 3]} for index in range(count)
    ]


def draw(
    panels: Mapping[str, Mapping[str, Points]],
    file: Any,
    kind: str,
    x_label: str = "step",
    logarithmic: Collection[str] = (),
) -> None:
    """Write a PNG or SVG with a panel of labelled lines for each quantity. A label looks the same in every panel."""
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    styles, drawn = dict(zip(labels, line_styles(len(labels)), strict=True)), {}
    with picture_of_panels(list(panels), file, kind, x_label) as column:
        for axes, (quantity, lines) in zip(column, panels.items(), strict=True):
            for label, points in lines.items():
                style = styles[label]
                dots = {"marker": "o", "markersize": 2 + 1.5 * style.get("linewidth", 1)} if len(points) <= 20 else {}
                [drawn[label]] = axes.plot([x for x, _ in points], [y for _, y in points], **style, **dots)
            if quantity in logarithmic:
                axes.set_yscale("log")
                axes.set_ylim(bottom=log_axis_bottom(lines))
                # The default labels are mathematical markup, which is switched off here.
                axes.yaxis.set_major_formatter("{x:g}")
                axes.minorticks_off()
        place_legend(column[0], drawn)
