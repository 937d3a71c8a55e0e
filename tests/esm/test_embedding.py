"""``embed`` against the hidden states of the stock model."""

import itertools
import os

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from safetensors import safe_open
from torch.utils.flop_counter import FlopCounterMode

from hf_lr_extras import esm
from hf_lr_extras.cli import embedding_files, main
from hf_lr_extras.esm import embedding
from hf_lr_extras.esm.embedding import embed_records
from hf_lr_extras.esm.inference import ready
from hf_lr_extras.esm.model import encoder
from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.esm.data.samples import parquet
from tests.helpers import random_esm, write_fasta


@torch.no_grad()
def stock_matrices(model, sequences, layer=-1):
    tokenizer, base = build_tokenizer(), model.base_model.eval()
    outputs = (base(**tokenizer(each, return_tensors="pt"), output_hidden_states=True) for each in sequences)
    return [output.hidden_states[layer][0, 1:-1].numpy() for output in outputs]


def stock_rows(model, sequences, layer=-1):
    return np.stack([matrix.mean(0) for matrix in stock_matrices(model, sequences, layer)])


def assert_matrices_close(found, expected):
    assert list(map(len, found)) == list(map(len, expected))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=3e-5)


@pytest.mark.parametrize("changes", [{}, {"position_embedding_type": "absolute"}, {"token_dropout": False}], ids=str)
def test_rows_equal_stock_mean_pooling_in_the_order_given(tmp_path, changes, device):
    sequences = ["M", *write_fasta(tmp_path / "a.fasta", 90), "MKXBZUO", "M"]
    model = random_esm(**changes)
    expected = stock_rows(model, sequences)
    np.testing.assert_allclose(esm.embed(model.to(device), iter(sequences)), expected, atol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"position_embedding_type": "absolute"}], ids=["packed", "padded"])
@pytest.mark.parametrize("layer", [0, 1, 3, -1, -2, -4])
def test_any_layer_per_residue_or_pooled_is_the_stock_hidden_state(tmp_path, changes, layer, device):
    sequences, model = [*write_fasta(tmp_path / "a.fasta", 6), "M"], random_esm(**changes)
    expected = stock_matrices(model, sequences, layer)
    matrices = esm.embed(model.to(device), sequences, per_residue=True, layer=layer, tokens_per_batch=100)
    assert_matrices_close(matrices, expected)
    pooled = [matrix.mean(0) for matrix in expected]
    np.testing.assert_allclose(esm.embed(model, sequences, layer=layer), pooled, atol=1e-5)
    assert model.state_dict().keys() == random_esm(**changes).state_dict().keys()


def test_later_layers_do_not_run(monkeypatch):
    model, packed, run_layer = random_esm(), [], encoder._run_layer
    monkeypatch.setattr(encoder, "_run_layer", lambda layer, *args: packed.append(layer) or run_layer(layer, *args))
    esm.embed(model, ["MKTAYIAK"], layer=2)
    assert packed == list(model.esm.encoder.layer[:2])

    def padded_flops(layer):
        with FlopCounterMode(display=False) as counter:
            esm.embed(random_esm(position_embedding_type="absolute"), ["MKTAYIAK"], layer=layer)
        return counter.get_total_flops()

    assert 3 * padded_flops(1) == padded_flops(3) > 0


@pytest.mark.parametrize("layer", [4, -5])
def test_a_layer_that_the_model_lacks_is_refused(layer):
    with pytest.raises(ValueError, match=f"layer is {layer}, but the model has 3 layers"):
        esm.embed(random_esm(), ["MKT"], layer=layer)


def test_any_stock_model_and_the_readers_pairs_are_taken(tmp_path):
    sequences = write_fasta(tmp_path / "a.fasta", 3)
    model = transformers.EsmForSequenceClassification(random_esm().config)
    rows = esm.embed(model, esm.read_sequences(tmp_path / "a.fasta"))
    np.testing.assert_allclose(rows, stock_rows(model, sequences), atol=1e-5)
    assert esm.embed(model, []).shape == (0, 64) and esm.embed(model, [], per_residue=True) == []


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


