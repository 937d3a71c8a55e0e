"""``score`` against a loop over the stock model."""

import csv
import math
import random

import numpy as np
import pytest
import transformers
from scipy.stats import spearmanr

from hf_lr_extras import esm
from hf_lr_extras.cli import heat_map, main
from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import ROOT, logged, random_esm, read_json

WILD_TYPE = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"
INPUTS = ROOT / "tests" / "data" / "inputs"


def stock_score(model, sequence, mutant, window=slice(None)):
    tokenizer, total = build_tokenizer(), 0
    for old, *number, new in mutant.split(":"):
        ids = tokenizer(sequence, return_tensors="pt")["input_ids"]
        ids[0, int("".join(number))] = tokenizer.mask_token_id
        ids = ids[:, window]
        [row] = model.eval()(ids).logits.log_softmax(-1)[ids == tokenizer.mask_token_id]
        total += (row[tokenizer.convert_tokens_to_ids(new)] - row[tokenizer.convert_tokens_to_ids(old)]).item()
    return total


@pytest.mark.parametrize("changes", [{}, {"position_embedding_type": "absolute", "hidden_dropout_prob": 0.5}], ids=str)
def test_scores_are_the_stock_models_masked_marginals(changes, device):
    model, mutants = random_esm(**changes).train(), ["M1A", "Q33W", "K2R:A4G:E31D", "A4P", "A4A"]
    scores = esm.score(model.to(device), WILD_TYPE.lower(), mutants)
    assert model.training
    assert scores == pytest.approx([stock_score(model.cpu(), WILD_TYPE, mutant) for mutant in mutants], abs=2e-5)


@pytest.mark.hub
def test_the_released_model_by_name():
    name = "facebook/esm2_t6_8M_UR50D"
    expected = stock_score(transformers.EsmForMaskedLM.from_pretrained(name), WILD_TYPE, "Y5W:L23P")
    assert esm.score(name, WILD_TYPE, ["Y5W:L23P"]) == pytest.approx([expected], abs=1e-4)


