"""SaProt's alphabet, against the stock model and tokenizer that load what we train."""

import random

import numpy as np
import pytest
import torch
import transformers

from hf_lr_extras import esm
from hf_lr_extras.esm.model.alphabets import SAPROT, Alphabet
from hf_lr_extras.esm.model.loading import build_tokenizer
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from tests.helpers import assert_same, logged, random_esm, stopped_at

RESIDUES, STRUCTURES = "ACDEFGHIKLMNPQRSTVWY", "pynwrqhgdlvtmfsaeikc#"


@pytest.fixture
def pairs(tmp_path):
    draw = random.Random(0)
    sequences = ("".join(draw.choice(RESIDUES) + draw.choice(STRUCTURES) for _ in range(n)) for n in range(30, 90))
    (tmp_path / "pairs.fasta").write_text("".join(f">p\n{sequence}\n" for sequence in sequences))
    return tmp_path / "pairs.fasta"


def test_training_hides_only_the_residue_and_has_the_stock_models_loss(run, pairs, monkeypatch):
    batches, summed_loss = [], EsmTrainer.summed_loss
    monkeypatch.setattr(EsmTrainer, "summed_loss", lambda *args: batches.append(args[-1]) or summed_loss(*args))
    sizes = {"tokens_per_step": 3000, "tokens_per_batch": 4000, "max_steps": 1}
    out = run(train_file=pairs, alphabet="saprot", learning_rate=0, **sizes)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(out), transformers.EsmForMaskedLM.from_pretrained(out)
    assert len(tokenizer) == model.config.vocab_size == 446
    assert tokenizer.tokenize("M#EvKp") == ["M#", "Ev", "Kp"]

    [batch] = batches
    shown, true = map(
        tokenizer.convert_ids_to_tokens, (batch.packed.input_ids[batch.packed.rows], batch.labels.clip(0))
    )
    targets = [(seen, label) for seen, label in zip(shown, true, strict=True) if label != "<cls>"]
    assert all(seen[1] == label[1] for seen, label in targets)
    assert np.mean([seen[0] == "#" for seen, _ in targets]) == pytest.approx(0.8, abs=0.06)

    labels = torch.full_like(batch.packed.input_ids, -100).index_put((batch.packed.rows,), batch.labels)
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(x.split(batch.packed.lengths), True, padding)
        for x, padding in ((batch.packed.input_ids, tokenizer.pad_token_id), (labels, -100))
    )
    loss = model(ids, attention_mask=ids != tokenizer.pad_token_id, labels=labels).loss
    assert logged(out, "loss")[1] == pytest.approx(loss.item(), rel=1e-6)


def test_a_run_resumes_and_its_model_brings_its_alphabet(run, pairs):
    whole = run("whole", train_file=pairs, alphabet="saprot", save_steps=4)
    assert_same(run(stopped_at(whole, 4), train_file=pairs, alphabet="saprot", save_steps=4), whole)
    continued = run("continued", train_file=pairs, model_name_or_path=whole)
    assert logged(continued, "eval_loss")[0] == logged(whole, "eval_loss")[8]
    with pytest.raises(SystemExit, match=r"alphabet is esm2, but that of .* is saprot"):
        run("other", model_name_or_path=whole, alphabet="esm2")
    with pytest.raises(SystemExit, match="--alphabet saprot"):
        run("plain", train_file=pairs)


@pytest.mark.parametrize("alphabet", [SAPROT, Alphabet("saprot", (*SAPROT.tokens[:4], *SAPROT.tokens[:3:-1]))])
@torch.no_grad()
def test_scores_and_embeddings_follow_the_models_own_tokenizer(tmp_path, alphabet):
    model, tokenizer = random_esm(alphabet).eval(), build_tokenizer(alphabet)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)

    def inputs(text):
        return tokenizer(text, return_tensors="pt")

    expected = [model.esm(**inputs(text)).last_hidden_state[0, 1:-1].mean(0) for text in ("M#EvKpLd", "M#E#K#L#")]
    np.testing.assert_allclose(esm.embed(tmp_path, ["M#EvKpLd", "MEKL"]), torch.stack(expected), atol=1e-5)

    shares = model(**inputs("M##vKpLd")).logits[0, 2].softmax(-1)
    new, old = (shares[tokenizer.convert_tokens_to_ids([each + s for s in STRUCTURES])].sum() for each in "WE")
    scores = esm.score(tmp_path, "M#EvKpLd", ["E2W", "MWKL", "M#WvKpLd"])
    assert scores == pytest.approx([(new / old).log().item()] * 3, abs=1e-5)
