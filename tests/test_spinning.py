"""Waiting threads sleep on a busy machine, and the results keep their bits."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from hf_lr_extras import esm, spinning
from hf_lr_extras.cli import main
from tests.helpers import ROOT, assert_same, examples, make_trainer, pretrain_flags, random_esm, write_fasta

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs GNU OpenMP and two cores"
)
CPU = torch.device("cpu")
OWN_THREADS = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}


@pytest.fixture
def two_threads(monkeypatch):
    for name in spinning._USERS_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@contextmanager
def every_core_taken():
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def spinning_seconds():
    """The processor time that this process uses while its main thread sleeps after shared operations."""
    total = 0
    for _ in range(20):
        torch.ones(1 << 17)
        before = time.process_time()
        time.sleep(0.02)
        total += time.process_time() - before
    return total


def spin_with_and_without_the_block():
    torch.set_num_threads(2)
    with every_core_taken():
        outside = spinning_seconds()
        with spinning.sharing_the_cores(CPU):
            wait_until(lambda: threading.active_count() > 2)
            inside = spinning_seconds()
        assert inside < outside / 2 and inside < spinning_seconds() / 2


def test_on_a_busy_machine_openmp_stops_spinning_inside_the_block():
    code = "from tests.test_spinning import *; spin_with_and_without_the_block()"
    subprocess.run([sys.executable, "-c", code], env=OWN_THREADS, cwd=ROOT, check=True)


def test_teams_are_held_only_while_others_need_the_cores(two_threads, monkeypatch):
    load, used = [0], [0]

    def used_by_others(cores):
        used[0] += load[0] * len(cores) * spinning._SECONDS_BETWEEN_LOOKS
        return used[0]

    monkeypatch.setattr(spinning, "_seconds_used_by_others", used_by_others)
    before = threading.active_count()
    with spinning.sharing_the_cores(CPU), spinning.sharing_the_cores(CPU):
        time.sleep(0.3)
        assert threading.active_count() == before + 1
        for load[0] in (2, 0, 2):
            wait_until(lambda: (threading.active_count() > before + 1) == bool(load[0]))
    assert threading.active_count() == before


@pytest.mark.parametrize("setting", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_a_users_own_setting_wins(two_threads, monkeypatch, setting):
    monkeypatch.setenv(setting, "ACTIVE")
    before = threading.active_count()
    with spinning.sharing_the_cores(CPU):
        assert threading.active_count() == before


def test_training_evaluation_and_inference_share_the_cores(two_threads, tmp_path, monkeypatch):
    watches = []
    monkeypatch.setattr(spinning, "_watch", lambda threads, ended: watches.append(threads))
    trainer = make_trainer(tmp_path, max_steps=1)
    trainer.train(), trainer.evaluate(examples(4)), esm.embed(random_esm(), ["MKW"])
    assert watches == [2, 2, 2] and torch.get_num_threads() == 2


def test_pretraining_has_the_same_bits_whether_threads_spin_or_sleep(two_threads, tmp_path):
    write_fasta(tmp_path / "a.fasta", count=200)
    flags = {"max_steps": 12, "tokens_per_step": 1024, "tokens_per_batch": 2048, "recipe": "fast"}
    with spinning._watcher:  # As if another block were watching, so this run holds no team.
        main(["pretrain", *pretrain_flags(tmp_path / "a.fasta", tmp_path / "spinning", **flags)])
    with spinning._in_background(spinning._hold_a_team):
        main(["pretrain", *pretrain_flags(tmp_path / "a.fasta", tmp_path / "sleeping", **flags)])
    assert_same(tmp_path / "spinning", tmp_path / "sleeping")
