import os
import pickle
import subprocess
import sys

import pytest

from hf_lr_extras.esm.data import corpus as corpora
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import split
from hf_lr_extras.settings import InputError
from tests.esm.data.samples import PROTEINS, as_fasta, sequences
from tests.helpers import ROOT, SAMPLE, write_fasta


def test_several_files_in_many_batches_also_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "_BATCH_BYTES", 200)
    files = tmp_path / "a.fasta", tmp_path / "b.fasta"
    expected = write_fasta(files[0]) + write_fasta(files[1], seed=1)
    corpus = prepare(Source(files), tmp_path)
    assert len(corpus.batches) > 10 and not corpus.data.flags.owndata
    assert sequences(corpus) == sequences(pickle.loads(pickle.dumps(corpus))) == expected


def test_it_is_prepared_once_and_a_change_is_noticed(tmp_path, monkeypatch):
    file = tmp_path / "a.fasta"
    file.write_text(">a\nMKT")
    prepare(Source((file,)), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Source, "records", None)
        assert sequences(prepare(Source((file,)), tmp_path)) == ["MKT"]
    before = file.stat()
    file.write_text(">a\nMKW")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sequences(prepare(Source((file,)), tmp_path)) == ["MKW"]


def test_an_interrupted_preparation_is_not_reused(tmp_path, monkeypatch):
    def interrupted(*_):
        yield from [("a", b"MKT")] * 100
        raise KeyboardInterrupt

    expected, source = write_fasta(tmp_path / "a.fasta"), Source((tmp_path / "a.fasta",))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpora, "_BATCH_BYTES", 10)
        patch.setattr(Source, "records", interrupted)
        prepare(source, tmp_path)
    assert sequences(prepare(source, tmp_path)) == expected


def test_the_held_out_share_is_stable_and_no_sequence_is_on_both_sides(tmp_path, prepared):
    proteins, found = write_fasta(tmp_path / "a.fasta", 2000), []
    for order in (proteins, proteins[::-1] + proteins[:900]):
        corpus = prepared(as_fasta(order))
        train, held_out, _ = split(corpus, None, None, 0.1)
        found.append(sorted(sequences(corpus, held_out)))
        assert set(sequences(corpus, train.members)) == set(proteins) - set(found[-1])
    assert found[0] == found[1] and 160 < len(found[0]) < 240  # Three standard deviations.


def test_validation_sequences_are_left_out_of_training(prepared):
    corpus = prepared(as_fasta(["MKT", "MKW", "MKT"]))
    assert sequences(corpus, split(corpus, None, prepared(">v\nmkt"), 0.05)[0].members) == ["MKW"]
    with pytest.raises(ValueError, match="no protein is left"):
        split(corpus, None, corpus, 0.05)


@pytest.mark.parametrize(
    "damaged",
    [
        lambda data: data[:2000] + bytes(512) + data[2512:],
        lambda data: data.replace(b"p17", b"p71"),
        lambda data: data[:3000] + bytes([data[3000] ^ 1]) + data[3001:],
        lambda data: data[: len(data) // 2],
        lambda data: data[:-24],
        lambda data: b"",
    ],
)
def test_a_damaged_corpus_is_prepared_again(tmp_path, caplog, monkeypatch, damaged):
    monkeypatch.setattr("hf_lr_extras.esm.data.cache._BLOCK", 1000)
    expected, source = write_fasta(tmp_path / "a.fasta"), Source((tmp_path / "a.fasta",))
    path = prepare(source, tmp_path).path
    whole = path.read_bytes()
    prepare(source, tmp_path)
    assert "damaged" not in caplog.text
    path.write_bytes(damaged(whole))
    assert sequences(prepare(source, tmp_path)) == expected
    assert path.read_bytes() == whole and "is damaged" in caplog.text


def test_what_another_reader_prepared_is_not_reused(saved, tmp_path, monkeypatch):
    source = Source((saved(as_fasta(PROTEINS)),))
    with monkeypatch.context() as patch:
        patch.setattr(corpora, "READER_VERSION", 1)
        patch.setattr(Source, "records", lambda _: iter([("p0", b"HOMOSAPIENS")]))
        assert sequences(prepare(source, tmp_path)) == ["HOMOSAPIENS"]
    assert sequences(prepare(source, tmp_path)) == PROTEINS


def test_a_disk_that_takes_no_more_is_a_plain_error_and_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, hard))
    try:
        with pytest.raises(InputError, match=r"cache_dir: cannot write to .*: File too large"):
            prepare(Source((SAMPLE,)), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 0


def test_a_corpus_of_pairs_counts_residues(saved, tmp_path):
    files = (saved(">a\nMKT\n>b\nMKWW"),)
    plain, pairs = (prepare(Source(files, alphabet=alphabet), tmp_path) for alphabet in ("esm2", "saprot"))
    assert (plain.bytes_per_residue, pairs.bytes_per_residue) == (1, 2)
    assert plain.lengths.tolist() == pairs.lengths.tolist() == [3, 4]
    assert sequences(pickle.loads(pickle.dumps(pairs))) == ["M#K#T#", "M#K#W#W#"]


def test_the_data_code_needs_no_torch():
    code = "import sys, hf_lr_extras.esm.data.clusters, hf_lr_extras.esm.data.order; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "pyarrow" in loaded and not {"torch", "transformers", "datasets"} & set(loaded)
