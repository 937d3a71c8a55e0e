"""Schedules one after another."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from hf_lr_extras.schedules.base import Schedule
from hf_lr_extras.schedules.lengths import Run, Span, parse_length
from hf_lr_extras.schedules.registry import make_schedule, register_schedule
from hf_lr_extras.settings import InputError, present

PREVIOUS = "previous"


@dataclass(frozen=True)
class Phase:
    """A schedule, how long it lasts, and which of its settings take the rate at which the phase before ended."""

    schedule: Schedule
    length: int | Span | None = None
    carried: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: Any) -> "Phase":
        if isinstance(given, Phase):
            return given
        if not isinstance(given, Mapping):
            raise InputError(f"a phase is a mapping with a name, a length and the schedule's settings, not {given!r}")
        settings = present(given)
        length = parse_length(settings.pop("length")) if "length" in settings else None
        if length == 0:
            raise InputError("a phase's length must be at least 1")
        carried = tuple(key for key, value in settings.items() if value == PREVIOUS)
        return cls(make_schedule(**{k: v for k, v in settings.items() if k not in carried}), length, carried)

    def to_dict(self) -> dict[str, Any]:
        length = str(self.length) if isinstance(self.length, Span) else self.length
        settings = self.schedule.to_dict()
        for key in self.carried:
            for name in self.schedule.respell({key: PREVIOUS}):
                settings[name] = PREVIOUS
        return present({**settings, "length": length})


@register_schedule("sequence")
class Sequence(Schedule):
    """Runs ``phases`` in turn. Each counts steps from its own start, and the last phase goes on past its length."""

    phases: Annotated[
        tuple[Annotated[Phase, PlainValidator(Phase.parse), PlainSerializer(Phase.to_dict)], ...], Field(min_length=1)
    ]

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        if self.phases[0].carried:
            raise InputError(f"the first phase cannot have {self.phases[0].carried[0]}: {PREVIOUS}")
        if sum(phase.length is None for phase in self.phases) > 1:
            raise InputError("every phase needs a length, except one that takes the rest of the run")
        if self.warmup_steps:
            raise InputError("warmup_steps belongs in the first phase")
        return self

    def own_rates(self) -> tuple[float, ...]:
        peaks = [p.schedule.own_rates() for p in self.phases if "peak_lr" not in self._carried(p, 0.0)]
        return super().own_rates() or (sum(peaks, ()) if all(peaks) else ())

    def _starting_with(self, *schedules: Schedule) -> Self:
        changed = [replace(phase, schedule=new) for phase, new in zip(self.phases, schedules, strict=False)]
        return self.parse({"peak_lr": self.peak_lr, "phases": (*changed, *self.phases[len(changed) :])}, self.name)

    def with_warmup(self, flag: int | Span, run: Run | None) -> Self:
        return self._starting_with(self.phases[0].schedule.with_warmup(flag, run))

    def with_default_warmup(self, length: int | Span, run: Run) -> Self:
        first = self.phases[0]
        steps = min(run.to_steps(each, "length") for each in (length, first.length) if each is not None)
        phase_steps = run.to_steps(first.length, "length") if first.length else None
        return self._starting_with(first.schedule.with_default_warmup(steps, replace(run, phase_steps=phase_steps)))

    def with_warmups_of(self, resolved: Any) -> Self:
        pairs = zip(self.phases, resolved.phases, strict=True)
        return self._starting_with(*(phase.schedule.with_warmups_of(old.schedule) for phase, old in pairs))

    @staticmethod
    def _carried(phase: Phase, rate: float) -> dict[str, Any]:
        return phase.schedule.respell(dict.fromkeys(phase.carried, rate))

    def resolve(self, run: Run) -> Schedule:
        lengths = [run.to_steps(p.length, "length") if p.length else None for p in self.phases]
        rest = None if run.horizon is None else run.horizon - sum(filter(None, lengths))
        if rest is None or rest < 1:
            if None in lengths[:-1]:
                raise InputError(
                    "a phase without a length takes the rest of the run, but "
                    + ("the run's length is not known" if rest is None else "the other phases leave none")
                )
            rest = rest if rest is None else 1
        peak = run.peak_lr if self.peak_lr is None else self.peak_lr
        phases, ended_at = [], 0.0
        for phase, given in zip(self.phases, lengths, strict=True):
            length = rest if given is None else given
            schedule = phase.schedule.parse(dict(phase.schedule) | self._carried(phase, ended_at), phase.schedule.name)
            schedule = schedule.resolve(replace(run, peak_lr=peak, phase_steps=length))
            phases.append(Phase(schedule, length))
            ended_at = schedule.rate_after(length or 0)
        highest = max(phase.schedule.peak_lr for phase in phases)
        return self.parse({"peak_lr": highest, "warmup_steps": 0, "phases": phases}, self.name)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(p.length for p in self.phases[:-1] if isinstance(p.length, int))]

    def after_warmup(self, step: int) -> float:
        index = bisect_right(self._starts, step) - 1
        return self.phases[index].schedule(step - self._starts[index])

    def stages(self) -> list[tuple[int, str]]:
        return [
            (start + step, f"phase {index} {label}")
            for index, (start, phase) in enumerate(zip(self._starts, self.phases, strict=True), 1)
            for step, label in phase.schedule.outline()
            if index == len(self.phases) or start + step < self._starts[index]
        ]

    def turning_points(self, start: int, stop: int) -> list[int]:
        points = list(self._starts)
        for first, end, phase in zip(self._starts, [*self._starts[1:], stop], self.phases, strict=True):
            if first <= stop and start <= end:
                inner = phase.schedule.turning_points(max(start - first, 0), min(stop, end) - first)
                points += [first + step for step in inner]
        return points

    def rate_after(self, steps: int) -> float:
        index = bisect_right(self._starts, max(steps - 1, 0)) - 1
        return self.phases[index].schedule.rate_after(steps - self._starts[index])

    def __str__(self) -> str:
        parts = (f"{p.schedule}" + (f" for {p.length}" if p.length else "") for p in self.phases)
        return f"sequence({', then '.join(parts)})"
