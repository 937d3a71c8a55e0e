import dataclasses
import json
import pickle
import subprocess
import sys
from fractions import Fraction

import pytest
import transformers
from transformers import HfArgumentParser

from hf_lr_extras import ArgumentsMixin, Trainer, TrainingArguments
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.plan.flags import STOCK_DEFAULTS
from tests.helpers import examples, make_trainer, tiny_model

OURS = {"optim": "radam", "lr_scheduler_type": "esm2", "learning_rate": 4e-4, "max_steps": 100_000}
KWARGS = {"warmup_steps": 2000, "min_lr": 1e-5}
CLEAN = "esm2(peak_lr=0.0004, warmup_steps=2000, init_lr=0, min_lr=1e-05, decay_start=10000, total_steps=100000)"


def arguments(**flags):
    return TrainingArguments("unused", use_cpu=True, **flags)


def resolved(args):
    return str(args.plan().curve())


def test_python_command_line_json_and_yaml_agree(tmp_path):
    parser, flags = HfArgumentParser(TrainingArguments), OURS | {"lr_scheduler_kwargs": KWARGS}
    (tmp_path / "a.json").write_text(json.dumps(flags))
    typed = (
        "\ufeffoptim: radam\r\nlr_scheduler_type: esm2\r\nlearning_rate: 4e-4\r\nmax_steps: 1e5\r\nseed: null\r\n"
        "weight_decay:\r\nlr_scheduler_kwargs:\r\n  warmup_steps: 2_000\r\n  min_lr: 1e-5\r\n  init_lr: null\r\n"
    )
    (tmp_path / "a.yaml").write_bytes(typed.encode())
    line = [word for name, value in OURS.items() for word in (f"--{name}", str(value))]
    for args in (
        arguments(**flags),
        *parser.parse_args_into_dataclasses([*line, "--lr_scheduler_kwargs", " " + json.dumps(KWARGS)]),
        *parser.parse_json_file(tmp_path / "a.json"),
        *parser.parse_yaml_file(tmp_path / "a.yaml"),
    ):
        assert (args.optim.value, args.learning_rate, args.seed, resolved(args)) == ("radam", 4e-4, 42, CLEAN)


def test_without_our_names_the_values_are_the_stock_ones():
    stock, ours = transformers.TrainingArguments("unused", use_cpu=True).to_dict(), arguments().to_dict()
    assert {name: ours[name] for name in stock} == stock
    assert {name: stock[name] for name in STOCK_DEFAULTS} == STOCK_DEFAULTS


@pytest.mark.parametrize("warmup", [0.07, 0.1, 7, 7.9])
def test_a_stock_warmup_is_counted_as_transformers_does(warmup):
    stock = transformers.TrainingArguments("unused", use_cpu=True, warmup_steps=warmup)
    assert arguments(warmup_steps=warmup).get_warmup_steps(100) == stock.get_warmup_steps(100)


