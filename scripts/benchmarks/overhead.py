"""What we add to a step: our schedulers against ``LambdaLR``, and our Trainer against the stock one."""

import contextlib
import io
import logging
import math
import tempfile
from functools import partial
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


def trainers(width: int, steps: int, rounds: int) -> list[object]:
    config = transformers.GPT2Config(vocab_size=256, n_embd=width, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (8 * steps, 64))]

    def train(package: object, **flags: object) -> None:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            flags |= {"max_steps": steps, "disable_tqdm": True, "dataloader_pin_memory": False}
            args = package.TrainingArguments(folder, **flags)
            package.Trainer(model, args, train_dataset=data).train()

    runs = {"stock": partial(train, transformers), "ours": partial(train, hf_lr_extras)}
    runs["averaging"] = partial(train, hf_lr_extras, ema_decay="auto")
    interleaved(runs, 1)
    stock, *ours = interleaved(runs, rounds).values()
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
    table("A whole run with stock settings and its final save", header, [trainers(64, 200, 9), trainers(256, 30, 5)])
