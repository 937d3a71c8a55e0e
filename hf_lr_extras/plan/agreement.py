"""One schedule and one optimizer from settings given in several places, which have to agree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_lr_extras import stock_declarations
from hf_lr_extras.optim import registry
from hf_lr_extras.optim.registry import OPTIMIZERS, OptimizerKind
from hf_lr_extras.plan.flags import Flags
from hf_lr_extras.plan.optimizer_config import OptimizerConfig, parse_optim_args
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES, Schedule
from hf_lr_extras.schedules.curves import Constant, Esm2
from hf_lr_extras.settings import InputError, parse_mapping, present, unknown

ValuesBySource = dict[str, Any]
"""One setting's value from each source, such as a flag or ``optim_args``; ``None`` where a source omits it."""


class ChosenOptimizer(NamedTuple):
    kind: OptimizerKind | None
    """``None`` where transformers builds the optimizer."""
    settings: dict[str, Any]
    flags: dict[str, Any]
    """The values in effect of the flags that feed the optimizer."""

    @property
    def settings_over_saved(self) -> list[str]:
        """The names of the settings that replace those of a loaded state."""
        open_ones = self.kind.saved_unless_given if self.kind else ()
        return [name for name, value in self.settings.items() if value is not None or name not in open_ones]


def agreed(what: str, by_source: ValuesBySource) -> Any:
    """The one value that all places give for a setting; ``None`` if none gives any."""
    (place, value), *others = present(by_source).items() or [("", None)]
    for other_place, other in others:
        if other != value:
            raise InputError(f"{what} is given twice: {place} says {value}, but {other_place} says {other}")
    return value


def check_schedule_name(name: str) -> None:
    if name not in SCHEDULES and name not in STOCK_SCHEDULES:
        raise unknown("lr_scheduler_type", name, [*SCHEDULES, *STOCK_SCHEDULES])


def choose_schedule(flags: Flags, typed: ValuesBySource, config: OptimizerConfig | None) -> tuple[str, Schedule | None]:
    """The schedule's name, and the schedule unless transformers builds it."""
    name, settings = flags.lr_scheduler_type, parse_mapping(flags.lr_scheduler_kwargs, "lr_scheduler_kwargs")
    check_schedule_name(name)
    if config is None:
        return name, SCHEDULES[name].parse(settings, f"lr_scheduler_kwargs of {name}") if name in SCHEDULES else None

    by_source = {"lr_scheduler_type": typed.get("lr_scheduler_type"), "optimizer_config": config.schedule}
    name = agreed("the schedule", by_source)
    kind, fixed = (Constant, {"warmup_steps": 0}) if name == "constant" else (SCHEDULES[name], {})
    schedule = kind.parse(config.schedule_settings | fixed, f"optimizer_config: {name}")
    own = {key: getattr(schedule, key) for key in schedule.model_fields_set}
    merged = kind.parse(own | kind.respell(settings), f"lr_scheduler_kwargs of {name}")
    for key in own:
        agreed(key, {"lr_scheduler_kwargs": getattr(merged, key), "optimizer_config": own[key]})
    return name, merged


def choose_optimizer(
    flags: Flags, typed: ValuesBySource, config: OptimizerConfig | None, schedule: Schedule | None
) -> ChosenOptimizer:
    name = agreed("the optimizer", {"optim": typed.get("optim"), "optimizer_config": config and config.optimizer})
    name = name or flags.optim
    if config is None and name not in registry.names_by_flag():
        if name not in registry.TORCH_ADAMW and name not in (stock_names := stock_declarations.optimizer_names()):
            raise unknown("optim", name, [*registry.names_by_flag(), *stock_names], listed=100)
        return ChosenOptimizer(None, {}, {"learning_rate": _rate(flags, typed, {}, config, schedule)})

    kind = OPTIMIZERS[name]
    written = {"optim_args": parse_optim_args(flags.optim_args), "optimizer_config": config.settings if config else {}}
    places = {place: kind.settings.parse_some(text, f"{place} of {name}") for place, text in written.items()}
    places["optim"] = dict(kind.fixed)
    rate = _rate(flags, typed, {place: said.pop("lr", None) for place, said in places.items()}, config, schedule)

    fields = kind.settings.model_fields
    own_defaults: dict[str, Any] = {key: fields[key].default for key in ("betas", "eps") if key in fields}
    if "betas" not in fields and kind.takes_adam_defaults:  # Adagrad's eps is not Adam's.
        own_defaults = {}
    from_flags, effective = adam_settings(flags, typed, places, own_defaults, kind.takes_adam_defaults and not config)
    settings = {key: agreed(key, _by_source(places, key)) for key in fields} | from_flags
    if "weight_decay" in fields:
        decay = agreed(
            "weight_decay", {"weight_decay": typed.get("weight_decay"), **_by_source(places, "weight_decay")}
        )
        settings["weight_decay"] = effective["weight_decay"] = flags.weight_decay if decay is None else decay
    effective |= {"optim": name, "learning_rate": rate}
    numbers = {flag: value for flag, value in effective.items() if isinstance(value, str | int | float)}
    return ChosenOptimizer(kind, dict(kind.settings.parse(settings | {"lr": rate}, name)), numbers)


def adam_settings(
    flags: Flags,
    typed: ValuesBySource,
    places: Mapping[str, Any],
    own_defaults: Mapping[str, Any],
    flag_defaults_hold: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """``betas`` and ``eps`` for an optimizer that has them in ``own_defaults``, and the same values by flag.

    ``places`` holds the settings that each place other than the flags gives.
    """

    def decided(flag: str, key: str, others: ValuesBySource, own_default: Any) -> Any:
        value = agreed(key, {flag: typed.get(flag), **others})
        return value if value is not None else getattr(flags, flag) if flag_defaults_hold else own_default

    settings, by_flag = {}, {}
    if "betas" in own_defaults:
        by_source = {place: tuple(given) for place, given in present(_by_source(places, "betas")).items()}
        betas = list(agreed("betas", by_source) or own_defaults["betas"])
        for index, flag in enumerate(("adam_beta1", "adam_beta2")[: len(betas)]):
            others = {place: given[index] for place, given in by_source.items()}
            betas[index] = by_flag[flag] = decided(flag, "betas", others, betas[index])
        settings["betas"] = tuple(betas)
    if "eps" in own_defaults:
        eps = decided("adam_epsilon", "eps", _by_source(places, "eps"), own_defaults["eps"])
        settings["eps"] = by_flag["adam_epsilon"] = eps
    return settings, by_flag


def _by_source(places: Mapping[str, Any], key: str) -> ValuesBySource:
    return {place: settings.get(key) for place, settings in places.items()}


def _rate(
    flags: Flags,
    typed: Mapping[str, Any],
    others: ValuesBySource,
    config: OptimizerConfig | None,
    schedule: Schedule | None,
) -> float:
    by_source = present({"learning_rate": typed.get("learning_rate"), **others})
    if schedule is not None and (own := schedule.own_rates()):
        # The schedule's rates replace the file's lr, but a flag that they would override is a mistake.
        for place, value in by_source.items():
            if place != "optimizer_config" and value not in own:
                raise InputError(
                    f"{place} is {value}, but the schedule's own peak_lr (its highest rate) is {max(own)}; "
                    "give only one"
                )
        return max(own)
    if by_source:
        return agreed("the rate", by_source)
    if config is not None:
        raise InputError(f"optimizer_config: {config.optimizer} needs lr")
    if isinstance(schedule, Esm2) and not schedule.on_use and schedule.init_lr:
        return schedule.init_lr
    return flags.learning_rate
