"""``hf-lr-extras preview``: the flags, and where the curves go."""

import sys
from pathlib import Path

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.curves import FLAGS, Drawing, SavedFlags, drawing, read_saved_flags
from hf_lr_extras.cli.flags import OWN_FLAGS, print_help, read_command_line
from hf_lr_extras.cli.outputs import check_output, write_csv, writing
from hf_lr_extras.plan.agreement import check_schedule_name
from hf_lr_extras.schedules.plot import draw, trace
from hf_lr_extras.settings import unknown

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
    sources, typed = read_command_line(
        argv, lists=("lr_scheduler_type", "train_file", "train_weights", "validation_file", "report_to")
    )
    if "help" in typed:
        sections = {"flags": _OWN_HELP | OWN_FLAGS | {name: _HELP.get(name, "As in training.") for name in FLAGS}}
        return print_help("hf-lr-extras preview [CONFIG or CHECKPOINT ...] [--flag value ...]", _ABOUT, sections)
    outputs, defaults_of = list(map(Path, typed.pop("output", ()))), typed.pop("defaults", None)
    if defaults_of not in (None, "trainer", "pretrain"):
        raise unknown("defaults", defaults_of, ["trainer", "pretrain"])
    for file in outputs:
        check_output(file, [".png", ".svg", ".csv"], sources)

    names = typed.pop("lr_scheduler_type", ())
    for name in names:  # Drawing a stock schedule imports torch, so every name is checked first.
        check_schedule_name(name)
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
        _write(runs, file)


def _write(runs: list[Drawing], file: Path) -> None:
    curves = {label: curve for run in runs for label, curve in run.curves.items()}
    steps = max(run.steps for run in runs)
    if file.suffix.lower() != ".csv":
        lines = {label: trace(curve, run.steps, 1000) for run in runs for label, curve in run.curves.items()}
        with writing(file) as picture:
            draw({"learning rate": lines}, picture, file.suffix[1:].lower())
        return
    if steps <= _EVERY_STEP_UP_TO:
        rows = list(range(steps + 1))
    else:
        rows = sorted({step for curve in curves.values() for step, _ in trace(curve, steps, 2000)})
    header = ["step", *(f"lr {label}" for label in curves)]
    write_csv(file, [header, *([step, *(curve(step) for curve in curves.values())] for step in rows)])
