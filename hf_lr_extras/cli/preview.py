"""``hf-lr-extras preview``: the flags, and where the curves go."""

import csv
import sys
from pathlib import Path

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.curves import FLAGS, Drawing, SavedFlags, drawing, read_saved_flags
from hf_lr_extras.cli.flags import OWN_FLAGS, print_help, read_command_line
from hf_lr_extras.schedules.plot import draw, trace
from hf_lr_extras.settings import InputError, unknown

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
_OWN_HELP = {
    "output": "A .png, .svg or .csv to write. Also -o.",
    "defaults": "trainer or pretrain: whose defaults fill in. Default: pretrain's for its own flags or a FASTA file.",
}


def main(argv: list[str]) -> None:
    sources, typed = read_command_line(argv, lists=("lr_scheduler_type", "train_file", "validation_file", "report_to"))
    if "help" in typed:
        sections = {"flags": _OWN_HELP | OWN_FLAGS | {name: _HELP.get(name, "As in training.") for name in FLAGS}}
        return print_help("hf-lr-extras preview [CONFIG or CHECKPOINT ...] [--flag value ...]", _ABOUT, sections)
    outputs, defaults_of = list(map(Path, typed.pop("output", ()))), typed.pop("defaults", None)
    if defaults_of not in (None, "trainer", "pretrain"):
        raise unknown("defaults", defaults_of, ["trainer", "pretrain"])
    for file in outputs:
        if file.suffix.lower() not in (".png", ".svg", ".csv"):
            raise InputError(f"output: {file} should end in .png, .svg or .csv")

    names = typed.pop("lr_scheduler_type", ())
    variants = [typed | {"lr_scheduler_type": name} for name in names] or [typed]
    saved = {source: read_saved_flags(source) for source in sources} or {"": SavedFlags({})}
    runs = [
        drawing(flags, variant, source if len(saved) > 1 else None, defaults_of)
        for source, flags in saved.items()
        for variant in variants
    ]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # A pipe's own may lack the chart's dots.
    print(terminal.render(runs))
    for file in outputs:
        try:
            _write(runs, file)
        except OSError as error:
            raise InputError(f"output: cannot write {file}: {error.strerror}") from None
        print(f"Wrote {file}")


def _write(runs: list[Drawing], file: Path) -> None:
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
