import math
from collections import Counter

import numpy as np
import pytest
import torch

from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Mixture, Order
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import Proteins
from hf_lr_extras.esm.model.alphabets import CLS, EOS, ESM2
from hf_lr_extras.esm.pretraining.batches import EvaluationSteps, Packer, TrainingSteps
from hf_lr_extras.esm.pretraining.masking import IGNORED, no_context_perplexity
from hf_lr_extras.plan.stages import Stage, Stages
from tests.helpers import SAMPLE


@pytest.fixture(scope="module")
def proteins(tmp_path_factory):
    corpus = prepare(Source((SAMPLE,)), tmp_path_factory.mktemp("corpus"))
    return Proteins(corpus, np.arange(len(corpus)))


def steps(proteins, tokens_per_step=20_000, max_length=512, tokens_per_batch=4096, rank=0, ranks=1, seed=0):
    packer = Packer(max_length, tokens_per_batch, rank, ranks)
    return TrainingSteps(Mixture([proteins], [1], max_length, seed), packer, Stages([Stage(0, 0, tokens_per_step)]))


def rows(*parts):
    """Each protein of some steps as (tokens shown, true tokens)."""
    found = []
    for batch in (batch for part in parts for batch in part.batches):
        true, real = batch.packed.input_ids.clone(), batch.labels != IGNORED
        true[batch.packed.rows[real]] = batch.labels[real]
        columns = (
            [tuple(row.tolist()) for row in ids.split(batch.packed.lengths)] for ids in (batch.packed.input_ids, true)
        )
        found += zip(*columns, strict=True)
    return sorted(found)


@pytest.mark.parametrize(("ranks", "tokens_per_batch"), [(1, 512), (2, 4096), (3, 1500), (4, 10**6)])
def test_a_step_is_the_same_however_it_is_split_and_ranks_get_even_shares(proteins, ranks, tokens_per_batch):
    whole = steps(proteins, tokens_per_batch=10**6)[7]
    parts = [steps(proteins, tokens_per_batch=tokens_per_batch, rank=rank, ranks=ranks)[7] for rank in range(ranks)]
    assert rows(*parts) == rows(whole) != rows(steps(proteins, seed=1)[7])
    assert len({(len(part.batches), part.tokens, part.targets) for part in parts}) == 1
    sizes = [[len(batch.packed.input_ids) for batch in part.batches] for part in parts]
    assert max(map(max, sizes)) <= tokens_per_batch and sum(map(sum, sizes)) == whole.tokens
    assert max(map(sum, sizes)) - min(map(sum, sizes)) <= 512


def test_each_epoch_has_every_protein_once_in_a_new_order_and_any_step_is_found_directly(proteins):
    order = Order(proteins, 512, 0)
    drawn = [
        order.draw(20_000 * step, 20_000 * (step + 1), None) for step in range(2 * order.tokens_per_epoch // 20_000 + 1)
    ]
    first, second = np.concatenate(drawn)[:8000].reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(4000)) and first != second
    assert all(abs(order.tokens[step].sum() - 20_000) < 512 for step in drawn)
    assert Order(proteins, 512, 0).draw(2_000_000, 2_020_000, None).tolist() == drawn[100].tolist()
    assert abs(steps(proteins)[999_999_999].tokens - 20_000) < 512


def test_a_cluster_is_drawn_before_a_member(proteins):
    order = Order(Proteins(proteins.corpus, np.arange(5), np.array([0, 1, 5])), 512, 0)
    counts = Counter(order.draw(0, 3_000_000, np.random.RandomState(0)).tolist())
    assert [counts[index] / counts.total() for index in range(5)] == pytest.approx([0.5] + [0.125] * 4, abs=0.015)


def test_the_shares_of_the_masking(proteins):
    step = steps(proteins, tokens_per_step=2_000_000, tokens_per_batch=10**7)[0]
    [batch] = step.batches
    real = batch.labels != IGNORED
    shown, true = batch.packed.input_ids[batch.packed.rows[real]], batch.labels[real]
    ends = (batch.packed.input_ids == CLS) | (batch.packed.input_ids == EOS)
    assert len(true) == step.targets == pytest.approx(0.15 * (~ends).sum().item(), rel=0.006)
    assert (shown == ESM2.mask).float().mean() == pytest.approx(0.8, abs=0.003)
    assert (shown == true).float().mean() == pytest.approx(0.1 + 0.1 / 20, abs=0.002)
    assert set(shown[shown != true].tolist()) == {*range(4, 24), ESM2.mask}
    assert true.min() >= 4 and (batch.packed.input_ids == ESM2.mask).sum() == (shown == ESM2.mask).sum()


def test_crops_cover_every_window_and_mark_only_real_ends(proteins):
    index = int(np.flatnonzero(proteins.corpus.lengths == 50)[0])
    full = (CLS, *ESM2.encode(proteins.corpus.sequence(index), np.arange(50)).tolist(), EOS)
    step = steps(Proteins(proteins.corpus, np.array([index])), max_length=32)[0]
    assert {true for _, true in rows(step)} == {full[start : start + 32] for start in range(21)}


def test_evaluation_has_each_protein_once_with_fixed_masks(proteins):
    first = rows(*(EvaluationSteps(proteins, Packer(64, 4096))[index] for index in range(8)))
    np.random.seed(1), torch.manual_seed(1)
    again = rows(*(EvaluationSteps(proteins, Packer(64, 999, rank, 2))[i] for i in range(8) for rank in range(2)))
    assert first == again and len(first) == 4000


def test_perplexity_without_context_for_twenty_equally_common_residues(tmp_path):
    (tmp_path / "a.fasta").write_text(">a\nACDEFGHIKLMNPQRSTVWY")
    # A residue that is shown is the true one in 0.105 of 0.2 cases, and each other one in 0.005.
    entropy = 0.8 * math.log(20) - 0.105 * math.log(0.105 / 0.2) - 0.095 * math.log(0.005 / 0.2)
    corpus = prepare(Source((tmp_path / "a.fasta",)), tmp_path)
    assert no_context_perplexity(ESM2, corpus) == pytest.approx(math.exp(entropy), rel=1e-12)
