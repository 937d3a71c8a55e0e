import json
import subprocess
import sys

import pytest

from tests.distributed.launching import environment_with, free_port
from tests.helpers import ROOT


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    pytest.importorskip("trl")
    environment = environment_with(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path_factory.mktemp("hub")))
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, ROOT / "tests/run/server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:
        yield server


@pytest.fixture
def python(fork_server, tmp_path, monkeypatch):
    """Runs a Python file in ``tmp_path`` as a process of its own, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def start(*command, status=0, ranks=1):
        group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        jobs = []
        for rank in range(ranks):
            variables = group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            job = {"command": list(map(str, command)), "folder": str(tmp_path), "log": f"rank{rank}.log"}
            jobs.append(job | {"environment": {name: str(value) for name, value in variables.items()}})
        print(json.dumps(jobs), file=fork_server.stdin, flush=True)
        answer = next(line for line in fork_server.stdout if line.startswith("statuses "))  # Libraries print too.
        output = "".join((tmp_path / job["log"]).read_text() for job in jobs)
        assert json.loads(answer.removeprefix("statuses ")) == [status] * ranks, output
        return output

    return start


@pytest.fixture
def run(python):
    return lambda *words, **options: python(ROOT / "hf_lr_extras/__main__.py", "run", *words, **options)
