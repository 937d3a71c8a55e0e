"""What is a protein and what is not, in FASTA and in a table alike."""

import csv
import gzip
import io
import random

import pytest

from hf_lr_extras.esm import read_sequences
from hf_lr_extras.esm.data import cleaning
from hf_lr_extras.esm.data.origin import Origin
from hf_lr_extras.esm.data.sources import Source
from tests.esm.data.samples import DNA, A, B, C, D, as_fasta
from tests.helpers import SAMPLE

PAIRS = "MdKvTpAlYdIvApKlQdRv"


@pytest.fixture(params=[".fasta", ".csv"])
def between(request, saved):
    """A file with the text as its record ``x``, between two proteins."""

    def between(text):
        records = [("a", A * 3), ("x", text), ("b", B * 3)]
        csv.writer(table := io.StringIO()).writerows([("id", "sequence"), *records])
        fasta = "".join(f">{name}\n{sequence}\n" for name, sequence in records)
        return saved(table.getvalue() if request.param == ".csv" else fasta, request.param)

    return between


def middle(path, **options):
    return list(read_sequences(path, **options))[1:-1]


@pytest.mark.parametrize(
    ("text", "residues"),
    [
        *((peptide, peptide) for peptide in ("G", "AA", "NAN", "ALAALA", "SEQ", "PEPTIDE", "GCUG", "GATTACA")),
        *((plain, plain) for plain in ("Q" * 40, "GA" * 30, "HHHHHHEEEEEEHHHHHHEEEEEE", "X" * 30, "METRPLKW" * 4)),
        ("mktayiak", "MKTAYIAK"),
        ("Mkkkkkkkk", "MKKKKKKKK"),
        ("YaGFM", "YAGFM"),
        ("MKTayiakqrQISFvKSHF--SRq", A),
        (" ".join(A), A),
        ("M K U B", "MKUB"),
        ("qgvbgbeegl fggr", "QGVBGBEEGLFGGR"),
        ("EASASURUKN QAKKUEUPSN", "EASASURUKNQAKKUEUPSN"),
        ("MKTAYIAK QRQ ISFVKSHFSRQ", A),
        ("  1 mktayiakqr qisfvkshfs\n 21 rq\n//", A),
        ("Mktayiakqr QISFVKSHFS rq", A),
        (f"Heat shock protein\n{A}\nCopied from the notebook", A),
        ("Ac-MKTAYIAK-NH2", "MKTAYIAK"),
        ("H-MKTAYIAK-OH", "MKTAYIAK"),
        (f"Ac-{A}", A),
        (f"H-{A}-OH", A),
        *((peptide, "SIINFEKL") for peptide in ("Ac-SIINFEKL-amide", "SIINFEKL CONH2", "S-I-I-N-F-E-K-L")),
        (f"{A}-{B}", A + B),
        (f"{A}:", A),
    ],
)
def test_proteins_are_kept(between, text, residues):
    assert middle(between(text)) == [("x", residues)]


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("empty records", ["", "---", "12.5", "#REF!"]),
        ("placeholders", ["NA", "NaN", "nan", "None", "NULL", "N/A", "#N/A", "<NA>", "?", "MISSING", "sequence"]),
        ("sentences", ["Sequence unavailable", "Homo sapiens", "HEAT SHOCK PROTEIN", "it is a kinase", "Note: see 3."]),
        ("words and ids", ["control", "Kinase", "P12345", "A0A1E3NP16", "A24G:L30P"]),
        (
            "three-letter codes",
            ["MetLysThr", "Met-Lys", "MET LYS THR\nALA", "METLYSTHRALATYRILEALALYS", "H-Gly-Ala-OH"],
        ),
        ("nucleotide records", [DNA, DNA.lower().replace("t", "u")]),
    ],
)
def test_other_things_are_skipped_and_counted_or_are_errors_where_each_must_count(between, caplog, kind, texts):
    for text in texts:
        caplog.clear()
        path = between(text)
        assert middle(path) == [] and f"{kind}: 1" in caplog.text, text
        with pytest.raises(ValueError, match=rf"file \[\d+\].(fasta|csv, row 3), record 'x': .*{kind} cannot be"):
            list(Source((path,)).records(one_each=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "has both residues and words") for text in (f"{A} mutant", "SIINFEKL amide", "Ac SIINFEKL")),
        *(
            (text, "a '-' may attach a label or mark a gap")
            for text in ("FITC-Ahx-SIINFEKL", "SIINFEKL-AMC", "ac-siinfekl-nh2", "H-MKT-AYIAK", f"FITC-{A}")
        ),
        (f"{A}\np2 hypothetical protein\n{B}", "'p2 hypothetical protein' stands between residues"),
        (f"{A}\nRQ>p2 hypothetical protein", "'>' is not a residue"),
        ("MKT#AY", "'#' is not a residue"),
        (f"{A}/{B}", "'/' is not a residue"),
        (f"{A}:{DNA}", "one of its chains is nucleotides"),
        *(
            (text, "SaProt's pairs.*--alphabet saprot")
            for text in (PAIRS, "MdKvTp", PAIRS + "T", "M#K#", "#d#v#p#l#d", "#d" + PAIRS)
        ),
    ],
)
def test_what_is_unclear_is_refused(between, text, message):
    with pytest.raises(ValueError, match=f"record 'x': .*{message}"):
        middle(between(text))


