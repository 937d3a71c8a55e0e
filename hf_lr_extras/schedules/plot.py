"""Points of a curve that keep its extremes, and pictures of them."""

from collections.abc import Callable, Iterable, Mapping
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
        # Golden-ratio offsets cannot fall in step with a cycle, which matters for curves that name no turning points.
        tried = {start, stop, *(start + int((stop - start) * (k * _GOLDEN % 1)) for k in range(_SAMPLES))}
        tried.update(
            step for turn in turning_points(curve, start, stop) for step in (turn - 1, turn) if start < step < stop
        )
        rates = {step: curve(step) for step in tried}
        for step in (start, stop, min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)):
            points[step] = rates[step]
    return sorted(points.items())


def draw(panels: Mapping[str, Mapping[str, Points]], file: Any, kind: str, x_label: str = "step") -> None:
    """Write a PNG or SVG with one panel for each quantity, each holding labelled lines.

    Each line is drawn thinner than the one before, so that it cannot hide an equal one.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(9, 1 + 2.6 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        colours: dict[str, str] = {}
        for axes, (quantity, lines) in zip(column, panels.items(), strict=True):
            drawn = []
            for number, (label, points) in enumerate(lines.items()):
                thickness = 1.2 + min(0.9, 3.6 / len(lines)) * (len(lines) - 1 - number)
                style: dict[str, Any] = {"marker": "o" if len(points) <= 20 else "", "markersize": 2 + 1.5 * thickness}
                style |= {"color": colours.setdefault(label, f"C{len(colours)}"), "linewidth": thickness}
                drawn += axes.plot([x for x, _ in points], [y for _, y in points], **style)
            axes.legend(drawn, list(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            axes.set_ylabel(quantity)
            axes.grid(alpha=0.3)
        column[-1].set_xlabel(x_label)
        figure.savefig(file, format=kind, dpi=120)
