"""``hf-lr-extras forecast``."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from hf_lr_extras.cli import terminal
from hf_lr_extras.cli.curves import SavedFlags, drawing, read_saved_flags
from hf_lr_extras.cli.flags import OWN_FLAGS, print_help, read_command_line
from hf_lr_extras.cli.outputs import check_output, write_csv, writing
from hf_lr_extras.plan.agreement import check_schedule_name
from hf_lr_extras.plan.flags import parse_length_flag
from hf_lr_extras.schedules import SCHEDULES, make_schedule
from hf_lr_extras.schedules.lengths import parse_warmup_flag
from hf_lr_extras.settings import InputError, NonNegative, converted, parse_mapping, unknown
from hf_lr_extras.study.forecasting.api import Forecast, forecast
from hf_lr_extras.study.forecasting.picture import ForecastLine, draw_forecasts
from hf_lr_extras.study.forecasting.recommending import Recommendation, best_run_stretched
from hf_lr_extras.trainer.checkpoints import store

_ABOUT = """Fit the losses of a few short runs, forecast longer ones under other schedules, and recommend the best.
A RUN is an output folder, a checkpoint, or a table with step, learning_rate and the metric.
A CONFIG is a YAML or JSON file of training flags, whose schedule is ranked too.

examples:
  hf-lr-extras forecast sweep/* --max_steps 50000 --output forecast.png --output best.yaml
  hf-lr-extras forecast export.csv mine.yaml --max_steps 50000 --lr_scheduler_type cosine --learning_rate 1e-3"""
_OWN_HELP = {
    "max_steps": "The length to forecast: steps, or epochs or tokens if the runs recorded them.",
    "metric": "The loss to fit. Default: eval_loss if every run has it, otherwise loss.",
    "output": "A picture (.png, .svg), the forecasts (.csv) or the recommended flags (.yaml) to write. Also -o.",
}
_CANDIDATE_HELP = {
    "lr_scheduler_type": "One or more schedules, ours or stock.",
    "lr_scheduler_kwargs": "As in training.",
    "learning_rate": "Default: the recommended one.",
    "warmup_steps": "Default: the recommended one.",
}
_RECOMMENDED = "recommended"


def main(argv: list[str]) -> None:
    sources, typed = read_command_line(argv, lists=["lr_scheduler_type"])
    if "help" in typed:
        sections = {"flags": _OWN_HELP | OWN_FLAGS, "schedules of your own to rank": _CANDIDATE_HELP}
        return print_help(
            "hf-lr-extras forecast RUN... [CONFIG ...] --max_steps N [--flag value ...]", _ABOUT, sections
        )
    _check_flags(typed)
    outputs = [Path(file).expanduser() for file in typed.pop("output", ())]
    for file in outputs:
        check_output(file, [".png", ".svg", ".csv", ".yaml", ".yml"], [Path(each).expanduser() for each in sources])
    configs = {source: read_saved_flags(source) for source in sources if _is_config(Path(source))}

    fit = forecast([source for source in sources if source not in configs], typed.pop("metric", None))
    recommendation = fit.search(typed.pop("max_steps"))
    lines = _usual_lines(fit, recommendation) | _own_lines(fit, recommendation.flags, configs, typed)
    ranked = dict(sorted(lines.items(), key=lambda item: (_may_diverge(item[1]), item[1].forecast.loss[-1])))
    terminal.write([*_backtest_table(fit), "", *_ranking_table(fit, ranked), "", *_advice(recommendation)])
    for file in outputs:
        _write(file, fit, ranked, recommendation.flags)


def _check_flags(typed: dict[str, Any]) -> None:
    """Refuse bad names and values before the runs are fitted, which takes seconds."""
    for name, value in typed.items():
        if name not in _OWN_HELP | _CANDIDATE_HELP:
            raise unknown("flag", name, _OWN_HELP | _CANDIDATE_HELP)
        if value is True:
            raise InputError(f"--{name} needs a value")
    if "max_steps" not in typed:
        raise InputError("give --max_steps, the length of the run to forecast")
    parse_length_flag("max_steps", typed["max_steps"])
    parse_warmup_flag(typed.get("warmup_steps", 0))
    converted("learning_rate", NonNegative, typed.get("learning_rate", 0))
    parse_mapping(typed.get("lr_scheduler_kwargs"), "lr_scheduler_kwargs")
    for name in typed.get("lr_scheduler_type", ()):
        check_schedule_name(name)


def _is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".json") and path.name != store.TRAINER_STATE


def _may_diverge(line: ForecastLine) -> bool:
    return bool(np.isinf(line.forecast.high[-1]))


def _usual_lines(fit: Forecast, recommendation: Recommendation) -> dict[str, ForecastLine]:
    usual = {flags["lr_scheduler_type"]: flags for flags in recommendation.usual_flags}
    candidates = {_RECOMMENDED: recommendation.flags, **usual}
    lines = {label: ForecastLine.of(fit, fit.rates(flags)) for label, flags in candidates.items()}
    run_name, stretched = best_run_stretched(fit.evidence, recommendation.flags["max_steps"])
    return lines | {f"as in {run_name}": ForecastLine.of(fit, stretched)}


def _own_lines(
    fit: Forecast, recommended: dict[str, Any], configs: dict[str, SavedFlags], typed: dict[str, Any]
) -> dict[str, ForecastLine]:
    """Forecasts for the rates that ``preview`` would draw for the config files under the typed flags."""
    if typed and not configs and "lr_scheduler_type" not in typed:
        raise InputError(f"--{next(iter(typed))} describes a schedule to rank; give its --lr_scheduler_type too")
    names = typed.pop("lr_scheduler_type", ())
    variants = [typed | {"lr_scheduler_type": name} for name in names] or [typed]
    if not configs:
        configs = {"your": SavedFlags({})} if names else {}
        variants = [_unset_flags(variant, recommended) | variant for variant in variants if names]
    sizes = {"max_steps": recommended["max_steps"]}
    if fit.evidence.steps_per_epoch:
        sizes["steps_per_epoch"] = fit.evidence.steps_per_epoch
    lines = {}
    for source, saved in configs.items():
        for variant in variants:
            label, curve = next(iter(drawing(saved, variant | sizes, source).curves.items()))
            lines[label] = ForecastLine.of(fit, fit.rates(curve, recommended["max_steps"]))
    return lines


def _unset_flags(flags: dict[str, Any], recommended: dict[str, Any]) -> dict[str, Any]:
    """The recommended peak and warm-up, except where the schedule's own settings fix them."""
    name, filled = flags["lr_scheduler_type"], {key: recommended[key] for key in ("learning_rate", "warmup_steps")}
    if name in SCHEDULES:
        schedule = make_schedule(name, **parse_mapping(flags.get("lr_scheduler_kwargs"), "lr_scheduler_kwargs"))
        if schedule.own_rates():
            del filled["learning_rate"]
        if schedule.warmup_steps is not None or name == "sequence":
            del filled["warmup_steps"]
    return filled


def _backtest_table(fit: Forecast) -> list[str]:
    evidence, count = fit.evidence, len(fit.evidence.curves)
    title = f"Fitted the {evidence.metric} of {count} run{'s' * (count > 1)} of up to {evidence.units.steps:,} steps."
    rows = [["left out", "mean error", "last forecast", "last value", "within the range"]]
    for test in fit.backtests:
        numbers = (f"{value:.4f}" for value in (test.mean_error, test.final_forecast, test.final_loss))
        rows.append([test.left_out, *numbers, f"{test.share_in_range:.0%}"])
    return [f"{title} Errors on losses that were left out of the fit:", *terminal.aligned(rows)]


def _ranking_table(fit: Forecast, ranked: dict[str, ForecastLine]) -> list[str]:
    rows = [["schedule", "peak", f"final {fit.evidence.metric}", "90% range", "behind"]]
    recommended = ranked[_RECOMMENDED]
    for label, line in ranked.items():
        loss, low, high = (each[-1] for each in line.forecast)
        bounds = "may diverge" if _may_diverge(line) else f"{low:.4f} to {high:.4f}"
        behind = "" if line is recommended or _may_diverge(line) else f"{loss - recommended.forecast.loss[-1]:+.4f}"
        rows.append([label, f"{line.peak:.3g}", f"{loss:.4f}", bounds, behind])
    table = [f"Forecast for {recommended.steps[-1]:,} steps:", *terminal.aligned(rows)]
    highest = max(curve.peak for curve in fit.evidence.curves)
    if any(line.peak > 1.001 * highest for line in ranked.values()):
        table.append(f"No run has trained above a peak of {highest:g}, and no forecast foretells a divergence.")
    return table


def _advice(recommendation: Recommendation) -> list[str]:
    words = []
    for name, value in recommendation.flags.items():
        if value != {}:
            words += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return ["Recommended flags:", f"  {shlex.join(words)}", *recommendation.cautions]


def _write(file: Path, fit: Forecast, ranked: dict[str, ForecastLine], flags: dict[str, Any]) -> None:
    kind = file.suffix[1:].lower()
    if kind == "csv":
        columns = {label: [line.steps, line.rates, *line.forecast] for label, line in ranked.items()}
        rows = (
            [label, *row] for label, each in columns.items() for row in zip(*map(np.ndarray.tolist, each), strict=True)
        )
        return write_csv(file, [["schedule", "step", "learning_rate", "loss", "low", "high"], *rows])
    with writing(file) as stream:
        if kind in ("png", "svg"):
            draw_forecasts(fit, ranked, stream, kind)
        else:
            yaml = YAML()
            yaml.version = (1, 1)  # It spells 2e-05 as 2.0e-05, which PyYAML too reads as a number.
            yaml.dump(flags, stream)