def test_an_adapter_counts():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(random_esm(), peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    expected = stock_score(model, WILD_TYPE, "K2R")
    assert esm.score(model, WILD_TYPE, ["K2R"]) == pytest.approx([expected], abs=2e-5)
    assert abs(expected - stock_score(random_esm(), WILD_TYPE, "K2R")) > 1e-3


def test_a_protein_longer_than_the_window_is_seen_around_each_position():
    model = random_esm(max_position_embeddings=14)
    windows = {"K2R": slice(0, 12), "K16D": slice(10, 22), "V32A": slice(23, 35)}
    expected = [stock_score(model, WILD_TYPE, mutant, window) for mutant, window in windows.items()]
    assert esm.score(model, WILD_TYPE, windows) == pytest.approx(expected, abs=2e-5)


def test_mutations_as_people_write_them():
    spellings = ["K2R:A4G", " k2r a4g", "K2R,A4G", "K2R/A4G", "p.[Lys2Arg;Ala4Gly]", "WT", "K2*", "K2R:A4del", math.nan]
    *doubles, unchanged, stop, deletion, blank = esm.score(random_esm(), WILD_TYPE, spellings)
    assert len(set(doubles)) == 1 and unchanged == 0 and np.isnan([stop, deletion, blank]).all()
    assert esm.score(random_esm(), WILD_TYPE, ["K25R:A27G"], offset=23) == doubles[:1]


@pytest.mark.parametrize(("text", "reason"), [("K2RR", "not understood"), ("K2R:K2D", "changes one position twice")])
def test_in_python_a_typo_is_an_error(text, reason):
    with pytest.raises(ValueError, match=rf"mutations\[1\] is '{text}': {reason}"):
        esm.score(random_esm(), WILD_TYPE, ["K2R", text])


@pytest.fixture
def score(tmp_path):
    random_esm().save_pretrained(tmp_path / "model")
    (tmp_path / "wild.fasta").write_text(f">wild\n{WILD_TYPE}\n")

    def score(table, *words, name="in.csv"):
        flags = {"model_name_or_path": "model", "wild_type": "wild.fasta", "output": "out.csv"}
        if table is not None:
            (tmp_path / name).write_bytes(table.encode() if isinstance(table, str) else table)
            flags["mutations"] = name
        main(["score", *(f"--{flag}={tmp_path / file}" for flag, file in flags.items()), *words])
        with open(tmp_path / "out.csv", encoding="utf-8-sig", errors="replace", newline="") as file:
            return list(csv.reader(file))

    return score


def test_other_columns_come_through_and_text_stays_text(score, capsys):
    table = 'id,Mutant,note,DMS_score\n007,K2R,"é, ""x""\ny",-1.50\n1e5,A4G,=1+1,NA\nNA,Y5W,@cmd,2\n,I6P,-x,0\n'
    header, *rows = score(table)
    assert header == ["id", "Mutant", "note", "DMS_score", "model_score"]
    assert [row[:4] for row in rows] == [
        ["007", "K2R", 'é, "x"\ny', "-1.50"],
        ["1e5", "A4G", "'=1+1", "NA"],
        ["NA", "Y5W", "'@cmd", "2"],
        ["", "I6P", "'-x", "0"],
    ]
    scores = [float(row[4]) for row in rows]
    assert scores == pytest.approx([stock_score(random_esm(), WILD_TYPE, row[1]) for row in rows], abs=2e-5)
    ranks = np.argsort(np.argsort([scores[0], scores[2], scores[3]]))
    assert f"DMS_score: {1 - ((ranks - [0, 2, 1]) ** 2).sum() / 4:.3f}" in capsys.readouterr().out


def test_equal_measurements_share_their_rank(score, capsys):
    mutants = ["K2R", "A4G", "Y5W", "I6P"]
    rising = sorted(mutants, key=lambda mutant: stock_score(random_esm(), WILD_TYPE, mutant))
    score("mutant,DMS_score\n" + "".join(f"{mutant},{value}\n" for mutant, value in zip(rising, "1122", strict=True)))
    assert f"DMS_score: {2 / math.sqrt(5):.3f}" in capsys.readouterr().out


def test_a_european_spreadsheet_reads_like_a_clean_table(score, capsys):
    clean = score("mutant,DMS_score\nK2R,-0.5\nA4G,1.25\nY5W,0.75\n")
    saved = score("\ufeffmutant;DMS Score\r\nK2R;-0,5\r\nA4G;1,25\r\nY5W;0,75\r\n;\r\n")
    assert [row[::2] for row in saved] == [row[::2] for row in clean]
    first, second = (line.split()[-1] for line in capsys.readouterr().out.splitlines() if "Spearman" in line)
    assert first == second


@pytest.mark.parametrize("joiner", ";,")
@pytest.mark.parametrize("last", ["Y5W", "Y5W:I6P", "Y5W:I6P:A7G"])
def test_a_list_of_mutants_with_a_separator_in_them(score, joiner, last):
    table = f"mutant\nK2R:A4P\nK2A:A4G\n{last}\n"
    assert [row[1:] for row in score(table.replace(":", joiner))] == [row[1:] for row in score(table)]


def test_without_mutations_every_substitution_is_scored_and_drawn(score, tmp_path, monkeypatch):
    figures, figure_of = [], heat_map.figure_of
    monkeypatch.setattr(heat_map, "figure_of", lambda *args: figures.append(figure_of(*args)) or figures[-1])
    monkeypatch.setattr(heat_map, "_STRIP", 20)
    _, *rows = score(None, "--offset=100")
    assert len(rows) == 19 * len(WILD_TYPE) and rows[0][0] == "M101A"
    assert float(dict(rows)["Y105W"]) == pytest.approx(stock_score(random_esm(), WILD_TYPE, "Y5W"), abs=2e-5)
    assert (tmp_path / "out_heat_map.png").read_bytes().startswith(b"\x89PNG")

    [figure] = figures
    *strips, _ = figure.axes
    residues = [label.get_text() for label in strips[0].get_yticklabels()]
    letters = {text.get_position()[0]: text.get_text() for axes in strips for text in axes.texts}
    dots = {number: residues[int(row)] for axes in strips for number, row in axes.collections[0].get_offsets()}
    assert letters == dots == dict(enumerate(WILD_TYPE, 101)) and "wild.fasta" in figure.get_suptitle()
    drawn = strips[1].images[0].get_array()[residues.index("P"), 2]
    assert drawn == pytest.approx(stock_score(random_esm(), WILD_TYPE, "L23P"), abs=2e-5)


def test_a_heat_map_replaces_only_a_heat_map(score, tmp_path):
    (tmp_path / "wild.fasta").write_text(">wild\nMKW\n")
    assert score(None) == score(None)
    (tmp_path / "out_heat_map.png").write_bytes(b"\x89PNG of the user's")
    with pytest.raises(SystemExit, match="the heat map would overwrite"):
        score(None)
    assert (tmp_path / "out_heat_map.png").read_bytes() == b"\x89PNG of the user's"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "mutant\nK25R\nA27G\n",
            r"row 2: K25R, but the wild type has E there\. Every mutation fits with --offset 23\.$",
        ),
        ("mutant\nK2R\nW4G\n", r"row 3: W4G, but the wild type has A there\.$"),
        ("mutant\nK2R\nA400G\n", "row 3: A400G, but the wild type runs from 1 to 33"),
        ("variant,change\nv1,K2R\n", "no mutations that can be scored.*'variant'.*--mutation_column"),
        ("mutant;score\nK2R;1,875\nA4G;20\n", "row 2: the comma in '1,875' may mark decimals or thousands"),
        ("hgvs_pro\nheavy:p.Lys2Arg\nlight:p.Lys2Arg\n", "row 3: the mutations are of both 'heavy' and 'light'"),
        (f"sequence,change\n{WILD_TYPE},K2R\n", "no mutations that can be scored.*'sequence'.*--mutation_column"),
        ("change\nK2R\n", r"none of its columns \('change'\).*--mutation_column"),
        ("mutant\n", "no mutations"),
        ("", "it is empty"),
        ("id,mutant\n1,K2R,A4P\n2,K2A,A4G\n", "row 2: K2R stands in a cell of its own"),
    ],
)
def test_a_bad_table_is_named_with_its_row(score, tmp_path, table, message):
    with pytest.raises(SystemExit, match=message):
        score(table)
    assert not (tmp_path / "out.csv").exists()


