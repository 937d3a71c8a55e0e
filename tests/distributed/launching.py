"""Starting real processes on loopback, and comparing what they save.

As a command within a launch, ``launching.py FOLDER NAME`` calls ``halfway``.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.distributed.without_gpus import THEN
from tests.helpers import ROOT, saved_weights

CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def environment_with(**variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    programs = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    return (
        os.environ
        | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "PATH": programs}
        | variables
    )


def launch(config, ranks, *command, options=(), port=None, **environment):
    options = [f"--main_process_port={port or free_port()}", "--main_process_ip=127.0.0.1", *options]
    options += [f"--config_file={ROOT}/scripts/accelerate/{config}.yaml", f"--num_processes={ranks}"]
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *options, *map(str, command)],
        env=environment_with(**environment),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, (
        "\n".join([line for line in done.stderr.splitlines() if "[rank0]" in line][-40:]) or done.stderr
    )
    return done


def on_cpu(ranks, *command, **options):
    return launch("cpu_processes" if ranks > 1 else "one_device", ranks, *command, CUDA_VISIBLE_DEVICES="", **options)


def in_one_launch(config, ranks, *commands, **options):
    """Run each command, a list of words for ``without_gpus.py``, on the same processes."""
    words = [word for command in commands for word in (THEN, *command)]
    return launch(config, ranks, ROOT / "tests/distributed/without_gpus.py", *words[1:], **CPU, **options)


def halfway(source, name):
    """A copy of a finished run as it stood at step 4."""
    later = shutil.ignore_patterns("*_results.json", "checkpoint-8")
    return shutil.copytree(source, source.with_name(name), ignore=later)


def error_in_movement(folder, reference, start):
    """How far the weights are from the reference's, as a share of how far those have moved."""
    keys = saved_weights(start)
    ours, theirs, first = (torch.cat([saved_weights(f)[k].flatten() for k in keys]) for f in (folder, reference, start))
    return ((ours - theirs).norm() / (theirs - first).norm()).item()


if __name__ == "__main__":
    if os.environ.get("RANK", "0") == "0":
        halfway(Path(sys.argv[1]), sys.argv[2])
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
