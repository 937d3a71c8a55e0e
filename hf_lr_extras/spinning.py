"""Keeping torch's threads from spinning while other programs need the cores.

On Linux, a thread that waits for the rest of its OpenMP team spins for milliseconds. On an idle machine that is the
fastest way to wait. But if a team mate has lost its core, the spinning keeps it from getting another. GNU OpenMP
spins only briefly while it has more threads than there are cores (see ``GOMP_SPINCOUNT`` in its manual), so on a busy
machine we hold some sleeping teams. The team that does the work keeps its size, and so every sum keeps its bits.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import torch

_USERS_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_SECONDS_BETWEEN_LOOKS = 0.1
_CORES_TO_IGNORE = 0.3
"""A shortage of less than this many cores is noise. A program that shares a core with one of our threads gets half."""
_watcher = threading.Lock()
"""Held by the outermost block, since one watcher serves the whole process."""


@contextmanager
def sharing_the_cores(device: torch.device) -> Iterator[None]:
    """Inside this block, waiting threads sleep whenever the machine is busy."""
    threads = torch.get_num_threads()
    has_teams = sys.platform == "linux" and device.type == "cpu" and threads > 1
    is_ours_to_choose = not any(name in os.environ for name in _USERS_SETTINGS)
    with ExitStack() as stack:
        if has_teams and is_ours_to_choose and _watcher.acquire(blocking=False):
            stack.callback(_watcher.release)
            stack.enter_context(_in_background(partial(_watch, threads)))
        yield


@contextmanager
def _in_background(task: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run ``task`` in a thread. At the block's end, set the event that the task is given and wait for it to return."""
    ended = threading.Event()
    thread = threading.Thread(target=task, args=(ended,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _seconds_used_by_others(cores: set[int]) -> float:
    """A running total of the time that other processes have had on these cores, from an arbitrary start."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()


def _watch(threads: int, ended: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    spare_cores = max(len(cores) - threads, 0)
    used, looked_at, was_busy = _seconds_used_by_others(cores), time.monotonic(), False
    with ExitStack() as sleeping_teams:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            used_before, looked_before = used, looked_at
            used, looked_at = _seconds_used_by_others(cores), time.monotonic()
            is_busy = (used - used_before) / (looked_at - looked_before) > spare_cores + _CORES_TO_IGNORE
            if is_busy and not was_busy:
                for _ in range(spare_cores // (threads - 1) + 1):  # OpenMP counts a team without its first thread.
                    sleeping_teams.enter_context(_in_background(_hold_a_team))
            elif not is_busy:
                sleeping_teams.close()
            was_busy = is_busy


def _hold_a_team(ended: threading.Event) -> None:
    """A thread gets an OpenMP team at its first operation that is large enough to share, and keeps it until it ends."""
    torch.ones(1 << 17, device="cpu")
    ended.wait()
