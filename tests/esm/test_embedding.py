"""``embed`` against mean pooling over the stock model."""

import itertools

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers

from hf_lr_extras import esm
from hf_lr_extras.cli import main
from hf_lr_extras.esm.embedding import embed_records
from hf_lr_extras.esm.inference import ready
from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import random_esm, write_fasta


@torch.no_grad()
def stock_rows(model, sequences):
    tokenizer, encoder = build_tokenizer(), model.base_model.eval()
    states = (encoder(**tokenizer(each, return_tensors="pt")).last_hidden_state for each in sequences)
    return torch.stack([hidden[0, 1:-1].mean(0) for hidden in states]).numpy()


@pytest.mark.parametrize("changes", [{}, {"position_embedding_type": "absolute"}, {"token_dropout": False}], ids=str)
def test_rows_equal_stock_mean_pooling_in_the_order_given(tmp_path, changes, device):
    sequences = ["M", *write_fasta(tmp_path / "a.fasta", 90), "MKXBZUO", "M"]
    model = random_esm(**changes)
    expected = stock_rows(model, sequences)
    np.testing.assert_allclose(esm.embed(model.to(device), iter(sequences)), expected, atol=1e-5)


def test_any_stock_model_and_the_readers_pairs_are_taken(tmp_path):
    sequences = write_fasta(tmp_path / "a.fasta", 3)
    model = transformers.EsmForSequenceClassification(random_esm().config)
    rows = esm.embed(model, esm.read_sequences(tmp_path / "a.fasta"))
    np.testing.assert_allclose(rows, stock_rows(model, sequences), atol=1e-5)
    assert esm.embed(model, []).shape == (0, 64)


def test_a_long_protein_is_never_cut(caplog):
    sequence, model = "MKTAYIAKQRQISFVKSHFSRQ", random_esm(max_position_embeddings=14)
    np.testing.assert_allclose(esm.embed(model, [sequence]), stock_rows(model, [sequence]), atol=1e-5)
    assert "1 proteins are longer than the 10 residues" in caplog.text
    with pytest.raises(ValueError, match="longer than the model's 10 positions"):
        esm.embed(random_esm(max_position_embeddings=14, position_embedding_type="absolute"), [sequence])


@pytest.mark.parametrize("bad", ["", "MK1?", None])
def test_a_sequence_that_would_be_skipped_is_an_error(bad):
    with pytest.raises(ValueError, match=r"sequences.*1"):
        esm.embed(random_esm(), ["MKT", bad, "MKA"])


@pytest.mark.parametrize("given", ["a.fasta", {"wt": "MKT"}])
def test_a_name_or_a_mapping_is_not_taken_for_sequences(given):
    with pytest.raises(ValueError, match="should be a list"):
        esm.embed(random_esm(), given)


def test_rows_come_before_the_input_has_ended():
    endless = ((number, b"MKTAYIAKQR" * 10) for number in itertools.count())
    names, rows = next(embed_records(ready(random_esm(num_hidden_layers=1), with_head=False), endless))
    assert names == list(range(len(rows))) and len(rows) < 1000


@pytest.fixture
def embed(tmp_path):
    random_esm().save_pretrained(tmp_path / "model")

    def embed(source, output, *words):
        flags = {"model_name_or_path": "model", "input": source, "output": output}
        main(["embed", *(f"--{flag}={tmp_path / file}" for flag, file in flags.items()), *words])
        return tmp_path / output

    return embed


def test_the_command_keeps_rows_and_ids_together_across_chunks(embed, tmp_path):
    sequences = write_fasta(tmp_path / "a.fasta", 1500)
    rows = np.load(embed("a.fasta", "out.npy"))
    np.testing.assert_allclose(rows[::107], stock_rows(random_esm(), sequences[::107]), atol=1e-5)
    table = pyarrow.parquet.read_table(embed("a.fasta", "out.parquet")).to_pydict()
    assert table["id"] == [f"p{number}" for number in range(1500)] and np.array_equal(table["embedding"], rows)


def test_bf16_is_close(embed, tmp_path):
    write_fasta(tmp_path / "a.fasta", 5)
    exact, rounded = (np.load(embed("a.fasta", "out.npy", *words)) for words in ([], ["--bf16"]))
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.02


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.fasta", ">a\nMKT\n>b\n>c\nMKA\n", "'b'"),
        ("a.csv", "id,sequence\na,MKTAYIAKQR\nb,\nc,MKAQISFVKS\n", "row 3"),
        ("a.fasta", ">a\nMKT\n>b\nMKT:MKA\n", "'b'"),
    ],
)
def test_a_record_that_is_not_one_protein_stops_the_command_before_it_writes(embed, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    (tmp_path / "out.npy").write_text("earlier")
    with pytest.raises(SystemExit, match=message):
        embed(name, "out.npy")
    assert (tmp_path / "out.npy").read_text() == "earlier"
