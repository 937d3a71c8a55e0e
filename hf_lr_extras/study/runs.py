"""The one reader of runs for ``compare`` and ``forecast``: a Trainer's folder, or a table of its logs. No torch."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hf_lr_extras.files import read_json
from hf_lr_extras.log import logger
from hf_lr_extras.settings import InputError
from hf_lr_extras.study.divergence import with_divergence
from hf_lr_extras.study.log_tables import read_log_table
from hf_lr_extras.study.run_log import AVERAGED, RunLog, Series
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.trainer.checkpoints.saved_arguments import read_saved_arguments

_NOT_SETTINGS = {
    *("output_dir", "logging_dir", "run_name", "hub_token", "hub_model_id", "local_rank", "distributed_state"),
    *("written_flags", "flags_not_given", "run_defaults", "transformers_version", "fsdp_plugin_args"),
}


class _NoLogsError(InputError):
    """A path holds no logs at all, as happens to some of the paths that ``sweep/*`` matches."""


def read_runs(sources: Iterable[str | PathLike[str]], other_metrics: Collection[str] = ()) -> list[RunLog]:
    """The runs in output folders, checkpoints and tables. Paths that hold no logs are named and left out.

    A table's columns are read if they are a loss, a rate or a result of evaluation, or are among ``other_metrics``.
    """
    runs, without_logs = [], []
    for source in dict.fromkeys(map(str, sources)):
        try:
            runs += _read_source(source, other_metrics)
        except _NoLogsError as error:
            without_logs.append(str(error))
    if not runs:
        raise InputError("; ".join(without_logs) or "give at least one run")
    for reason in without_logs:
        logger.warning("Left out: %s.", reason)
    return runs


def _read_source(name: str, other_metrics: Collection[str]) -> list[RunLog]:
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"there is no run {name}: no such file or folder")
    try:
        if path.is_dir() or path.name == store.TRAINER_STATE:
            runs = [_read_folder(name, path if path.is_dir() else path.parent)]
        elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
            runs = read_log_table(name, path, other_metrics)
        else:
            raise _NoLogsError(f"{name} is neither a run's folder nor a table of logs (.csv, .tsv or .txt)")
    except _NoLogsError:
        raise
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"cannot read the run in {name}: {error}") from None
    if not (runs := [run for run in runs if run.metrics() or run.series.keys() & set(other_metrics)]):
        raise _NoLogsError(f"{name} has no loss in its logs; log more often, with logging_steps or eval_steps")
    return [_with_averages_apart(with_divergence(run)) for run in runs]


def _with_averages_apart(run: RunLog) -> RunLog:
    """Rename the results of evaluating a weight average, from ``eval_loss`` to ``eval_ema_loss`` and so on."""
    series, averaged_steps = {}, run.finite("eval_ema_updates").steps
    for name, values in run.series.items():
        is_result = name.startswith("eval_") and not name.startswith(AVERAGED)
        of_average = np.isin(values.steps, averaged_steps) & is_result
        if of_average.any():
            series[name.replace("eval_", AVERAGED, 1)] = values.where(of_average)
        if not (len(of_average) and of_average.all()):
            series[name] = values.where(~of_average)
    return replace(run, series=series)


def _read_folder(name: str, folder: Path) -> RunLog:
    """Read whichever has made more steps: the folder itself, or its newest checkpoint."""
    checkpoints = [each for each in store.newest_first(folder) if not (each / store.UNFINISHED).exists()]
    states = {each: read_json(each / store.TRAINER_STATE) for each in (folder, *checkpoints[:1])}
    furthest = max(states, key=lambda each: states[each].get("global_step", -1))
    if not (state := states[furthest]):
        raise _NoLogsError(
            f"{name} has no {store.TRAINER_STATE} and no checkpoint; call trainer.save_state() after train()"
        )
    arguments: dict[str, Any] = {}
    config: dict[str, Any] = {}
    for each in sorted(states, key=lambda each: each == furthest):  # The furthest is read last, so that it prevails.
        arguments |= read_saved_arguments(each)
        config |= read_json(each / "config.json")

    logged: dict[str, dict[int, float]] = defaultdict(dict)
    for entry in state.get("log_history", []):
        for key, value in entry.items():
            if isinstance(value, int | float) and "step" in entry:
                logged[key][entry["step"]] = value
    series = {key: Series.of(values) for key, values in logged.items()}
    run_folder = folder.parent if folder in store.newest_first(folder.parent) else folder
    saved_at_last_step = (each for each in states if states[each].get("global_step") == state.get("global_step"))
    return RunLog(
        name,
        series,
        settings={f"model.{key}": value for key, value in _settings_in(config).items()} | _settings_in(arguments),
        planned_steps=state.get("max_steps"),
        steps_per_epoch=_steps_per_epoch(state, logged["epoch"]),
        examples_per_step=_examples_per_step(state, arguments),
        data_digest=read_json(run_folder / "run.json").get("data"),
        divergence="its checkpoint is marked as diverged" if any(map(store.diverged, saved_at_last_step)) else None,
    )


def _settings_in(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if key not in _NOT_SETTINGS and not key.startswith("_")}


def _steps_per_epoch(state: dict[str, Any], epoch_by_step: dict[int, float]) -> float | None:
    # For data with no length, the Trainer plans sys.maxsize epochs and logs the share of the run as the epoch.
    if state.get("num_train_epochs") == sys.maxsize or not any(epoch_by_step.values()):
        return None
    step = max(epoch_by_step, key=epoch_by_step.__getitem__)
    return step / epoch_by_step[step]


def _examples_per_step(state: dict[str, Any], arguments: dict[str, Any]) -> int | None:
    processes = (arguments.get("distributed_state") or {}).get("num_processes")
    if not processes or not state.get("train_batch_size") or arguments.get("tokens_per_step"):
        return None
    return state["train_batch_size"] * arguments.get("gradient_accumulation_steps", 1) * processes