def test_a_hyphen_is_a_gap_only_in_an_alignment(proteins_in):
    assert proteins_in(as_fasta(["CASS-LGF", "CASRPGYF"])) == ["CASSLGF", "CASRPGYF"]
    assert proteins_in(as_fasta(["CASS-LGF", "MK--TAYIAKQ"])) == ["CASSLGF", "MKTAYIAKQ"]
    assert proteins_in(as_fasta(["CASS-LGF"]), ".afa") == ["CASSLGF"]
    with pytest.raises(ValueError, match="may attach a label"):  # Equally wide, but no column has a gap and a residue.
        proteins_in(as_fasta(["FITC-SIINFEKL", "FITC-DRVYIHPF"]))


def test_a_long_run_of_dots_in_a_complex_takes_linear_time(proteins_in):
    """In quadratic time, this row would take hours."""
    assert proteins_in(f"#22,22\t1,1\n>pair\n{A}{B}{'.' * 2_000_000}\n", ".a3m") == [A, B]


def test_a_file_of_mostly_other_things_is_refused_whole(proteins_in):
    with pytest.raises(ValueError, match=r"mostly other things than proteins.*sentences: 2"):
        proteins_in(as_fasta(["Homo sapiens", "yeast", "Mus musculus"]))
    with pytest.raises(ValueError, match="holds nucleotides"):
        proteins_in(as_fasta([DNA, "Sequence unavailable", "ATGAAA"]))
    with pytest.raises(ValueError, match="has no sequences: it has only placeholders: 2"):
        proteins_in(as_fasta(["NULL", "NULL"]))


def test_na_is_a_dipeptide_among_others_and_a_long_gap_in_the_data_is_no_error(proteins_in):
    assert proteins_in("sequence\nMY\nNA\nND\nNaN\n", ".csv") == ["MY", "NA", "ND"]
    assert proteins_in("sequence\n" + "NULL\n" * 1200 + A, ".csv") == [A]


def test_chains_are_proteins_with_ids_of_their_own(between):
    path = between(f"{C}*:{D[:9]}\n{D[9:]}")
    assert middle(path) == [("x_chain1", C), ("x_chain2", D)]
    with pytest.raises(ValueError, match=r"record 'x': .*it has 2 chains"):
        list(Source((path,)).records(one_each=True))


def test_the_rows_of_a_complex_are_cut_by_alignment_columns(saved, proteins_in):
    alignment = "#4,3\t1,2\n>101\t102\nMKTWHEV\n>paired\nM-aTWcH\nqE-\n>unpaired\n----HEI\n"
    joined = alignment + "#7\t1\n>single\nMKTWHEV\n"
    assert proteins_in(joined, ".a3m") == ["MKTW", "HEV", "MATWC", "HQE", "HEI", "MKTWHEV"]
    with pytest.raises(ValueError, match=r"record 'short': it has 5 columns.*\[4, 3\]"):
        proteins_in(alignment + ">short\nMKTWH\n", ".a3m")


