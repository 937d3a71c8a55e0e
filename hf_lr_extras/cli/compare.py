"""``hf-lr-extras compare``."""

import argparse
import json
import sys
from pathlib import Path
from string import ascii_uppercase

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.outputs import check_output, write_csv, writing
from hf_lr_extras.schedules.plot import draw
from hf_lr_extras.settings import InputError
from hf_lr_extras.study.runs import Run, read_run

_ABOUT = """Compare the output folders of any Trainer: the settings that differ, the results, and the curves overlaid.

example:
  hf-lr-extras compare sweep/* --output sweep.png"""
_TOKENS = "num_input_tokens_seen"
_PANELS = {"loss": "training loss", "eval_loss": "validation loss", "learning_rate": "learning rate"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "hf-lr-extras compare", description=_ABOUT, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="An output folder or a checkpoint.")
    parser.add_argument("--output", "-o", action="append", default=[], type=Path, help="A .png, .svg or .csv to write.")
    options = parser.parse_args(argv)
    for file in options.output:
        check_output(file, [".png", ".svg", ".csv"])
    if len(options.runs) > len(ascii_uppercase):
        raise InputError(f"{len(options.runs)} runs are given, but the limit is {len(ascii_uppercase)}")
    runs = dict(zip(ascii_uppercase, map(read_run, options.runs), strict=False))

    counts_tokens = all(_TOKENS in entry for run in runs.values() for entry in run.history)
    axis, unit = (_TOKENS, "tokens") if counts_tokens else ("step", "steps")
    panels = {
        title: lines
        for metric, title in _PANELS.items()
        if (lines := {f"{letter} {run.name}": line for letter, run in runs.items() if (line := run.line(metric, axis))})
    }
    text = [
        line
        for title, lines in panels.items()
        for line in (title, *terminal.chart(lines, unit, from_zero="rate" in title), "")
    ]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # A pipe's own may lack the chart's dots.
    print("\n".join([*text, *_settings(runs), "", *_results(runs)]))

    for file in options.output:
        if file.suffix.lower() == ".csv":
            metrics = [*dict.fromkeys(name for run in runs.values() for name in run.metrics()), "learning_rate"]
            entries = (
                (run.name, entry) for run in runs.values() for entry in run.history if entry.keys() & set(metrics)
            )
            columns = ["step", _TOKENS, *metrics]
            write_csv(file, [["run", *columns], *([name, *map(entry.get, columns)] for name, entry in entries)])
        else:
            with writing(file) as picture:
                draw(panels, picture, file.suffix[1:].lower(), unit.removesuffix("s") if axis == "step" else unit)


def _settings(runs: dict[str, Run]) -> list[str]:
    """A setting that only some runs' classes have counts where it is set."""
    rows = []
    for key in sorted({key for run in runs.values() for key in run.settings}):
        values = [run.settings.get(key) for run in runs.values()]
        if any(value != values[0] for value in values):
            rows.append([key, *("" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values)])
    return terminal.aligned([["setting", *runs], *rows]) if rows else ["The settings are the same."]


def _results(runs: dict[str, Run]) -> list[str]:
    rows = [["result", *runs], ["steps", *(f"{run.history[-1]['step']:,}" for run in runs.values())]]
    for metric in dict.fromkeys(name for run in runs.values() for name in run.metrics()):
        final, best = [f"{metric}, final"], [f"{metric}, best"]
        for run in runs.values():
            line = run.line(metric)
            final.append(f"{line[-1][1]:.5g}" if line else "")
            best.append("{1:.5g} at {0:,}".format(*run.best(metric)) if line else "")
        rows += [final, best]
    return terminal.aligned(rows)
