"""What we add to a step: our schedulers against ``LambdaLR``, and our Trainer against the stock one."""

import contextlib
import copy
import io
import logging
import math
import operator
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median

import torch
import transformers
from common import hardware, interleaved, spread, table

import hf_lr_extras

SCHEDULES = {
    "esm2": {},
    "warmup_cosine": {},
    "piecewise_constant": {"boundaries": [10, 1000], "values": [1e-3, 1e-4, 1e-5]},
    "tanh_restarts": {"cycle_steps": 100, "cycle_growth": 1.1},
    "sequence": {"phases": [{"name": "warmup_constant", "length": 10}, {"name": "warmup_cosine"}]},
}


def schedulers() -> None:
    def optimizer() -> torch.optim.Optimizer:
        return torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(2)])

    built = {"LambdaLR": torch.optim.lr_scheduler.LambdaLR(optimizer(), lambda step: math.cos(step / 1e7))}
    built |= {name: hf_lr_extras.get_scheduler(name, optimizer(), None, 10**7, s) for name, s in SCHEDULES.items()}
    for scheduler in built.values():
        scheduler.optimizer.step()
    seconds = interleaved({name: scheduler.step for name, scheduler in built.items()}, 15, 5000)
    base = median(seconds["LambdaLR"])
    rows = [
        [name, f"{median(s) * 1e6:.2f}", spread(s), f"{(median(s) - base) * 1e6:+.2f}"] for name, s in seconds.items()
    ]
    table("A scheduler's step, two groups", ["", "µs", "spread", "µs over LambdaLR"], rows)


class Turn(transformers.TrainerCallback):
    """One of several runs that take turns step by step, so that a machine's changing speed hits all of them alike."""

    following: "Turn"

    def __init__(self) -> None:
        self.seconds, self._may_go = 0.0, threading.Semaphore(0)

    def allow(self) -> None:
        self._may_go.release()

    def __enter__(self) -> None:
        self._may_go.acquire()
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started
        self.following.allow()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.__exit__()
        self.__enter__()


def seconds_in_turns(runs: list[Callable[[Turn], None]]) -> list[float]:
    """The runs have the same number of steps."""
    turns = [Turn() for _ in runs]
    for turn, following in pairwise([*turns, turns[0]]):
        turn.following = following
    turns[0].allow()
    with ThreadPoolExecutor(len(runs)) as pool, contextlib.redirect_stdout(io.StringIO()):
        list(pool.map(operator.call, runs, turns))
    return [turn.seconds for turn in turns]


def trainers(width: int, tokens: int, steps: int, rounds: int) -> list[object]:
    config = transformers.GPT2Config(vocab_size=256, n_embd=width, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (8 * steps, tokens))]

    def train(package: object, turn: Turn, **flags: object) -> None:
        with turn, tempfile.TemporaryDirectory() as folder:
            flags |= {"max_steps": steps, "disable_tqdm": True, "dataloader_pin_memory": False}
            args = package.TrainingArguments(folder, **flags)
            package.Trainer(copy.deepcopy(model), args, train_dataset=data, callbacks=[turn]).train()

    runs = [partial(train, transformers), partial(train, hf_lr_extras), partial(train, hf_lr_extras, ema_decay="auto")]
    seconds_in_turns(runs)
    stock, *ours = zip(*(seconds_in_turns(runs) for _ in range(rounds)), strict=True)
    row = [f"{model.num_parameters() / 1e6:.2f}M", steps, f"{median(stock) / steps * 1e3:.1f}"]
    for seconds in ours:
        ratios = [own / theirs for own, theirs in zip(seconds, stock, strict=True)]
        row += [f"{median(ratios):.3f}", spread(ratios)]
    return row


if __name__ == "__main__":
    logging.getLogger("hf_lr_extras").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"\n## Overhead ({hardware()})")
    schedulers()
    header = ["GPT-2 parameters", "steps", "stock ms / step", "ours / stock", "spread", "with ema_decay", "spread"]
    rows = [trainers(64, 16, 300, 7), trainers(256, 64, 30, 3)]
    table("A whole run with stock settings and its final save", header, rows)
