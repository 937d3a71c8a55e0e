"""The record of a run that release 0.1.0, release 0.2.0 or the stock Trainer saved, pieced together from its files."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from hf_lr_extras.files import read_json
from hf_lr_extras.plan import record as records
from hf_lr_extras.plan.cooldown import Cooldown
from hf_lr_extras.plan.flags import DATA_FLAGS, LOOP_FLAGS, STOCK_DEFAULTS, with_absolute_paths
from hf_lr_extras.plan.record import DataSplit, Origin, Record
from hf_lr_extras.plan.stages import Stage
from hf_lr_extras.settings import present
from hf_lr_extras.trainer.checkpoints import store
from hf_lr_extras.trainer.checkpoints.saved_arguments import read_saved_arguments

_PRETRAINING_DEFAULTS = {
    **{"recipe": "paper", "initialization": "stock", "alphabet": "esm2", "mlm_probability": 0.15, "seed": 42},
    **{"validation_share": 0.05, "save_steps": 500, "eval_steps": 500, "save_total_limit": 3},
}
"""The defaults of both releases that they did not save."""
_PRETRAINING_FLAGS = (
    *DATA_FLAGS,
    *("model_size", "model_name_or_path", "max_length", "tokens_per_step", "tokens_per_batch", "max_eval_samples"),
    *("cache_dir", "max_grad_norm", "seed", "data_seed", "save_strategy", "save_steps", "save_total_limit"),
    *("logging_steps", "eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model"),
)


def record_of(folder: Path) -> Record:
    manifest, arguments = store.read_manifest(folder), present(read_saved_arguments(folder))
    steps = read_json(folder / store.TRAINER_STATE).get("max_steps")
    stock_flags = {name: arguments.get(name) or None for name in ("lr_scheduler_kwargs", "optim_args")}
    typed = present(manifest.get("flags") or stock_flags | {"max_steps": steps})
    per_epoch = typed.pop("steps_per_epoch", None)
    defaults = manifest.get("defaults") or {name: arguments[name] for name in STOCK_DEFAULTS.keys() & arguments}
    record = Record(typed, defaults, Fraction(per_epoch) if isinstance(per_epoch, float) else per_epoch)
    record = replace(record, warmup_basis=manifest.get("warmup_basis"))

    if "validation_share" in arguments:
        record = _with_pretraining(record, folder, manifest, arguments)
    else:
        in_effect = {name: arguments[name] for name in (*LOOP_FLAGS, "num_train_epochs") if name in arguments}
        record = replace(record, defaults=defaults | in_effect)
        if arguments.get("max_steps", 1) < 0:  # The run was in epochs.
            record = replace(record, fixed_steps=typed.pop("max_steps"))
    if not manifest.get("cooldown"):
        return record
    cooldown = Cooldown(**manifest["cooldown"])
    stages = tuple(stage for stage in record.stages if stage.first_step < cooldown.first_step)
    before = replace(record, typed={k: v for k, v in typed.items() if k != "cooldown"}, stages=stages)
    return replace(record, typed=record.typed | {"cooldown": cooldown.typed}, cooldown=cooldown, before_cooldown=before)


def _with_pretraining(record: Record, folder: Path, manifest: dict[str, Any], arguments: dict[str, Any]) -> Record:
    run_dir = folder.parent if manifest else folder
    run = records.read_saved(run_dir)
    defaults: dict[str, Any] = _PRETRAINING_DEFAULTS | record.defaults | ({} if manifest else run.get("defaults", {}))
    timed, boundaries, stages = (defaults.pop(name, None) or {} for name in ("timed", "boundaries", "stages"))
    typed = manifest.get("command") or {k: arguments[k] for k in _PRETRAINING_FLAGS if k in arguments} | record.typed
    working_dir = _working_dir(run_dir.resolve(), Path(arguments["output_dir"]))
    typed = with_absolute_paths(typed, working_dir)
    model = run.get("model") or typed.get("model_name_or_path") or typed.get("model_size", "tiny")
    typed |= {"model_size": model} if "model_size" in typed else {}

    stages = [Stage(**stage) for stage in stages] or [Stage(0, 0, arguments["tokens_per_step"], run.get("data", ""))]
    data_flags = {name: value for name, value in (defaults | typed).items() if name in DATA_FLAGS}
    split = DataSplit(data_flags, stages[-1].data, boundary=next(iter(boundaries.values()), None))
    origin = Origin(run["went_on_from"]) if run.get("went_on_from") else None
    record = replace(record, typed=typed, defaults=defaults, fixed_steps=timed.get("steps"))
    splits = (*_splits_of_ancestors(run_dir, origin), split)
    return replace(record, origin=origin, model=model, stages=tuple(stages), splits=splits)


def _splits_of_ancestors(run_dir: Path, origin: Origin | None) -> tuple[DataSplit, ...]:
    """The data of the runs that an old branch came from, as far as their checkpoints are still there."""
    if (
        origin is None
        or Path(origin.path).parent == run_dir.resolve()
        or not Path(origin.path, store.MANIFEST).exists()
    ):
        return ()
    return (records.load(Path(origin.path)) or record_of(Path(origin.path))).splits


def _working_dir(run_dir: Path, typed_output: Path) -> Path:
    """The folder that the run was started in, if its relative ``output_dir`` tells that. Otherwise the current one."""
    parts = typed_output.parts
    is_telling = parts and not typed_output.is_absolute() and run_dir.parts[-len(parts) :] == parts
    return run_dir.parents[len(parts) - 1] if is_telling else Path.cwd()
