"""``hf-lr-extras preview``: the flags, and where the curves go."""

import argparse
import csv
import sys
from pathlib import Path
from typing import Any

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.flags import add_plugin_flag, run_plugins
from hf_lr_extras.cli.planned import FLAGS, Planned, plan, read_source
from hf_lr_extras.schedules.plot import draw, trace
from hf_lr_extras.settings import InputError, present

_EVERY_STEP_UP_TO = 100_000
_ABOUT = """Draw the learning rate that a run will use. Flags override the files, as in training.

examples:
  hf-lr-extras preview --lr_scheduler_type esm2 warmup_cosine --learning_rate 4e-4 --max_steps 500000
  hf-lr-extras preview run.yaml out/checkpoint-2000 --output rates.png"""
_HELP = {
    "lr_scheduler_type": "One or more schedules, ours or stock.",
    "max_steps": "The length of the run.",
    "steps_per_epoch": "Needed for lengths in epochs, since preview reads no data.",
    "model_size": "Start from the defaults of this ESM-2 preset.",
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "hf-lr-extras preview",
        "%(prog)s [CONFIG or CHECKPOINT ...] [flags]",
        _ABOUT,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", action="append", default=[], metavar="PATH", help="Or as the first arguments.")
    parser.add_argument("--output", "-o", action="append", default=[], type=Path, help="A .png, .svg or .csv to write.")
    whose = (
        "Whose defaults fill in for flags that are not given. Default: pretrain's for its own flags or a FASTA file."
    )
    parser.add_argument("--defaults", choices=["trainer", "pretrain"], help=whose)
    parser.add_argument("--train_file", "--train-file", nargs="*", help=argparse.SUPPRESS)  # It tells whose they are.
    add_plugin_flag(parser)
    for name in FLAGS:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        several = "+" if name == "lr_scheduler_type" else None
        parser.add_argument(*spellings, nargs=several, metavar="X", help=_HELP.get(name, "As in training."))
    leading = next((index for index, word in enumerate(argv) if word.startswith("-")), len(argv))
    options, rest = parser.parse_known_args(argv[leading:])
    run_plugins(options.plugin)
    for file in options.output:
        if file.suffix.lower() not in (".png", ".svg", ".csv"):
            raise InputError(f"output: {file} should end in .png, .svg or .csv")
    if rest and not rest[0].startswith("--"):
        raise InputError(f"{rest[0]} follows no flag; files and checkpoints come before the flags")

    # Other training flags are passed on, to be checked for typos.
    typed: dict[str, Any] = {word[2:].partition("=")[0].replace("-", "_"): True for word in rest if word[:2] == "--"}
    typed |= present({name: getattr(options, name) for name in (*FLAGS, "train_file")})
    names = typed.pop("lr_scheduler_type", None) or [None]
    sources = [*argv[:leading], *options.config] or [None]
    runs = [
        plan(
            read_source(source),
            typed | ({"lr_scheduler_type": name} if name else {}),
            source if len(sources) > 1 else None,
            options.defaults,
        )
        for source in sources
        for name in names
    ]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # A pipe's own may lack the chart's dots.
    print(terminal.render(runs))
    for file in options.output:
        try:
            _write(runs, file)
        except OSError as error:
            raise InputError(f"output: cannot write {file}: {error.strerror}") from None
        print(f"Wrote {file}")


def _write(runs: list[Planned], file: Path) -> None:
    curves = {label: curve for run in runs for label, curve in run.curves.items()}
    steps = max(run.steps for run in runs)
    if file.suffix.lower() != ".csv":
        lines = {label: trace(curve, run.steps, 1000) for run in runs for label, curve in run.curves.items()}
        draw({"learning rate": lines}, file, file.suffix[1:].lower())
        return
    if steps <= _EVERY_STEP_UP_TO:
        rows = list(range(steps + 1))
    else:
        rows = sorted({step for curve in curves.values() for step, _ in trace(curve, steps, 2000)})
    with file.open("w", newline="", encoding="utf-8") as handle:
        writer = csv.writer(handle)
        writer.writerow(["step", *(f"lr {label}" for label in curves)])  # The prefix keeps a name from being a formula.
        writer.writerows([step, *(curve(step) for curve in curves.values())] for step in rows)
