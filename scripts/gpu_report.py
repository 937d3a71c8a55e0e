"""Run the CUDA tests that need no network, and the GPU benchmarks, and write one Markdown file."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = {
    "tests": ["-m", "pytest", "-m", "cuda and not hub", "-n", "10", "-q", "--tb=short", "--disable-warnings"],
    "optimizers": ["scripts/benchmarks/optimizers.py", "--rounds", "5"],
    "attention": ["scripts/benchmarks/attention.py"],
    "esm": ["scripts/benchmarks/esm.py", "--profile"],
    "inference": ["scripts/benchmarks/inference.py", "--parts", "calls", "--model", "random"],
    "whole_layers": ["scripts/benchmarks/esm.py", "--only", "ours", "--whole_layers"],
    "inductor_tuning": ["scripts/benchmarks/esm.py", "--only", "ours"],
}
VARIABLES = {"inductor_tuning": {"TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": "1"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("Error: torch sees no CUDA GPU")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment, failed = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}, False
    with options.output.open("w", buffering=1) as report:
        for name in options.parts:
            start = time.monotonic()
            report.write(f"\n# {name}\n\n")
            variables = environment | VARIABLES.get(name, {})
            status = subprocess.run([sys.executable, *PARTS[name]], cwd=ROOT, env=variables, stdout=report).returncode
            report.write(f"\n{name}: exit status {status} after {time.monotonic() - start:.0f} s\n")
            failed |= bool(status)
    print(f"Wrote {options.output}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
