"""Tests that need a patched transformers. ``test_scripts.py`` runs them with ``hf-lr-extras run -m pytest``."""

import argparse
import copy
import dataclasses
import inspect
import pickle
from dataclasses import dataclass, field
from typing import AnyStr, Generic

import datasets
import pytest
import torch
import transformers
import trl
from transformers import HfArgumentParser
from transformers.trainer import Trainer
from transformers.training_args import TrainingArguments

import hf_lr_extras
from hf_lr_extras import ArgumentsMixin, RAdam, TrainerMixin
from hf_lr_extras.esm.model.loading import build_tokenizer
from hf_lr_extras.scheduler import unwrap
from tests.helpers import QUIET, Rates, examples, make_trainer, same_weights, tiny_model

RADAM = {"optim": "radam", "optim_args": "kernel=fused"}
RAMP = RADAM | {
    "lr_scheduler_type": "linear_ramp_to_constant",
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "max_steps": 4,
}


@dataclass
class OwnDefaults(TrainingArguments):
    learning_rate: float = field(default=0.02, metadata={"aliases": ["--lr"]})
    max_steps: int = 4
    optim: str = field(default="adamw_torch", metadata={"choices": ["adamw_torch"]})
    lr_scheduler_type: transformers.SchedulerType = "polynomial"
    lr_scheduler_kwargs: dict | str | None = field(default_factory=lambda: {"lr_end": 0.0, "power": 2})
    max_length: int = 512
    quick: bool = False

    def __post_init__(self):
        self.examples_per_step = self.per_device_train_batch_size * self.gradient_accumulation_steps
        if self.quick:
            self.max_steps = 2
        super().__post_init__()


