"""Outliving SIGTERM and Ctrl-C until the next step boundary, in the training process and in its data workers."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from hf_lr_extras.trainer.overriding import overriding

EXIT_STATUS = 128 + signal.SIGTERM
_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Listener:
    """Notes SIGTERM and a first Ctrl-C, so that the run can save before it ends."""

    active: ClassVar["Listener | None"] = None

    def __init__(self) -> None:
        self.received: set[int] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Python lets no other thread listen.
            yield
            return
        _stop_listening_in_forks()
        self.workers_stay = multiprocessing.RawValue("b", True)
        has_own_interrupt = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        numbers = _SIGNALS - {signal.SIGINT} if has_own_interrupt else _SIGNALS
        self._previous = {number: signal.signal(number, self._note) or signal.SIG_DFL for number in numbers}
        outer, Listener.active = Listener.active, self
        try:
            yield
        finally:
            Listener.active, self.workers_stay.value = outer, False
            self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        self.received.add(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")


@cache
def _stop_listening_in_forks() -> None:
    """A child, such as one of a ``multiprocessing.Pool``, must die when its parent terminates it."""

    def in_child() -> None:
        if Listener.active is not None:
            Listener.active.restore_handlers()
            Listener.active = None

    if os.name == "posix":
        # A signal that came before the handler is put back would be lost, so signals are blocked until then.
        os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=in_child)
        os.register_at_fork(after_in_child=_release_signals)


_masks = threading.local()


def _hold_signals() -> None:
    _masks.__dict__.setdefault("stack", []).append(signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.stack.pop())


class SignalIgnoringLoader(DataLoader):
    """A loader whose workers ignore SIGTERM and Ctrl-C to the whole process group, while a run is listening."""

    def __iter__(self) -> Any:
        if Listener.active is None or not self.num_workers or os.name != "posix":
            return super().__iter__()
        start_worker = partial(_start_worker, Listener.active.workers_stay, self.worker_init_fn)
        _hold_signals()  # Workers inherit the blocked signals, and unblock them once their handler is in place.
        try:
            with overriding(self, worker_init_fn=start_worker):
                return super().__iter__()
        finally:
            _release_signals()

    def stop_workers(self) -> None:
        """Left to the garbage collector, workers that persist would each hold the process up for seconds."""
        self._iterator = None


def _start_worker(stay: Any, initialise: Callable[[int], None] | None, worker_id: int) -> None:
    def leave_once_the_run_has_ended(*_: Any) -> None:
        if not stay.value:
            os._exit(0)

    for number in _SIGNALS:
        signal.signal(number, leave_once_the_run_has_ended)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    if initialise is not None:
        initialise(worker_id)


def make_workers_ignore_signals(loader: Any) -> None:
    """Turn a plain torch loader, or the one inside Accelerate's, into a ``SignalIgnoringLoader``."""
    inner = getattr(loader, "base_dataloader", loader)
    if type(inner) is DataLoader and inner.num_workers:
        inner.__class__ = SignalIgnoringLoader
