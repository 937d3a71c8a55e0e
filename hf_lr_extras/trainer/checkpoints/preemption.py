"""Outliving SIGTERM until the next step boundary, in the training process and in its data workers."""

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


class Listener:
    """Notes SIGTERM instead of dying of it."""

    active: ClassVar["Listener | None"] = None

    def __init__(self) -> None:
        self.signalled = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Python lets no other thread listen.
            yield
            return
        _stop_listening_in_forks()
        self.workers_stay = multiprocessing.RawValue("b", True)
        self.previous_handler = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
        outer, Listener.active = Listener.active, self
        try:
            yield
        finally:
            Listener.active, self.workers_stay.value = outer, False
            signal.signal(signal.SIGTERM, self.previous_handler)

    def _note(self, *_: Any) -> None:
        self.signalled = True


@cache
def _stop_listening_in_forks() -> None:
    """A child, such as one of a ``multiprocessing.Pool``, must die when its parent terminates it."""

    def in_child() -> None:
        if Listener.active is not None:
            signal.signal(signal.SIGTERM, Listener.active.previous_handler)
            Listener.active = None

    if os.name == "posix":
        # A signal that came before the handler is put back would be lost, so it waits.
        os.register_at_fork(before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=in_child)
        os.register_at_fork(after_in_child=_release_sigterm)


_masks = threading.local()


def _hold_sigterm() -> None:
    _masks.__dict__.setdefault("stack", []).append(signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}))


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.stack.pop())


class PatientLoader(DataLoader):
    """A loader whose workers go on through a SIGTERM to the whole process group, while a run is listening."""

    def __iter__(self) -> Any:
        if Listener.active is None or not self.num_workers or os.name != "posix":
            return super().__iter__()
        start_worker = partial(_start_worker, Listener.active.workers_stay, self.worker_init_fn)
        _hold_sigterm()  # Workers inherit that, until their handler is in place.
        try:
            with overriding(self, worker_init_fn=start_worker):
                return super().__iter__()
        finally:
            _release_sigterm()

    def stop_workers(self) -> None:
        """Left to the garbage collector, workers that persist would each hold the process up for seconds."""
        self._iterator = None


def _start_worker(stay: Any, initialise: Callable[[int], None] | None, worker_id: int) -> None:
    def leave_once_the_run_has_ended(*_: Any) -> None:
        if not stay.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, leave_once_the_run_has_ended)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    if initialise is not None:
        initialise(worker_id)


def make_patient(loader: Any) -> None:
    """Turn a plain torch loader, or the one inside Accelerate's, into a ``PatientLoader``."""
    inner = getattr(loader, "base_dataloader", loader)
    if type(inner) is DataLoader and inner.num_workers:
        inner.__class__ = PatientLoader
