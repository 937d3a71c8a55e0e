"""Held-out loss against tokens and time: the fast recipe, the paper's, and the stock Trainer with AdamW.

Every figure is the end of a whole run with its own schedule, evaluated on the same targets. Finished runs are kept in
--work_dir and not repeated. Only the parts "time" and "8M" need an idle machine.
"""

import argparse
import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
from common import DEVICE, hardware, table, watched
from matplotlib.figure import Figure

from hf_lr_extras.optim.kernels.newton_schulz import fast_dtype

MILLION, SEEDS = 1_000_000, (1, 2, 3)
LARGER = {"num_hidden_layers": 4, "hidden_size": 192, "num_attention_heads": 12}
AT_8M = {"size": "8M", "seed": 2, "bf16": fast_dtype(torch.device(DEVICE)) == torch.bfloat16}
PAPER_RATE_AT_8M = 3e-4
"""The best of five doublings from 7.5e-5, at 8M tokens and with another seed."""
ABLATIONS = {
    "the whole recipe": {},
    "AdamW for Muon": {"optim": "adamw"},
    "no local heads": {"initialization": "scaled"},
    "stock weights": {"initialization": "stock"},
    "15% masking": {"mlm_probability": 0.15},
    "30% masking throughout": {"mlm_probability": 0.3},
    "the esm2 schedule": {"lr_scheduler_type": "esm2"},
    "twice the batch": {"tokens_per_step": 4096},
}


class Result(NamedTuple):
    loss: float
    training_seconds: float
    command_seconds: float


@dataclass
class Study:
    options: argparse.Namespace
    folder: Path

    def run(self, kind: str, millions: float, seed: int = 1, size: str = "tiny", **flags: object) -> Result:
        """``kind`` is fast, paper or stock."""
        name = "-".join(map(str, [kind, Path(size).stem, millions, seed, *(f"{k}={v}" for k, v in flags.items())]))
        output, kept = self.folder / name, self.folder / f"{name}.json"
        if not kept.exists():
            shutil.rmtree(output, ignore_errors=True)
            train = self._stock if kind == "stock" else self._ours
            result = train(kind, output, round(millions * MILLION), {"seed": seed, "model_size": size} | flags)
            kept.write_text(json.dumps(result))
        return Result(*json.loads(kept.read_text()))

    def _pretrain(self, **flags: object) -> float:
        flags = {"validation_file": self.options.validation_file, "max_length": self.options.max_length} | flags
        words = (f"--{name}={value}" for name, value in flags.items())
        return watched("-m", "hf_lr_extras", "pretrain", *words, "--eval_strategy=no", "--save_strategy=no")[0]

    def _ours(self, recipe: str, output: Path, tokens: int, flags: dict) -> Result:
        batch = {"tokens_per_step": self.options.tokens_per_step} if recipe == "paper" else {}
        length = {"train_file": self.options.train_file, "max_steps": f"{tokens} tokens"}
        seconds = self._pretrain(recipe=recipe, output_dir=output, **length | batch | flags)
        loss = read(output / "eval_results.json")["eval_loss"]
        return Result(loss, read(output / "train_results.json")["train_runtime"], seconds)

    def _stock(self, _: str, output: Path, tokens: int, flags: dict) -> Result:
        sizes = {"max_length": self.options.max_length, "tokens_per_step": self.options.tokens_per_step}
        flags = flags | sizes | {"train_file": self.options.train_file, "tokens": tokens, "output_dir": output}
        started = time.perf_counter()
        watched(Path(__file__).with_name("stock_pretraining.py"), *(f"--{k}={v}" for k, v in flags.items()))
        seconds = time.perf_counter() - started
        self._pretrain(model_name_or_path=output, output_dir=output / "evaluated")
        loss = read(output / "evaluated" / "eval_results.json")["eval_loss"]
        return Result(loss, read(output / "train_results.json")["train_runtime"], seconds)

    def best_rate(self, kind: str, millions: float, rates: tuple[float, ...], size: str = "tiny") -> float:
        losses = {rate: self.run(kind, millions, size=size, learning_rate=rate).loss for rate in rates}
        title = f"{kind}, {Path(size).stem}, {millions}M tokens: held-out loss by peak rate"
        table(title, list(rates), [[f"{loss:.4f}" for loss in losses.values()]])
        return min(losses, key=losses.get)

    def by_seed(self, kind: str, millions: float, **flags: object) -> list[str]:
        losses = [self.run(kind, millions, seed, **flags).loss for seed in SEEDS]
        return [f"{loss:.4f}" for loss in (*losses, mean(losses))]


def read(file: Path) -> dict:
    return json.loads(file.read_text())


def tokens(study: Study) -> None:
    rate = study.best_rate("paper", 16, (5e-4, 1e-3, 2e-3))
    rows = [["fast, 2M", *study.by_seed("fast", 2)], ["paper, 16M", *study.by_seed("paper", 16, learning_rate=rate)]]
    table("tiny: held-out loss by seed", ["recipe, tokens", *SEEDS, "mean"], rows)


