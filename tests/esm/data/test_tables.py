import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_lr_extras.esm import read_sequences
from hf_lr_extras.esm.data import text
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.table import header_with
from hf_lr_extras.esm.data.table_formats import read_table
from tests.esm.data.samples import DNA, PROTEINS, A, B, C, D, as_fasta, parquet, workbook, zipped
from tests.helpers import ROOT, read_json

INPUTS = ROOT / "tests" / "data" / "inputs"


@pytest.mark.parametrize(("name", "proteins"), read_json(INPUTS, "expected.json").items())
def test_files_that_are_easily_misread(name, proteins):
    assert [sequence for _, sequence in read_sequences(INPUTS / name)] == proteins


def test_the_file_of_pairs_takes_its_alphabet():
    with pytest.raises(ValueError, match="SaProt's pairs"):
        list(read_sequences(INPUTS / "structure_pairs.fasta"))
    assert [pairs[::2] for _, pairs in read_sequences(INPUTS / "structure_pairs.fasta", alphabet="saprot")] == PROTEINS


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", f"\ufeffid, Sequence\r\n1, {A.lower()}*\r\n\r\n2,\r\n3,{B}\r\n"),
        (".csv", f'name;sequence\n"a, b; c";{A}\nd;{B}\n'),
        (".csv", f"sep=;\nid;sequence;tm\na;{A};1,5\nb;{B};2,5\n"),
        (".csv", f"# columns: name, sequence, and, more\nsequence,id\n{A},a\n# fine, checked\n#x\n{B},#2\n"),
        (".csv", f"id,sequence\na,{A}\n# checked, fine\nb,{B}\n"),
        (".csv", f"Sequences\n\naa_seq,id\n{A},a\n{B},b\nTotal,2\n"),
        (".csv", f",Sequence,\nid,sequence,tm\n,aa,C\na,{A},1\nb,{B},2\n"),
        (".csv", f"Protein,Measured\nconstruct_aa,tm\n{A},1\n{B},2\n"),
        (".csv", f"ID,HEAVY,IC50\na,{A},1\nb,{B},2\n"),
        (".csv", f"label,protein,kind\na,NA,text\nb,{A},text\nc,{B},text\n"),
        (".csv", f"p0,{A}\np1,{B}\n"),
        (".csv", f"seq,protein\n1,{A}\n2,{B}\n"),
        (".csv", f"sequence,translation\n{DNA},{A}\n{DNA},{B}\n"),
        (".csv", f"input,dssp3,set\n{A},{'HEC' * 8},TRAINING\n{B},{'CEH' * 8},TRAINING\n"),
        (".csv", f"id,sequence\na,{A}\n\ufeffid,sequence\nb,{B}\n"),
        (".csv", f"id,sequence,note\na,{A}\nb,{B},x,,\n"),
        (".csv", f'id,note,sequence\na,"Heavy" chain,{A}\nb,5",{B}\n'),
        (".csv", f'sequence,note\n{A},"one\ntwo, three"\n{B},\n'),
        (".csv", f'sequence\n"{A[:9]}\n{A[9:]}"\n{B}\n'),
        (".csv", f"id,sequence,organism\n1,{A},café\n2,{B},x\n".encode("cp1252")),
        (".tsv", f'"id"\t"sequence"\n"1"\t"a"\t"{A}"\n"2"\t"b"\t"{B}"\n'),
        (".tsv", f'id\tnote\tsequence\na\t"never closed\t{A}\n\nb\tx\t{B}\n\n'),
        (".tsv", f'note\tsequence\tmore\n"a\t{A}\tb"\n"c" d\t{B}\te\n'),
        (".tsv", f'id\tsequence\tnote\na\t{A}\t"one\n\ntwo"\nb\t{B}\tx\n'),
        (".TAB", f"#Entry\tProtein names\tSequence\nsp|P1|A\ta, b, c, d\t{A}\nsp|P2|B\tc, d, e, f\t{B}\n"),
        (".txt", f"id|sequence\na|{A}\nb|{B}\n"),
        (".txt", f"{A}\n\n{B}\n"),
        ("", f"My proteins\n{' '.join(A)}\n# next\n{' '.join(B)}\n"),
        (".csv.zip", zipped(a=f"sequence\n{A}\n{B}\nMean\n", __MACOSX_a="")),
        (".csv", "sequence,tm\n" + ",1\n" * 1100 + f"{A},1\n{B},1\n"),
        (".csv", f"primary,stability\n{A},1\n{B},2\n"),
        (".txt", f"construct\n{A}\n{B}\n"),
        (".csv.fasta", as_fasta([A, B])),
        (".csv.gz", gzip.compress(f"sequence\n{A}\n{B}\n".encode())),
        (".jsonl", f'{{"n": 1, "aa": "{A}"}}\n\n{{"aa": null}}\n{{"n": [NaN], "aa": "{B}"}}'),
        (".parquet", parquet(vector=[[1.0], [], None], aa=[A, None, B])),
        (".parquet.gzip", parquet(sequence=[A.encode(), B.encode()])),
        (".parquet.gz", gzip.compress(parquet(sequence=pa.array([A, B]).dictionary_encode()))),
        (".xlsx", workbook(About=[["Read me"]], Data=[["Panel"], [], [None, "protein"], [1, A], [2, B, None, "ok"]])),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(proteins_in, suffix, content):
    assert proteins_in(content, suffix) == [A, B]


