"""Forecast against outcome on runs of our own: a small protein model and a small language model.

For each model: fit three short runs, then train the recommendation and the usual schedules for three times as long.
Each usual schedule is trained at all three peaks with the first seed, and at its best one with the other seeds.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import hardware, table
from forecast_training import LanguageModel, ProteinModel, trained
from matplotlib.figure import Figure

from hf_lr_extras import forecast
from hf_lr_extras.study.forecasting.api import Forecast
from hf_lr_extras.study.forecasting.ranges import LossForecast
from hf_lr_extras.study.run_log import Series
from hf_lr_extras.study.runs import read_runs

SHORT_RUN = {"lr_scheduler_type": "wsd", "max_steps": 600, "warmup_steps": 50, "eval_steps": 30, "seed": 1}
LONG_RUN = {"max_steps": 1800, "warmup_steps": 50, "eval_steps": 150}
USUAL_SCHEDULES, SEEDS = ("linear", "cosine", "esm2"), (1, 2, 3)


class Outcome(NamedTuple):
    flags: dict
    forecast: LossForecast
    by_seed: list[Series]

    def final_losses(self) -> list[float]:
        return [series.values[-1] for series in self.by_seed]


def close_loop(model: ProteinModel | LanguageModel, work_dir: Path) -> tuple[Forecast, dict[str, Outcome]]:
    def losses(flags: dict, seed: int) -> Series:
        [run] = read_runs([trained(model, work_dir, LONG_RUN | flags | {"seed": seed})])
        return run.finite("eval_loss")

    fit = forecast([trained(model, work_dir, SHORT_RUN | {"learning_rate": peak}) for peak in model.peaks])
    chosen = {"recommended": fit.recommend(LONG_RUN["max_steps"])}
    for name in USUAL_SCHEDULES:
        tried = [LONG_RUN | {"lr_scheduler_type": name, "learning_rate": peak} for peak in model.peaks]
        chosen[name] = min(tried, key=lambda flags: losses(flags, SEEDS[0]).values[-1])
    return fit, {
        name: Outcome(flags, fit.predict(flags), [losses(flags, seed) for seed in SEEDS])
        for name, flags in chosen.items()
    }


def print_table(title: str, outcomes: dict[str, Outcome]) -> None:
    rows = []
    for name, outcome in outcomes.items():
        loss, low, high = (each[-1] for each in outcome.forecast)
        finals = outcome.final_losses()
        figures = [f"{loss:.4f}", f"{low:.4f} to {high:.4f}", f"{np.mean(finals):.4f}"]
        rows.append([name, outcome.flags["learning_rate"], *figures, ", ".join(f"{each:.4f}" for each in finals)])
    header = ["Schedule", "Peak", "Forecast, nats", "90% range, nats", "Outcome, nats", "By seed, nats"]
    table(f"{title}: {outcomes['recommended'].flags}", header, rows)


def draw_loop(curve_axes, final_axes, title: str, fit: Forecast, outcomes: dict[str, Outcome]) -> None:
    for index, curve in enumerate(fit.evidence.curves):
        curve_axes.plot(*curve.loss, color="0.5", linewidth=1, label=None if index else "three short runs")
    recommended = outcomes["recommended"]
    loss, low, high = recommended.forecast
    steps = np.arange(1, len(loss) + 1)
    curve_axes.plot(steps, loss, color="C0", label="forecast for the recommendation")
    curve_axes.fill_between(
        steps, low, high, where=steps > 100, color="C0", alpha=0.2, linewidth=0, label="its 90% range"
    )
    for index, series in enumerate(recommended.by_seed):
        curve_axes.plot(*series, ".", color="C1", label=None if index else "outcome, three seeds")
    units, bottom = fit.evidence.units, min(low[-1], *recommended.final_losses())
    curve_axes.set_ylim(bottom - 0.05 * units.fall, units.lowest_loss + 0.6 * units.fall)
    curve_axes.set(title=title, xlabel="step", ylabel="validation loss, nats")
    curve_axes.legend(frameon=False)

    for place, outcome in enumerate(outcomes.values()):
        loss, low, high = (each[-1] for each in outcome.forecast)
        final_axes.errorbar(place - 0.1, loss, [[loss - low], [high - loss]], fmt="o", color="C0", capsize=3)
        final_axes.plot([place + 0.1] * len(SEEDS), outcome.final_losses(), ".", color="C1")
    final_axes.set_xticks(range(len(outcomes)), list(outcomes))
    final_axes.set(title=f"At step {LONG_RUN['max_steps']:,}", xlim=(-0.5, len(outcomes) - 0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_file", type=Path, required=True, help="Proteins.")
    parser.add_argument("--validation_file", type=Path, required=True, help="Other proteins.")
    parser.add_argument("--text_file", type=Path, required=True, help="2 MB of text or more.")
    parser.add_argument("--work_dir", type=Path, required=True, help="Finished runs are kept here and not repeated.")
    options = parser.parse_args()
    models = {
        "Language model": LanguageModel(options.text_file),
        "Protein model": ProteinModel(options.train_file, options.validation_file),
    }
    print(hardware())
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for (title, model), row in zip(models.items(), figure.subplots(2, 2, width_ratios=[3, 2]), strict=True):
        with redirect_stdout(sys.stderr):
            fit, outcomes = close_loop(model, options.work_dir)
        print_table(title, outcomes)
        draw_loop(*row, title, fit, outcomes)
    figure.savefig(options.work_dir / "forecast.png", dpi=100)


if __name__ == "__main__":
    main()
