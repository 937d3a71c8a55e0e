"""The settings and the logs of a run, from the output folder of any Trainer. No torch."""

import json
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from hf_lr_extras.files import read_json
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import store

_NOT_SETTINGS = {
    *("output_dir", "logging_dir", "run_name", "hub_token", "hub_model_id", "local_rank", "distributed_state"),
    *("written_flags", "flags_not_given", "transformers_version", "fsdp_plugin_args"),
}
_NOT_RESULTS = ("runtime", "per_second", "_samples", "_targets", "_time")
_LOWER_IS_BETTER = ("loss", "perplexity", "error", "wer", "cer", "mse", "mae")


class Run(NamedTuple):
    name: str
    settings: dict[str, Any]
    history: list[dict[str, Any]]
    best_is_highest: dict[str, bool]
    """Where the run itself says so."""

    def line(self, metric: str, axis: str = "step") -> list[tuple[int, float]]:
        entries = (entry for entry in self.history if isinstance(entry.get(metric), int | float))
        return [(entry[axis], entry[metric]) for entry in entries if math.isfinite(entry[metric])]

    def metrics(self) -> list[str]:
        names = dict.fromkeys(
            name for entry in self.history for name in entry if name == "loss" or name.startswith("eval_")
        )
        return [
            name for name in names if not name.endswith(_NOT_RESULTS) and "no_context" not in name and self.line(name)
        ]

    def best(self, metric: str) -> tuple[int, float]:
        highest = self.best_is_highest.get(metric, not metric.endswith(_LOWER_IS_BETTER))
        return (max if highest else min)(self.line(metric), key=lambda point: point[1])


class _Inert:
    """Stands in for every class and function that a pickle names, so that reading one runs none of its code."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        # An enum is pickled as its class called with its value, or as getattr of its class and its name.
        return args[-1].lower() if args and isinstance(args[-1], str) else super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.state: Any = {}

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert

    def persistent_load(self, saved: Any) -> None:
        return None


def _saved_arguments(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with zipfile.ZipFile(file) as archive:
        pickled = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        fields = _InertUnpickler(archive.open(pickled)).load().state
    return json.loads(json.dumps(fields, default=lambda inert: getattr(inert, "state", None), skipkeys=True))


def read_run(name: str) -> Run:
    """From whichever is furthest on: the folder itself, or its newest checkpoint."""
    folder = Path(name).expanduser()
    try:
        whole = [each for each in store.newest_first(folder) if not (each / store.UNFINISHED).exists()]
        states = {each: read_json(each / store.TRAINER_STATE) for each in (folder, *whole[:1])}
        furthest = max(states, key=lambda each: states[each].get("global_step", -1))
        places = [*(each for each in states if each != furthest), furthest]
        settings = {
            f"model.{k}": v
            for each in places
            for k, v in read_json(each / "config.json").items()
            if k not in _NOT_SETTINGS
        }
        for each in places:
            settings |= _saved_arguments(each / "training_args.bin")
    except (OSError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile, AttributeError, TypeError) as error:
        raise InputError(f"cannot read the run in {name}: {error}") from None

    settings = {key: value for key, value in settings.items() if key not in _NOT_SETTINGS and not key.startswith("_")}
    chosen = settings.get("metric_for_best_model")
    said = {f"eval_{chosen.removeprefix('eval_')}": bool(settings.get("greater_is_better"))} if chosen else {}
    run = Run(name, settings, states[furthest].get("log_history", []), said)
    if not run.metrics():
        cause = "its logs have no loss; lower logging_steps" if states[furthest] else f"it has no {store.TRAINER_STATE}"
        raise InputError(f"{name} holds no run with logs: {cause}")
    return run
