"""What earlier versions computed and saved. The files in ``tests/data/v*`` must never be written again."""

import gzip
import hashlib
import json

import pytest

from hf_lr_extras.esm.data import corpus as corpora
from hf_lr_extras.esm.data.cache import is_intact
from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import Corpus, prepare
from hf_lr_extras.esm.data.order import STEP_STREAM, Order, generator
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import split
from tests.esm.data.samples import PROTEINS, parquet, sequences
from tests.helpers import ROOT, SAMPLE, read_json

SAVED = ROOT / "tests" / "data"
RUNS = {
    "fasta": (["all.fasta"], None),
    "untidy": (["untidy.fasta"], None),
    "several files": (["a.csv", "b.tsv.gz", "c.parquet", "untidy.fasta"], None),
    "accessions": (["all.fasta"], "accessions.tsv"),
    "whole ids": (["all.fasta"], "whole.tsv"),
    "table ids": (["a.csv", "c.parquet"], "accessions.tsv"),
    "row numbers": (["b.tsv.gz"], "rows.tsv"),
}


def write_inputs(folder):
    records = gzip.decompress(SAMPLE.read_bytes()).decode().split("\n>")[:300]
    proteins = ["".join(record.split("\n")[1:]) for record in records]
    proteins += proteins[:20]
    numbered = list(enumerate(proteins))
    files = {
        "all.fasta": "".join(f">sp|P{n}|NAME x\n{protein}\n" for n, protein in numbered),
        "untidy.fasta": "".join(f">{n}\n;x\n{p[:9].lower()}-J*\n 10 {p[9:]}*\n>empty\n" for n, p in numbered),
        "a.csv": "id;Sequence\n" + "".join(f"P{n};{protein}\n" for n, protein in numbered[:100]),
        "accessions.tsv": "".join(f"P{n // 3 * 3}\tP{n}\n" for n in range(290)),
        "whole.tsv": "# x\n" + "".join(f"sp|P{n % 70}|NAME sp|P{n}|NAME\n" for n in range(320)),
        "rows.tsv": "".join(f"{n // 4 * 4 + 1}\t{n + 1}\n" for n in range(100)),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    table = "tm\tseq\n1\t\n\n" + "".join(f"1\t{protein}\n" for protein in proteins[100:200])
    (folder / "b.tsv.gz").write_bytes(gzip.compress(table.encode()))
    (folder / "c.parquet").write_bytes(parquet(entry=[f"P{n}" for n in range(200, 320)], text=proteins[200:]))


def describe_run(folder, files, cluster_file):
    """``tests/data/v1/runs.json`` holds this for each of ``RUNS``, as version 0.1.0 computed it."""
    corpus = prepare(Source(tuple(folder / name for name in files)), folder)
    keys = cluster_keys(corpus, folder / cluster_file, folder) if cluster_file else None
    proteins, held_out, _ = split(corpus, keys, None, 0.05)
    order = Order(proteins, 128, 3)
    return {
        "digest": proteins.digest(),
        "keys": cluster_file and hashlib.sha256(json.dumps(keys.tolist()).encode()).hexdigest(),
        "held out": held_out.tolist(),
        "steps": [
            order.draw(512 * step, 512 * (step + 1), generator(3, STEP_STREAM, step)).tolist() for step in (0, 1, 500)
        ],
    }


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_gets_the_same_data(tmp_path, run):
    write_inputs(tmp_path)
    assert describe_run(tmp_path, *RUNS[run]) == read_json(SAVED, "v1", "runs.json")[run]


def test_corpora_of_each_version_open():
    assert Corpus(SAVED / "v1" / "corpus.arrow").bytes_per_residue == 1
    plain, pairs = (Corpus(SAVED / "v2" / name) for name in ("corpus.arrow", "corpus_of_pairs.arrow"))
    assert is_intact(plain.path) and is_intact(pairs.path)
    assert sequences(plain) == [text[::2] for text in sequences(pairs)] == PROTEINS
    assert sequences(pairs)[0].startswith("MdKvTpAl") and pairs.lengths.tolist() == [22] * 4


def test_a_later_version_is_refused(prepared, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corpora, "FORMAT_VERSION", 999)
        path = prepared(">a\nMKT").path
    with pytest.raises(ValueError, match="saved by a later hf-lr-extras"):
        Corpus(path)