def test_short_peptides(proteins_in):
    assert proteins_in(f"sequence,target\nMKT,{A}\nNAN,{B}\n", ".csv", column="sequence") == ["MKT", "NAN"]
    assert proteins_in("text\nmkt\nnaw\n", ".csv") == ["MKT", "NAW"]
    assert proteins_in("PEPTIDE,allele\nSIINFEKL,A02\nGILGFVFTL,A02\n", ".csv") == ["SIINFEKL", "GILGFVFTL"]
    assert proteins_in("cdr3,kind\nCASSLGF,sequence\nCASRPGY,x\n", ".csv") == ["CASSLGF", "CASRPGY"]
    assert proteins_in("MKT\nSIINFEKL\nGILGFVFTL\n", ".txt") == ["MKT", "SIINFEKL", "GILGFVFTL"]
    assert proteins_in(f"Panel\nheavy,Light\n{A},MKT\n", ".csv", column="light") == ["MKT"]


def test_the_first_line_of_a_list_is_not_lost():
    found = [sequence for _, sequence in read_sequences(INPUTS / "first_line.txt")]
    assert found == ["SIINFEKL", "DRVYIHPF", "SIINFEKL", "GILGFVFTL", "NLVPMVATV"]


@pytest.mark.parametrize("first", ["gilgfvftl", "YaGFM", "heavy", "VH", "Biotin-SIINFEKL", "cyclo(RGDfK)"])
@pytest.mark.parametrize("row", ["{}", "p1,{}", "{},1.5"])
def test_a_first_line_that_may_be_a_header_or_a_peptide_is_refused_until_it_is_named(proteins_in, first, row):
    peptides = ["DRVYIHPF", "SIINFEKL", "GILGFVFTL"] if row == "{}" else PROTEINS
    text = "\n".join(map(row.format, [first, *peptides]))
    with pytest.raises(ValueError, match=rf"{re.escape(first)}'.*may be a header or a sequence.*--sequence_column"):
        proteins_in(text, ".txt")
    assert proteins_in(text, ".txt", column=first) == peptides


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("end_groups.csv", "row 4, record '3': in 'FITC-Ahx-SIINFEKL'"),
        ("wild_type_and_variant.csv", "'sequence' and 'mutated_sequence' may all hold proteins.*--sequence_column"),
    ],
)
def test_files_that_leave_doubt_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        list(read_sequences(INPUTS / name))


