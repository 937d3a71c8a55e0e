"""``ema_decay``: what an update of the average costs beside its peers, and what it gains beside a cooldown."""

import argparse
import contextlib
import io
import logging
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
from common import DEVICE, hardware, interleaved, table
from forecast_training import SHARED_FLAGS, LanguageModel, ProteinModel
from optimizers import shapes
from torch.optim import swa_utils

from hf_lr_extras.ema.average import WeightAverage
from hf_lr_extras.schedules.plot import draw
from hf_lr_extras.study.runs import read_runs

CALLS = 16


def contenders_for(name: str, dtype: torch.dtype) -> dict:
    model = torch.nn.ParameterList(torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes(name))
    state = {p: {"remainder": torch.zeros_like(p, dtype=torch.int16)} for p in model if dtype != torch.float32}
    late, number = WeightAverage(model, "auto"), WeightAverage(model, 0.999)
    late.updates = late.last_averaged = 1024
    stock = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    found = {"auto": lambda: late.update(state), "0.999": lambda: number.update(state)}
    found["AveragedModel"] = lambda: stock.update_parameters(model)
    if find_spec("timm"):
        timm = import_module("timm.utils").ModelEmaV3(model, decay=0.999)
        found["timm"] = lambda: timm.update(model)
    return found


def speed(options: argparse.Namespace) -> None:
    rows = []
    for name in ("8M", "150M", "lora"):
        for dtype in (torch.float32, torch.bfloat16):
            samples = interleaved(contenders_for(name, dtype), 4, CALLS)
            seconds = {contender: median(times[1:]) for contender, times in samples.items()}
            fastest_peer = min(time for contender, time in seconds.items() if contender not in ("auto", "0.999"))
            ratios = [f"{seconds[ours] / fastest_peer:.2f}" for ours in ("auto", "0.999")]
            rows.append([name, dtype, *(f"{time * 1000:.2f}" for time in seconds.values()), *ratios])
    header = ["shapes", "weights", *(f"{each}, ms" for each in seconds), "auto over the faster peer", "0.999 over it"]
    table("Time added to a step, from step 1,024 on", header, rows)


def quality(options: argparse.Namespace) -> None:
    """Three runs of one length and seed: at a held rate, the same with the average, and with a cooldown."""
    held = SHARED_FLAGS | {"lr_scheduler_type": "linear_ramp_to_constant", "warmup_steps": 100, "seed": options.seed}
    held |= {"max_steps": options.steps, "eval_steps": options.steps // 20}
    variants = {"raw": {}, "averaged": {"ema_decay": "auto"}, "cooled down": {"lr_scheduler_type": "wsd"}}
    panels, rows = {}, []
    for model in (LanguageModel(options.text_file), ProteinModel(options.train_file, options.validation_file)):
        curves = {}
        for label, flags in variants.items():
            folder = options.work_dir / f"{model.name}-{label}-{options.steps}-{options.seed}"
            if not (folder / "trainer_state.json").exists():
                options.work_dir.mkdir(parents=True, exist_ok=True)
                with contextlib.redirect_stdout(io.StringIO()):
                    model.train(folder, held | {"learning_rate": model.peaks[1]} | flags)
            [run] = read_runs([folder])
            curves[label] = list(
                zip(*run.finite("eval_ema_loss" if "ema_decay" in flags else "eval_loss"), strict=True)
            )
        raw, averaged, cooled = (curve[-1][1] for curve in curves.values())
        losses = (f"{loss:.4f}" for loss in (raw, averaged, cooled))
        rows.append([model.name, *losses, f"{(raw - averaged) / (raw - cooled):.0%}"])
        panels[f"{model.name}: validation loss"] = {label: curve[3:] for label, curve in curves.items()}
    table(f"Validation loss after {options.steps:,} steps", ["model", *variants, "of the cooldown's gain"], rows)
    draw(panels, options.work_dir / "average.png", "png")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["speed"])
    for flag in ("text_file", "train_file", "validation_file", "work_dir"):
        parser.add_argument(f"--{flag}", type=Path, help="For the quality.")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("hf_lr_extras").setLevel(logging.ERROR)
    print(f"\n## The weight average ({hardware()})")
    for name in options.parts:
        parts[name](options)
