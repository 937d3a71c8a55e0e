"""The error of forecasts on published loss curves that were not fitted, and the time and memory of the command.

CURVES has the folders 25M and 100M (Luo et al.) and 124M (Schaipp et al.), with a table for each run.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_lr_extras import forecast
from hf_lr_extras.study.forecasting.rates import rates_of_run
from hf_lr_extras.study.runs import read_runs

PEAKS = (0.0005, 0.001, 0.002)
# The law was chosen on 25M, on the shorter runs of 124M, and on these four of its ten shapes at 50,000 steps.
SHAPES_FOR_CHOOSING = ("constant", "cosine", "linear20", "linear60")
FIRST_SCORED_STEP = 1000


class Score(NamedTuple):
    mean_error: float
    final_forecast: float
    final_loss: float
    low: float
    high: float


def scores(fitted: list[Path], tested: list[Path]) -> list[Score]:
    fit, found = forecast(fitted), []
    for run in read_runs(tested):
        logged = run.finite("eval_loss")
        steps, losses = logged.where(logged.steps >= FIRST_SCORED_STEP)
        loss, low, high = (each[steps - 1] for each in fit.predict(rates_of_run(run)))
        found.append(Score(np.abs(loss - losses).mean(), loss[-1], losses[-1], low[-1], high[-1]))
    return found


def row(title: str, found: list[Score]) -> list[object]:
    errors, forecasts, losses, lows, highs = np.array(found).T
    return [
        title,
        len(found),
        f"{errors.mean():.4f}",
        f"{np.abs(forecasts - losses).mean():.4f}",
        f"{losses[forecasts.argmin()] - losses.min():.4f}",
        f"{np.mean((lows <= losses) & (losses <= highs)):.0%}",
        f"{np.mean(highs - lows):.3f}, at most {np.max(highs - lows):.3f}",
    ]


def command_cost(runs: list[Path], steps: int) -> list[object]:
    command = [sys.executable, "-m", "hf_lr_extras", "forecast", *map(str, runs), f"--max_steps={steps}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed.")
    return [f"{steps:,}", f"{usage.ru_utime + usage.ru_stime:.1f}", f"{usage.ru_maxrss / 1024:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, metavar="CURVES")
    curves = parser.parse_args().curves

    def runs_of_124m(shape: str, steps: int, peaks: tuple[float, ...] = PEAKS) -> list[Path]:
        return [file for peak in peaks for file in sorted((curves / "124M").glob(f"{shape}_{peak}_{steps}.csv"))]

    short, long = runs_of_124m("linear20", 15_000), runs_of_124m("*", 50_000)
    # A child's peak memory starts from its parent's, so the command is measured before torch is imported.
    costs = [command_cost(short, steps) for steps in (50_000, 1_000_000)]
    from common import table

    rows = []
    for size in ("25M", "100M"):
        fitted = [curves / size / f"{name}.csv" for name in ("cosine_24000", "constant_24000", "wsdcon_9")]
        rows.append(row(size, scores(fitted, sorted(set((curves / size).glob("*.csv")) - set(fitted)))))
    kept_back = [file for file in long if file.stem.rsplit("_", 2)[0] not in SHAPES_FOR_CHOOSING]
    splits = {
        "124M": (short, long),
        "124M, only the shapes kept back": (short, kept_back),
        "124M, from decays over 60%": (runs_of_124m("linear60", 15_000), long),
        "124M, from two peaks": (short[:2], long),
        "124M, from one run": (short[1:2], long),
        "124M, from one cosine run": (runs_of_124m("cosine_to_tenth", 15_000, (0.001,)), long),
        "124M, from four peaks at 25,000 steps": (runs_of_124m("linear40", 25_000, (0.0001, *PEAKS)), long),
    }
    rows += [row(title, scores(*split)) for title, split in splits.items()]
    errors = ["Mean error, nats", "Final error, nats", "Its pick behind the best, nats"]
    table("Forecasts", ["Curves", "Runs tested", *errors, "Final losses in the range", "Its width, nats"], rows)
    table("The whole command", ["Steps", "CPU time of one thread, s", "Peak memory, MB"], costs)


if __name__ == "__main__":
    main()