def test_the_log_says_what_was_taken_for_what(proteins_in, caplog):
    proteins_in(f"Panel\nEntry,protein\na,{A}\n" + "b,NA\n" * 6, ".csv")
    assert "'Entry, protein'; the sequences are in column 'protein', and the ids are in column 'Entry'" in caplog.text
    assert "header: 1 ('Panel'); placeholders: 6 (row 4, row 5, row 6, row 7, row 8, ...)" in caplog.text
    proteins_in(f"{A}\n{B}\n", ".txt")
    assert "there is no header; the sequences are in column 1, and the ids count the rows from 1" in caplog.text


def test_a_note_far_down_beside_a_sheets_table_is_no_error(proteins_in):
    rows = [["sequence"], *[[A]] * 1001, [B, None, "check this"]]
    assert proteins_in(workbook(Data=rows), ".xlsx") == [A] * 1001 + [B]


def test_cells_are_text_and_ids_are_row_counts_where_there_are_none(saved):
    rows = "".join(f"{'' if index == 11_000 else index},{A}\n" for index in range(12_000))
    assert list(read_sequences(saved("tm,sequence\n" + rows, ".csv"))) == [(str(n + 1), A) for n in range(12_000)]
    assert list(read_sequences(saved(f"name,id,sequence\nx, 007 ,{A}", ".csv"))) == [("007", A)]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "id,sequense\n1,MKT\n", "no column holds proteins, of 'id', 'sequense'.*--sequence_column"),
        (".csv", "protein,tm\nGAPDH,1\nEGFR,2\n", "no column holds proteins"),
        (".csv", f"heavy,light\n{A},{B}\n", "'heavy' and 'light' may all hold proteins.*--sequence_column"),
        (".csv", f"text,protein\nkinase,{A}\n", "'text' and 'protein' may all hold proteins"),
        (".csv", f"id,sequence\n1,{A},WT\n2,{B},WT\n", "one cell more than its header"),
        (".txt", f"alpha\n{A}\nbeta\n{B}\n", "The formats are FASTA"),
        (".zip", zipped(a=A, b=B), "holds 2 files"),
        (".jsonl", '{"sequence": "MK\\ud800"}', "row 1.* is not a residue"),
        (".csv", f"sequence,sequence\n{A},{B}\n", "2 columns are called 'sequence'"),
        (".csv", "Title\n\nid,sequence\nP7,MK!\n", "row 4, record 'P7': '!' is not a residue"),
        (".csv", "id,sequence\n", "has no sequences"),
        (".csv", f"gene,cds\na,{DNA}\n", "holds nucleotides"),
        (".csv", f"name,sequence\na,{A}\nKinase, alpha,{B}\n", "row 3: it has 3 cells, but the table has 2"),
        (".csv", f"name,sequence,tm\na,{A},1\nb,{B},2\nKinase, alpha,{C},\n", "row 4.*cells are shifted"),
        (".csv", f"id,name,sequence,host\na,a,{A},x\nb,b,{B},x\nc,{C},YEAST\n", "row 4.*cells are shifted"),
        (".csv", f"id,sequence\na,{A}\nsequence,id\n{B},b\n", "row 3: a second header"),
        (".csv", f'id,note,sequence\na,"x,{A}\nb,y,{B}\nc,3",{C}\n', "row 2: a quote"),
        (".csv", f'id,sequence\na,{A}\nb,"{B}', "row 3: a quote"),
        (".csv", f"id,sequence\na,{A}\nb,MK".encode() + bytes(4096) + f"x,{B}".encode(), "damaged"),
        (".csv", f"id,sequence\na,{A}\n".encode("utf-16"), "UTF-16"),
        (".csv.gz", gzip.compress(f"sequence\n{A}\n".encode())[:-9], "truncated archive"),
        (".txt", f"my protein\n{(A * 3)[:60]}\n{(B * 3)[:60]}\n{C}\n", "as if sequences were wrapped"),
        (".txt", "Permission is granted\n" * 9, "The formats are FASTA"),
        (".csv", f"sequence,target\nMKT,{A}\n", "'sequence' and 'target' may all hold proteins"),
        (".csv", "sequence,mutated_sequence\nSIINFEKL,SIINFEKV\n", "'sequence' and 'mutated_sequence' may all hold"),
        (".csv", "sequence,light\n" + f",{C}\n" * 1100 + f"{A},{C}\n", "'sequence' and 'light' may all hold"),
        (".txt", "WITHOUT WARRANTY OF THE\nSOFTWARE.\n", "The formats are FASTA"),
        (".sto", f"# STOCKHOLM 1.0\nHUMAN {A}\nYEAST {B}\n//\n", "The formats are FASTA"),
        (".xls", bytes(range(256)), "binary.*The formats are FASTA"),
        (".jsonl", f'{{"sequence": "{A}"}}\n{{"sequence": "MK', "line 2: Unterminated string"),
        (".json", f'[{{"sequence": "{A}"}}]', "line 1: each line must be one JSON object"),
        (".parquet", parquet(sequence=["MKT"])[:-20], "magic bytes"),
        (".xlsx", workbook(train=[["seq"], [A]], test=[["seq"], [B]]), r"several sheets \(train, test\)"),
    ],
)
def test_bad_tables_name_the_file_and_the_cause(proteins_in, suffix, content, message):
    with pytest.raises(ValueError, match=rf"file \[0\].*{message}"):
        proteins_in(content, suffix)


