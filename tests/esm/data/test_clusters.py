import random

import numpy as np
import pytest

from hf_lr_extras.esm.data import cluster_file
from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.split import split
from tests.esm.data.samples import PROTEINS, A, B, C, as_fasta
from tests.helpers import write_fasta


@pytest.fixture
def clusters(tmp_path, prepared, saved):
    """For each protein, the index of the first one in its cluster."""

    def clusters(ids, listing, proteins=PROTEINS):
        corpus = prepared("".join(f">{name}\n{text}\n" for name, text in zip(ids.split(), proteins, strict=False)))
        keys = cluster_keys(corpus, saved(listing, ".tsv"), tmp_path).tolist()
        return [keys.index(key) for key in keys]

    return clusters


def test_whole_clusters_are_held_out(tmp_path, prepared):
    corpus = prepared(as_fasta(write_fasta(tmp_path / "a.fasta", 203)))
    (tmp_path / "c.tsv").write_text("".join(f"P{index // 4 * 4}\tP{index}\r\n" for index in range(200)))
    train, held_out, _ = split(corpus, cluster_keys(corpus, tmp_path / "c.tsv", tmp_path), None, 0.3)
    clusters = [list(range(first, first + 4)) for first in range(0, 200, 4)] + [[200], [201], [202]]
    expected = [cluster for cluster in clusters if not set(cluster) & set(held_out)]
    assert sorted(part.tolist() for part in np.split(train.members, train.bounds[1:-1])) == expected
    assert len(expected) + len(held_out) == 53 and 5 < len(held_out) < 27


@pytest.mark.parametrize(
    "listing",
    [
        "a\ta\na\tb\nc\tc\nc\td\n",
        "a a\na  b\n\nc c\nc d",
        "\ufeffrepresentative,member\r\na,a\r\na,b\r\nc,c\r\nc,d\r\n,\r\n",
        'Clusters at 50% identity\n# made by MMseqs2\n"a"\t"a"\n"a"\t"b"\n"c"\t"c"\t\n# last\tone\n"c"\t"d"\n',
        "a\tb\nc\td\n",
        "1\ta\n1\tb\n1\tb\n2\tc\n2\td\n",
    ],
)
def test_a_cluster_file_as_people_save_it(clusters, listing):
    assert clusters("a b c d", listing) == [0, 0, 2, 2]


def test_rows_that_have_no_effect_are_counted(clusters, caplog):
    assert clusters("a b", "Clusters at 50%\na\ta\na\tb\na\tgone\n") == [0, 0]
    assert "titles: 1 (row 1)" in caplog.text and "1 of its ids are not among the proteins" in caplog.text


@pytest.mark.parametrize(
    ("ids", "listing", "expected"),
    [
        ("pdb|1AB0|A pdb|1AB0|B x", "pdb|1AB0|A pdb|1AB0|A\npdb|1AB0|B pdb|1AB0|B\npdb|1AB0|B x", [0, 1, 1]),
        ("pdb|1AB0|A pdb|1AB0|B x", "x x\nx pdb|1AB0|A", [0, 1, 0]),
        ("pdb|1AB0|C x y", "x pdb|1AB0|A\ny pdb|1AB0|B", [0, 1, 2]),
        ("pdb|1AB0|A pdb|1AB0|B x", "1AB0 1AB0\nx x", [0, 0, 2]),
        ("P1 P2 P3", "sp|P1|A sp|P1|A\nsp|P1|A tr|P3|C", [0, 1, 0]),
        ("sp|P1|NEW sp|P2|B", "sp|P1|OLD sp|P1|OLD\nsp|P1|OLD sp|P2|B", [0, 0]),
        ("gi|7|ref|NP_1.1| gnl|db|x1 pir||S7 y", "NP_1.1 NP_1.1\nNP_1.1 x1\nNP_1.1 S7\ny y", [0, 0, 0, 3]),
    ],
)
def test_ids_are_matched_whole_before_they_are_shortened(clusters, ids, listing, expected):
    assert clusters(ids, listing) == expected


def test_chains_are_in_the_cluster_of_their_complex_unless_they_are_listed(clusters):
    assert clusters("ab c", "c c\nc ab", [f"{A}:{B}", C]) == [0, 0, 0]
    assert clusters("ab c", "c c\nc ab_chain2\nab_chain1 ab_chain1", [f"{A}:{B}", C]) == [0, 1, 1]


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("# nothing\n", "is empty"),
        ("x\ty\n", "lists none of the proteins"),
        ("a\ta\t0.9\n", "'a a 0.9' is not a representative, a tab and a member"),
        ("a\ta\na\tb\nc\nc\td\n", "row 3: 'c' is not a representative"),
        ("a\ta\nb\ta\nc\tc\n", "row 2: 'a' is a member of both 'a' and 'b'. Are the columns swapped"),
        ("a\t1\nb\t1\nc\t2\n", "row 2: '1' is a member of both"),
    ],
)
def test_bad_cluster_files(clusters, listing, message):
    with pytest.raises(ValueError, match=rf"\.tsv.*{message}"):
        clusters("a b c d", listing)


def test_reading_by_blocks_gives_what_the_reader_of_tables_gives(saved, monkeypatch):
    def outcome(path):
        try:
            return [name for block in cluster_file.id_blocks(path) for name in block]
        except ValueError as error:
            return str(error)

    choose = random.Random(0).choice
    odd_rows = ["", "#a\tb", "a", "a\t", "\tb", "a\tb\tc", '"a"\tb', "a b\tc", "a\tb\xa0", "\ufeffa\tb"]
    rows = ["a\tb", "sp|P1|A\ta#1", "a,b\tc;d"] * 10 + odd_rows
    monkeypatch.setattr(cluster_file, "_BLOCK_BYTES", 7)
    texts = (choose(["\n", "\r\n", "\r"]).join(choose(rows) for _ in range(5)) for _ in range(200))
    paths = [saved(text + choose(["", "\n"]), ".tsv") for text in texts]
    assert 30 < sum(map(cluster_file._is_plain, paths)) < 170
    by_blocks = list(map(outcome, paths))
    monkeypatch.setattr(cluster_file, "_is_plain", lambda _: False)
    assert by_blocks == list(map(outcome, paths))