def test_pir_descriptions_and_structure_records(saved, proteins_in):
    pir = f">P1;CRAB\nFERREDOXIN\n{A}*\n>P1;5fd1\nstructureX:5fd1:1:A\n{B}*\n>F1;x\n\n{C}*\n>P1;size=2\nMALW\n{D[4:]}"
    assert proteins_in(pir, ".pir") == [A, B, C, D]
    structure = f">101M:A:sequence\n{A}\n>101M:A:secstr\n   HHHHHHHHHHHHHHGGGG \n>101M:A:disorder\nXX------\n"
    assert proteins_in(structure, ".txt") == [A]
    with pytest.raises(ValueError, match=r"record '101M:A:secstr': .*structure annotations"):
        list(Source((saved(structure),)).records(one_each=True))


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        (PAIRS, PAIRS),
        ("M#EvKp*", "M#EvKp"),
        ("Md Kv\nTp", "MdKvTp"),
        ("XdUvBpMl", "#d#v#pMl"),
        ("#dKv\n#pAl\n# a comment\n#TODO\n##\n#vK\n#", "#dKv#pAl###vK#"),
        ("MdK\n#Tp", "MdK#Tp"),
        ("#d#v", "#d#v"),
        ("MKxU*T", "M#K#######T#"),
        ("#######\nMKTayiak", "M#K#T#A#Y#I#A#K#"),
        (A + "X", "#".join(A) + "###"),
    ],
)
def test_saprot_pairs(between, text, pairs):
    assert middle(between(text), alphabet="saprot") == [("x", pairs)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MdKvT", "pair 3 is 'T'"),
        ("MdKbTp", "pair 2 is 'Kb'"),
        ("dMvKpT", "pair 1 is 'dM'"),
        ("MK#T", "pair 1 is 'MK'"),
        ("MdKv\n#dKvTTpAlYdIv", "pair 5 is 'TT'"),
        pytest.param("Md" * 100_001, "limit of 100,000 residues", id="too long"),
    ],
)
def test_faulty_pairs(between, text, message):
    with pytest.raises(ValueError, match=f"record 'x': .*{message}"):
        middle(between(text), alphabet="saprot")


def test_an_unknown_alphabet_and_the_longest_pairs(between):
    with pytest.raises(ValueError, match="Did you mean 'saprot'"):
        middle(between(A), alphabet="SaProt")
    assert middle(between("Md" * 100_000), alphabet="saprot") == [("x", "Md" * 100_000)]


@pytest.mark.parametrize(
    "written",
    [
        lambda protein: protein,
        lambda protein: protein.lower(),
        lambda protein: protein[:3] + protein[3:30].lower() + protein[30:],
        lambda protein: " ".join(protein[start : start + 10].lower() for start in range(0, len(protein), 10)),
    ],
)
@pytest.mark.parametrize("part", [slice(None), slice(1, 10)], ids=["whole", "peptides"])
def test_no_natural_protein_trips_a_check(proteins_in, written, part):
    records = gzip.decompress(SAMPLE.read_bytes()).decode().split("\n>")
    proteins = ["".join(record.split("\n")[1:])[part] for record in records]
    assert len(proteins) == 4000 and proteins_in(as_fasta(map(written, proteins))) == proteins


@pytest.mark.parametrize("is_alignment", [False, True])
def test_a_peptide_that_passes_for_obvious_would_pass_every_check(monkeypatch, is_alignment):
    choose = random.Random(0).choice
    pieces = ["SIINFEKL", "MW", "na", "n.d.", "see text", "false", "ala", "MetLysThr", "kinase", "control", "MdKv"]
    pieces += ["Ac-", "COOH", "-amide", "ACGT", "U", "J", *" \n-.*1", *[""] * 20]
    texts = {choose([str, str.upper, str.lower])("".join(choose(pieces) for _ in range(3))) for _ in range(10_000)}
    obvious = {text: cleaning._obvious_protein(text, is_alignment) for text in texts if len(text) < 20}
    expected = [(text, residues) for text, residues in obvious.items() if residues]
    assert {("SIINFEKL", b"SIINFEKL"), ("siinfekl", b"SIINFEKL")} <= set(expected)

    monkeypatch.setattr(cleaning, "_obvious_protein", lambda *_: None)
    cleaner = cleaning._Cleaner(Origin("peptides"), False, False, False, is_alignment)
    assert list(cleaner.records((text, text, None) for text, _ in expected)) == expected
