"""The plan of a run. Training, ``preview``, the manifest and the model card all read it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

from hf_lr_extras.plan import agreement
from hf_lr_extras.plan.cooldown import Cooldown, check_keeps_curve
from hf_lr_extras.plan.flags import STOCK_DEFAULTS, Flags, GroupRule
from hf_lr_extras.plan.optimizer_config import OptimizerConfig
from hf_lr_extras.plan.stages import Stages
from hf_lr_extras.schedules import SCHEDULES, Run, Schedule
from hf_lr_extras.schedules.lengths import Span, parse_length, parse_warmup_flag
from hf_lr_extras.settings import InputError, check_size, number, parse_mapping, present

MOST_STEPS = 10**10
STOCK_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
_STOCK_LENGTHS = ("num_decay_steps", "num_stable_steps", "timescale")


@dataclass(frozen=True)
class Plan:
    typed: dict[str, Any]
    defaults: dict[str, Any]
    flags: Flags
    """The values in effect."""
    optimizer: agreement.ChosenOptimizer
    schedule: Schedule | None
    """As it was given; ``None`` where transformers builds the schedule."""
    rules: tuple[GroupRule, ...]
    length: int | Span | None
    run: Run
    """What the schedule is resolved for."""
    steps: int | None = None
    """The step at which the run ends; ``None`` until ``sized`` knows enough."""
    cooldown: Cooldown | None = None
    earlier: Mapping[str, Any] | None = None
    """The manifest of the checkpoint that the run goes on from."""

    @classmethod
    def read(cls, typed: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Plan":
        """Check the flags. ``defaults`` fill only what no flag, file or setting gives."""
        typed = {name: value for name, value in present(typed).items() if name in Flags.model_fields}
        check_size(typed)
        if str(typed.get("max_steps")).startswith("-"):  # That is how transformers says "none".
            del typed["max_steps"]
        filled = {name: value for name, value in {**STOCK_DEFAULTS, **defaults}.items() if name in Flags.model_fields}
        flags = Flags.parse(filled | typed, "arguments")
        checked = {name: getattr(flags, name) for name in typed}
        config = None if flags.optimizer_config is None else OptimizerConfig.parse(flags.optimizer_config)

        name, schedule = agreement.choose_schedule(flags, checked, config)
        warmup = parse_warmup_flag(flags.warmup_steps)
        if schedule is not None and "warmup_steps" in typed:
            schedule.with_warmup(warmup, None)
        optimizer = agreement.choose_optimizer(flags, checked, config, schedule)
        rules = tuple(GroupRule.parse(*rule) for rule in parse_mapping(flags.lr_groups, "lr_groups").items())
        flags = flags.model_copy(update={**optimizer.flags, "lr_scheduler_type": name, "warmup_steps": warmup})

        if flags.cooldown is not None:
            flags = flags.model_copy(update={"cooldown": parse_length_flag("cooldown", flags.cooldown)})
        by_epochs = "max_steps" not in typed and flags.num_train_epochs is not None
        length = None if by_epochs or flags.max_steps is None else parse_length_flag("max_steps", flags.max_steps)
        run = Run(flags.learning_rate, tokens_per_step=flags.tokens_per_step)
        plan = cls(typed, dict(defaults), flags, optimizer, schedule, rules, length, run)
        return plan if isinstance(length, Span) and length.unit == "epoch" else plan.sized(None)

    @classmethod
    def of_checkpoint(cls, manifest: Mapping[str, Any]) -> "Plan":
        """The plan whose curve a checkpoint was on, before any cooldown."""
        flags = manifest["flags"] | {"cooldown": None}
        return cls.read(flags, manifest["defaults"]).sized(flags["steps_per_epoch"])

    def sized(
        self,
        steps_per_epoch: float | Fraction | None,
        earlier: Mapping[str, Any] | None = None,
        steps: int | None = None,
    ) -> "Plan":
        """This plan for data of a known size, going on from a checkpoint with the manifest ``earlier``."""
        run = Run(self.run.peak_lr, None, steps_per_epoch, self.flags.tokens_per_step)
        if len(self.stages) > 1:
            run = replace(run, step_at=self.stages.step_at)
        steps = self._length_in_steps(run) if steps is None else steps
        cooldown = None
        if earlier and self.flags.cooldown is not None:
            check_keeps_curve(self.typed, earlier)
            cooldown = Cooldown.after(earlier, self.flags.cooldown, run)
        run = replace(run, steps=steps)
        if self.schedule_follows_tokens and steps is not None:
            first, now = self.stages[0].tokens_per_step, self.stages[-1].tokens_per_step
            per_epoch = steps_per_epoch and Fraction(steps_per_epoch) * now / first
            run = Run(run.peak_lr, math.ceil(self.stages.tokens_at(steps) / first), per_epoch, first)
        ends_at = cooldown.first_step + cooldown.steps if cooldown else steps
        plan = replace(self, run=run, steps=ends_at, cooldown=cooldown, earlier=earlier)
        return plan._keeping_finished_warmups(earlier) if earlier and steps and not cooldown else plan

    def _length_in_steps(self, run: Run) -> int | None:
        epochs = self.flags.num_train_epochs
        if self.seconds and "timed" in self.defaults:
            return None if self.needs_speed else self.defaults["timed"].get("steps")
        if self.length is not None:
            return run.to_steps(self.length, "max_steps")
        if epochs is None or not run.steps_per_epoch:
            return None
        if isinstance(run.steps_per_epoch, int):  # The product in floating point that transformers takes.
            return math.ceil(epochs * run.steps_per_epoch)
        return run.to_steps(parse_length(f"{epochs:.12f} epochs"), "num_train_epochs")

    @property
    def seconds(self) -> float:
        """The length of the run if it is given as a time, and otherwise 0."""
        return float(self.length.amount) if isinstance(self.length, Span) and self.length.unit == "second" else 0.0

    @property
    def needs_speed(self) -> bool:
        """Whether the length is a time that has not been turned into steps yet."""
        return self.flags.cooldown is None and self.seconds not in (0, self.defaults.get("timed", {}).get("seconds"))

    @property
    def stages(self) -> Stages:
        return Stages.parse(self.defaults.get("stages"))

    @property
    def schedule_follows_tokens(self) -> bool:
        """Then it is laid out in steps of the first stage's size, and a change of that size does not move the rate."""
        in_tokens = self.length is None or (isinstance(self.length, Span) and self.length.unit in ("token", "epoch"))
        return in_tokens and len({stage.tokens_per_step for stage in self.stages}) > 1

    def on_clock(self, curve: Callable[[int], float]) -> Callable[[int], float]:
        """A curve that is resolved for ``run``, as a function of the updates made."""
        if not self.schedule_follows_tokens:
            return curve
        stages = self.stages
        return lambda position: curve(stages.tokens_at(position) // stages[0].tokens_per_step)

    def check_length(self) -> None:
        """For the commands. The Trainer takes any length, as the stock one does."""
        if self.steps is not None and not 1 <= self.steps <= MOST_STEPS:
            raise InputError(f"max_steps comes to {self.steps:.3g}, but it should be from 1 to {MOST_STEPS:,}")

    def record(self) -> dict[str, Any]:
        """The plan's part of a checkpoint's manifest. In a cooldown, the flags are those of the curve that it left."""
        per_epoch = self.run.steps_per_epoch
        sizes = {
            "max_steps": f"{self.stages.tokens_at(self.steps or 0)} tokens"
            if self.schedule_follows_tokens
            else self.run.steps,
            "steps_per_epoch": float(per_epoch) if isinstance(per_epoch, Fraction) else per_epoch,
        }
        flags = {name: value for name, value in self.typed.items() if name != "num_train_epochs"} | sizes
        record = {"flags": flags, "defaults": self.defaults, "warmup_basis": self.run.warmup_basis}
        if self.cooldown and self.earlier and "defaults" in self.earlier:
            left = self.earlier["flags"] | {"cooldown": self.typed["cooldown"]}
            record |= {"flags": left, "warmup_basis": self.earlier.get("warmup_basis")}
        return record | {"optim": self.flags.optim, "cooldown": self.cooldown and asdict(self.cooldown)}

    # The curves.

    def at_peak(self, peak_lr: float) -> "Plan":
        """For an optimizer that brings a rate of its own."""
        return replace(self, run=replace(self.run, peak_lr=peak_lr))

    def curve(self) -> Schedule:
        """Our schedule, in steps."""
        assert self.schedule is not None
        if "warmup_steps" in self.typed:
            return self.schedule.with_warmup(self.flags.warmup_steps, self.run).resolve_continuing(self.run)
        return self.schedule.resolve_continuing(self.run, default_warmup=self.flags.warmup_steps)

    def rule_curves(self) -> list[Schedule | None]:
        """For each rule of ``lr_groups``, its own schedule in steps."""
        return [rule.schedule.resolve_continuing(self.run) if rule.schedule else None for rule in self.rules]

    def stock_warmup(self) -> int:
        """The warm-up of a stock schedule. A plain share is rounded in floating point, as transformers does it."""
        warmup, steps = self.flags.warmup_steps, self.run.warmup_basis or self.run.steps
        if self.flags.lr_scheduler_type in STOCK_WITHOUT_WARMUP:
            return 0
        if isinstance(warmup, Span) and warmup.is_plain_number and steps is not None:
            return math.ceil(steps * float(warmup.amount))
        return replace(self.run, steps=steps).to_steps(warmup, "warmup_steps")

    def outline(self) -> list[tuple[int, str]]:
        """The step at which each stage of the main curve starts, and its name."""
        if self.schedule is not None:
            outline = self.curve().outline()
        else:
            after_warmup = (self.stock_warmup(), self.flags.lr_scheduler_type)
            outline = [(0, "warm-up"), after_warmup] if self.stock_warmup() else [after_warmup]
        if not self.schedule_follows_tokens:
            return outline
        return [(self.stages.step_at(Fraction(at * self.stages[0].tokens_per_step)), name) for at, name in outline]

    def schedule_text(self) -> str:
        if self.cooldown is not None:
            return str(self.cooldown)
        if self.schedule is not None:
            text = str(self.curve())
        else:
            settings = {
                "peak_lr": self.run.peak_lr,
                "warmup_steps": self.stock_warmup(),
                **self.stock_settings(in_steps=True),
            }
            text = f"{self.flags.lr_scheduler_type}({', '.join(f'{key}={value}' for key, value in settings.items())})"
        for rule, curve in zip(self.rules, self.rule_curves(), strict=True):
            text += f"; {rule.pattern!r}: {curve or f'x{rule.multiplier:g}'}"
        return text

    def _warmups(self, basis: int | None) -> list[range]:
        plan = replace(self, run=replace(self.run, warmup_basis=basis))
        main = plan.curve().warmups() if plan.schedule else [range(plan.stock_warmup())]
        return main + [steps for curve in plan.rule_curves() if curve for steps in curve.warmups()]

    def _keeping_finished_warmups(self, earlier: Mapping[str, Any]) -> "Plan":
        """A finished warm-up stays finished when the run gets longer, unless its own setting has changed."""
        position, was_kept = earlier["position"] or 0, earlier.get("warmup_basis")
        if self.schedule_follows_tokens:
            position = self.stages.tokens_at(position) // self.stages[0].tokens_per_step
        with contextlib.suppress(InputError):  # Settings that do not fit the earlier run have changed.
            before = Plan.of_checkpoint(earlier) if "defaults" in earlier else self  # The stock Trainer records none.
            basis = was_kept or (earlier["flags"]["max_steps"] if before is self else before.run.steps)
            kept, moved = self._warmups(basis), self._warmups(None)
            unchanged = list(map(len, before._warmups(basis))) == list(map(len, kept))
            falls_back = sum(position in steps for steps in moved) > sum(position in steps for steps in kept)
            if unchanged and (falls_back or was_kept):
                return replace(self, run=replace(self.run, warmup_basis=basis))
        return self

    def stock_settings(self, in_steps: bool = False) -> dict[str, Any]:
        """``lr_scheduler_kwargs`` for a stock schedule, with numbers as numbers however they were typed."""
        settings = parse_mapping(self.flags.lr_scheduler_kwargs, "lr_scheduler_kwargs")
        for key, value in settings.items():
            with contextlib.suppress(InputError):
                settings[key] = number(value)
            if key in _STOCK_LENGTHS and in_steps:
                settings[key] = self.run.to_steps(parse_length_flag(key, value), key)
        return settings

    @contextlib.contextmanager
    def building_stock_schedule(self) -> Iterator[None]:
        """Name the flag in what transformers raises, and the schedule that such settings belong to."""
        try:
            yield
        except (TypeError, ValueError) as error:
            settings, fitting = self.stock_settings(), []
            for name, kind in SCHEDULES.items() if settings else ():
                with contextlib.suppress(InputError):
                    fitting.append(kind.parse(settings, name).name)
            hint = f". These settings fit the lr_scheduler_type {' or '.join(fitting)}" if fitting else ""
            raise InputError(f"lr_scheduler_kwargs of {self.flags.lr_scheduler_type}: {error}{hint}") from None


def parse_length_flag(name: str, value: Any) -> int | Span:
    try:
        return parse_length(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
