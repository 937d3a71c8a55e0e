"""What every schedule shares: the warm-up, defaults from the run, saving, and a description of its shape."""

import io
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from pydantic import model_validator

from hf_lr_extras.schedules import spellings
from hf_lr_extras.schedules.lengths import Length, Run, Span
from hf_lr_extras.schedules.plot import draw, trace
from hf_lr_extras.settings import InputError, NonNegative, Settings

Rate = NonNegative
FROM_RUN: Any = None
"""The default of a setting that ``resolve`` fills in. A field's annotation is its type after ``resolve``."""

_RISING = (("min_lr", "peak_lr"), ("warmup_steps", "decay_start", "total_steps"))


class Schedule(Settings):
    """The learning rate as a function of the number of updates already made.

    A subclass declares its settings as fields and writes ``after_warmup``. ``resolve`` turns lengths into steps and
    fills in what the run decides; the result is called with a step.
    """

    name: ClassVar[str] = "schedule"

    peak_lr: Rate = FROM_RUN
    warmup_steps: Length = FROM_RUN

    @abstractmethod
    def after_warmup(self, step: int) -> float:
        """The rate at ``step >= warmup_steps``."""

    def warmup_line(self, step: int) -> tuple[float, float, int]:
        """The warm-up's first rate, its last rate, and an offset that is added to the step: 1 skips the first rate."""
        return 0.0, self.peak_lr, 0

    def __call__(self, step: int) -> float:
        if step >= self.warmup_steps:
            return self.after_warmup(step)
        start, end, lead = self.warmup_line(step)
        return start + (end - start) * ((step + lead) / self.warmup_steps)

    # From settings to steps.

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        return spellings.respell(given, cls.model_fields)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        for names in _RISING:
            known = [(name, value) for name in names if isinstance(value := getattr(self, name, None), int | float)]
            for (low_name, low), (high_name, high) in pairwise(known):
                if low > high:
                    raise InputError(f"{low_name} ({low}) must not be greater than {high_name} ({high})")
        return self

    def own_rates(self) -> tuple[float, ...]:
        """The peak rates that the settings fix; empty if the optimizer's rate sets the peak."""
        return () if self.peak_lr is None else (self.peak_lr,)

    def defaults(self, given: dict[str, Any], run: Run) -> dict[str, Any]:
        """Values for the settings missing from ``given``, whose lengths are steps already."""
        filled: dict[str, Any] = {"peak_lr": run.peak_lr, "warmup_steps": 0}
        if "total_steps" in type(self).model_fields and "total_steps" not in given:
            if run.horizon is None:
                raise InputError(f"{self.name} needs total_steps, or the run's length (max_steps, num_training_steps)")
            filled["total_steps"] = max(run.horizon, given.get("warmup_steps", 0))
        return filled

    def with_warmup(self, flag: int | Span, run: Run | None) -> Self:
        """Take the warm-up from the ``warmup_steps`` flag. Lengths in different units are compared only with a run."""
        own = self.warmup_steps
        if own is None:
            return self.parse({**dict(self), "warmup_steps": flag}, self.name)
        if run is None:
            differ = isinstance(own, int) and isinstance(flag, int) and own != flag
        else:
            differ = run.to_steps(own, "warmup_steps") != run.to_steps(flag, "warmup_steps")
        if differ:
            raise InputError(f"warmup_steps is {flag}, but the schedule's own warmup_steps is {own}; give only one")
        return self

    def resolve(self, run: Run) -> "Schedule":
        """Return this schedule with every length in steps and every default filled in."""

        def in_steps(name: str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [in_steps(name, item) for item in value]
            return run.to_steps(value, name) if isinstance(value, Span) else value

        given = {name: in_steps(name, value) for name, value in self if value is not None}
        return self.parse(self.defaults(given, run) | given, self.name)

    def with_default_warmup(self, length: int | Span, run: Run) -> Self:
        """Use ``length`` as the warm-up unless the schedule has its own, shortened to end before the decay."""
        if self.warmup_steps is not None:
            return self
        limits = [getattr(self, name, None) for name in ("decay_start", "total_steps")]
        steps = min(run.to_steps(each, "warmup_steps") for each in (length, *limits) if each is not None)
        return self.with_warmup(steps, run)

    def with_warmups_of(self, resolved: Any) -> Self:
        """This schedule with the warm-up steps of ``resolved``, the same schedule resolved for another length."""
        return self.parse({**dict(self), "warmup_steps": resolved.warmup_steps}, self.name)

    def warmups(self) -> list[range]:
        """The steps of each warm-up of a resolved schedule."""
        stages = pairwise(self.outline())
        return [range(start, stop) for (start, label), (stop, _) in stages if label.endswith("warm-up")]

    def resolve_continuing(self, run: Run, default_warmup: int | Span | None = None) -> "Schedule":
        """Like ``resolve``, with the warm-up measured against ``run.warmup_basis`` if there is one."""
        basis = replace(run, steps=run.warmup_basis or run.steps)
        schedule = self.with_default_warmup(default_warmup, basis) if default_warmup else self
        return (schedule.with_warmups_of(schedule.resolve(basis)) if run.warmup_basis else schedule).resolve(run)

    def to_dict(self) -> dict[str, Any]:
        """Plain values from which ``make_schedule(**values)`` builds an equal schedule."""
        return {"name": self.name, **self.model_dump(mode="json", exclude_none=True)}

    # The shape of a resolved schedule, for logs and pictures.

    def stages(self) -> list[tuple[int, str]]:
        """The step at which each stage after the warm-up starts, and its name."""
        return [(self.warmup_steps, self.name)]

    def outline(self) -> list[tuple[int, str]]:
        """All stages that last at least one step."""
        stages = [(0, "warm-up"), *self.stages()]
        return [stage for stage, following in pairwise(stages) if stage[0] < following[0]] + stages[-1:]

    def turning_points(self, start: int, stop: int) -> Iterable[int]:
        """Steps at or just before which the rate may have its extremes between ``start`` and ``stop``."""
        return [step for step, _ in self.outline()]

    def rate_after(self, steps: int) -> float:
        """The rate at which a phase of this many steps ends."""
        return self(steps)

    def __str__(self) -> str:
        values = self.model_dump(mode="json", exclude_none=True).items()
        settings = ", ".join(f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in values)
        return f"{self.name}({settings})"

    def _repr_svg_(self) -> str:
        """The picture that a notebook shows. A missing peak is drawn as 1, and a missing length as 10,000 steps."""
        try:
            resolved = self.resolve(Run(peak_lr=1.0, steps=10_000))
        except InputError:  # Epochs and tokens need a real run; the notebook then shows the settings as text.
            return ""
        last_stage_start, _ = resolved.outline()[-1]
        steps = max(int(last_stage_start * 1.2), 10) if len(resolved.stages()) > 1 else 10_000
        draw({"learning rate": {resolved.name: trace(resolved, steps, 800)}}, picture := io.StringIO(), "svg")
        return picture.getvalue()