class Handwritten(OwnDefaults):
    def __init__(self, *args, alpha=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha = alpha


class MixedArguments(ArgumentsMixin, transformers.TrainingArguments):
    pass


class MixedTrainer(TrainerMixin, transformers.Trainer):
    pass


class FindsItsCheckpoint(Trainer):
    def train(self, *, note=None):
        return super().train(transformers.trainer_utils.get_last_checkpoint(self.args.output_dir))


class CallsItsBaseByName(Trainer):
    def train(self):
        return Trainer.train(self)


def parsed(classes, line=""):
    return HfArgumentParser(classes).parse_args_into_dataclasses(["--use_cpu", "--disable_tqdm=True", *line.split()])


def rates_with(args, folder):
    args.output_dir, rates = str(folder), Rates()
    Trainer(tiny_model(), args, train_dataset=examples(), callbacks=[rates]).train()
    return rates.first


@pytest.mark.parametrize(
    "classes",
    [
        (Trainer, TrainingArguments),
        (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments),
        (hf_lr_extras.Trainer, TrainingArguments),
        (Trainer, hf_lr_extras.TrainingArguments),
        (hf_lr_extras.Seq2SeqTrainer, hf_lr_extras.Seq2SeqTrainingArguments),
        (MixedTrainer, MixedArguments),
        (CallsItsBaseByName, Handwritten),
    ],
)
def test_any_pair_of_classes_takes_our_flags(tmp_path, classes):
    trainer = make_trainer(tmp_path, classes=classes, **RAMP, lr_scheduler_kwargs={}, ema_decay="auto")
    trainer.train()
    assert trainer.rates.first == [0, 0.005, 0.01, 0.01] and type(unwrap(trainer.optimizer)) is RAdam
    for built, asked_for in zip((trainer, trainer.args), classes, strict=True):
        assert isinstance(built, asked_for) and type(built).__name__ == asked_for.__name__


@pytest.mark.parametrize("kind", [OwnDefaults, Handwritten])
def test_a_derived_class_keeps_its_defaults_and_its_own_code(tmp_path, kind):
    [args] = parsed(kind)
    assert args.examples_per_step == 8 and "learning_rate" not in args.typed_flags()
    assert rates_with(args, tmp_path) == pytest.approx([0.02 * (1 - step / 4) ** 2 for step in range(4)])
    assert rates_with(*parsed(kind, "--quick --lr 0.4 --optim adam"), tmp_path) == pytest.approx([0.4, 0.1])
    assert kind(max_length=None, use_cpu=True).max_length is None
    assert "The peak rate. Default: 0.02." in " ".join(HfArgumentParser(kind).format_help().split())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("names", [{}, RAMP])
def test_a_copy_is_ours_too(duplicate, names):
    args = Handwritten(use_cpu=True, ema_decay=0.9, **names, lr_scheduler_kwargs={})
    other = duplicate(args)
    assert (other.record(), other.optim.value, other.alpha) == (args.record(), args.optim.value, 0.5)
    assert dataclasses.replace(other).record() == args.record()


def test_a_trainer_pickles_as_for_a_spawned_worker(tmp_path):
    trainer = make_trainer(tmp_path, classes=(CallsItsBaseByName, TrainingArguments), **RAMP)
    other = pickle.loads(pickle.dumps(trainer))
    assert type(other) is type(trainer) and same_weights(other.model, trainer.model)


def test_plain_arguments_that_trl_converts_keep_their_default_rate(tmp_path):
    args = TrainingArguments(str(tmp_path), **QUIET, **RADAM)
    data = datasets.Dataset.from_dict({"text": ["MKT"]})
    args = trl.SFTTrainer(tiny_model("gpt2"), args, train_dataset=data, processing_class=build_tokenizer()).args
    assert isinstance(args, trl.SFTConfig)
    assert (args.optim, args.learning_rate, dataclasses.replace(args).learning_rate) == ("radam", 5e-5, 5e-5)


def test_a_flag_of_the_script_with_one_of_our_names_stays_the_scripts():
    @dataclass
    class Own(TrainingArguments):
        ema_decay: float = 0.99

    @dataclass
    class Beside:
        ema_decay: float = 0.99

    for line, value in ("", 0.99), ("--ema_decay 0.5", 0.5):
        [own], [beside, args] = parsed(Own, line), parsed((Beside, TrainingArguments), line)
        assert own.ema_decay == beside.ema_decay == value
        assert own.plan().flags.ema_decay == args.plan().flags.ema_decay == 0
    with pytest.raises(ValueError, match=r"Clash\.plan has the name of a method"):
        dataclasses.make_dataclass("Clash", [("plan", str, "a")], bases=(TrainingArguments,))()


def test_a_train_method_that_chooses_its_checkpoint_resumes_as_ours_does(tmp_path):
    classes = FindsItsCheckpoint, TrainingArguments
    make_trainer(tmp_path, classes=classes, **RAMP, save_strategy="steps").train(note="first")
    longer = make_trainer(tmp_path, classes=classes, max_steps=6)
    longer.train()
    assert longer.rates.first == [0.01, 0.01] and type(unwrap(longer.optimizer)) is RAdam


def test_our_flags_do_not_pass_for_having_worked_where_the_script_builds_its_own(tmp_path, caplog):
    class OwnOptimizer(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            return self.optimizer

    class OwnLoop(Trainer):
        def train(self):
            return "trained"

    def with_own_scheduler(**flags):
        model = tiny_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        given = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))}
        return make_trainer(tmp_path, model, given, (Trainer, TrainingArguments), max_steps=2, **flags)

    with pytest.raises(ValueError, match="optim is radam, but the script builds its own SGD"):
        make_trainer(tmp_path, classes=(OwnOptimizer, TrainingArguments), **RADAM).train()
    for name, value in {"lr_scheduler_type": "wsd", "layerwise_lr_decay": 0.5}.items():
        with pytest.raises(ValueError, match=f"{name} would have no effect"):
            with_own_scheduler(**{name: value}).train()
    (trainer := with_own_scheduler()).train()
    assert trainer.rates.first == pytest.approx([0.1, 0.01]) and "loop of its own" not in caplog.text
    assert make_trainer(tmp_path, classes=(OwnLoop, TrainingArguments)).train() == "trained"
    assert "OwnLoop.train has a training loop of its own" in caplog.text


def test_a_parser_that_is_defined_later_takes_our_flags():
    class Copy(argparse.ArgumentParser, Generic[AnyStr]):
        def __init__(self, title, dataclass_types):
            self.flags = [each.name for each in dataclasses.fields(dataclass_types)]

    assert "ema_decay" in Copy[str]("title", TrainingArguments).flags


def test_signatures_are_the_stock_ones():
    for function, parameter in (Trainer, "processing_class"), (TrainingArguments, "seed"), (Trainer.train, "trial"):
        assert parameter in inspect.signature(function).parameters
