"""Lengths in steps, shares of the run, epochs or tokens, and the one place where they become steps."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from hf_lr_extras.settings import SIZES, InputError, number, whole

_LENGTH = re.compile(r"(?P<amount>[\d_.]+(?:e[+-]?\d{1,2})?)\s*(?P<size>[kmbt])?\s*(?P<unit>%|(?:step|epoch|token)s?)?")
_TIME = re.compile(r"(?P<amount>[\d.]+)\s*(?P<unit>s|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|d|days?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True)
class Span:
    """A length whose number of steps depends on the run. The amount is exact, so 7% of 100 steps is 7."""

    amount: Fraction
    unit: str
    text: str = field(compare=False)
    most: int | None = None
    """The most steps that the length may come to, as in ``"10% up to 2000"``."""

    @property
    def is_plain_number(self) -> bool:
        return self.most is None and self.text[-1].isdigit()

    def __str__(self) -> str:
        return self.text


def parse_length(value: Any) -> int | Span:
    """Read ``2000``, ``"1e5"``, ``0.1``, ``"10%"``, ``"2 epochs"``, ``"5B tokens"`` or ``"10% up to 2000"``."""
    if isinstance(value, Span):
        return value
    text = str(value).strip()
    first, limited, limit = text.lower().partition(" up to ")
    if limited and isinstance(length := parse_length(first), Span):
        return replace(length, text=text, most=whole(limit.strip()))
    if time := _TIME.fullmatch(text.lower()):
        return Span(Fraction(str(number(time["amount"]))) * _SECONDS[time["unit"][0]], "second", text)
    match = _LENGTH.fullmatch(text.lower())
    if not match:
        raise InputError(f'{value!r} is not a length; write steps (2000), "10%", "2 epochs" or "5B tokens", from 0 up')
    plain = number(match["amount"])
    amount, unit = Fraction(str(plain)) * SIZES.get(match["size"], 1), (match["unit"] or "").removesuffix("s")
    if unit == "%":
        return Span(amount / 100, "share", text)
    if unit in ("epoch", "token"):
        return Span(amount, unit, text)
    if not unit and 0 < amount < 1:
        return Span(amount, "share", text)
    if not unit and amount == 1 and isinstance(plain, float):
        raise InputError(f'{text} is ambiguous; write 1 for one step or "100%" for the whole run')
    if amount.denominator != 1:
        raise InputError(f"{text} is not a whole number of steps")
    return int(amount)


def parse_warmup_flag(value: Any) -> int | Span:
    """Read the ``warmup_steps`` flag. As in transformers, a float from 1 up is cut to whole steps."""
    try:
        steps = re.fullmatch(r"\s*([1-9]\d*)\.\d*\s*", str(value))
        return parse_length(steps[1] if steps else value)
    except InputError as error:
        raise InputError(f"warmup_steps: {error}") from None


Length = Annotated[int, PlainValidator(parse_length), PlainSerializer(lambda v: str(v) if isinstance(v, Span) else v)]
"""The type of a setting that takes any length. The setting is an ``int`` once its schedule is resolved."""


@dataclass(frozen=True)
class Run:
    """What a schedule may need to know about the run; ``None`` where it is not known."""

    peak_lr: float
    steps: int | None = None
    steps_per_epoch: float | Fraction | None = None
    tokens_per_step: int | None = None
    phase_steps: int | None = None
    """Inside a sequence, the length of the phase."""
    warmup_basis: int | None = None
    """For a run that was extended after its warm-up: the earlier length, of which the warm-up stays a share."""
    step_at: Callable[[Fraction], int] | None = None
    """For a run whose batch size has changed: maps a count of tokens to the step by which they are used."""

    @property
    def horizon(self) -> int | None:
        """The default for ``total_steps``."""
        return self.steps if self.phase_steps is None else self.phase_steps

    def to_steps(self, length: int | Span, setting: str) -> int:
        """Turn a length into steps, rounding up."""
        if not isinstance(length, Span):
            return length
        steps_per_unit, needs = {
            "share": (self.steps, "the run's length (max_steps)"),
            "epoch": (self.steps_per_epoch, "the steps per epoch (a dataset with a length, or steps_per_epoch)"),
            "second": (None, "a measured speed, as only the max_steps of hf-lr-extras pretrain has"),
            "token": (self.tokens_per_step and Fraction(1, self.tokens_per_step), "tokens_per_step"),
        }[length.unit]
        if not steps_per_unit:
            raise InputError(f"{setting} is {length.text!r}, which needs {needs}; give that, or write it in steps")
        exact = length.amount * Fraction(steps_per_unit)
        steps = math.ceil(exact)
        if self.step_at and self.tokens_per_step and length.unit != "share":
            steps = self.step_at(exact * self.tokens_per_step)
        return steps if length.most is None else min(steps, length.most)
