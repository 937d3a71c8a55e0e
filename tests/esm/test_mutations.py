"""Mutants and measurements as people write them."""

import math

import numpy as np
import pytest

from hf_lr_extras.esm.measurements import read_measurements
from hf_lr_extras.esm.mutations import parse_mutant

WILD_TYPE = "MKTAYIAKQRQISFVKSHFSRQ"


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        ([], ["WT", "_wt", "_sy", "p.=", "p.(=)", "p.[=;=]", WILD_TYPE]),
        (["K2R"], ["p.(Lys2Arg)", "p.[Lys2Arg;=]", "p.[Lys2Arg;Lys2Arg]", "P01112:p.K2R", "p.Lys2delinsArg"]),
        (["K2R", "A4G"], ["K2R:p.A4G", "p.K2R:p.A4G", "p.Lys2Arg, p.Ala4Gly", "mrtgyiakqr qisfvkshfs rq*"]),
        (["A4G", "Y5Y", "I6V"], ["p.Ala4_Ile6delinsGlyTyrVal", "A4_I6delinsGYV"]),
        (["A4A", "Y5Y"], ["p.Ala4_Tyr5="]),
    ],
)
def test_substitutions(expected, texts):
    for text in texts:
        assert [f"{old}{number}{new}" for old, number, new in parse_mutant(text, WILD_TYPE, 0)] == expected, text


def test_a_whole_sequence_is_numbered_from_the_offset():
    assert parse_mutant("MRTAYIAKQRQISFVKSHFSRQ", WILD_TYPE, 100) == [("K", 102, "R")]


@pytest.mark.parametrize(
    ("reason", "texts"),
    [
        ("no mutation given", ["", " ", "NA", "#N/A", "nan"]),
        ("insertion", ["p.Ala4_Tyr5insGly", "p.Ala4dup", "p.[Lys2Arg;Ala4_Tyr5dup]", "p.Met1ext-5"]),
        ("deletion", ["p.Ala4del", "p.Ala4_Tyr5del", "A4-", "K2R:A4del"]),
        ("insertion or deletion", ["p.Ala4delinsGlyGly", "p.Ala4_Tyr5delinsGly", WILD_TYPE[1:], "M-" + WILD_TYPE[2:]]),
        ("frameshift", ["p.Ala4fs", "p.Ala4GlyfsTer5", "p.Ala4Glyfs*5"]),
        ("stop codon", ["A4*", "p.Ala4Ter", "A4stop", "p.Ter23Lys", "p.Ter23=", "MKT*", "MKT*" + WILD_TYPE[4:]]),
        ("unknown or non-standard residue", ["p.Ala4?", "p.?", "p.Ala4Xaa", "A4X", "A4U", "X" + WILD_TYPE[1:]]),
        ("changes one position twice", ["K2R:K2D"]),
        ("not understood", ["K2RR", "c.12A>G", "#REF!", "K2R:oops", "p.[Lys2Arg];[Ala4Gly]", "A4_Y999999999=", ":"]),
    ],
)
def test_reasons_for_no_score(reason, texts):
    assert {text: parse_mutant(text, WILD_TYPE, 0) for text in texts} == dict.fromkeys(texts, reason)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-1,875", "0,333", "1.250,5", "1 250,5"], [-1.875, 0.333, 1250.5, 1250.5]),
        (["1,875", "0.5", "1,250.5"], [1875, 0.5, 1250.5]),
        (["1.875", "20"], [1.875, 20]),
        (["0,5", "0.25"], [0.5, 0.25]),
        (["\N{MINUS SIGN}2", " 1e-3 ", "12.5%", "'-Inf"], [-2, 0.001, 0.125, -math.inf]),
        (["#DIV/0!", "n.d.", "", "<0.1", "1_0", "1,2,3", "3"], [*[math.nan] * 6, 3]),
        ([], []),
    ],
)
def test_measurements(cells, expected):
    np.testing.assert_array_equal(read_measurements(cells, cells), expected)


def test_a_doubtful_comma_is_refused_only_if_the_ranks_depend_on_it():
    assert read_measurements(["2,125", "1,875", "0"], "abc").argsort().tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="b: the comma in '1,875'"):
        read_measurements(["20", "1,875"], "ab")
