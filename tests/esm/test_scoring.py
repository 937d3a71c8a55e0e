"""``score`` against a loop over the stock model."""

import csv
import math
import random

import numpy as np
import pytest
import transformers

from hf_lr_extras import esm
from hf_lr_extras.cli import main
from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import logged, random_esm, read_json

WILD_TYPE = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"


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


@pytest.fixture
def score(tmp_path):
    random_esm().save_pretrained(tmp_path / "model")
    (tmp_path / "wild.fasta").write_text(f">wild\n{WILD_TYPE}\n")

    def score(table, *words, name="in.csv"):
        flags = {"model_name_or_path": "model", "wild_type": "wild.fasta", "output": "out.csv"}
        if table is not None:
            (tmp_path / name).write_bytes(table.encode())
            flags["mutations"] = name
        main(["score", *(f"--{flag}={tmp_path / file}" for flag, file in flags.items()), *words])
        with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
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
    first, second = (line for line in capsys.readouterr().out.splitlines() if "Spearman" in line)
    assert first == second


@pytest.mark.parametrize("joiner", ";,")
@pytest.mark.parametrize("last", ["Y5W", "Y5W:I6P", "Y5W:I6P:A7G"])
def test_a_list_of_mutants_with_a_separator_in_them(score, joiner, last):
    table = f"mutant\nK2R:A4P\nK2A:A4G\n{last}\n"
    assert [row[1:] for row in score(table.replace(":", joiner))] == [row[1:] for row in score(table)]


def test_without_mutations_every_substitution_is_scored_and_drawn(score, tmp_path):
    _, *rows = score(None, "--offset=100")
    assert len(rows) == 19 * len(WILD_TYPE) and rows[0][0] == "M101A"
    assert float(dict(rows)["Y105W"]) == pytest.approx(stock_score(random_esm(), WILD_TYPE, "Y5W"), abs=2e-5)
    assert (tmp_path / "out_heat_map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            "mutant\nK25R\nA27G\n",
            r"row 2: K25R, but the wild type has E there\. Every mutation fits with --offset 23\.$",
        ),
        ("mutant\nK2R\nW4G\n", r"row 3: W4G, but the wild type has A there\.$"),
        ("mutant\nK2R\nA400G\n", "row 3: A400G, but the wild type runs from 1 to 33"),
        ("mutant\nK2R:K2D\n", "changes one position twice"),
        ("mutant\nK2RR\n", "row 2: 'K2RR' is not a mutation"),
        ("mutant,DMS_score\nK2R,high\n", "row 2: the DMS_score 'high' is not a number"),
        ("change\nK2R\n", "mutant"),
        ("mutant\n", "no mutations"),
        ("", "it is empty"),
        ("id,mutant\n1,K2R,A4P\n2,K2A,A4G\n", "row 2: K2R stands in a cell of its own"),
    ],
)
def test_a_bad_table_is_named_with_its_row(score, tmp_path, table, message):
    with pytest.raises(SystemExit, match=message):
        score(table)
    assert not (tmp_path / "out.csv").exists()


def test_the_input_is_never_the_output(score):
    with pytest.raises(SystemExit, match="is one of the inputs"):
        score("mutant\nK2R\n", name="out.csv")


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
