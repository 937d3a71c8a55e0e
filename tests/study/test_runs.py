"""Reading runs from tables and folders: their logs, their rates, and whether they diverged."""

import json
import math

import pytest
import transformers

from hf_lr_extras.study import log_tables
from hf_lr_extras.study.forecasting.rates import rates_of_run
from hf_lr_extras.study.runs import read_runs
from tests.helpers import examples, make_trainer

STOCK = (transformers.Trainer, transformers.TrainingArguments)
NAN = math.nan
CLEAN = {"learning_rate": {10: 0.001, 20: 0.0005}, "loss": {10: 3.5, 20: 3.25}, "eval_loss": {20: 3.375}}
EXPORTS = {
    "plain": "step,learning_rate,loss,eval_loss\n10,1e-3,3.5,\n20,5e-4,3.25,3.375\n",
    "a row for each log": "step,learning_rate,loss,eval_loss\n20,,,3.375\n20.0,5e-4,3.25\n\n10,1e-3,3.5,\n,,,\n",
    "spreadsheet": "\ufeffMy run\r\n\r\nStep;Learning Rate;Train loss;Val loss\r\n10;1E-3;3,5;\r\n20;0,0005;3,25;3,375",
    "NaN in the gaps": "step\tlr\tloss\teval_loss\n10\t1e-3\t3.5\tNaN\n20\t5e-4\t3.25\t3.375\n21\tNaN\tNaN\tNaN\n",
    "resumed": "step,lr,loss,eval_loss\n1e1,1e-3,3.5,NA\n20,5e-4,9,\n20,5e-4,3.25,3.375\n",
    "Weights & Biases history": (
        ",_step,train/global_step,train/learning_rate,train/loss,eval/loss,train_loss,note\n"
        "0,0,10,1e-3,3.5,,,caf\udce9\n1,1,20,5e-4,3.25,,,\n2,2,20,,,3.375,3.4,\n"
    ),
    "Weights & Biases chart": (
        '"train/global_step","a - _step","a - train/learning_rate","a - train/loss",'
        '"a - eval/loss","a - eval/loss__MIN"\n'
        '"10","0","0.001","3.5","",""\n"20","1","0.0005","3.25","3.375","3"\n'
    ),
    "MLflow": (
        "run_id,key,value,step\nx,loss,3.5,10\nx,learning_rate,1e-3,10\nx,loss,3.25,20\nx,learning_rate,5e-4,20\n"
        "x,eval_loss,3.375,20\nx,epoch,1,20\n"
    ),
}


def read_text(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode(errors="surrogateescape"))
    return read_runs([tmp_path / "a.csv"])


@pytest.mark.parametrize("layout", EXPORTS)
def test_exports_read_like_a_clean_table(tmp_path, layout):
    [run] = read_text(tmp_path, EXPORTS[layout])
    assert {name: dict(zip(*run.series[name], strict=True)) for name in CLEAN} == CLEAN
    assert run.metrics() in (["loss", "eval_loss"], ["eval_loss", "loss"]) and not run.divergence