def test_per_residue_a_chunk_is_bounded_by_its_values(monkeypatch):
    monkeypatch.setattr(embedding, "_MOST_CHUNK_VALUES", 200_000)
    endless = ((number, b"MKTAYIAKQR" * 10) for number in itertools.count())
    _, matrices = next(embed_records(ready(random_esm(), with_head=False), endless, per_residue=True, layer=0))
    assert 150_000 < sum(matrix.size for matrix in matrices) <= 200_000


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


def test_the_command_writes_matrices_across_chunks_in_both_formats(embed, tmp_path):
    sequences = write_fasta(tmp_path / "a.fasta", 40)
    names, expected = [f"p{number}" for number in range(40)], stock_matrices(random_esm(), sequences, 2)
    words = ["--per_residue", "--layer=2", "--tokens_per_batch=20"]
    table = pyarrow.parquet.read_table(embed("a.fasta", "out.parquet", *words)).to_pydict()
    assert table["id"] == names
    assert_matrices_close(table["embedding"], expected)
    with safe_open(embed("a.fasta", "out.safetensors", *words), "numpy") as file:
        assert file.offset_keys() == names
        assert_matrices_close(list(map(file.get_tensor, names)), expected)
    with pytest.raises(SystemExit, match=r"Write a \.parquet or a \.safetensors"):
        embed("a.fasta", "out.npy", *words)


def test_safetensors_need_distinct_ids_that_fit_the_header(embed, tmp_path, monkeypatch, caplog):
    (tmp_path / "a.csv").write_text('name,clone,sequence\nx,"é ""1""",MKTAYIAK\nx,2,MKW\n', "utf-8")
    with safe_open(embed("a.csv", "out.safetensors", "--id_column=clone"), "numpy") as file:
        rows = [file.get_tensor('é "1"'), file.get_tensor("2")]
    np.testing.assert_allclose(rows, stock_rows(random_esm(), ["MKTAYIAK", "MKW"]), atol=1e-5)
    assert caplog.text.count("the sequences are in column 'sequence', and the ids are in column 'clone'") == 1
    with pytest.raises(SystemExit, match="'x' is taken"):
        embed("a.csv", "out.safetensors")
    monkeypatch.setattr(embedding_files, "_MOST_HEADER_BYTES", 100)
    with pytest.raises(SystemExit, match="room for only the first 1 "):
        embed("a.csv", "out.safetensors", "--id_column=clone")


def test_nothing_that_is_read_is_overwritten_by_any_path(embed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    (part := tmp_path / "data" / "part1.parquet").write_bytes(parquet(sequence=["MKTAYIAK"]))
    (tmp_path / "link").symlink_to("data")
    os.link(part, tmp_path / "twin.parquet")
    weights = tmp_path / "model" / "model.safetensors"
    before = part.read_bytes(), weights.read_bytes()
    for words in (
        [f"--output={part}"],
        ["--input=~/data/part1.parquet", f"--output={part}"],
        ["--output=~/link/part1.parquet"],
        ["--output=~/twin.parquet"],
        [f"--output={weights}"],
    ):
        with pytest.raises(SystemExit, match="is one of the inputs"):
            embed("data", "unused.npy", *words)
    assert (part.read_bytes(), weights.read_bytes()) == before
    assert np.load(embed("data", "data/vectors.npy")).shape == (1, 64)


def test_an_input_that_changes_between_the_two_passes_is_an_error(embed, tmp_path, monkeypatch):
    write_fasta(tmp_path / "a.fasta", 3)
    write = embedding_files.Npy.write
    monkeypatch.setattr(
        embedding_files.Npy, "write", lambda *args: (write_fasta(tmp_path / "a.fasta", 2), write(*args))
    )
    with pytest.raises(SystemExit, match="changed while it was being embedded"):
        embed("a.fasta", "out.npy")
    assert not (tmp_path / "out.npy").exists()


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
