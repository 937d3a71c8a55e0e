import gzip
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_lr_extras.esm.data import corpus as corpora
from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import split
from tests.helpers import write_fasta


def sequences(corpus, members=None):
    return [corpus.sequence(index).tobytes().decode() for index in (range(len(corpus)) if members is None else members)]


@pytest.fixture
def prepared(tmp_path):
    def prepared(*contents, suffix=".fasta", **options):
        files = [tmp_path / f"file [{len(list(tmp_path.iterdir())) + i}]{suffix}" for i in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare(Source(tuple(files), **options), tmp_path / "cache")

    return prepared


def test_several_files_in_many_batches_also_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "_BATCH_RESIDUES", 200)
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
        patch.setattr(corpora, "_BATCH_RESIDUES", 10)
        patch.setattr(Source, "records", interrupted)
        prepare(source, tmp_path)
    assert sequences(prepare(source, tmp_path)) == expected


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("suffix", "content", "options"),
    [
        (".csv", "\ufeffid, Sequence\r\n1, mkt*\r\n\r\n2,\r\n3,NAN\r\n", {}),
        (".csv", 'name;sequence\n"a, b; c";MKT\nd;NAN\n', {}),
        (".csv.gz", gzip.compress(b"sequence\nMKT\nNAN\n", mtime=0), {}),
        (".tsv", "Entry\tProtein names\tSequence\nP1\ta, b\tMKT\nP2\tc\tNAN\n", {}),
        (".parquet", parquet(aa=["MKT", None, "NAN"]), {"sequence_column": "aa"}),
    ],
)
def test_tables(prepared, suffix, content, options):
    assert sequences(prepared(content, suffix=suffix, **options)) == ["MKT", "NAN"]


def test_a_dataset_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "set").mkdir()
    for split_name, sequence in (("train", "MKT"), ("test", "WWW")):
        (tmp_path / "set" / f"{split_name}.parquet").write_bytes(parquet(sequence=[sequence]))
    assert sequences(prepare(Source(dataset_name=str(tmp_path / "set")), tmp_path)) == ["MKT"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "id,sequense\n1,MKT\n", "Did you mean 'sequense'.*--sequence_column"),
        (".csv", "id,sequence\nP7,MK!\n", "record 'P7': '!' is not a residue"),
        (".csv", "id,sequence\n", "has no sequences"),
        (".parquet", parquet(sequence=["MKT"])[:-20], "cannot read"),
    ],
)
def test_bad_tables(prepared, suffix, content, message):
    with pytest.raises(ValueError, match=message):
        prepared(content, suffix=suffix)


def as_fasta(proteins):
    return "".join(f">sp|P{index}|NAME\n{sequence}\n" for index, sequence in enumerate(proteins))


def test_the_held_out_share_is_stable_and_no_sequence_is_on_both_sides(tmp_path, prepared):
    proteins, found = write_fasta(tmp_path / "a.fasta", 2000), []
    for order in (proteins, proteins[::-1] + proteins[:900]):
        corpus = prepared(as_fasta(order))
        train, held_out = split(corpus, None, None, 0.1)
        found.append(sorted(sequences(corpus, held_out)))
        assert set(sequences(corpus, train.members)) == set(proteins) - set(found[-1])
    assert found[0] == found[1] and 160 < len(found[0]) < 240  # Three standard deviations.


def test_validation_sequences_are_left_out_of_training(prepared):
    corpus = prepared(as_fasta(["MKT", "MKW", "MKT"]))
    assert sequences(corpus, split(corpus, None, prepared(">v\nmkt"), 0.05)[0].members) == ["MKW"]
    with pytest.raises(ValueError, match="no protein is left"):
        split(corpus, None, corpus, 0.05)


def test_whole_clusters_are_held_out(tmp_path, prepared):
    corpus = prepared(as_fasta(write_fasta(tmp_path / "a.fasta", 203)))
    (tmp_path / "c.tsv").write_text("".join(f"P{index // 4 * 4}\tP{index}\r\n" for index in range(200)))
    train, held_out = split(corpus, cluster_keys(corpus, tmp_path / "c.tsv", tmp_path), None, 0.3)
    clusters = [list(range(first, first + 4)) for first in range(0, 200, 4)] + [[200], [201], [202]]
    expected = [cluster for cluster in clusters if not set(cluster) & set(held_out)]
    assert sorted(part.tolist() for part in np.split(train.members, train.bounds[1:-1])) == expected
    assert len(expected) + len(held_out) == 53 and 5 < len(held_out) < 27


@pytest.mark.parametrize(
    ("text", "message"), [("", "is empty"), ("a\tb\n", "lists none of the proteins"), ("P0,P0\n", "a tab and a member")]
)
def test_bad_cluster_files(tmp_path, prepared, text, message):
    (tmp_path / "c.tsv").write_text(text)
    with pytest.raises(ValueError, match=message):
        cluster_keys(prepared(as_fasta(["MKT"])), tmp_path / "c.tsv", tmp_path)
