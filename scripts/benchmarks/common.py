"""Interleaved timing and the tables that the benchmarks print."""

import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

SAMPLE = Path(__file__).parents[2] / "data" / "uniprot_4000.fasta.gz"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def hardware() -> str:
    name = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} threads, {platform.machine()}"
    )
    return f"{name}, torch {torch.__version__}, transformers {transformers.__version__}"


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved(contenders: dict[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, list[float]]:
    """Seconds per call. Every round times every contender, so that drift in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = now()
            for _ in range(calls):
                run()
            seconds[name].append((now() - start) / calls)
    return seconds


def spread(samples: list[float]) -> str:
    """Half the distance between the quartiles, as a share of the median."""
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive") if len(samples) > 1 else [1, 1, 1]
    return f"±{(high - low) / 2 / middle:.0%}"


def table(title: str, header: list[str], rows: list[list[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def watched(*command: object, fails: bool = False) -> tuple[float, list[int]]:
    """Run ``python *command``; return its seconds and, on Linux, its private memory in bytes every 10 ms.

    The benchmark ends unless the command succeeds or, with ``fails``, unless it fails.
    """
    memory, start = [], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            memory += [int(size) * 1024 for size in re.findall(r"RssAnon:\s*(\d+)", status)]
            time.sleep(0.01)
        if bool(process.returncode) != fails:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, memory
