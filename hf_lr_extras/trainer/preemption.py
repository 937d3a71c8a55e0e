"""Deciding, alike on all processes, when to save out of turn: on SIGTERM, or when the last save is too old."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

EXIT_STATUS = 128 + signal.SIGTERM


def on_any_process(flags: list[bool], device: torch.device) -> list[bool]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return flags
    votes = torch.tensor(flags, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(votes)
    return [count > 0 for count in votes.tolist()]


class Preemption:
    def __init__(self, seconds_between_saves: float = math.inf) -> None:
        self.seconds_between_saves = seconds_between_saves
        self.signalled = False
        self.saved_at = time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note SIGTERM instead of dying of it. Python lets only the main thread do that."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    def poll(self, device: torch.device) -> list[bool]:
        """Whether to stop, and whether a save is overdue. Every process has to call it."""
        overdue = time.monotonic() - self.saved_at >= self.seconds_between_saves
        return on_any_process([self.signalled, overdue], device)
