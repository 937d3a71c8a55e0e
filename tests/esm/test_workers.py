"""Batches side by side on a CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hf_lr_extras import esm
from hf_lr_extras.esm import embedding
from hf_lr_extras.esm.workers import map_side_by_side
from tests.esm.test_embedding import stock_rows
from tests.esm.test_scoring import stock_score
from tests.helpers import random_esm, write_fasta


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def thread_counts():
    """This thread's, and that of a thread which starts now."""
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(("batches", "workers"), [(1, 1), (2, 2), (8, 4)])
def test_workers_divide_torchs_threads_and_give_them_back(four_threads, batches, workers):
    together = threading.Barrier(workers, timeout=20)

    def run(batch):
        together.wait()
        return batch, torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        found = list(map_side_by_side(run, range(batches)))
    assert found == [(batch, 4 // workers, False) for batch in range(batches)] and thread_counts() == (4, 4)


def test_an_error_in_a_worker_reaches_the_caller_and_the_threads_come_back(four_threads):
    with pytest.raises(ZeroDivisionError):
        list(map_side_by_side(lambda batch: 1 / batch, range(8)))
    assert thread_counts() == (4, 4)


def test_the_callers_autocast_holds(four_threads):
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = set(map_side_by_side(lambda x: (x @ x).dtype, [torch.ones(2, 2)] * 4))
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("hooked", [False, True])
def test_results_are_the_stock_ones_and_only_the_packed_pass_leaves_the_callers_thread(
    four_threads, tmp_path, monkeypatch, hooked
):
    model, sequences = random_esm().eval(), write_fasta(tmp_path / "a.fasta", count=24, longest=200)
    if hooked:
        model.esm.encoder.layer[0].register_forward_hook(lambda module, args, output: output / 2)
    threads, embed_batch = set(), embedding._embed_batch
    monkeypatch.setattr(embedding, "_embed_batch", lambda *a: threads.add(threading.get_ident()) or embed_batch(*a))
    for layer in (1, -1):
        found = esm.embed(model, sequences, layer=layer, tokens_per_batch=256)
        np.testing.assert_allclose(found, stock_rows(model, sequences, layer), atol=1e-5)
    assert (threading.get_ident() in threads) == hooked
    wild_type = sequences[0][:20]
    mutants = [f"{old}{number}W" for number, old in enumerate(wild_type, 1)]
    expected = [stock_score(model, wild_type, mutant) for mutant in mutants]
    assert esm.score(model, wild_type, mutants, tokens_per_batch=64) == pytest.approx(expected, abs=2e-5)
