"""A program under ``hf-lr-extras run`` sees what it sees under ``python``. None of these programs imports torch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hf_lr_extras.cli import main
from tests.distributed.launching import environment_with

RUN = ["-m", "hf_lr_extras", "run"]
WARNING = "built no Trainer that hf-lr-extras could reach"
SURROUNDINGS = """
import atexit, os, pickle, signal, sys
class Own: pass
print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()), sys.argv, sys.path)
print(sorted(os.environ), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), sys.stdin.read())
print("torch" in sys.modules, "transformers" in sys.modules)
atexit.register(lambda: print(pickle.dumps(Own())))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("package").mkdir()


def python(*words):
    return subprocess.run(
        [sys.executable, *words], input="typed", capture_output=True, text=True, env=environment_with()
    )


@pytest.mark.parametrize("program", ["package/__main__.py", "-m package"])
def test_a_program_sees_what_it_would_under_python(program):
    Path("package/__main__.py").write_text(SURROUNDINGS)
    words = [*program.split(), "--help", "-m", "--", "--plugin", "two words", ""]
    plain, ours = python(*words), python(*RUN, *words)
    assert (ours.returncode, ours.stdout) == (0, plain.stdout) and "False False" in plain.stdout
    assert ours.stderr.count(WARNING) == 1


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("sys.exit(7)", 7),
        ("1 / 0", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)); signal.raise_signal(signal.SIGTERM)", 9),
    ],
)
def test_the_exit_status_is_the_programs(code, status):
    Path("script.py").write_text(f"import signal, sys; {code}")
    assert python(*RUN, "script.py").returncode == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a script, or -m and a module"),
        ("trl.scripts.sft", "there is no file trl.scripts.sft; to run a module, put -m"),
        ("--optim radam train.py", "put --optim after the script"),
    ],
)
def test_mistakes_on_the_command_line(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words.split()])
    assert message in capsys.readouterr().err