def test_a_named_column_must_exist_and_a_line_must_end(proteins_in, monkeypatch):
    with pytest.raises(ValueError, match=r"unknown column 'hevy'\. Did you mean 'heavy'"):
        proteins_in(f"heavy,light\n{A},{B}\n", ".csv", column="hevy")
    monkeypatch.setattr(text, "MOST_TEXT", 50)
    with pytest.raises(ValueError, match="line 2: longer than the limit"):
        proteins_in(f"sequence\n{A * 3}\n", ".csv")


def test_a_folder_gives_its_files_in_the_order_of_their_names(tmp_path, caplog):
    files = {"b.csv": f"sequence\n{B}", "a.fa": f">a\n{A}", "c.TXT": C, "README.txt": "Hi", ".a.fa": f">d\n{D}"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert [sequence for _, sequence in read_sequences(tmp_path)] == [A, B, C]
    assert "skipped other files and folders: 1, such as README.txt" in caplog.text
    before = Source((tmp_path,)).version()
    (tmp_path / "d.fa").write_text(f">d\n{D}")
    assert Source((tmp_path,)).version() != before
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=r"empty has no files that end in .*\.fasta"):
        list(read_sequences(tmp_path / "empty"))


def test_a_dataset_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "set").mkdir()
    for split, sequence in (("train", A), ("test", B)):
        (tmp_path / "set" / f"{split}.parquet").write_bytes(parquet(text=["Binds to it"], protein=[sequence]))
    assert list(Source(dataset_name=str(tmp_path / "set")).records()) == [("1", A.encode())]


def test_a_blank_row_is_counted_but_in_a_single_column_it_is_a_missing_sequence(saved, caplog):
    def records(text):
        return list(Source((saved(text, ".csv"),)).records(one_each=True))

    assert records(f"tm,sequence\n1,{A}\n\n,\n2,{B}\n,\n") == [("1", A.encode()), ("3", B.encode())]
    assert "blank rows: 1 (row 4)" in caplog.text
    with pytest.raises(ValueError, match=r"row 3.*empty records cannot be skipped"):
        records(f'sequence\n{A}\n""\n{B}\n')


SCANS = [["mutant", "DMS_score", "note"], ["A24G", "0.1", "mutant"], ["L30P", "", "a;b\r\nc"], ["M1A", "1.5", "007"]]


