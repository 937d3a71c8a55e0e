"""From flags to one optimizer and one schedule. Training and ``preview`` both read them here."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from hf_lr_extras.radam.coefficients import Beta, NonNegative
from hf_lr_extras.schedules import SCHEDULES, STOCK_SCHEDULES, Run, Schedule, make_schedule
from hf_lr_extras.schedules.curves import Constant, Esm2
from hf_lr_extras.schedules.lengths import Span, parse_warmup_flag
from hf_lr_extras.settings import InputError, Number, Settings, Whole, number, parse_mapping, present, unknown
from hf_lr_extras.trainer.optimizer_options import BY_FILE, BY_FLAG, OptimizerConfig, parse_optim_args

STOCK_DEFAULTS = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "optim": "adamw_torch_fused",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
}
"""The flags for which it matters whether they were given."""


class Flags(Settings):
    """Every flag that bears on the rate."""

    learning_rate: NonNegative
    lr_scheduler_type: str
    warmup_steps: Any
    optim: str
    adam_beta1: Beta
    adam_beta2: Beta
    adam_epsilon: NonNegative
    weight_decay: NonNegative
    lr_scheduler_kwargs: Any = None
    optim_args: Any = None
    optimizer_config: Any = None
    lr_groups: Any = None
    layerwise_lr_decay: Annotated[Number, Field(gt=0, le=1)] = 1.0
    tokens_per_step: Annotated[Whole, Field(gt=0)] | None = None


class _Multiplier(Settings):
    multiplier: NonNegative


@dataclass(frozen=True)
class GroupRule:
    """What the parameters whose names match a pattern get: a multiple of the main curve, or a schedule of their own."""

    pattern: str
    multiplier: float = 1.0
    schedule: Schedule | None = None

    @classmethod
    def parse(cls, pattern: str, value: Any) -> "GroupRule":
        try:
            re.compile(pattern)
            if isinstance(value, Mapping):
                return cls(pattern, schedule=make_schedule(**parse_mapping(value, "schedule")))
            return cls(pattern, _Multiplier.parse({"multiplier": value}, "a number or a schedule").multiplier)
        except re.error as error:
            raise InputError(f"lr_groups: {pattern!r} is not a regular expression: {error}") from None
        except InputError as error:
            raise InputError(f"lr_groups: {pattern!r}: {error}") from None


@dataclass(frozen=True)
class Recipe:
    """What the flags come to once ``optimizer_config``, ``optim_args`` and the schedule's own settings are applied."""

    flags: Flags
    """The values in effect."""
    optimizer_settings: dict[str, Any] | None
    """``None`` where transformers builds the optimizer."""
    schedule: Schedule | None
    """``None`` where transformers builds the schedule."""
    warmup: int | Span | None
    """The ``warmup_steps`` flag, if it was given."""
    default_warmup: int | Span
    rules: tuple[GroupRule, ...]

    @classmethod
    def read(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Recipe":
        """Settings from several places have to agree; ``defaults`` only fill what none of them gives."""
        given = present(given)
        flags = Flags.parse({**defaults, **given}, "arguments")
        config = None if flags.optimizer_config is None else OptimizerConfig.parse(flags.optimizer_config)
        warmup = parse_warmup_flag(flags.warmup_steps) if "warmup_steps" in given else None
        default_warmup = parse_warmup_flag(defaults.get("warmup_steps", 0))

        name, schedule = _schedule(flags, given, config)
        if schedule is not None and warmup is not None:
            schedule.with_warmup(warmup, None)
        optim, settings, rate = _optimizer(flags, given, config, schedule)
        effective = {"lr_scheduler_type": name, "optim": optim, "learning_rate": rate}
        if settings is not None:
            beta1, beta2 = settings.get("betas", (None, None))
            effective |= {"adam_beta1": beta1, "adam_beta2": beta2, "weight_decay": settings.get("weight_decay")}
            effective["adam_epsilon"] = settings["eps"] if "betas" in settings else None
        rules = tuple(GroupRule.parse(*rule) for rule in parse_mapping(flags.lr_groups, "lr_groups").items())
        return cls(flags.model_copy(update=present(effective)), settings, schedule, warmup, default_warmup, rules)

    def resolve(self, run: Run) -> Schedule:
        """Our schedule, in steps."""
        assert self.schedule is not None
        schedule = self.schedule if self.warmup is None else self.schedule.with_warmup(self.warmup, run)
        return schedule.resolve_continuing(run, self.default_warmup)

    def stock_warmup(self, run: Run) -> int:
        """The warm-up of a stock schedule. A plain share is rounded in floating point, as transformers does it."""
        warmup, steps = self.default_warmup if self.warmup is None else self.warmup, run.warmup_basis or run.steps
        if isinstance(warmup, Span) and warmup.is_plain_number and steps is not None:
            return math.ceil(steps * float(warmup.amount))
        return replace(run, steps=steps).to_steps(warmup, "warmup_steps")

    def _warmups(self, run: Run) -> list[range]:
        main = self.resolve(run).warmups() if self.schedule else [range(self.stock_warmup(run))]
        return main + [
            r for rule in self.rules if rule.schedule for r in rule.schedule.resolve_continuing(run).warmups()
        ]

    def continuing(self, run: Run, earlier: Mapping[str, Any]) -> Run:
        """The run that goes on from a checkpoint with the manifest ``earlier``.

        A finished warm-up stays finished when the run gets longer, unless its own setting has changed.
        """
        flags, position = earlier.get("flags", {}), earlier["position"]
        basis = earlier.get("warmup_basis") or flags.get("max_steps")
        kept = replace(run, warmup_basis=basis)
        with contextlib.suppress(InputError):  # Settings that do not fit the earlier run have changed.
            given = {name: flags[name] for name in Flags.model_fields if name in flags}
            before = Recipe.read(given, STOCK_DEFAULTS | earlier["defaults"]) if flags else self
            old, new = before._warmups(kept), self._warmups(kept)
            unchanged = list(map(len, old)) == list(map(len, new))
            falls_back = sum(position in r for r in self._warmups(run)) > sum(position in r for r in new)
            if unchanged and (falls_back or (flags and earlier.get("warmup_basis"))):
                return kept
        return run

    def stock_settings(self) -> dict[str, Any]:
        """``lr_scheduler_kwargs`` for a stock schedule, with numbers as numbers however they were typed."""
        settings = parse_mapping(self.flags.lr_scheduler_kwargs, "lr_scheduler_kwargs")
        for key, value in settings.items():
            with contextlib.suppress(InputError):
                settings[key] = number(value)
        return settings

    @contextlib.contextmanager
    def building_stock_schedule(self) -> Iterator[None]:
        """Name the flag in what transformers raises, and the schedule that such settings belong to."""
        try:
            yield
        except (TypeError, ValueError) as error:
            settings, fitting = self.stock_settings(), []
            for name, kind in SCHEDULES.items():
                with contextlib.suppress(InputError):
                    fitting += [name] if settings and kind.parse(settings, name) else []
            hint = f". These settings fit the lr_scheduler_type {' or '.join(fitting)}" if fitting else ""
            raise InputError(f"lr_scheduler_kwargs of {self.flags.lr_scheduler_type}: {error}{hint}") from None


def _agree(what: str, claims: dict[str, Any]) -> Any:
    """The one value that all sources give for a setting; ``None`` if none gives any."""
    (source, value), *others = present(claims).items() or [("", None)]
    for other_source, other in others:
        if other != value:
            raise InputError(f"{what} is given twice: {source} says {value}, but {other_source} says {other}")
    return value


def _schedule(flags: Flags, given: Mapping[str, Any], config: OptimizerConfig | None) -> tuple[str, Schedule | None]:
    name, settings = flags.lr_scheduler_type, parse_mapping(flags.lr_scheduler_kwargs, "lr_scheduler_kwargs")
    if name not in SCHEDULES and name not in STOCK_SCHEDULES:
        raise unknown("lr_scheduler_type", name, [*SCHEDULES, *STOCK_SCHEDULES])
    if config is None:
        return name, SCHEDULES[name].parse(settings, f"lr_scheduler_kwargs of {name}") if name in SCHEDULES else None

    flag = name if "lr_scheduler_type" in given else None
    name = _agree("the schedule", {"lr_scheduler_type": flag, "optimizer_config": config.schedule})
    kind, fixed = (Constant, {"warmup_steps": 0}) if name == "constant" else (SCHEDULES[name], {})
    schedule = kind.parse(config.schedule_settings | fixed, f"optimizer_config: {name}")
    if settings:
        own = {key: getattr(schedule, key) for key in schedule.model_fields_set}
        merged = kind.parse(own | kind.respell(settings), f"lr_scheduler_kwargs of {name}")
        for key in own:
            _agree(key, {"lr_scheduler_kwargs": getattr(merged, key), "optimizer_config": own[key]})
        return name, merged
    return name, schedule


def _optimizer(
    flags: Flags, given: Mapping[str, Any], config: OptimizerConfig | None, schedule: Schedule | None
) -> tuple[str, dict[str, Any] | None, float]:
    """The optimizer's name, its settings if it is one of ours, and its rate."""
    flag = {name: getattr(flags, name) if name in given else None for name in STOCK_DEFAULTS}
    name = _agree("the optimizer", {"optim": flag["optim"], "optimizer_config": config and config.optimizer})
    name = name or flags.optim
    kind = BY_FILE[name] if config else BY_FLAG.get(name)
    sources: dict[str, dict[str, Any]] = {}
    if kind is not None:
        typed = {
            "optim_args": parse_optim_args(flags.optim_args),
            "optimizer_config": config.settings if config else {},
        }
        sources = {
            where: kind.parse(text, f"{where} of {name}").model_dump(exclude_unset=True)
            for where, text in typed.items()
        }

    def claims(key: str, part: int | None = None) -> dict[str, Any]:
        return {where: s[key] if part is None else s[key][part] for where, s in sources.items() if key in s}

    rate_claims = {"learning_rate": flag["learning_rate"], **claims("lr")}
    own = schedule.own_rates() if schedule is not None else ()
    if own:  # The schedule's rates replace the file's lr, but a flag that they would override is a mistake.
        for source, value in present(rate_claims).items():
            if source != "optimizer_config" and value not in own:
                raise InputError(
                    f"{source} is {value}, but the schedule's own peak_lr (its highest rate) is {max(own)}; "
                    "give only one"
                )
        rate = max(own)
    elif (rate := _agree("the rate", rate_claims)) is None:
        if config is not None:
            raise InputError(f"optimizer_config: {name} needs lr")
        switched_off = isinstance(schedule, Esm2) and not schedule.on_use and schedule.init_lr
        rate = switched_off or flags.learning_rate
    if kind is None:
        return name, None, rate

    fallback = dict(kind())
    if config is None:
        fallback |= {"betas": (flags.adam_beta1, flags.adam_beta2), "eps": flags.adam_epsilon}
    if "weight_decay" in fallback:
        fallback["weight_decay"] = flags.weight_decay

    def settle(key: str, flag_claims: dict[str, Any], part: int | None = None) -> Any:
        value = _agree(key, flag_claims | claims(key, part))
        return (fallback[key] if part is None else fallback[key][part]) if value is None else value

    by_flag: dict[str, dict[str, Any]] = {
        "eps": {"adam_epsilon": flag["adam_epsilon"]} if "betas" in fallback else {},
        "weight_decay": {"weight_decay": flag["weight_decay"]},
        "state_bits": {"optim": 8} if name == "radam_8bit" else {},
    }
    settings = {key: settle(key, by_flag.get(key, {})) for key in fallback.keys() - {"lr", "betas"}}
    if "betas" in fallback:
        settings["betas"] = [settle("betas", {f: flag[f]}, i) for i, f in enumerate(("adam_beta1", "adam_beta2"))]
    return name, dict(kind.parse({**settings, "lr": rate}, name)), rate