@pytest.mark.parametrize("text", ["run,step,loss\na,1,3\nb,1,4\n", "Step,a - train/loss,b - train/loss\n1,3,4\n"])
def test_a_table_may_hold_several_runs(tmp_path, text):
    runs = read_text(tmp_path, text)
    assert [(run.name[-8:], *run.series["loss"].values) for run in runs] == [("a.csv: a", 3), ("a.csv: b", 4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named step"),
        ("Wall time,Step,Value\n1,1,3\n", "no loss in its logs"),
        ("step,loss\n1,3\n2,#DIV/0!\n", "line 3: loss is '#DIV/0!'"),
        ("step;loss\n1.000;3\n", "line 2: the step is '1.000'"),
        ("step,loss\n1,3,5\n", "line 2: it has 3 cells"),
        ("step,loss,train/loss\n1,3,4\n", "two columns for train/loss"),
        ("step,lr,loss\n1,0.1,3\n1,0.2,4\n", "line 3: step 1 has a second, different rate"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


def test_steps_may_have_separators_of_thousands(tmp_path):
    [run] = read_text(tmp_path, 'step,loss\n"1,000",3\n2\xa0000,2\n')
    assert run.series["loss"].steps.tolist() == [1000, 2000]


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(log_tables.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 200 MB"):
        read_runs([tmp_path / "a.csv"])


@pytest.mark.parametrize(
    ("logs", "divergence"),
    [
        ({"loss": [4, 3, 0, 0], "grad_norm": [1, 1, NAN, NAN]}, "not finite from step 3"),
        ({"loss": [4, 3, 0, 0]}, "not finite from step 3"),
        ({"loss": [4, 3, 2, 2], "eval_loss": [4, 3, 2, NAN]}, "not finite from step 4"),
        ({"loss": [4, 3, 2, 2, 17, 2133]}, "rose from 2 to 2133"),
        ({"loss": [4, 3, 0, 0], "grad_norm": [1, 1, 1, 1]}, None),
        ({"loss": [4, 3, 2, 2], "grad_norm": [1, math.inf, 1, math.inf]}, None),
        ({"loss": [4, 3, 9, 2, 2]}, None),
        ({"loss": [4, 3, 2, 1], "eval_loss": [4, 3, 5, 9]}, None),
        ({"loss": [4, 3, 2, 1], "grad_norm": [1, 1, 1, 1], "eval_loss": [NAN] * 4}, None),
    ],
)
def test_what_counts_as_a_divergence(tmp_path, logs, divergence):
    rows = zip(*logs.values(), strict=True)
    history = [{"step": step, **dict(zip(logs, row, strict=True))} for step, row in enumerate(rows, 1)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": len(history), "log_history": history}))
    [run] = read_runs([tmp_path])
    assert divergence in run.divergence if divergence else run.divergence is None


@pytest.mark.parametrize(
    "flags",
    [
        {"classes": STOCK, "warmup_steps": 0.2, "logging_strategy": "no"},
        {"lr_scheduler_type": "wsd", "lr_scheduler_kwargs": {"shape": "sqrt"}, "warmup_steps": 3, "logging_steps": 10},
        {"classes": STOCK, "lr_scheduler_type": "inverse_sqrt", "warmup_steps": 3, "logging_steps": 1},
        {"classes": STOCK, "lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"num_cycles": 1}, "logging_steps": 1},
    ],
)
def test_a_runs_rates_are_recovered_however_seldom_it_logged(tmp_path, flags):
    logs = {"logging_strategy": "steps", "eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps"}
    trainer = make_trainer(tmp_path, trainer={"eval_dataset": examples(4)}, max_steps=20, **logs | flags)
    trainer.train()
    assert rates_of_run(*read_runs([tmp_path])) == pytest.approx(trainer.rates.first, rel=1e-9)


def test_logged_rates_beat_settings_that_they_contradict(tmp_path):
    logs = {"logging_strategy": "steps", "logging_steps": 1, "save_strategy": "steps", "lr_scheduler_type": "constant"}
    make_trainer(tmp_path, learning_rate=1e-3, max_steps=4, **logs).train()
    make_trainer(tmp_path, learning_rate=1e-4, max_steps=8, **logs).train(resume_from_checkpoint=True)
    assert rates_of_run(*read_runs([tmp_path])) == pytest.approx([1e-3] * 4 + [1e-4] * 4)


@pytest.mark.parametrize(
    ("rows", "rates"),
    [
        ("4,1,5\n8,1,4\n16,0,3", {0: 0, 1: 0.5, 2: 1, 8: 1, 12: 0.5}),  # The warm-up ended unseen, before step 4.
        ("4,0.5,5\n8,1,4\n16,0,3", {0: 0, 2: 0.25, 8: 1}),
        ("0,0,\n4,1,5\n16,1,4\n20,0,3", {0: 0, 2: 0.5, 4: 1, 18: 0.5}),
    ],
)
def test_a_tables_rates_are_joined_by_straight_lines(tmp_path, rows, rates):
    found = rates_of_run(*read_text(tmp_path, f"step,lr,loss\n{rows}"))
    assert {step: found[step] for step in rates} == rates


def test_a_table_that_starts_in_mid_run_has_no_known_rates(tmp_path):
    with pytest.raises(ValueError, match="needs a learning_rate from its first steps on"):
        rates_of_run(*read_text(tmp_path, "step,lr,loss\n800,1,5\n900,0.5,4\n1000,0,3"))
