"""When a run is resumed, extended, branched or cooled down, the flags that are left out keep their saved values."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_lr_extras.plan.flags import STOCK_DEFAULTS
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError, number, parse_mapping

NEVER_INHERITED = ("output_dir", "resume_from_checkpoint", "hub_token", "local_rank", "debug", "do_train", "do_eval")
"""These describe one command, not its run. They are not recorded."""
REPLACES = {
    "max_steps": ("num_train_epochs", "cooldown", "cooldown_shape"),
    "num_train_epochs": ("max_steps", "cooldown", "cooldown_shape"),
    "train_file": ("dataset_name",),
    "dataset_name": ("train_file",),
    "model_size": ("model_name_or_path",),
    "model_name_or_path": ("model_size",),
    "bf16": ("fp16",),
    "fp16": ("bf16",),
}
"""A flag that is typed anew takes the place of these flags of the run."""
_BELONG_TO = {
    "lr_scheduler_kwargs": "lr_scheduler_type",
    "optim_args": "optim",
    "greater_is_better": "metric_for_best_model",
}
"""Each key's saved value is dropped when the flag that it maps to changes."""
_NUMBERS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")


def inherit(run: Record, typed: Mapping[str, Any]) -> Record:
    """The run's record, with the flags that are typed now over its own."""
    typed_anew = [name for name, value in typed.items() if not same_value(value, run.typed.get(name))]
    dropped = {other for name in typed_anew for other in REPLACES.get(name, ())}
    changed = changes(run, typed)
    dropped |= {name for name, owner in _BELONG_TO.items() if owner in changed}
    own = {name: value for name, value in run.typed.items() if name not in dropped and name not in typed}
    defaults = {name: value for name, value in run.defaults.items() if name not in dropped & _BELONG_TO.keys()}
    if dropped & run.typed.keys() & {"lr_scheduler_kwargs", "optim_args"}:  # They may have held the peak rate or eps.
        in_effect = Plan.of(run).flags
        defaults |= {name: getattr(in_effect, name) for name in _NUMBERS}
    record = replace(run, typed=own | dict(typed), defaults=defaults)
    if "max_steps" in typed_anew or "num_train_epochs" in typed_anew:
        record = replace(record, fixed_steps=None)
    try:
        Plan.of(record)
    except InputError:
        # A new setting, such as peak_lr, may conflict with a saved flag. As a default, the saved flag gives way.
        yielding = {name: own.pop(name) for name in STOCK_DEFAULTS if name in own}
        record = replace(record, typed=own | dict(typed), defaults=defaults | yielding)
    return record


def changes(run: Record, typed: Mapping[str, Any]) -> dict[str, str]:
    """Each typed flag whose value is not the run's, with words that say so."""
    before = run.values
    return {
        name: f"{name} was {before.get(name, 'not given')} and is now {value}"
        for name, value in typed.items()
        if not same_value(value, before.get(name))
    }


def describe_changes(run: Record, typed: Mapping[str, Any], now: Record) -> str:
    """For the log: the flags that were changed, and the saved flags that no longer apply."""
    dropped = (f"{name}={value} no longer applies" for name, value in run.typed.items() if now.values.get(name) is None)
    return "; ".join([*changes(run, typed).values(), *dropped])


def listed(flags: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in flags.items())


def same_value(first: Any, second: Any) -> bool:
    """Whether two flags mean the same, whether they came as text, from YAML or from Python."""
    return _meaning(first) == _meaning(second)


def _meaning(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(InputError):
            return _meaning(parse_mapping(value, "")) if value.lstrip().startswith("{") else number(value)
        return {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, Mapping):
        return {key: _meaning(each) for key, each in value.items()} or None
    if isinstance(value, list | tuple):
        return _meaning(value[0]) if len(value) == 1 else list(map(_meaning, value))
    return value
