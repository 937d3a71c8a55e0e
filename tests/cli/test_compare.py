import csv
import json
import re
from pathlib import Path

import matplotlib.image
import pytest
import torch
import transformers

from hf_lr_extras.cli import main
from tests.helpers import examples, logged, make_trainer

STOCK = (transformers.Trainer, transformers.TrainingArguments)


def train(folder, callbacks=None, compute_metrics=None, **flags):
    logs = {"logging_strategy": "steps", "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 5}
    parts = {"eval_dataset": examples(4), "callbacks": callbacks, "compute_metrics": compute_metrics}
    make_trainer(folder, trainer=parts, **logs | {"save_strategy": "steps"} | flags).train()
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


def test_runs_with_no_logs_are_named_and_the_others_shown(tmp_path, capsys, caplog):
    silent = train(tmp_path / "silent", logging_strategy="no", eval_strategy="no")
    unsaved = train(tmp_path / "unsaved", classes=STOCK, save_strategy="no")
    (tmp_path / "sweep.png").touch()
    main(["compare", silent, unsaved, str(tmp_path / "sweep.png"), train(tmp_path / "good")])
    assert f"A {tmp_path}/good" in capsys.readouterr().out
    assert "silent has no loss in its logs" in caplog.text and "call trainer.save_state()" in caplog.text
    with pytest.raises(SystemExit, match=r"save_state\(\)"):
        main(["compare", unsaved])


@pytest.mark.parametrize(("logging_steps", "eval_strategy"), [(1, "steps"), (10, "no")])
def test_a_stock_run_with_nan_weights_is_named_as_diverged_and_last(tmp_path, capsys, logging_steps, eval_strategy):
    class Ruin(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 6:
                next(model.parameters()).data.fill_(torch.nan)

    flags = {"logging_steps": logging_steps, "eval_strategy": eval_strategy, "classes": STOCK}
    runs = [train(tmp_path / "ruined", callbacks=[Ruin()], **flags), train(tmp_path / "good", **flags)]
    capsys.readouterr()
    main(["compare", *runs])
    printed = capsys.readouterr().out
    assert f"A {runs[1]}\nB {runs[0]} (diverged): its loss or gradient is not finite from step" in printed
    assert re.search(r"\nstate +diverged\n", printed) and not re.search(r"\nloss, .* 0( at \d+)?\n", printed)
    assert eval_strategy == "no" or re.search(r"\neval_loss, final +[\d.]+ +nan\n", printed)


def write_logs(folder, history, config=None):
    folder.mkdir()
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": len(history), "log_history": history}))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return str(folder)


def test_a_best_value_is_given_only_where_the_direction_is_known(tmp_path, capsys):
    names = ["ppl", "nll", "mape", "accuracy", "test_f1", "negative_mse", "drift"]
    history = [{"step": step, **{f"eval_{name}": value for name in names}} for step, value in ((1, 2), (2, 1), (3, 3))]
    main(["compare", write_logs(tmp_path / "run", history)])
    best = dict(re.findall(r"eval_(\w+), best +(\d) at", capsys.readouterr().out))
    assert best == {"ppl": "1", "nll": "1", "mape": "1", "accuracy": "3", "test_f1": "3"}


def test_a_runs_own_record_of_the_direction_counts(tmp_path, capsys):
    flags = {"metric_for_best_model": "drift", "greater_is_better": False}
    drifts = iter([1, 2])
    main(["compare", train(tmp_path, compute_metrics=lambda _: {"drift": next(drifts)}, **flags)])
    assert re.search(r"eval_drift, best +1 at 5\n", capsys.readouterr().out)


def test_many_runs_with_long_settings_and_unlike_rates_stay_readable(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(tmp_path)
    runs = []
    for index in range(26):
        peak = 1e-3 * 100 ** (index / 25)
        history = [{"step": s, "loss": 3 + index / s, "learning_rate": peak * (30 - s) / 29} for s in range(1, 31)]
        config = {"phases": [{"name": "hold"}, {"name": "decay", "length": index}], "note": f"{index} words " * 20}
        runs.append(write_logs(Path(f"run-{index}"), history, config))
    main(["compare", *runs, "-o", "a.svg"])
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100 and "model.phases.2.length" in printed
    assert "model.phases.1" not in printed and re.search(r"\n +0\.00183 │", printed)  # Halfway up a log axis.

    picture = Path("a.svg").read_text()
    width, height = map(float, re.search(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', picture).groups())
    places = re.findall(r'<text[^>]* x="([\d.]+)" y="([\d.]+)"[^>]*>[A-Z] run-', picture)
    assert len(places) == 26 and all(float(x) < width and float(y) < height for x, y in places)
    assert len(set(re.findall(r"stroke: (#\w+)", picture.partition("legend_1")[2]))) == 26


def test_a_table_that_is_compared_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text("step,loss\n1,3\n")
    with pytest.raises(SystemExit, match="is one of the inputs"):
        main(["compare", "~/a.csv", f"--output={tmp_path}/a.csv"])
