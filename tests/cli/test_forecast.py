import csv
import re
import shlex
from pathlib import Path

import pytest

from hf_lr_extras.cli import main
from hf_lr_extras.settings import read_mapping
from tests.study.quadratic import true_loss, write_sweep, write_table, wsd_rates


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_sweep(Path("sweep"))


def ranking(printed):
    """The cells of each row, by its schedule, from best to worst."""
    table = printed.partition("90% range")[2].partition("\n\n")[0].splitlines()[1:]
    return {label: cells for label, *cells in (re.split(r"\s{2,}", line) for line in table) if cells}


def test_the_recommendation_leads_and_its_flags_run(sweep, capsys):
    main(["forecast", *sweep, "--max_steps=3k", "-o", "best.yaml", "-o", "all.csv"])
    printed = capsys.readouterr().out
    rows = ranking(printed)
    assert next(iter(rows)) == "recommended" and {"linear", "cosine", "esm2", "as in sweep/0.004.csv"} < rows.keys()
    assert [float(cells[1]) for cells in rows.values()] == sorted(float(cells[1]) for cells in rows.values())
    for table in sweep:  # Each was left out in turn, and stands with its true last loss.
        assert re.search(rf"\n{table} .* {true_loss(wsd_rates(float(Path(table).stem), 1000))[-1]:.4f} ", printed)

    forecasts = [
        row for row in csv.DictReader(Path("all.csv").read_text().splitlines()) if row["schedule"] == "recommended"
    ]
    assert f"{float(forecasts[-1]['loss']):.4f}" == rows["recommended"][1] and forecasts[-1]["step"] == "3000"
    assert read_mapping("best.yaml")["max_steps"] == 3000
    for flags in (["best.yaml"], shlex.split(printed.partition("Recommended flags:\n")[2].splitlines()[0])):
        main(["preview", *flags, "-o", "rates.csv"])
        _, *rates = csv.reader(Path("rates.csv").read_text().splitlines())
        expected = [float(rates[int(row["step"]) - 1][1]) for row in forecasts]
        assert [float(row["learning_rate"]) for row in forecasts] == pytest.approx(expected, rel=1e-9)


def test_the_users_own_schedules_are_ranked(sweep, capsys):
    Path("mine.yaml").write_text("{learning_rate: 1e-3, lr_scheduler_type: wsd, warmup_steps: 20, max_steps: 7}")
    main(["forecast", *sweep, "mine.yaml", "--max_steps=3000"])
    peak, loss, *_ = ranking(capsys.readouterr().out)["mine.yaml wsd"]
    assert peak == "0.001" and float(loss) == pytest.approx(true_loss(wsd_rates(1e-3, 3000))[-1], abs=0.005)

    main(["forecast", *sweep, "--max_steps=3000", "--lr_scheduler_type", "cosine", "inverse_sqrt"])
    rows = ranking(capsys.readouterr().out)
    assert rows["your cosine"] == rows["cosine"] and rows["your inverse_sqrt"][0] == "0.004"


def test_a_peak_that_diverged_never_wins(sweep, capsys):
    rates = wsd_rates(5e-3, 1000)
    diverged = write_table(Path("diverged.csv"), rates, true_loss(rates) * float("nan"))
    main(["forecast", *sweep, diverged, "--max_steps=3000", "--lr_scheduler_type=wsd", "--learning_rate=6e-3"])
    label, cells = list(ranking(capsys.readouterr().out).items())[-1]
    assert (label, cells[-1]) == ("your wsd", "may diverge")


def test_names_stay_text_in_the_picture(sweep):
    name = Path(sweep.pop()).rename("$x$<b>.csv")
    main(["forecast", *sweep, str(name), "--max_steps=3000", "-o", "a.svg"])
    assert ">as in $x$&lt;b&gt;.csv</text>" in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --max_steps"),
        (["--max_steps"], "--max_steps needs a value"),
        (["--max_step=5"], "Did you mean 'max_steps'"),
        (["--max_steps=1e12"], "1 to 10,000,000 steps"),
        (["--max_steps=2 epochs"], "needs the steps per epoch"),
        (["--max_steps=5", "--metric=eval_ppl"], "has no eval_ppl; it has eval_loss"),
        (["--max_steps=5", "--learning_rate=1"], "give its --lr_scheduler_type"),
        (["--max_steps=5", "-o", "sweep/../sweep/0.001.csv"], "is one of the inputs"),
        (["absent", "--max_steps=5"], "there is no run absent"),
    ],
)
def test_bad_flags_are_named_and_no_input_changes(sweep, words, message):
    before = Path(sweep[0]).read_text()
    with pytest.raises(SystemExit, match=message):
        main(["forecast", *sweep, *words])
    assert Path(sweep[0]).read_text() == before