def test_a_mavedb_table_keeps_every_row_with_a_score_or_a_reason(score, capsys, caplog):
    header, *rows = score((INPUTS / "mavedb.csv").read_bytes())
    assert header == ["hgvs_pro", "score", "model_score", "model_score_note"]
    scored = {number: float(row[2]) for number, row in enumerate(rows, 1) if row[2]}
    mutants = {1: "K2R", 12: "A4P", 13: "I6V", 14: "T3S"}
    expected = {number: stock_score(random_esm(), WILD_TYPE, each) for number, each in mutants.items()} | {9: 0, 10: 0}
    assert scored == pytest.approx(expected, abs=2e-5)
    assert [bool(row[3]) for row in rows] == [number not in expected for number in range(1, 15)]
    assert "no score for 8 of 14: insertion: 2 (row 3, row 5); deletion: 1 (row 4)" in caplog.text
    assert "not a number: 2 ('NA' in row 5, 'n.d.' in row 14)" in caplog.text
    correlation = spearmanr([expected[number] for number in (1, 9, 10, 12, 14)], [0.8, 0, 0, -1.9, 0.4]).statistic
    printed = capsys.readouterr().out
    assert "5 of 14 rows have both" in printed and f"with score: {correlation:.3f}" in printed


ONE, TWO = WILD_TYPE.replace("MKT", "MRT"), WILD_TYPE.replace("MKTAY", "MRTAW")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gym.csv", f"mutant,mutated_sequence,DMS_score\nK2R,{ONE},1\nK2R:Y5W,{TWO},2\n,{ONE[1:]},3\n"),
        ("mave.csv", "# Licence: CC0, 1.0\nid,hgvs_pro\n#1,p.Lys2Arg\n#2,p.[Lys2Arg;Tyr5Trp]\n#3,p.Met1del\n"),
        ("whole.csv", f"Mutated Sequence,kind\n{ONE},mutant\n{TWO.lower()}*,mutant\n{ONE[1:]},mutant\n"),
        ("both.csv", f"sequence,mutated_sequence\n{WILD_TYPE},{ONE}\n{WILD_TYPE},{TWO}\n{WILD_TYPE},{ONE}A\n"),
        ("note.csv", f"sequence,{WILD_TYPE}\nmutant,n\nK2R,1\nK2R:Y5W,2\nsee above,#REF!\n"),
        ("variants.fasta", f">a\n{ONE[:9]}\n{ONE[9:]}\n>b\n{TWO}\n>c\n{ONE[1:]}\n"),
        ("mutants.txt", "K2R\nK2R,Y5W\nK2*\n"),
        ("sequences.txt", f"{ONE}\n{TWO}\n{ONE[1:]}\n"),
    ],
    ids=lambda value: value[:9],
)
def test_variants_in_every_form_are_scored_by_their_substitutions(score, name, text):
    _, single, double, unscored = score(text, name=name)
    expected = [stock_score(random_esm(), WILD_TYPE, mutant) for mutant in ("K2R", "K2R:Y5W")]
    assert [float(single[-2]), float(double[-2])] == pytest.approx(expected, abs=2e-5)
    assert unscored[-2] == "" and unscored[-1]


