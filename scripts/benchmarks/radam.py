"""One optimizer step: ours against the peers that are installed, on the CPU or a GPU."""

import argparse
import ctypes
import gc
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
import transformers
from common import DEVICE, hardware, interleaved, spread, table

from hf_lr_extras import RAdam
from hf_lr_extras.esm.model.loading import new_config
from hf_lr_extras.esm.pretraining.presets import PRESETS

SETTINGS = {"lr": 4e-4, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.01}
CLIP = ("ours, with clipping", "clip_grad_norm_ + fused AdamW")


def shapes(name: str) -> list[torch.Size]:
    if name == "lora":  # Rank 8 on seven projections of 32 layers.
        return [torch.Size(shape) for shape in [(8, 1024), (1024, 8)] * 7 * 32]
    if name == "embedding":
        return [torch.Size((65_536, 1024))]
    with torch.device("meta"):
        return [p.shape for p in transformers.EsmForMaskedLM(new_config(*PRESETS[name].shape)).parameters()]


def contenders(dtype: torch.dtype) -> dict[str, Callable[..., torch.optim.Optimizer]]:
    """In bf16, a name that ends in * loses small updates."""
    lossy = "*" if dtype != torch.float32 else ""
    found = {"ours": RAdam, "ours, 8-bit": partial(RAdam, state_bits=8)}
    found["ours, torch's kernels only"] = partial(RAdam, kernel="fused")
    found[f"torch RAdam, foreach{lossy}"] = partial(torch.optim.RAdam, decoupled_weight_decay=True, foreach=True)
    if find_spec("optimi"):
        found["optimi"] = partial(import_module("optimi").RAdam, decouple_wd=True)
    if DEVICE == "cpu":
        found[f"torch RAdam{lossy}"] = partial(torch.optim.RAdam, decoupled_weight_decay=True)
        for peer in filter(find_spec, ("pytorch_optimizer", "torch_optimizer")):
            found[peer + lossy] = import_module(peer).RAdam
    adamw = partial(torch.optim.AdamW, fused=True)
    return found | {f"fused AdamW{lossy}": adamw, CLIP[0]: RAdam, CLIP[1]: adamw}


def stepper(name: str, optimizer: torch.optim.Optimizer, params: list[torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        if name == CLIP[0]:
            optimizer.clip_next_step(1.0)
        elif name == CLIP[1]:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def temporary_bytes(step: Callable[[], None]) -> int:
    """The peak during a step over the level before it: of CUDA allocations, or of resident memory on Linux."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    step()
    return peak() - before


def compare(shape: str, dtype: torch.dtype, rounds: int) -> None:
    # The contenders share weights and gradients, so that all of them fit in memory together.
    params = [torch.nn.Parameter(torch.randn(size, dtype=dtype, device=DEVICE)) for size in shapes(shape)]
    for p in params:
        p.grad = torch.randn_like(p) * 1e-3
    count, steps, held = sum(p.numel() for p in params), {}, {}
    for name, build in contenders(dtype).items():
        optimizer = build(params, **SETTINGS)
        steps[name] = stepper(name, optimizer, params)
        for _ in range(7):  # Past the unrectified updates.
            steps[name]()
        state = sum(t.nbytes for s in optimizer.state.values() for t in s.values() if isinstance(t, torch.Tensor))
        held[name] = state / count + 2 * dtype.itemsize
    source, target = (torch.ones(1 << (29 if DEVICE == "cuda" else 27), device=DEVICE) for _ in range(2))
    # On a CPU, copying reads the target too, so there the ceiling is a pass in place.
    copy = partial(target.copy_, source) if DEVICE == "cuda" else source.neg_
    # Back to back, as in training, where the host prepares a step while the GPU is still busy.
    calls = 10 if DEVICE == "cuda" or count < 2e7 else 1
    seconds = interleaved({**steps, "copy": copy}, rounds, calls)
    bandwidth = 2 * source.nbytes / median(seconds["copy"])

    rows = []
    for name, step in steps.items():
        time, ours = median(seconds[name]), median(seconds[CLIP[0] if name in CLIP else "ours"])
        least_moved = count * (2 * held[name] - dtype.itemsize * (name not in CLIP))
        share, temporary = least_moved / time / bandwidth, temporary_bytes(step) / 2**20
        rows.append([name, f"{time * 1e3:.2f}", spread(seconds[name]), f"{time / ours:.2f}", f"{held[name]:.2f}"])
        rows[-1] += [f"{temporary:.0f}", f"{share:.0%}"]
    title = (
        f"{shape}, {dtype}: {count / 1e6:.1f}M in {len(params)} tensors; the memory moves {bandwidth / 1e9:.0f} GB/s"
    )
    table(
        title, ["optimizer", "ms", "spread", "time / ours", "bytes / parameter", "temporary MiB", "of bandwidth"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", default=["8M", "650M" if DEVICE == "cuda" else "150M", "lora", "embedding"]
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"\n## RAdam step ({hardware()})\n\n* loses small updates")
    for shape in options.shapes:
        for dtype in options.dtypes:
            compare(shape, getattr(torch, dtype), options.rounds)
            gc.collect()


if __name__ == "__main__":
    main()
