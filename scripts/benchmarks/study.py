"""The CPU time of forecast, compare and average on small, usual and large inputs.

CURVES is as for forecast_curves.py. The long logs are its curves, joined by straight lines and with noise added.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from common import hardware, table, watched
from safetensors.numpy import save_file

from hf_lr_extras import forecast


def published_runs(curves: Path, count: int) -> list[Path]:
    """The first three are a sweep of one schedule over three peaks."""
    shapes = [f"linear{share}" for share in (20, 10, 40, 60, 80, 90)] + ["sqrt20", "cosine", "cosine_to_tenth"]
    names = product((15_000, 25_000), shapes, (0.0005, 0.001, 0.002))
    runs = (curves / f"124M/{shape}_{peak}_{steps}.csv" for steps, shape, peak in names)
    return [run for run in runs if run.exists()][:count]


def long_log(curves: Path, rows: int, folder: Path) -> Path:
    """A table with a row for each step."""
    published = np.genfromtxt(curves / "124M/cosine_0.001_50000.csv", delimiter=",", skip_header=2)
    steps = np.arange(1, rows + 1)
    rates, losses = (np.interp(steps * 50_000 / rows, published[:, 0], published[:, column]) for column in (1, 2))
    losses += np.random.default_rng(0).normal(0, 0.02, rows)
    path = folder / f"{rows}.csv"
    np.savetxt(path, np.c_[steps, rates, losses], "%d,%.6g,%.5f", header="step,learning_rate,loss", comments="")
    return path


def as_trainer_folder(log: Path) -> Path:
    rows = np.loadtxt(log, delimiter=",", skiprows=1).tolist()
    history = [{"step": int(step), "learning_rate": rate, "loss": loss, "grad_norm": 1.0} for step, rate, loss in rows]
    (folder := log.with_suffix("")).mkdir()
    state = {"global_step": len(rows), "max_steps": len(rows), "log_history": history}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def saved_model(folder: Path, tensors: int, width: int) -> Path:
    folder.mkdir()
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32)
    save_file({f"layers.{index}.weight": weight for index in range(tensors)}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def call_seconds(function: Callable[[], object]) -> str:
    start = time.process_time()
    function()
    return f"{time.process_time() - start:.2f}"


def command_cost(*words: object) -> list[str]:
    """The CPU seconds and the private MiB of a command, from the start of Python."""
    before = os.times()
    _, memory = watched("-m", "hf_lr_extras", *words)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return [f"{seconds:.2f}", f"{max(memory) / 2**20:.0f}"]


def inputs(curves: Path, folder: Path, counts: list[int]) -> dict[str, list[Path]]:
    logs = {rows: long_log(curves, rows, folder) for rows in (50_000, 500_000)}
    return (
        {f"published runs: {count}": published_runs(curves, count) for count in counts}
        | {f"a table of {rows:,} rows": [log] for rows, log in logs.items()}
        | {f"a folder with {rows:,} logs": [as_trainer_folder(log)] for rows, log in logs.items()}
    )


def functions(curves: Path, folder: Path) -> None:
    fit = forecast(published_runs(curves, 3))
    fits = inputs(curves, folder, [1, 3, 30]).items()
    table("forecast()", ["", "CPU s"], [[name, call_seconds(partial(forecast, runs))] for name, runs in fits])
    rows = []
    for steps in (10**4, 10**5, 10**6, 10**7):
        flags = {"lr_scheduler_type": "cosine", "learning_rate": 1e-3, "warmup_steps": 300}
        calls = partial(fit.predict, flags, steps), partial(fit.recommend, steps)
        rows.append([f"{steps:,}", *map(call_seconds, calls)])
    table("From three runs", ["max_steps", "predict, CPU s", "recommend, CPU s"], rows)


def forecasts(curves: Path, folder: Path) -> None:
    cases = [(3, 10**5, kind) for kind in ("yaml", "csv", "png", "svg")]
    cases += [(3, 10**4, "png"), (3, 10**6, "png"), (3, 10**7, "png"), (30, 10**5, "png")]
    rows = []
    for count, steps, kind in cases:
        flags = f"--max_steps={steps}", f"--output={folder}/forecast.{kind}"
        rows.append([count, f"{steps:,}", kind, *command_cost("forecast", *published_runs(curves, count), *flags)])
    table("The command forecast", ["runs", "max_steps", "output", "CPU s", "private MiB"], rows)


def comparisons(curves: Path, folder: Path) -> None:
    rows = [
        [name, kind, *command_cost("compare", *runs, f"--output={folder}/comparison.{kind}")]
        for name, runs in inputs(curves, folder, [3, 26]).items()
        for kind in ("csv", "png")
    ]
    table("The command compare", ["", "output", "CPU s", "private MiB"], rows)


def averages(curves: Path, folder: Path) -> None:
    rows = []
    for count, tensors, width in [(3, 30, 64), (3, 300, 400), (30, 300, 400), (3, 30, 2000), (3, 3000, 64)]:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            models = [saved_model(Path(name, "model"), tensors, width)] * count
            cost = command_cost("average", *models, f"--output_dir={name}/mean")
        rows.append([count, tensors, f"{tensors * width**2 / 1e6:.1f}M", *cost])
    table("The command average", ["models", "tensors", "parameters", "CPU s", "private MiB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (functions, forecasts, comparisons, averages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, metavar="CURVES")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"\n## Studies ({hardware()})")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](arguments.curves, Path(scratch))
