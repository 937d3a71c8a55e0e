"""Kill pretraining at seeded random moments, run the same command again, and compare with an unbroken run."""

import argparse
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "data" / "uniprot_4000.fasta.gz"
FLAGS = (
    "--max_steps 24 --max_length 64 --tokens_per_step 512 --tokens_per_batch 192 --save_steps 3 --save_total_limit 1"
)
# Forking from a process that has imported the libraries saves several seconds a launch.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["hf_lr_extras.esm.pretraining.run", "hf_lr_extras.cli.pretrain", "matplotlib.figure", "numba"]
)


def rank_main(output: Path, environment: dict[str, str]) -> None:
    from hf_lr_extras.cli import main

    os.environ.update(environment)
    os.setpgrp()  # A signal then reaches the process and its data workers, as SLURM sends it.
    multiprocessing.set_start_method("fork", force=True)
    with open(f"{output}.log", "a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    workers = f"--dataloader_num_workers={os.environ['DATA_WORKERS']}"
    paths = [f"--train_file={SAMPLE}", f"--output_dir={output}", f"--cache_dir={output.parent}"]
    main(["pretrain", *paths, *FLAGS.split(), "--max_eval_samples=20", "--use_cpu", "--disable_tqdm", workers])


def launch(output: Path, ranks: int) -> list:
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
    processes = []
    for rank in range(ranks):
        environment = {**shared, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks} if ranks > 1 else {}
        processes.append(CONTEXT.Process(target=rank_main, args=(output, {k: str(v) for k, v in environment.items()})))
        processes[-1].start()
    return processes


def wait_for(condition: Callable[[], bool], processes: list) -> None:
    deadline = time.monotonic() + 300
    while not condition() and all(p.is_alive() for p in processes) and time.monotonic() < deadline:
        time.sleep(0.001)


def end(processes: list, patience: float) -> list[int]:
    for process in processes:
        process.join(patience)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def finish(output: Path, ranks: int) -> tuple[bytes, float]:
    """Run to the end; return the weights and the seconds from claiming the folder."""
    processes = launch(output, ranks)
    wait_for((output / "run.json").exists, processes)
    start = time.monotonic()
    wait_for((output / "train_results.json").exists, processes)
    seconds = time.monotonic() - start
    if any(end(processes, 300)) or f'"world_size": {ranks}' not in (output / "train_results.json").read_text():
        sys.exit(Path(f"{output}.log").read_text())
    return (output / "model.safetensors").read_bytes(), seconds


def interrupt(output: Path, ranks: int, kind: signal.Signals, delay: float, in_save: bool, victim: int) -> str:
    processes = launch(output, ranks)
    wait_for((output / "run.json").exists, processes)
    time.sleep(delay)
    if in_save:
        wait_for(lambda: any((output / f"checkpoint-{step}" / "UNFINISHED").exists() for step in range(25)), processes)
    if processes[victim].is_alive():
        os.killpg(processes[victim].pid, kind)
    # After SIGKILL, the other rank is ended as a launcher would end it.
    codes = end(processes, 60 if kind == signal.SIGTERM else 0.5)
    if kind == signal.SIGTERM and "Traceback" in (log := Path(f"{output}.log").read_text()):
        sys.exit(log)
    return f"exit {codes}, " + ("a save cut short" if any(output.glob("*/UNFINISHED")) else "no save cut short")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", default="0", help="Data workers for each rank.")
    options = parser.parse_args()
    os.environ["DATA_WORKERS"] = options.workers
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    draw, wrong = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as folder:
        unbroken = {ranks: finish(Path(folder, f"unbroken-{ranks}"), ranks) for ranks in (1, 2)}
        for trial in range(options.kills):
            kind, ranks = (signal.SIGKILL, signal.SIGTERM)[trial % 2], 1 + trial // 2 % 2
            share, in_save, output = draw.random(), trial % 3 == 0, Path(folder, f"trial-{trial}")
            weights, seconds = unbroken[ranks]
            outcome = interrupt(
                output, ranks, kind, share * seconds * (0.7 if in_save else 1), in_save, draw.randrange(ranks)
            )
            same = finish(output, ranks)[0] == weights
            wrong += not same
            print(
                f"{kind.name} at {share:.0%}, ranks: {ranks}, {outcome}: {'identical' if same else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{options.kills - wrong} of {options.kills} restarts ended bit-identical")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
