"""Starting real processes on loopback, and comparing what they save."""

import os
import shutil
import socket
import subprocess
import sys

import torch

from tests.helpers import ROOT, saved_weights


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
        "\n".join(line for line in done.stderr.splitlines() if "[rank0]" in line) or done.stderr
    )
    return done


def on_cpu(ranks, *command, **options):
    return launch("cpu_processes" if ranks > 1 else "one_device", ranks, *command, CUDA_VISIBLE_DEVICES="", **options)


def halfway(source, name):
    """A copy of a finished run as it stood at step 4."""
    later = shutil.ignore_patterns("*_results.json", "checkpoint-8")
    return shutil.copytree(source, source.with_name(name), ignore=later)


def error_in_movement(folder, reference, start):
    """How far the weights are from the reference's, as a share of how far those have moved."""
    keys = saved_weights(start)
    ours, theirs, first = (torch.cat([saved_weights(f)[k].flatten() for k in keys]) for f in (folder, reference, start))
    return ((ours - theirs).norm() / (theirs - first).norm()).item()
