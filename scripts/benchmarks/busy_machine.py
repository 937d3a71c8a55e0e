"""``pretrain``, ``embed`` and ``score`` on an idle machine, and with half of its cores taken by other processes.

Each thread setting has a process of its own that runs command after command, so that no time includes the imports.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, islice, product
from pathlib import Path
from statistics import median

WORK = {"tiny": {"steps": 60, "proteins": 500, "positions": 400}, "8M": {"steps": 6, "proteins": 32, "positions": 120}}


def serve() -> None:
    """Run the command on each line of the input, and answer with its seconds; for ``pretrain``, those of training."""
    from hf_lr_extras.cli import main

    for line in sys.stdin:
        words, started = json.loads(line), time.perf_counter()
        with contextlib.redirect_stdout(sys.stderr):
            main(words)
        seconds = time.perf_counter() - started
        if words[0] == "pretrain":
            output = Path(words[-1])
            seconds = json.loads((output / "train_results.json").read_text())["train_runtime"]
            shutil.rmtree(model := output.with_suffix(".model"), ignore_errors=True)
            output.rename(model)
        print(seconds, flush=True)


@contextlib.contextmanager
def server(environment: dict[str, str]) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, __file__, "--serve"], env=os.environ | environment, text=True, **pipes) as p:
        yield p


def seconds_of(process: subprocess.Popen, words: list[str]) -> float:
    print(json.dumps(words), file=process.stdin, flush=True)
    return float(process.stdout.readline())


@contextlib.contextmanager
def cores_taken(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def commands(size: str, folder: Path) -> dict[str, list[str]]:
    """``embed`` and ``score`` use the model that ``pretrain`` has left."""
    from common import SAMPLE

    from hf_lr_extras.esm import read_sequences

    usable = (sequence for _, sequence in read_sequences(SAMPLE) if len(sequence) <= 1022)
    proteins = list(islice(usable, WORK[size]["proteins"]))
    (folder / "many.fasta").write_text("".join(f">p{index}\n{each}\n" for index, each in enumerate(proteins)))
    wild_type = max(proteins, key=len)[: WORK[size]["positions"]]
    (folder / "one.fasta").write_text(f">p\n{wild_type}\n")
    mutants = (f"{old}{number}A\n" for number, old in enumerate(wild_type, 1))
    (folder / "mutations.csv").write_text("".join(["mutant\n", *mutants]))
    training = [f"--train_file={SAMPLE}", f"--model_size={size}", f"--max_steps={WORK[size]['steps']}"]
    training += ["--tokens_per_step=2048", "--max_length=256", "--validation_share=0", "--save_strategy=no"]
    model = f"--model_name_or_path={folder}/run.model"
    assay = [f"--wild_type={folder}/one.fasta", f"--mutations={folder}/mutations.csv"]
    return {
        "pretrain": ["pretrain", *training, "--use_cpu", "--output_dir", f"{folder}/run"],
        "embed": ["embed", model, f"--input={folder}/many.fasta", f"--output={folder}/a.npy"],
        "score": ["score", model, *assay, f"--output={folder}/a.csv"],
    }


def compare(options: argparse.Namespace) -> None:
    from common import hardware, table

    settings = {"ours": {}, "OpenMP's default": {"GOMP_SPINCOUNT": "300000"}}
    cases, rows = list(product((0, len(os.sched_getaffinity(0)) // 2), settings)), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {name: stack.enter_context(server(environment)) for name, environment in settings.items()}
        for size in options.sizes:
            for name, words in commands(size, folder).items():
                if name not in options.commands:
                    continue
                for process in servers.values():
                    seconds_of(process, words)
                seconds = {case: [] for case in cases}
                for taken, setting in chain(*(random.sample(cases, len(cases)) for _ in range(options.rounds))):
                    with cores_taken(taken):
                        seconds[taken, setting].append(seconds_of(servers[setting], words))
                idle = median(seconds[0, "ours"])
                rows.append([name, size, f"{idle:.2f}", *(f"{idle / median(each):.2f}" for each in seconds.values())])
    header = ["", "model", "ours idle, s", *(f"{name}, {'busy' if taken else 'idle'}" for taken, name in cases)]
    table(f"Speed as a share of ours on the idle machine ({hardware()})", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--sizes", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--commands", nargs="+", default=["pretrain", "embed", "score"], help="With pretrain first.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    serve() if options.serve else compare(options)
