import csv
import json
import subprocess
import sys

import pytest

from hf_lr_extras.cli import main
from tests.helpers import SCHEDULES, make_trainer


@pytest.fixture
def preview(tmp_path, capsys):
    """Returns the printed text and the columns of the CSV."""

    def preview(*words, **flags):
        typed = [f"--{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in flags.items()]
        main(["preview", *map(str, words), *typed, f"--output={tmp_path}/rates.csv"])
        columns = zip(*csv.reader((tmp_path / "rates.csv").read_text().splitlines()), strict=True)
        return capsys.readouterr().out, {name: list(map(float, values)) for name, *values in columns}

    return preview


@pytest.mark.parametrize("name", [*SCHEDULES, "linear", "cosine", "inverse_sqrt"])
def test_flags_and_a_checkpoint_show_the_rates_that_training_uses(tmp_path, preview, name):
    flags = {"lr_scheduler_type": name, "learning_rate": 0.01, "max_steps": 10, "lr_groups": {"cls": 3}}
    flags |= {"lr_scheduler_kwargs": SCHEDULES[name]} if name in SCHEDULES else {"warmup_steps": 0.25}
    trainer = make_trainer(tmp_path / "run", save_strategy="steps", save_steps=4, **flags)
    trainer.train()
    for _, columns in (preview(**flags), preview(tmp_path / "run"), preview(tmp_path / "run" / "checkpoint-4")):
        assert columns[f"lr {name}"][:10] == pytest.approx(trainer.rates.first, rel=1e-12)
        assert columns[f"lr {name} for cls"][:10] == pytest.approx([g[-1] for g in trainer.rates.groups], rel=1e-12)


def test_the_table_of_a_preset_and_radams_effective_rate(preview):
    text, columns = preview(model_size="650M", adam_beta2=0.999, max_steps=50_000)
    rows = [line.split()[:3] for line in text.splitlines()]
    assert ["hold", "2,000", "0.0004"] in rows and ["decay", "5,000", "0.0004"] in rows
    assert columns["lr esm2 x RAdam's r"][99] / columns["lr esm2"][99] == pytest.approx(0.22, abs=0.005)


def test_overlays_from_names_and_files_with_flags_on_top(tmp_path, preview):
    assert list(preview("--lr_scheduler_type", "esm2", "cosine", max_steps=9)[1]) == ["step", "lr esm2", "lr cosine"]
    (tmp_path / "a.yaml").write_text("lr_scheduler_type: warmup_linear\nlearning_rate: 4e-4\nmax_steps: 9\nseed: 1")
    (tmp_path / "b.yaml").write_text("sgd: {lr: 0.5}")
    _, a, b = preview(tmp_path / "a.yaml", tmp_path / "b.yaml", max_steps=2)[1].values()
    assert (a, b) == ([4e-4, 2e-4, 0], [0.5] * 3)


def test_short_cycles_in_a_long_run_fill_the_chart_and_torch_stays_unloaded():
    code = "import sys; from hf_lr_extras.cli import main; main(); assert 'torch' not in sys.modules"
    flags = ["--lr_scheduler_type=tanh_restarts", '--lr_scheduler_kwargs={"cycle_steps": 100}', "--max_steps=5e6"]
    text = subprocess.check_output([sys.executable, "-c", code, "preview", *flags], encoding="utf-8")
    chart = [line.partition("│")[2] for line in text.splitlines() if "│" in line]
    assert len(chart) == 14 and all(set(row[:-1]) == {"⣿"} for row in chart)


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_pictures(tmp_path, preview, suffix, start):
    preview("-o", tmp_path / f"a.{suffix}", lr_scheduler_type="esm2", lr_groups={r"$\bad$": 2})
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)


def test_a_short_run_is_told(preview):
    assert "inside its warm-up" in preview(lr_scheduler_type="esm2", warmup_steps=2000, max_steps=100)[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lr_scheduler_type esm", "Did you mean 'esm2'"),
        ("--learning_rat 1", "Did you mean 'learning_rate'"),
        ("--warmup_ratio 0.1", "unknown flag 'warmup_ratio'"),
        ("--peak_lr 1e-3", "put it in lr_scheduler_kwargs"),
        ("--lr 1e-3", "unknown flag 'lr'"),
        ("--lr_scheduler_type cosine", "needs --max_steps"),
        ("--lr_scheduler_type reduce_lr_on_plateau --max_steps 5", "follows a metric"),
        ("--lr_scheduler_type esm2 --num_train_epochs 2", "steps_per_epoch"),
        ("--max_steps 5 run.yaml", "run.yaml follows no flag"),
        ("absent.yaml", "cannot read absent.yaml"),
        (".", "holds no checkpoint"),
        ("-o a.pdf", "should end in .png"),
    ],
)
def test_mistakes_are_plain_messages(words, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        main(["preview", *words.split()])


@pytest.mark.parametrize(
    ("words", "peak"),
    [
        ("--train_file a.fasta.gz", 2e-3),
        ("--train_file=a.faa --model_name_or_path x", 1e-4),
        ("--train_file a.csv --defaults pretrain", 2e-3),
        ("--train_file a.csv", 5e-5),
        ("--train_file a.fasta --defaults trainer", 5e-5),
    ],
)
def test_whose_defaults_apply_is_said(preview, words, peak):
    text, columns = preview(*words.split(), lr_scheduler_type="esm2", max_steps=100)
    assert max(columns["lr esm2"]) == peak and "Not used for the curve: " in text
    assert ("defaults of hf-lr-extras pretrain" in text) == (peak != 5e-5)


def test_a_file_whose_settings_are_nested_is_refused(tmp_path, preview):
    (tmp_path / "a.yaml").write_text("optimizer: {adam: {lr: 1}}")
    with pytest.raises(SystemExit, match="at its top level; there it has optimizer"):
        preview(tmp_path / "a.yaml")


def test_more_epochs_on_a_checkpoint_give_the_rates_of_that_resume(tmp_path, preview):
    flags = {"lr_scheduler_type": "warmup_linear", "max_steps": -1, "save_strategy": "epoch"}
    make_trainer(tmp_path / "run", num_train_epochs=1, **flags).train()
    rates = preview(tmp_path / "run", num_train_epochs=2)[1]["lr warmup_linear"]
    longer = make_trainer(tmp_path / "run", num_train_epochs=2, **flags)
    longer.train(True)
    assert rates[5:10] == longer.rates.first and len(rates) == 11


def test_a_typed_model_overrides_the_files_preset_as_in_pretraining(tmp_path, preview):
    (tmp_path / "a.yaml").write_text("model_size: 8M\nmax_steps: 100")
    assert max(preview(tmp_path / "a.yaml", model_name_or_path="x")[1]["lr esm2"]) == 1e-4