def ablation(study: Study) -> None:
    rows = [[name, *study.by_seed("fast", 2, **flags)] for name, flags in ABLATIONS.items()]
    table("tiny, fast, 2M tokens: held-out loss by seed", ["", *SEEDS, "mean"], rows)


def larger(study: Study) -> None:
    """A shape and a length that the recipe was not tuned on."""
    size, millions = study.options.larger_size, study.options.larger_millions
    if size is None:
        size = str(study.folder / "4x192.json")
        Path(size).write_text(json.dumps(LARGER))
    rate = study.best_rate("paper", 4 * millions, (1.75e-4, 3.5e-4, 7e-4), size)
    runs = {("paper", 4 * millions): study.run("paper", 4 * millions, size=size, learning_rate=rate)}
    runs |= {("fast", each): study.run("fast", each, size=size) for each in (millions / 2, millions)}
    rows = [[kind, each, f"{result.loss:.4f}"] for (kind, each), result in runs.items()]
    table(Path(size).stem, ["recipe", "tokens, millions", "held-out loss"], rows)


def at_8m(study: Study) -> None:
    """The 8M preset, in bf16 where the device has it: the paper's recipe on 16M tokens, and shorter fast runs."""
    runs = {("paper", 16): study.run("paper", 16, learning_rate=PAPER_RATE_AT_8M, **AT_8M)}
    runs |= {("fast", each): study.run("fast", each, **AT_8M) for each in (1, 1.25, 1.5, 2.25)}
    rows = [[kind, each, f"{run.loss:.4f}", f"{run.training_seconds:.0f}"] for (kind, each), run in runs.items()]
    table("8M", ["recipe", "tokens, millions", "held-out loss", "training, s"], rows)


def timed(study: Study) -> None:
    """The baselines keep the rate that is best at 16M tokens. The kinds take turns, so that drift hits all alike."""
    rates = {kind: {"learning_rate": study.best_rate(kind, 16, (5e-4, 1e-3, 2e-3))} for kind in ("paper", "stock")}
    idle = Study(study.options, study.folder / "timed")
    idle.folder.mkdir(exist_ok=True)
    curves: dict[str, dict[float, Result]] = {"fast": {}, "paper": {}, "stock": {}}
    for millions in (2, 4, 8, 16):
        for kind, curve in curves.items():
            length = millions / 4 if kind == "fast" else millions
            curve[length] = idle.run(kind, length, **rates.get(kind, {}))
    rows = [
        [kind, length, f"{result.loss:.4f}", f"{result.training_seconds:.0f}", f"{result.command_seconds:.0f}"]
        for kind, curve in curves.items()
        for length, result in curve.items()
    ]
    table("tiny", ["", "tokens, millions", "held-out loss", "training, s", "whole command, s"], rows)

    goal, fast = curves["stock"][16], curves["fast"].values()
    for field in ("training_seconds", "command_seconds"):
        log_seconds = np.interp(-goal.loss, [-r.loss for r in fast], np.log([getattr(r, field) for r in fast]))
        print(f"\nTo the stock Trainer's last loss, {field}: {getattr(goal, field) / np.exp(log_seconds):.1f} times")
    draw(curves, study.options.picture or study.folder / "recipes.png")


def draw(curves: dict[str, dict[float, Result]], file: Path) -> None:
    labels = {"fast": "--recipe fast", "paper": "--recipe paper", "stock": "stock Trainer, AdamW"}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for kind, curve in curves.items():
        losses = [result.loss for result in curve.values()]
        by_tokens.plot(list(curve), losses, "o-", label=labels[kind])
        by_time.plot([result.training_seconds for result in curve.values()], losses, "o-")
    by_tokens.set(xscale="log", xlabel="tokens, millions", ylabel="held-out loss")
    by_time.set(xscale="log", xlabel=f"training on the {'GPU' if DEVICE == 'cuda' else 'CPU'}, seconds")
    for axes, ticks in ((by_tokens, [0.5, 1, 2, 4, 8, 16]), (by_time, [10, 30, 100, 300])):
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parts = {"tokens": tokens, "ablation": ablation, "larger": larger, "time": timed, "8M": at_8m}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--validation_file", required=True)
    parser.add_argument("--work_dir", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--max_length", type=int, default=256)
    parser.add_argument("--tokens_per_step", type=int, default=2048, help="Of the two baselines.")
    parser.add_argument("--larger_size", help="A preset or a config.json. Default: 4 layers of width 192.")
    parser.add_argument("--larger_millions", type=float, default=5, help="The paper's recipe gets 4 times as many.")
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    print(f"\n## Recipes ({hardware()})")
    for name in options.parts:
        parts[name](Study(options, options.work_dir))
