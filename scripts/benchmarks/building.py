"""Each rank's peak of private memory while the pretraining command builds its model, on CPU processes."""

import argparse
import os
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def private_bytes() -> int:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def rank_main() -> None:
    """Run the command, with the libraries' checks for a GPU lifted, until its model is built."""
    from hf_lr_extras.esm.pretraining import run
    from hf_lr_extras.trainer.launch import leave_together

    sizes = [private_bytes()]

    def watch() -> None:
        while True:
            sizes.append(private_bytes())
            time.sleep(0.002)

    def report(*_: object) -> None:
        print(f"peak {max(sizes) - sizes[0]}", flush=True)
        leave_together()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    run.report.announce = report
    sys.argv.insert(1, "hf_lr_extras.esm")
    runpy.run_path(str(ROOT / "tests/distributed/without_gpus.py"), run_name="__main__")


def main() -> None:
    import transformers
    from common import SAMPLE, hardware, table

    from hf_lr_extras.esm.model.loading import new_config
    from hf_lr_extras.esm.pretraining.presets import PRESETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="650M")
    size, rows = parser.parse_args().size, []
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or glibc would keep what is freed, and that would count.
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.EsmForMaskedLM(new_config(*PRESETS[size].shape))
        model.save_pretrained(f"{folder}/saved")
        whole, model = 4 * model.num_parameters(), None
        for config, ranks in (("cpu_processes", 2), ("fsdp2", 2), ("fsdp2", 4), ("deepspeed_zero3", 4)):
            rows.append([config, ranks])
            for start in (f"--model_size={size}", f"--model_name_or_path={folder}/saved"):
                launch = [f"--config_file={ROOT}/scripts/accelerate/{config}.yaml", f"--num_processes={ranks}"]
                flags = [
                    start,
                    f"--train_file={SAMPLE}",
                    "--max_steps=1",
                    "--ddp_backend=gloo",
                    f"--output_dir={folder}/out",
                ]
                command = [sys.executable, "-m", "accelerate.commands.launch", *launch, __file__, *flags]
                printed = subprocess.run(command, env=environment, capture_output=True, text=True)
                peaks = re.findall(r"peak (\d+)", printed.stdout) or sys.exit(printed.stderr)
                rows[-1].append(f"{max(map(int, peaks)) / 1e9:.2f}")
    title = f"Building {size}, which is {whole / 1e9:.2f} GB in fp32 ({hardware()})"
    table(title, ["launch", "ranks", "a new model, GB a rank", "saved weights, GB a rank"], rows)


if __name__ == "__main__":
    rank_main() if "LOCAL_RANK" in os.environ else main()
