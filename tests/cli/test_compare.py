import csv
import re

import matplotlib.image
import pytest
import torch
import transformers

from hf_lr_extras.cli import main
from tests.helpers import examples, logged, make_trainer

STOCK = (transformers.Trainer, transformers.TrainingArguments)


def train(folder, **flags):
    logs = {"logging_strategy": "steps", "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 5}
    make_trainer(folder, trainer={"eval_dataset": examples(4)}, **logs | {"save_strategy": "steps"} | flags).train()
    return str(folder)


def test_any_trainers_runs_are_compared_by_what_differs(tmp_path, capsys):
    ours = train(tmp_path / "ours", learning_rate=0.01, optim="radam", lr_scheduler_type="esm2")
    stock = train(tmp_path / "stock", learning_rate=3, classes=STOCK, lr_scheduler_type="constant")
    capsys.readouterr()
    main(["compare", ours, stock])
    printed = capsys.readouterr().out
    settings = printed[printed.index("\nsetting") : printed.index("\nresult")].strip().splitlines()[1:]
    assert [line.split() for line in settings] == [
        ["learning_rate", "0.01", "3"],
        ["lr_scheduler_type", "esm2", "constant"],
        ["optim", "radam", "adamw_torch_fused"],
    ]
    losses = logged(f"{stock}/checkpoint-10", "loss")
    assert re.search(rf"\nloss, final .* {losses[10]:.5g}\nloss, best .* {losses[1]:.5g} at 1\n", printed)


def test_equal_curves_do_not_hide_each_other(tmp_path, capsys):
    runs = [train(tmp_path / name) for name in ("one", "two", "three")]
    capsys.readouterr()
    main(["compare", *runs, f"--output={tmp_path}/a.png"])
    chart = capsys.readouterr().out.partition("└")[0]
    assert all(letter in chart for letter in "ABC")
    pixels = matplotlib.image.imread(tmp_path / "a.png")[:300, :400, :3]  # Clear of the legend.
    for colour in ("C0", "C1", "C2"):
        assert (abs(pixels - matplotlib.colors.to_rgb(colour)).max(-1) < 0.1).sum() > 50


def test_names_stay_text_in_the_table_and_the_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["compare", train("=1+$x$<b>"), "--output=a.csv", "--output=a.svg"])
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert {row["run"] for row in rows} == {"'=1+$x$<b>"}
    assert [float(row["loss"]) for row in rows if row["loss"]] == [*logged("=1+$x$<b>/checkpoint-10", "loss").values()]
    assert "=1+$x$&lt;b&gt;" in (tmp_path / "a.svg").read_text()


def test_reading_a_runs_arguments_runs_none_of_their_code(tmp_path):
    class Creating:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    folder = train(tmp_path / "run")
    torch.save(Creating(), f"{folder}/training_args.bin")
    with pytest.raises(SystemExit, match="cannot read the run"):
        main(["compare", folder])
    assert not (tmp_path / "created").exists()


def test_runs_with_no_logs_are_refused(tmp_path):
    silent = train(tmp_path / "silent", logging_strategy="no", eval_strategy="no")
    for folder, cause in ((silent, "its logs have no loss"), (tmp_path / "absent", "no trainer_state.json")):
        with pytest.raises(SystemExit, match=f"holds no run with logs: .*{cause}"):
            main(["compare", str(folder)])
