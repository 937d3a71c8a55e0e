import bz2
import gzip
import logging
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from hf_lr_extras.esm import read_fasta
from hf_lr_extras.esm.data import fasta
from hf_lr_extras.esm.model.alphabets import ESM2
from tests.helpers import SAMPLE

CLEAN = b">one first protein\nMKTAYIAK\nQRQISFVK\n>two\nMEEPQSDW\n"
RECORDS = [("one", "MKTAYIAKQRQISFVK"), ("two", "MEEPQSDW")]


@pytest.fixture
def read(tmp_path):
    def read(content, name="proteins.fasta", **options):
        (tmp_path / name).write_bytes(content)
        return list(read_fasta(tmp_path / name, **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b" \n\n"),
        CLEAN.replace(b">", b"\xef\xbb\xbf>"),
        CLEAN.replace(b">", b"  > "),
        CLEAN.replace(b"first", b"caf\xe9 a>b"),
        CLEAN.replace(b"QRQI", b"; a comment!\n# another\n  9 qr-q.i\xc2\xa0"),
        CLEAN.replace(b"VK\n", b"VK*\n>empty\n>gaps\n---\n>ss_pred\nCCHHH\n"),
        b"Exported today\n\n" + CLEAN,
        gzip.compress(CLEAN[:20], mtime=0) + gzip.compress(CLEAN[20:], mtime=0),
        bz2.compress(CLEAN),
        lzma.compress(CLEAN),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == RECORDS


def test_zstd_and_mmseqs_a3m(tmp_path, read):
    with xopen(tmp_path / "a.fa.zst", "wb") as file:
        file.write(CLEAN)
    assert list(read_fasta(tmp_path / "a.fa.zst")) == RECORDS
    assert read(b"#16\t1\n" + CLEAN.replace(b">two", b"\0>two") + b"\0", "a.a3m") == RECORDS


def test_rare_letters_and_token_ids(read):
    assert read(b">a\nMJJK*T**\n>b\nBZUOX") == [("a", "MXXKXTX"), ("b", "BZUOX")]
    assert ESM2.encode(np.frombuffer(read(b">a\nmkta")[0][1].encode(), np.uint8), np.arange(4)).tolist() == [
        20,
        15,
        11,
        5,
    ]


def test_what_is_skipped_is_counted_and_named(read, caplog):
    with caplog.at_level(logging.INFO):
        read(b"title\n>a\n;x\nMK\n>b\n>c\n")
    assert (
        "lines before the first record: 1 (line 1); comment lines: 1 (record 'a'); "
        "empty records: 2 (record 'b', record 'c')." in caplog.text
    )


@given(st.lists(st.text("ACDEFGHIKLMNPQRSTVWY").map("MW".__add__), min_size=1), st.integers(1, 9), st.integers(1, 30))
def test_neither_line_width_nor_block_size_matters(tmp_path_factory, sequences, width, block):
    path = tmp_path_factory.getbasetemp() / "wrapped.fasta"
    wrapped = ("".join(f"{s[start : start + width]}\r\n" for start in range(0, len(s), width)) for s in sequences)
    path.write_text("".join(f" >{index} >\r\n{text}" for index, text in enumerate(wrapped)), newline="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fasta, "_BLOCK", block)
        assert list(read_fasta(path, allow_nucleotides=True)) == [(str(i), s) for i, s in enumerate(sequences)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "has no sequences"),
        (lambda: b"MKTAYIAK\n", "has no sequences"),
        (lambda: b">a\n>b\n", "has no sequences"),
        (lambda: SAMPLE.read_bytes()[:50_000], "truncated archive"),
        (lambda: bz2.compress(CLEAN)[:-9], "truncated archive"),
        (lambda: bytes(range(256)), "binary"),
        (lambda: CLEAN.decode().encode("utf-16"), "UTF-16"),
        (lambda: CLEAN.replace(b"EEP", b"E?P"), r"record 'two': '\?' is not a residue"),
        (lambda: b">gene\n" + b"acgtnacgga" * 9, "nucleotides"),
        (lambda: b">long\n" + b"MKLV" * 25_001, "record 'long': longer than the limit of 100,000"),
        (lambda: b">chr1\n" + b"ACGT" * 5_000_000, "record 'chr1': longer than the limit"),
    ],
)
def test_bad_input_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=f"proteins.fasta.*{message}"):
        read(content())


def test_the_limit_itself_and_nucleotides_on_request_are_read(read):
    assert len(read(b">long\n" + b"MKLV" * 25_000)[0][1]) == 100_000
    assert read(b">gene\n" + b"ACGT" * 9, allow_nucleotides=True) == [("gene", "ACGT" * 9)]


@pytest.mark.parametrize("block", [1, 9, 1000])
def test_special_records_are_found_in_any_block(read, monkeypatch, block):
    monkeypatch.setattr(fasta, "_BLOCK", block)
    content = b">a\nMKW\n>ss_pred\nCCH\n>b:secstr\nHHE\n>P1;c\nkinase\nMKF*\n#2,2 1,1\n>d\nMKWW\n>e\nMKFF\n"
    chains = [("d_chain1", "MK"), ("d_chain2", "WW"), ("e_chain1", "MK"), ("e_chain2", "FF")]
    assert read(content) == [("a", "MKW"), ("P1;c", "MKF"), *chains]