@pytest.mark.parametrize(
    ("suffix", "content", "numbers"),
    [
        (".csv", 'Mutant\nmutant;DMS_score;note\nA24G;0.1;mutant\n\nL30P;;"a;b\r\nc"\nM1A;1.5;007\n;;\n', [3, 5, 7]),
        (".jsonl", "\n".join(json.dumps(dict(zip(SCANS[0], row, strict=True))) for row in SCANS[1:]), [1, 2, 3]),
        (
            ".parquet",
            parquet(
                mutant=["A24G", "L30P", "M1A"],
                DMS_score=pa.array([0.1, None, 1.5], pa.float32()),
                note=["mutant", "a;b\r\nc", "007"],
            ),
            [1, 2, 3],
        ),
    ],
)
def test_any_table_gives_all_its_cells_as_text_with_their_rows(saved, suffix, content, numbers):
    table = read_table(saved(content, suffix), header_with("mutant", "mutation"))
    rows = list(table.rows(None))
    assert [table.header, *(row.cells for row in rows)] == SCANS
    assert [row.number for row in rows] == numbers and table.column("dms_score") == 1


def test_a_sheet_gives_its_own_row_numbers(saved):
    path = saved(workbook(Scan=[[], ["Title"], ["mutant", "n"], ["A24G", 12], ["L30P", 0.25], ["M1A"]]), ".xlsx")
    rows = [(row.number, row.cells) for row in read_table(path, header_with("mutant")).rows(None)]
    assert rows == [(4, ["A24G", "12"]), (5, ["L30P", "0.25"]), (6, ["M1A", ""])]


def test_no_cell_of_a_whole_table_is_lost_silently(saved):
    with pytest.raises(ValueError, match="is not UTF-8"):
        read_table(saved("mutant,note\nA24G,café\n".encode("cp1252"), ".csv"), header_with("mutant"))
    late = saved('{"mutant": "A24G"}\n' * 1000 + '{"mutant": "A24G", "note": 1}', ".jsonl")
    with pytest.raises(ValueError, match="line 1001: the key 'note' is new"):
        list(read_table(late, header_with("mutant")).rows(None))


NOTES = st.lists(
    st.sampled_from(["Homo sapiens", "5", '"', ", ", "; ", " | ", "\n", "é", "NA", "# ", "text"]), max_size=4
)


@given(
    rows=st.lists(
        st.tuples(st.text("ACDEFGHIKLMNPQRSTVWY", min_size=18, max_size=60), NOTES.map("".join)), min_size=1, max_size=6
    ),
    name=st.sampled_from(["sequence", " Sequence ", "SEQ", "aa_seq", "protein", "heavy"]),
    columns=st.permutations(range(4)),
    above=st.lists(st.sampled_from([[], ["Enzyme panel"], ["Sequences"], ["# a", "b"], ["Date", "2024"]]), max_size=3),
    dialect=st.fixed_dictionaries(
        {
            "delimiter": st.sampled_from(",;\t|"),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
        }
    ),
    trailing=st.sampled_from([[], [""]]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    suffix=st.sampled_from([".csv", ".tsv", ".txt", ".xlsx"]),
)
def test_a_written_table_reads_back(tmp_path_factory, rows, name, columns, above, dialect, trailing, encoding, suffix):
    expected = [(f"sp|P{index}|X", "MWFK" + residues) for index, (residues, _) in enumerate(rows)]
    cells = [[*record, note, 1.5] for record, (_, note) in zip(expected, rows, strict=True)]
    grid = above + [[row[index] for index in columns] + trailing for row in [["id", name, "note", "tm"], *cells]]
    csv.writer(written := io.StringIO(), **dialect).writerows(grid)
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    path.write_bytes(workbook(Sheet=grid) if suffix == ".xlsx" else written.getvalue().encode(encoding))
    assert list(read_sequences(path)) == expected
