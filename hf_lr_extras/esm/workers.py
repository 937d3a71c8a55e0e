"""Running independent batches side by side on a CPU.

Threads that share one operation wait for each other at its end, and all of them stall while one has lost its core to
another program. Threads that each take whole batches never wait.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Batch = TypeVar("Batch")
Result = TypeVar("Result")
_MOST_WORKERS = 16
"""More would queue for Python's global lock, so each of them gets several of torch's threads instead."""


def map_side_by_side(run: Callable[[Batch], Result], batches: Sequence[Batch]) -> Iterator[Result]:
    """``map(run, batches)`` without gradients, on no more threads than torch may use."""
    threads = torch.get_num_threads()
    threads_each = math.ceil(threads / max(min(len(batches), _MOST_WORKERS), 1))
    workers = threads // threads_each
    if workers == 1 or torch.is_autocast_enabled("cpu"):  # The caller's autocast would not reach another thread.
        yield from map(run, batches)
        return
    pool = ThreadPoolExecutor(workers, initializer=_start_worker, initargs=(threads_each,))
    try:
        yield from pool.map(run, batches)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # The last count that was set is also that of every thread started later.


def _start_worker(threads: int) -> None:
    torch.get_num_threads()  # torch initialises a thread's count at its first use, which would undo the next line.
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
