"""A flag that is typed with its default value keeps its type when the run's record fills the arguments."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_lr_extras import TrainingArguments
from hf_lr_extras.cli.flags import build_arguments, training_flags
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.plan.plan import Plan
from hf_lr_extras.plan.record import Record
from hf_lr_extras.trainer.planning import plan_of_trainer


def filled_from_record(words):
    flags = training_flags(words)
    record = Command.read(flags).record
    args = build_arguments(PretrainArguments, record.typed | flags | {"run_defaults": record.defaults})
    args.fill_from(Plan.of(record))
    return args


def test_no_switch_or_number_comes_back_from_the_record_as_text(tmp_path):
    needed = ["--train_file=proteins.fasta", f"--output_dir={tmp_path}"]
    defaults = {
        item.name: item.default
        for item in dataclasses.fields(PretrainArguments)
        if item.init and type(item.default) in (bool, int, float) and item.name != "save_total_limit"
    }
    assert {"fp16", "push_to_hub", "ddp_broadcast_buffers", "offset"} <= defaults.keys()

    args = filled_from_record([*needed, *(f"--{name}={value}" for name, value in defaults.items())])

    assert [name for name in defaults if isinstance(getattr(args, name), str)] == []


@pytest.fixture
def saved_as_text(tmp_path):
    """A model whose ``run.json`` holds its flags as they were typed, as earlier releases saved them."""
    saved = json.loads((Path(__file__).parents[1] / "data/v3/pretraining/cooled/run.json").read_text())
    saved["typed"] |= {"fp16": "False", "tokens_per_step": "0.2k"}
    saved["splits"][-1]["flags"]["allow_nucleotides"] = "False"
    (tmp_path / "model").mkdir()
    (tmp_path / "model/run.json").write_text(json.dumps(saved))
    (tmp_path / "model/config.json").touch()
    return tmp_path / "model"


def test_a_run_that_saved_text_continues_with_typed_values(saved_as_text):
    typed = Command.read({"output_dir": saved_as_text, "tokens_per_step": "200"}).record.typed
    assert typed["fp16"] is False and (typed["max_length"], typed["tokens_per_step"]) == (64, 200)


def test_a_model_that_saved_text_is_evaluated_with_typed_values(saved_as_text, tmp_path):
    args = filled_from_record([f"--model_name_or_path={saved_as_text}", "--do_eval", f"--output_dir={tmp_path}/out"])
    assert args.allow_nucleotides is False


def test_a_trainer_takes_typed_values_from_a_record_that_holds_text(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    trainer = SimpleNamespace(args=args, is_deepspeed_enabled=False, eval_dataset=[])
    args.fill_from(plan_of_trainer(trainer, Record({"greater_is_better": "False", "max_grad_norm": "0.5"}, {})))
    assert args.greater_is_better is False and args.max_grad_norm == 0.5
