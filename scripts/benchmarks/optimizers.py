"""One optimizer step: ours against the peers that are installed, on the CPU or a GPU."""

import argparse
import ctypes
import gc
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

import torch
import transformers
from common import DEVICE, hardware, interleaved, spread, table

from hf_lr_extras import AdamW, Muon, RAdam
from hf_lr_extras.esm.model.loading import new_config
from hf_lr_extras.esm.pretraining.presets import PRESETS

SETTINGS = {"lr": 4e-4, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.01}
CLIP = ("ours, with clipping", "clip_grad_norm_ + fused AdamW")
IN_FP32 = ("ours, products in fp32", "five plain iterations in fp32")


def shapes(name: str) -> list[torch.Size]:
    if name == "lora":  # Rank 8 on seven projections of 32 layers.
        return [torch.Size(shape) for shape in [(8, 1024), (1024, 8)] * 7 * 32]
    if name == "embedding":
        return [torch.Size((65_536, 1024))]
    if name == "tiny":
        return [torch.Size((4, 4))] * 600
    with torch.device("meta"):
        if name == "llama":  # The shapes of SmolLM2-135M.
            sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
            config = transformers.LlamaConfig(
                vocab_size=49_152, num_hidden_layers=30, tie_word_embeddings=True, **sizes
            )
            return [p.shape for p in transformers.LlamaForCausalLM(config).parameters()]
        return [p.shape for p in transformers.EsmForMaskedLM(new_config(*PRESETS[name].shape)).parameters()]


def adamw_contenders(dtype: torch.dtype) -> dict[str, Callable[..., torch.optim.Optimizer]]:
    """In bf16, a name that ends in * loses small updates."""
    found = {"ours": AdamW, "ours, 8-bit": partial(AdamW, state_bits=8)}
    if find_spec("optimi"):
        found["optimi"] = import_module("optimi").AdamW
    stock = partial(torch.optim.AdamW, fused=True)
    return found | {"fused AdamW" if dtype == torch.float32 else "fused AdamW*": stock, CLIP[0]: AdamW, CLIP[1]: stock}


def radam_contenders(dtype: torch.dtype) -> dict[str, Callable[..., torch.optim.Optimizer]]:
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


@torch.no_grad()
def plain_muon_step(params: list[torch.Tensor], momenta: list[torch.Tensor]) -> None:
    """The published update in fp32, as a processor without bf16 has to make it."""
    for p, momentum in zip(params, momenta, strict=True):
        direction = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95)
        is_tall = len(p) > p.shape[1]
        x = (direction.T if is_tall else direction) / direction.norm()
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        p.mul_(1 - 1e-5).sub_(x.T if is_tall else x, alpha=2e-4 * max(p.shape) ** 0.5)


def compare_muon(shape: str, dtype: torch.dtype, rounds: int) -> None:
    """On the hidden matrices alone, since torch's takes nothing else."""
    sizes = [
        size for size in shapes(shape) if len(size) == 2 and min(size) > 1 and max(size) < 10_000 and 33 not in size
    ]
    params = [torch.nn.Parameter(torch.randn(size, dtype=dtype, device=DEVICE)) for size in sizes]
    for p in params:
        p.grad = torch.randn_like(p) * 1e-3
    steps = {"ours": Muon(params).step, "torch": torch.optim.Muon(params, adjust_lr_fn="match_rms_adamw").step}
    if dtype == torch.float32:
        steps[IN_FP32[0]] = Muon(params, precision="float32").step
        steps[IN_FP32[1]] = partial(plain_muon_step, params, list(map(torch.zeros_like, params)))
    interleaved(steps, 1)
    seconds, rows = interleaved(steps, rounds), []
    for name, times in seconds.items():
        ours = median(seconds[IN_FP32[0] if name in IN_FP32 else "ours"])
        rows.append([name, f"{median(times) * 1e3:.1f}", spread(times), f"{median(times) / ours:.2f}"])
    table(f"{shape}, {dtype}: {len(params)} matrices", ["optimizer", "ms", "spread", "time / ours"], rows)


def compare(contenders: Callable[..., dict], shape: str, dtype: torch.dtype, rounds: int) -> None:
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
        rows.append([name, f"{time * 1e3:.3g}", spread(seconds[name]), f"{time / ours:.2f}", f"{held[name]:.2f}"])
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
        "--shapes",
        nargs="+",
        default=["8M", "650M" if DEVICE == "cuda" else "150M", "llama", "lora", "embedding", "tiny"],
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=7)
    parts = {
        "radam": partial(compare, radam_contenders),
        "adamw": partial(compare, adamw_contenders),
        "muon": compare_muon,
    }
    parser.add_argument("--optimizers", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.optimizers:
        print(f"\n## A step of {name} ({hardware()})\n\n* loses small updates")
        for shape, dtype in product(options.shapes, options.dtypes):
            if name == "muon" and shape == "embedding":
                continue
            parts[name](shape, getattr(torch, dtype), options.rounds)
            gc.collect()


if __name__ == "__main__":
    main()
