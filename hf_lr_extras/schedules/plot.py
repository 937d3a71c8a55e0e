"""Points of a curve that keep its extremes, and pictures of them."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from typing import IO

from hf_lr_extras.schedules.base import Schedule
from hf_lr_extras.schedules.lengths import Run
from hf_lr_extras.settings import InputError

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


def trace(curve: Curve, steps: int, columns: int) -> Points:
    """The first, lowest, highest and last point in each of ``columns`` slices of the steps from 0 to ``steps``."""
    points: dict[int, float] = {}
    for start, stop in pairwise(sorted({steps * column // columns for column in range(columns + 1)})):
        # Golden-ratio offsets cannot fall in step with a cycle, which matters for curves that name no turning points.
        tried = {start, stop, *(start + int((stop - start) * (k * _GOLDEN % 1)) for k in range(_SAMPLES))}
        if isinstance(shape := curve.curve if isinstance(curve, Scaled) else curve, Schedule):
            tried.update(t for turn in shape.turning_points(start, stop) for t in (turn - 1, turn) if start < t < stop)
        rates = {step: curve(step) for step in tried}
        for step in (start, stop, min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)):
            points[step] = rates[step]
    return sorted(points.items())


def draw(panels: Mapping[str, Mapping[str, Points]], file: str | PathLike[str] | IO[str], kind: str) -> None:
    """Write a PNG or SVG with one panel for each quantity, each holding labelled lines over the step."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(9, 1 + 2.6 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (quantity, lines) in zip(column, panels.items(), strict=True):
            drawn = [
                axes.plot(
                    [x for x, _ in line],
                    [y for _, y in line],
                    linewidth=1.3,
                    marker="o" if len(line) <= 20 else "",
                    markersize=3,
                )[0]
                for line in lines.values()
            ]
            axes.legend(drawn, list(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            axes.set_ylabel(quantity)
            axes.grid(alpha=0.3)
        column[-1].set_xlabel("step")
        figure.savefig(file, format=kind, dpi=120)


def notebook_svg(schedule: Schedule) -> str:
    """A schedule's picture. What only a run would decide is drawn for a peak of 1 and 10,000 steps."""
    try:
        resolved = schedule.resolve(Run(peak_lr=1.0, steps=10_000))
    except InputError:  # Epochs and tokens need a real run; the notebook then shows the settings as text.
        return ""
    steps = max(int(resolved.outline()[-1][0] * 1.2), 10) if len(resolved.stages()) > 1 else 10_000
    picture = io.StringIO()
    draw({"learning rate": {resolved.name: trace(resolved, steps, 800)}}, picture, "svg")
    return picture.getvalue()
