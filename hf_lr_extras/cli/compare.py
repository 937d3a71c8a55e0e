"""``hf-lr-extras compare``."""

import argparse
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.outputs import check_output, write_csv, writing
from hf_lr_extras.schedules.plot import Points, draw
from hf_lr_extras.settings import InputError
from hf_lr_extras.study.metrics import higher_is_better
from hf_lr_extras.study.run_log import TOKENS, RunLog, Series
from hf_lr_extras.study.runs import read_runs

_ABOUT = """Compare the runs of any Trainer: the settings that differ, the results, and the curves overlaid.

example:
  hf-lr-extras compare sweep/* --output sweep.png"""
_RATE_PANEL = "learning rate"
_PANELS = {"loss": "training loss", "eval_loss": "validation loss", "learning_rate": _RATE_PANEL}
_MOST_POINTS_OF_A_LINE = 2000


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "hf-lr-extras compare", description=_ABOUT, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="An output folder, a checkpoint or a table of logs.")
    parser.add_argument("--output", "-o", action="append", default=[], type=Path, help="A .png, .svg or .csv to write.")
    options = parser.parse_args(argv)
    outputs = [file.expanduser() for file in options.output]
    for file in outputs:
        check_output(file, [".png", ".svg", ".csv"], [Path(run).expanduser() for run in options.runs])
    logs = sorted(read_runs(options.runs), key=lambda run: run.divergence is not None)
    if len(logs) > len(ascii_uppercase):
        raise InputError(f"{len(logs)} runs are given, but the limit is {len(ascii_uppercase)}")
    runs = dict(zip(ascii_uppercase, logs, strict=False))

    by_tokens = all(run.finite(TOKENS).values.any() for run in logs)
    panels = {title: lines for metric, title in _PANELS.items() if (lines := _lines(runs, metric, by_tokens))}
    logarithmic = [_RATE_PANEL] if _peaks_differ_widely(panels.get(_RATE_PANEL, {})) else []
    text = []
    for title, lines in panels.items():
        scale: terminal.Scale = "log" if title in logarithmic else "from zero" if title == _RATE_PANEL else "linear"
        text += [title, *terminal.chart(lines, "tokens" if by_tokens else "steps", scale, lettered=True), ""]
    legend = [f"{_label(letter, run)}{f': {run.divergence}' * bool(run.divergence)}" for letter, run in runs.items()]
    terminal.write([*text, *map(terminal.printable, legend), "", *_settings(runs), "", *_results(runs)])

    for file in outputs:
        if file.suffix.lower() == ".csv":
            write_csv(file, _log_rows(logs))
        else:
            with writing(file) as picture:
                draw(panels, picture, file.suffix[1:].lower(), "tokens" if by_tokens else "step", logarithmic)


def _label(letter: str, run: RunLog) -> str:
    return f"{letter} {run.name}{' (diverged)' * bool(run.divergence)}"


def _lines(runs: dict[str, RunLog], metric: str, by_tokens: bool) -> dict[str, Points]:
    top = math.inf if metric == "learning_rate" else _top_of_chart(runs.values(), metric)
    lines = {}
    for letter, run in runs.items():
        steps, values = _part_below(run.finite(metric), top)
        if len(steps):
            kept = np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS_OF_A_LINE).round().astype(int))
            positions = np.interp(steps, *run.finite(TOKENS)).round().astype(int) if by_tokens else steps
            lines[_label(letter, run)] = list(zip(positions[kept].tolist(), values[kept].tolist(), strict=True))
    return lines


def _top_of_chart(runs: Iterable[RunLog], metric: str) -> float:
    """Neither a diverged run nor the first fiftieth of a run counts, since they would flatten all the rest."""
    losses = [run.finite(metric) for run in runs if not run.divergence]
    return max((values[steps >= steps[-1] / 50].max() for steps, values in losses if len(steps)), default=math.inf)


def _part_below(series: Series, top: float) -> Series:
    """From the first value that is below ``top``, until the series rises to ``top`` for good."""
    below = np.flatnonzero(series.values <= top)
    part = slice(below[0], below[-1] + 2) if len(below) else slice(0, 1)
    return Series(series.steps[part], np.minimum(series.values[part], top))


def _peaks_differ_widely(lines: dict[str, Points]) -> bool:
    peaks = [peak for points in lines.values() if (peak := max(rate for _, rate in points)) > 0]
    return bool(peaks) and max(peaks) >= 10 * min(peaks)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A nested setting as one setting for each of its parts, such as ``lr_scheduler_kwargs.phases.2.length``."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(f"{name}.{key}", part)
    else:
        yield name, value


def _settings(runs: dict[str, RunLog]) -> list[str]:
    """The settings that differ. A run that lacks a setting, as every table does, has a blank cell."""
    settings = [dict(leaf for item in run.settings.items() for leaf in _leaves(*item)) for run in runs.values()]
    rows = []
    for key in sorted({key for each in settings for key in each}):
        recorded = [each.get(key) for each in settings if each]
        if any(value != recorded[0] for value in recorded):
            values = (each.get(key) for each in settings)
            rows.append([key, *("" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values)])
    if rows:
        return terminal.folded([["setting", *runs], *rows])
    return ["The settings are the same." if all(settings) else "No recorded setting differs."]


def _results(runs: dict[str, RunLog]) -> list[str]:
    logs = list(runs.values())
    rows = [["result", *runs], ["steps", *(f"{run.last_step:,}" for run in logs)]]
    if any(run.divergence for run in logs):
        rows.append(["state", *("diverged" if run.divergence else "" for run in logs)])
    for metric in _metrics(logs):
        finals = (f"{values[-1]:.5g}" if len(values := run.logged(metric).values) else "" for run in logs)
        rows.append([f"{metric}, final", *finals])
        if (highest := higher_is_better(metric, logs)) is not None:
            rows.append([f"{metric}, best", *(_best(run.finite(metric), highest) for run in logs)])
    return terminal.folded(rows)


def _best(series: Series, highest: bool) -> str:
    if not len(series.values):
        return ""
    index = series.values.argmax() if highest else series.values.argmin()
    return f"{series.values[index]:.5g} at {series.steps[index]:,}"


def _metrics(runs: list[RunLog]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.metrics()))


def _log_rows(runs: list[RunLog]) -> Iterator[list[Any]]:
    """A header, and a row for each step at which a run logged a metric or its rate."""
    columns = [TOKENS, *_metrics(runs), "learning_rate"]
    yield ["run", "step", *columns]
    for run in runs:
        tokens, *others = (dict(zip(*map(np.ndarray.tolist, run.logged(name)), strict=True)) for name in columns)
        for step in sorted({step for by_step in others for step in by_step}):
            yield [
                run.name,
                step,
                round(tokens[step]) if step in tokens else None,
                *(each.get(step) for each in others),
            ]