def test_spreadsheets_from_windows_are_scored_and_their_bytes_pass_through(score, tmp_path, capsys):
    _, *rows = score((INPUTS / "decimal_comma.csv").read_bytes())
    correlation = spearmanr([float(row[2]) for row in rows], [-0.125, -1.875, 0.333]).statistic
    assert f"DMS_score: {correlation:.3f}" in capsys.readouterr().out
    score((INPUTS / "excel_windows.csv").read_bytes())
    assert (tmp_path / "out.csv").read_bytes().startswith(b"mutant,DMS_score,Tm (\xb0C),model_score\r\nK2R,-0.1,55,")


def test_another_column_of_measurements_is_pointed_out_and_used_on_request(score, capsys, caplog):
    table = "mutant,note,fitness\nK2R,a,1\nA4G,b,3\nY5W,c,2\n"
    score(table)
    assert "give --score_column: there are numbers in 'fitness'." in caplog.text
    assert "Spearman" not in capsys.readouterr().out
    _, *rows = score(table, "--score_column=Fitness")
    assert f"fitness: {spearmanr([float(row[3]) for row in rows], [1, 3, 2]).statistic:.3f}" in capsys.readouterr().out


def test_its_own_output_is_read_again(score, tmp_path, capsys):
    first = score("mutant,DMS_score\nK2R,-Inf\nA4G,3\n=,2\nY5*,1\n")
    assert [first[1][1], first[3][0]] == ["'-Inf", "'="]
    header, *rows = score((tmp_path / "out.csv").read_bytes())
    assert header[4:] == ["model_score_2", "model_score_2_note"] and all(row[2:4] == row[4:] for row in rows)
    assert capsys.readouterr().out.count("3 of 4 rows have both") == 2


def test_the_input_is_never_the_output(score, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="is one of the inputs"):
        score("mutant\nK2R\n", name="out.csv")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="is one of the inputs"):
        score(None, "--mutations=~/out.csv")
    (tmp_path / "wild").mkdir()
    (inside := tmp_path / "wild" / "protein.csv").write_text(f"sequence\n{WILD_TYPE}\n")
    with pytest.raises(SystemExit, match="is one of the inputs"):
        score(None, f"--wild_type={inside.parent}", f"--output={inside}")


def test_pretraining_follows_an_assay_and_reports_the_starting_model(run, score, tmp_path, capsys, caplog):
    draw = random.Random(0)
    table = "mutant,DMS_score\n" + "".join(f"{old}{n}C,{draw.random()}\n" for n, old in enumerate(WILD_TYPE, 1))
    score(table)
    flags = {"model_name_or_path": tmp_path / "model", "learning_rate": 0.01, "optim": "adamw"}
    out = run(wild_type=tmp_path / "wild.fasta", mutations=tmp_path / "in.csv", eval_steps=4, **flags)
    score(table, f"--model_name_or_path={out}")
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "DMS_score:" in line)
    followed, results = logged(out, "eval_spearman"), read_json(out, "eval_results.json")
    assert list(followed) == [0, 4, 8] and before != after
    assert [followed[0], followed[8]] == pytest.approx([before, after], abs=5e-4)
    assert f"| eval_spearman | {followed[8]:.4g} | {followed[0]:.4g} |" in (out / "README.md").read_text()

    held_out_alone = read_json(run("alone", "--do_eval", max_steps=None, **flags), "eval_results.json")
    assert (results["start_loss"], results["eval_targets"]) == (
        held_out_alone["eval_loss"],
        held_out_alone["eval_targets"],
    )
    assert (
        f"from {results['start_perplexity']:.2f} at the start" in caplog.text and "targets are held out" in caplog.text
    )


@pytest.mark.parametrize("table", ["mutant\nK2R\nA4G\n", "mutant,DMS_score\nK2R,\nA4G,1\n"])
def test_an_assay_with_nothing_to_correlate_is_not_followed(run, score, tmp_path, table):
    score(table)
    with pytest.raises(SystemExit, match="needs a column DMS_score"):
        run(wild_type=tmp_path / "wild.fasta", mutations=tmp_path / "in.csv")
