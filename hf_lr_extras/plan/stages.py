"""The stages of a run whose branches changed the data or the tokens in a step, and the tokens used at any step."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Stage:
    first_step: int
    tokens_before: int
    tokens_per_step: int
    data: str = ""
    """The digest of the training proteins; empty if it is not known."""
    data_began_at: int = 0
    """The tokens that the run had used when it changed to this data."""
    source: str = ""


class Stages(tuple[Stage, ...]):
    def tokens_at(self, step: int) -> int:
        stage = next(stage for stage in reversed(self) if stage.first_step <= step)
        return stage.tokens_before + (step - stage.first_step) * stage.tokens_per_step

    def step_at(self, tokens: Fraction) -> int:
        """The first step by which so many tokens are used."""
        stage = next(stage for stage in reversed(self) if stage.tokens_before <= tokens)
        return stage.first_step + math.ceil((tokens - stage.tokens_before) / stage.tokens_per_step)

    def schedule_position(self, step: int, follows_tokens: bool) -> Fraction | int:
        """Where a step lies on the schedule. A schedule that follows tokens counts steps of the first stage's size."""
        return Fraction(self.tokens_at(step), self[0].tokens_per_step) if follows_tokens else step

    def continued(self, step: int, tokens_per_step: int, data: str, source: str) -> "Stages":
        """With a new stage from ``step``, if the data or the size of a step changes there."""
        if not self:
            return Stages([Stage(0, 0, tokens_per_step, data, 0, source)])
        last, tokens = self[-1], self.tokens_at(step)
        same_data = last.data in (data, "")
        if same_data and last.tokens_per_step == tokens_per_step:
            return self
        return Stages(
            [*self, Stage(step, tokens, tokens_per_step, data, last.data_began_at if same_data else tokens, source)]
        )
