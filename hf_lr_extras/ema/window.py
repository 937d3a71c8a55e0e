"""How much of the average each update replaces. No torch."""

_POWER = 12
"""Under ``"auto"``, update ``k`` of ``n`` weighs about ``(k / n) ** (_POWER - 1)``."""
_LARGEST_STRIDE, _STRIDES_IN_RUN = 16, 64


def share_of_newest(decay: float | str, updates: int, last_averaged: int) -> float:
    """The newest weights' share of the average after ``updates`` updates; 0 if they are to be left out.

    The first share is 1, so the average has no bias towards its start. The window of ``"auto"`` grows with the run.
    Neighbouring weights are then nearly the same, so it takes only every few of them.
    """
    if not isinstance(decay, str):
        return (1 - decay ** (updates - last_averaged)) / (1 - decay**updates)
    stride = min(max(updates // _STRIDES_IN_RUN, 1), _LARGEST_STRIDE)
    return 1 - (last_averaged / updates) ** _POWER if updates - last_averaged >= stride else 0.0