def esm2(**settings):
    return {"lr_scheduler_type": "esm2", "lr_scheduler_kwargs": settings}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optim": "radan"}, "unknown optim 'radan'. Did you mean 'radam'"),
        ({"optim": "best"}, "Valid: adafactor, .* radam, radam_8bit, "),
        ({"max_steps": "1M tokens"}, "max_steps is '1M tokens', which needs tokens_per_step"),
        ({"lr_scheduler_type": "esm"}, "unknown lr_scheduler_type 'esm'. Did you mean 'esm2'"),
        ({"learning_rate": "fast"}, "learning_rate: 'fast' is not a finite number"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"adam_beta2": 1}, "adam_beta2 is 1"),
        ({"learning_rate": 5e-5, **esm2(max_lr=4e-4)}, "learning_rate is 5e-05, .* peak_lr .* is 0.0004"),
        ({"warmup_steps": 0, **esm2(warmup_steps=5)}, "warmup_steps is 0, .* own warmup_steps is 5"),
        (esm2(max_lr=1, lr_max=1), "max_lr and lr_max are two spellings"),
        ({"lr_scheduler_type": "esm2", "lr_scheduler_kwargs": '{"min_lr": 0, "min_lr": 1}'}, 'duplicate key "min_lr"'),
        ({"optim": "radam", "optim_args": "epss=1"}, "unknown setting 'epss'. Did you mean 'eps'"),
        ({"optim": "radam", "optim_args": "eps=1", "adam_epsilon": 2}, "adam_epsilon says 2.0, but optim_args says 1"),
        ({"optimizer_config": {"adam": {"lr": 1}, "sgd": {"lr": 1}}}, "exactly one optimizer .* has adam and sgd"),
        ({"optimizer_config": {"adam": None}}, "exactly one optimizer .* has none"),
        ({"optimizer_config": {"sgd": {"momentum": 0.9}}}, "sgd needs lr"),
        ({"optimizer_config": {"adamm": {"lr": 1}}}, "Did you mean 'adam'"),
        ({"optimizer_config": {"adam": {}, "learning_rate": {"constant": 1, "esm2": {}}}}, "has constant and esm2"),
        ({"optimizer_config": {"adam": {"lr": 1}}, "optim": "radam"}, "optim says radam, but optimizer_config says"),
        ({"optimizer_config": {"adam": {"lr": 1}}, "learning_rate": 2}, "learning_rate says 2.0, but optimizer_conf"),
        ({"optimizer_config": {"adam": {"lr": 1}}, "lr_scheduler_type": "linear"}, "lr_scheduler_type says linear"),
        ({"optimizer_config": "absent.yaml"}, "cannot read absent.yaml: No such file"),
        ({"lr_groups": {"(": 2}}, "not a regular expression"),
    ],
)
def test_mistakes_fail_at_once_and_name_the_setting(flags, message):
    with pytest.raises(ValueError, match=message):
        arguments(**flags)


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("sgd: {lr: 1}\nsgd: {}", 'line 2: .*key "sgd"')])
def test_an_empty_config_file_or_a_duplicate_key(tmp_path, text, message):
    (tmp_path / "o.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        arguments(optimizer_config=str(tmp_path / "o.yaml"))


@pytest.mark.parametrize(("flags", "rate"), [({}, 1e-6), ({"learning_rate": 3e-4}, 3e-4)])
def test_saprots_switch_keeps_the_optimizers_rate(flags, rate):
    args = arguments(**flags, **esm2(on_use=False, init_lr=1e-6, max_lr=4e-4, last_epoch=-1, verbose=False))
    schedule = args.plan().curve()
    assert [schedule(step) for step in (0, 50, 100)] == [rate] * 3


copies = pytest.mark.parametrize(
    "copy",
    [
        lambda args: args,
        lambda args: pickle.loads(pickle.dumps(args)),
        dataclasses.replace,
        lambda args: HfArgumentParser(type(args)).parse_dict(json.loads(args.to_json_string()), True)[0],
    ],
    ids=["itself", "pickle", "replace", "json"],
)


@copies
@pytest.mark.parametrize(("length", "steps"), [("2 epochs", [10, 4]), ("1k tokens", [7, 7]), ("3", [3, 3])])
def test_a_length_keeps_its_unit_after_a_run_and_in_a_copy(tmp_path, copy, length, steps):
    first = make_trainer(tmp_path, max_steps=length, tokens_per_step=150)
    assert first.train().global_step == first.args.max_steps == steps[0]
    second = Trainer(tiny_model(), copy(first.args), train_dataset=examples(8))
    assert second.train().global_step == steps[1]


@copies
def test_pretraining_arguments_keep_their_meaning_in_a_copy(copy):
    args = PretrainArguments(train_file=["a"], max_steps="2 epochs", save_strategy="epoch", torch_compile=True)
    args.fill_from(args.plan().with_record(steps_per_epoch=Fraction(15, 2)))
    assert (args.max_steps, args.save_steps, args.learning_rate) == (15, 8, 2e-3)
    args = copy(args)
    args.model_size = "8M"
    args.fill_from(args.plan().with_record(steps_per_epoch=Fraction(20)))
    assert (args.max_steps, args.save_steps, args.learning_rate, args.compile_layers) == (40, 20, 4e-4, True)


@copies
def test_a_copy_knows_which_flags_were_given(copy):
    args = copy(arguments(optim="radam", max_steps=100_000, **esm2(peak_lr=4e-4, **KWARGS)))
    assert (args.optim, resolved(args)) == ("radam", CLEAN)
    args.lr_scheduler_kwargs = {"peak_lr": 1e-3}
    assert args.plan().flags.learning_rate == 1e-3
    args.learning_rate = 4e-4
    with pytest.raises(ValueError, match="give only one"):
        args.plan()


def test_the_setters_know_our_names():
    args = (
        arguments().set_optimizer("radam", learning_rate=4e-4, beta2=0.98).set_lr_scheduler("esm2", max_steps=100_000)
    )
    args.lr_scheduler_kwargs = KWARGS
    assert (args.plan().optimizer.settings["betas"], resolved(args)) == ((0.9, 0.98), CLEAN)
    for setter, typo in ((args.set_optimizer, "radan"), (args.set_lr_scheduler, "esm")):
        with pytest.raises(ValueError, match="Did you mean"):
            setter(typo)


def test_help_lists_our_names():
    text = HfArgumentParser(TrainingArguments).format_help()
    assert "radam_8bit" in text and "tanh_restarts" in text and "written_flags" not in text


def test_a_switch_needs_no_value_on_the_command_line():
    line = "--use_cpu --load_best_model_at_end --eval_strategy steps"
    [args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(line.split())
    assert args.load_best_model_at_end is True


def test_a_derived_class_has_its_own_defaults(tmp_path):
    @dataclasses.dataclass
    class Derived(TrainingArguments):
        learning_rate: float = 0.02
        max_steps: int = 2
        max_length: "int | None" = 512

    trainer = make_trainer(tmp_path, classes=(Trainer, Derived), max_steps=2, max_length=None)
    trainer.train()
    assert trainer.rates.first == [0.02, 0.01] and trainer.args.max_length is None
    assert Derived(use_cpu=True, **esm2(peak_lr=0.5)).learning_rate == 0.5


def test_a_length_of_minus_one_can_be_assigned(tmp_path):
    trainer = make_trainer(tmp_path, num_train_epochs=1)
    trainer.args.max_steps = -1
    assert trainer.train().global_step == 5


def test_a_mixin_listed_last_is_refused():
    with pytest.raises(TypeError, match="before its other bases"):
        type("Wrong", (transformers.TrainingArguments, ArgumentsMixin), {})


def test_importing_loads_no_library_and_using_patches_none():
    code = """
import sys, hf_lr_extras
assert not {"torch", "transformers", "pydantic", "numpy"} & sys.modules.keys()
import torch, transformers
from transformers import trainer_utils, training_args, optimization
watched = (transformers.Trainer, transformers.TrainingArguments, torch.optim.Optimizer, torch.optim.AdamW, optimization,
           trainer_utils.SchedulerType, training_args.OptimizerNames, transformers.EsmForMaskedLM)
before = [dict(vars(thing)) for thing in watched]
from hf_lr_extras import *
import hf_lr_extras.esm.pretraining.run
assert before == [dict(vars(thing)) for thing in watched]
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
