"""A run whose branches changed the size of a step or the data, and the tokens that it has used at any step."""

import math
from fractions import Fraction
from typing import Any, NamedTuple


class Stage(NamedTuple):
    first_step: int
    tokens_before: int
    tokens_per_step: int
    data: str = ""
    """The digest of its proteins."""
    data_began_at: int = 0
    """The tokens before the first stage of those in a row that have this data."""
    source: str = ""


class Stages(tuple[Stage, ...]):
    @classmethod
    def parse(cls, saved: Any) -> "Stages":
        return cls(Stage(**stage) for stage in saved or ())

    def plain(self) -> list[dict[str, Any]]:
        return [stage._asdict() for stage in self]

    def tokens_at(self, step: int) -> int:
        stage = next(stage for stage in reversed(self) if stage.first_step <= step)
        return stage.tokens_before + (step - stage.first_step) * stage.tokens_per_step

    def step_at(self, tokens: Fraction) -> int:
        """The first step by which so many tokens are used."""
        stage = next(stage for stage in reversed(self) if stage.tokens_before <= tokens)
        return stage.first_step + math.ceil((tokens - stage.tokens_before) / stage.tokens_per_step)

    def continued(self, step: int, tokens_per_step: int, data: str, source: str) -> "Stages":
        """With a new stage from ``step``, if anything changes there."""
        if not self:
            return Stages([Stage(0, 0, tokens_per_step, data, 0, source)])
        last, tokens = self[-1], self.tokens_at(step)
        same_data = last.data in (data, "")
        if same_data and last.tokens_per_step == tokens_per_step:
            return self
        return Stages(
            [*self, Stage(step, tokens, tokens_per_step, data, last.data_began_at if same_data else tokens, source)]
        )
