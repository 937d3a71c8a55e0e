"""Whole commands, from the start of the process to its end, and memory over a long run."""

import argparse
import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from common import SAMPLE, hardware, interleaved, spread, table, watched

CONFIGS = Path(__file__).parents[1] / "accelerate"
COMMAND, LAUNCH = ["-m", "hf_lr_extras"], ["-m", "accelerate.commands.launch"]
RESTARTS = ["--lr_scheduler_type=tanh_restarts", '--lr_scheduler_kwargs={"cycle_steps": 100}', "--max_steps=5M"]
THREADS = f"--num_cpu_threads_per_process={os.cpu_count()}"
LAUNCHERS = {
    "command": [*COMMAND, "pretrain"],
    "accelerate launch": [*LAUNCH, f"--config_file={CONFIGS}/one_device.yaml", THREADS, "-m", "hf_lr_extras.esm"],
    "two processes": [*LAUNCH, f"--config_file={CONFIGS}/cpu_processes.yaml", "-m", "hf_lr_extras.esm"],
}
BAD_FLAGS = {
    "run": "--optim=radam train.py",
    "preview": "--optim=radm",
    "pretrain": "--train_file=a.fasta --per_device_train_batch_size=4",
    "compare": "out --outptu=a.png",
    "forecast": "out --max_steps=long",
    "average": "out --output_dir",
    "score": "--alphabet=dna",
    "embed": "--layer=last",
}


def starts(folder: str) -> None:
    commands = {
        "python alone": ["-c", "pass"],
        "import hf_lr_extras": ["-c", "import hf_lr_extras"],
        "from transformers import Trainer": ["-c", "from transformers import Trainer"],
        "from hf_lr_extras import Trainer": ["-c", "from hf_lr_extras import Trainer"],
        "preview, esm2, 500 steps": [*COMMAND, "preview", "--lr_scheduler_type=esm2", "--max_steps=500"],
        "preview, 50,000 cycles in 5M steps": [*COMMAND, "preview", *RESTARTS],
        "the same with a PNG": [*COMMAND, "preview", *RESTARTS, f"--output={folder}/a.png"],
        "preview, stock cosine": [*COMMAND, "preview", "--lr_scheduler_type=cosine", "--max_steps=5M"],
    }
    seconds = interleaved({name: lambda c=command: watched(*c) for name, command in commands.items()}, 3)
    table("Start-up", ["", "s", "spread"], [[name, f"{median(s):.2f}", spread(s)] for name, s in seconds.items()])


def help_and_refusals(folder: str) -> None:
    commands = {f"{name} --help": ([*COMMAND, name, "--help"], False) for name in BAD_FLAGS}
    commands["pretrain --help_all"] = [*COMMAND, "pretrain", "--help_all"], False
    commands["-m hf_lr_extras.esm --help"] = ["-m", "hf_lr_extras.esm", "--help"], False
    commands |= {f"{name} {words}": ([*COMMAND, name, *words.split()], True) for name, words in BAD_FLAGS.items()}
    timed = {name: partial(watched, *command, fails=fails) for name, (command, fails) in commands.items()}
    rows = [[name, f"{median(s):.2f}", spread(s)] for name, s in interleaved(timed, 3).items()]
    table("Help, and the refusal of a bad flag", ["", "s", "spread"], rows)


def runs(folder: str) -> None:
    rows = []
    for size in ("tiny", "35M"):
        for name, launcher in LAUNCHERS.items():
            output = Path(folder, size + name)
            flags = [*launcher, f"--train_file={SAMPLE}", f"--output_dir={output}", f"--model_size={size}"]
            flags += ["--tokens_per_step=2048", "--max_eval_samples=16", "--logging_steps=1", "--use_cpu"]
            saving = watched(*flags, "--max_steps=4")[0]
            state, evaluation = (
                json.loads((output / f).read_text()) for f in ("trainer_state.json", "eval_results.json")
            )
            logs = [entry for entry in state["log_history"] if "tokens_per_second" in entry]
            speeds = median(entry["tokens_per_second"] for entry in logs[1:]), evaluation["eval_tokens_per_second"]
            resuming = watched(*flags, "--max_steps=8")[0]
            plain = watched(*flags, "--max_steps=4", "--save_strategy=no", f"--output_dir={output}2")[0]
            rows.append([size, name, *(f"{s:.1f}" for s in (plain, saving, resuming)), *(f"{s:,.0f}" for s in speeds)])
    header = ["model", "through", "4 steps, s", "with a checkpoint", "resumed too", "training tokens/s", "evaluation"]
    table("Short runs, each with an evaluation and the final model", header, rows)


def scripts(folder: str) -> None:
    script, rows = Path(__file__).parents[2] / "tests" / "run" / "plain_script.py", []
    for steps in (10, 200, 2000):
        words = [script, f"--output_dir={folder}/script", f"--max_steps={steps}", "--disable_tqdm=true"]
        variants = {
            "python": words,
            "run": [*COMMAND, "run", *words],
            "run with radam and wsd": [*COMMAND, "run", *words, "--optim=radam", "--lr_scheduler_type=wsd"],
        }
        seconds = interleaved({name: partial(fresh_run, folder, each) for name, each in variants.items()}, 2)
        rows.append([steps, *(f"{median(each):.1f}" for each in seconds.values())])
    table("A plain Trainer script with a tiny BERT", ["steps", *(f"{name}, s" for name in variants)], rows)


def fresh_run(folder: str, words: list[object]) -> None:
    shutil.rmtree(Path(folder, "script"), ignore_errors=True)
    watched(*words)


def memory(folder: str) -> None:
    flags = [f"--train_file={SAMPLE}", f"--output_dir={folder}/long", "--max_eval_samples=16", "--max_steps=20000"]
    sizes = watched(*LAUNCHERS["command"], *flags, "--max_length=64", "--tokens_per_step=256")[1]
    tenth = len(sizes) // 10
    row = [f"{median(sizes[index * tenth : (index + 1) * tenth]) / 2**20:.0f}" for index in range(10)]
    table("Private MiB in each tenth of 20,000 steps, with 40 saves and evaluations", list(range(1, 11)), [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (starts, help_and_refusals, runs, scripts, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"\n## Commands ({hardware()})")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](folder)
