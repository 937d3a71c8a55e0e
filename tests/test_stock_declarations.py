"""The declarations that are read from the source of transformers are those of the imported classes."""

import dataclasses
import shutil
import sys
from enum import EnumType
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from transformers import training_args

from hf_lr_extras import stock_declarations
from hf_lr_extras.cli.flags import help_texts
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.flags import AllFlags
from hf_lr_extras.trainer.fields import field_types

PACKAGE = Path(transformers.__file__).parent
FIELDS = transformers.TrainingArguments.__dataclass_fields__


def comparable_types(kind):
    """Enums by name, and without the two flags whose annotations name classes that are not read."""
    return {
        name: {each.__name__ if isinstance(each, EnumType) else each for each in types}
        for name, types in field_types(kind).items()
        if name not in ("debug", "parallelism_config")
    }


def test_the_source_gives_the_names_help_types_and_defaults():
    read = stock_declarations.read_from_source(PACKAGE).TrainingArguments
    assert list(read.__dataclass_fields__) == list(FIELDS)
    assert help_texts(read) == help_texts(transformers.TrainingArguments)
    assert comparable_types(read) == comparable_types(transformers.TrainingArguments)
    other_defaults = {item.name for item in dataclasses.fields(read) if item.default != FIELDS[item.name].default}
    assert other_defaults <= {"optim", "include_for_metrics"}  # transformers computes these two.


def test_the_source_gives_the_optimizers_and_the_choices(monkeypatch):
    imported = {name: stock_declarations.choices(name) for name in FIELDS}
    monkeypatch.delitem(sys.modules, "transformers.training_args")
    assert stock_declarations.optimizer_names() == [each.value for each in training_args.OptimizerNames]
    other_choices = {name for name in FIELDS if stock_declarations.choices(name) != imported[name]}
    assert other_choices == {"log_level", "log_level_replica"}  # transformers computes these two.
    assert stock_declarations.choices("log_level") == [] and "epoch" in imported["save_strategy"]


def test_the_choices_stay_after_the_stock_parser_has_rewritten_the_types_of_the_fields():
    transformers.HfArgumentParser(transformers.TrainingArguments)
    assert stock_declarations.choices("debug") == []
    assert stock_declarations.choices("eval_strategy") == ["no", "steps", "epoch"]


@pytest.mark.parametrize(
    "source",
    [
        None,
        "class TrainingArguments(Base):\n    a: int = field(default=1)",
        "class TrainingArguments:\n    if new:\n        a: int = field(default=1)",
        "class TrainingArguments:\n    a: int = 1",
        "from .elsewhere import TrainingArguments",
    ],
    ids=["no source", "a base", "a condition", "no call of field", "moved"],
)
def test_a_source_of_another_shape_is_imported(tmp_path, monkeypatch, source):
    shutil.copy(PACKAGE / "trainer_utils.py", tmp_path)
    if source:
        (tmp_path / "training_args.py").write_text(f"class OptimizerNames(ExplicitEnum):\n    A = 'a'\n{source}")
    monkeypatch.delitem(sys.modules, "transformers.training_args")
    monkeypatch.setattr(stock_declarations, "find_spec", lambda _: SimpleNamespace(origin=tmp_path / "__init__.py"))
    monkeypatch.setattr(stock_declarations, "import_module", lambda _: training_args)
    assert stock_declarations.training_arguments() is transformers.TrainingArguments


def test_pretrain_checks_the_flags_that_its_arguments_have():
    assert comparable_types(AllFlags) == comparable_types(PretrainArguments)
    assert help_texts(AllFlags) == help_texts(PretrainArguments)
