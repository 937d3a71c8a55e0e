"""Other trainers, wrappers and loops. Each reads the rates that the updates used."""

import json
from types import SimpleNamespace

import pytest
import transformers

from hf_lr_extras import ArgumentsMixin, RAdam, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerMixin
from hf_lr_extras.esm.model.loading import build_tokenizer
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.trainer import deepspeed_launch, engines
from tests.helpers import Stream, examples, make_trainer, same_weights, tiny_model
from tests.trainer.test_arguments import arguments

FLAGS = {"optim": "radam", "lr_scheduler_type": "warmup_linear", "learning_rate": 0.01, "warmup_steps": 2}
FLAGS["max_steps"] = 6
RATES = pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])


def check(trainer):
    trainer.train()
    assert trainer.rates.first == RATES
    assert isinstance(unwrap(trainer.optimizer), RAdam)


def test_seq2seq(tmp_path):
    config = transformers.T5Config(vocab_size=33, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, classes = transformers.T5ForConditionalGeneration(config), (Seq2SeqTrainer, Seq2SeqTrainingArguments)
    trainer = make_trainer(tmp_path, model, classes=classes, predict_with_generate=True, **FLAGS)
    check(trainer)
    assert len(trainer.predict(examples(3), max_new_tokens=2).predictions) == 3


def test_trl_keeps_its_own_defaults_and_resumes_exactly(tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Config(ArgumentsMixin, trl.SFTConfig):
        __qualname__ = "Config"

    monkeypatch.setitem(globals(), "Config", Config)  # A checkpoint pickles the arguments.

    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    assert Config("unused", use_cpu=True).learning_rate == trl.SFTConfig("unused", use_cpu=True).learning_rate != 5e-5
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in examples()]})
    parts = {"train_dataset": data, "processing_class": build_tokenizer()}
    flags = FLAGS | {"bf16": False, "save_strategy": "steps", "save_steps": 4}
    whole, resumed = (make_trainer(tmp_path, tiny_model("gpt2"), parts, (SFTTrainer, Config), **flags) for _ in "ab")
    check(whole)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert resumed.rates.first == whole.rates.first[4:] and same_weights(whole.model, resumed.model)


def test_trl_given_plain_arguments_does_not_drop_our_flags_silently():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"input_ids": [[4, 5]]})
    with pytest.raises(TypeError, match=r"SFTConfig.*optimizer_config"):
        trl.SFTTrainer(tiny_model("gpt2"), arguments(), train_dataset=data, processing_class=build_tokenizer())


def test_lora_with_a_higher_rate_for_b_resumes_exactly(tmp_path):
    peft = pytest.importorskip("peft")

    def build():
        model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["query", "value"]))
        return make_trainer(tmp_path, model, lr_groups={"lora_B": 16}, save_strategy="steps", save_steps=4, **FLAGS)

    whole, resumed = build(), build()
    check(whole)
    assert [rates[-1] / 16 for rates in whole.rates.groups] == RATES
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert same_weights(whole.model, resumed.model)


def test_every_search_trial_has_its_own_fresh_curve(tmp_path):
    optuna = pytest.importorskip("optuna")
    grid = {"learning_rate": [0.01, 0.02], "lr_scheduler_type": ["warmup_linear", "linear_ramp_to_constant"]}
    trainer = make_trainer(tmp_path, trainer={"model_init": lambda: tiny_model(), "eval_dataset": examples(4)}, **FLAGS)
    trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, values) for name, values in grid.items()},
        n_trials=4,
        backend="optuna",
        sampler=optuna.samplers.GridSampler(grid),
    )
    shapes = [0.5, 1, 1, 0.75, 0.5, 0.25], [0, 0.5, 1, 1, 1, 1]
    expected = sorted([peak * share for share in shape] for peak in grid["learning_rate"] for shape in shapes)
    used = sorted(trainer.rates.first[start : start + 6] for start in range(0, 24, 6))
    assert used == [pytest.approx(rates) for rates in expected]


def test_a_smaller_batch_after_running_out_of_memory_gets_its_own_curve(tmp_path):
    def limit(module, args, kwargs):
        if len(kwargs["input_ids"]) > 4:
            raise RuntimeError("CUDA out of memory.")

    model = tiny_model()
    model.register_forward_pre_hook(limit, with_kwargs=True)
    flags = FLAGS | {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 6}
    check(make_trainer(tmp_path, model, {"train_dataset": examples(24)}, auto_find_batch_size=True, **flags))


def test_an_iterable_dataset_resumes_exactly_but_has_no_epochs(tmp_path):
    def build(**flags):
        flags = FLAGS | {"save_strategy": "steps", "save_steps": 3} | flags
        return make_trainer(tmp_path, trainer={"train_dataset": Stream(16)}, **flags)

    whole, resumed = build(), build()
    check(whole)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert same_weights(whole.model, resumed.model)
    with pytest.raises(ValueError, match="'1 epoch', which needs the steps per epoch"):
        build(warmup_steps="1 epoch").train()


def deepspeed(**config):
    return SimpleNamespace(distributed_type="DEEPSPEED", deepspeed_plugin=SimpleNamespace(deepspeed_config=config))


@pytest.mark.parametrize(
    ("flags", "state", "message"),
    [
        ({"optim": "radam"}, deepspeed(optimizer={}), "'optimizer' section would override"),
        ({"lr_scheduler_type": "esm2"}, deepspeed(scheduler={}), "'scheduler' section would override"),
        ({"optim": "radam_8bit"}, deepspeed(), "cannot be sharded"),
        (
            {"optim": "radam_8bit"},
            SimpleNamespace(distributed_type="FSDP", fsdp_plugin=SimpleNamespace(fsdp_version=1)),
            "cannot be sharded",
        ),
    ],
)
def test_an_engine_that_would_ignore_the_flags_is_refused(flags, state, message):
    with pytest.raises(ValueError, match=message):
        engines.check_engine(arguments(**flags).plan(), state)


def test_fsdp_that_would_silently_be_ddp_is_refused(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ValueError, match="FSDP was asked for"):
        trainer.train()


@pytest.mark.parametrize(
    ("config", "launched", "precision"),
    [
        ({"bf16": {"enabled": "auto"}}, None, None),
        ({"bf16": {"enabled": "auto"}}, "bf16", "bf16"),
        ({"bf16": {"enabled": True}}, None, "bf16"),
        ({"bf16": {"enabled": False}}, None, "no"),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": True}}, None, "fp16"),
    ],
)
def test_deepspeed_decides_the_precision_unless_it_says_auto(tmp_path, monkeypatch, config, launched, precision):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    if launched:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    assert {deepspeed_launch.precision(each) for each in (config, str(tmp_path / "ds.json"))} == {precision}
