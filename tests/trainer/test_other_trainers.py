"""Our mixins on the real trainers of sentence-transformers and TRL: trained, stopped and resumed."""

import datasets
import pytest
import torch
import transformers

from hf_lr_extras import ArgumentsMixin, Muon, RAdam, Trainer, TrainerMixin, TrainingArguments
from hf_lr_extras.esm.model.loading import build_tokenizer
from hf_lr_extras.scheduler import unwrap
from tests.helpers import make_trainer, same_weights, tiny_model

FLAGS = {"lr_scheduler_type": "warmup_linear", "learning_rate": 0.01, "max_steps": 6, "bf16": False}
FLAGS |= {"save_strategy": "steps", "save_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SHAPE = [0.5, 1, 1, 0.75, 0.5, 0.25]
TEXTS = ["MKT", "MKTAY", "GGA", "LLVAG", "MAG", "KKTA", "YYA", "AGVL"]


@pytest.fixture
def mixed(monkeypatch):
    def mix(trainer, arguments):
        config = type("Config", (ArgumentsMixin, arguments), {"__module__": __name__})
        monkeypatch.setitem(globals(), "Config", config)  # A checkpoint pickles the arguments.
        return type("Mixed", (TrainerMixin, trainer), {}), config

    return mix


def train_and_resume(build, folder):
    whole, resumed = build(), build()
    whole.train()
    resumed.train(str(folder / "checkpoint-4"))
    assert resumed.rates.groups == whole.rates.groups[4:] and same_weights(whole.model, resumed.model)
    return whole


@pytest.mark.parametrize("optim", [None, "radam", "muon"])
def test_sentence_transformers_with_its_own_rates_and_warm_up(tmp_path, mixed, optim):
    library = pytest.importorskip("sentence_transformers")
    tiny_model().bert.save_pretrained(tmp_path / "start")
    build_tokenizer().save_pretrained(tmp_path / "start")
    classes = mixed(library.SentenceTransformerTrainer, library.SentenceTransformerTrainingArguments)
    data = datasets.Dataset.from_dict({"first": TEXTS, "second": TEXTS[::-1], "score": [0.1, 0.9] * 4})

    def build():
        torch.manual_seed(0)
        model = library.SentenceTransformer(str(tmp_path / "start"), device="cpu")
        flags = FLAGS | {"learning_rate_mapping": {"embeddings": 0.05}, "warmup_ratio": 0.3, "optim": optim}
        flags["lr_scheduler_kwargs"] = {"peak_lr": 0.01}
        return make_trainer(tmp_path, model, {"train_dataset": data}, classes, **flags)

    trainer = train_and_resume(build, tmp_path)
    assert type(unwrap(trainer.optimizer)) is {None: torch.optim.AdamW, "radam": RAdam, "muon": Muon}[optim]
    names = {param: name for name, param in trainer.model.named_parameters()}
    for number, group in enumerate(trainer.optimizer.param_groups):
        for peak in {0.05 if "embeddings" in names[param] else 0.01 for param in group["params"]}:
            assert [rates[number] / peak for rates in trainer.rates.groups] == pytest.approx(SHAPE)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward"])
@pytest.mark.parametrize("optim", ["radam", "muon"])
def test_trl(tmp_path, mixed, name, optim):
    trl = pytest.importorskip("trl")
    classes = mixed(getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"))
    pairs = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}
    data = datasets.Dataset.from_dict({"text": TEXTS} if name == "SFT" else pairs)

    def build(**flags):
        model, tokenizer = tiny_model("gpt2"), build_tokenizer()
        model.config.update({"pad_token_id": 1, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "num_labels": 1})
        model = (
            transformers.GPT2ForSequenceClassification(model.config) if name == "Reward" else type(model)(model.config)
        )
        parts = {"train_dataset": data, "processing_class": tokenizer}
        parts |= {"ref_model": tiny_model("gpt2").eval()} if name == "DPO" else {}
        flags = FLAGS | {"optim": optim, "warmup_steps": 2, "logging_strategy": "steps", "logging_steps": 1} | flags
        return make_trainer(tmp_path, model, parts, classes, **flags)

    trainer = train_and_resume(build, tmp_path)
    assert [rate / 0.01 for rate in trainer.rates.first] == pytest.approx(SHAPE)
    unsplit = build(per_device_train_batch_size=4, gradient_accumulation_steps=1, max_steps=2, save_strategy="no")
    unsplit.train()
    for key in ("loss", "grad_norm"):
        assert trainer.state.log_history[0][key] == pytest.approx(unsplit.state.log_history[0][key], rel=1e-4)


def test_a_trainer_with_an_optimizer_of_its_own_keeps_it_and_refuses_ours(tmp_path):
    class Theirs(transformers.Trainer):
        @staticmethod
        def get_optimizer_cls_and_kwargs(args, model=None):
            return torch.optim.RMSprop, {"lr": args.learning_rate}

    classes = type("Mixed", (TrainerMixin, Theirs), {}), TrainingArguments
    assert (
        type(make_trainer(tmp_path, tiny_model().bfloat16(), classes=classes).create_optimizer()) is torch.optim.RMSprop
    )
    with pytest.raises(ValueError, match="always uses RMSprop"):
        make_trainer(tmp_path, classes=classes, optim="radam").train()
    assert Trainer.get_optimizer_cls_and_kwargs(TrainingArguments("out", optim="radam", use_cpu=True))[0] is RAdam


@pytest.mark.parametrize("name", ["reduce_lr_on_plateau", "constant"])
def test_a_stock_schedule_without_a_warm_up_logs_none(tmp_path, caplog, name):
    flags = {"lr_scheduler_type": name, "warmup_steps": 5, "eval_strategy": "epoch", "max_steps": 2}
    trainer = make_trainer(tmp_path, trainer={"eval_dataset": [{"input_ids": [4], "labels": [4]}]}, **flags)
    trainer.train()
    assert trainer.rates.first == [5e-5] * 2
    assert "warmup_steps=0" in caplog.text and "warmup_steps has no effect" in caplog.text


@pytest.mark.parametrize("length", ["40%", 0.4, "0.8 epochs", "4"])
def test_a_stock_schedules_settings_take_lengths(tmp_path, length):
    settings = {"num_decay_steps": length, "decay_type": "linear"}
    trainer = make_trainer(tmp_path, lr_scheduler_type="warmup_stable_decay", lr_scheduler_kwargs=settings)
    trainer.train()
    assert [rate / 5e-5 for rate in trainer.rates.first] == pytest.approx([1] * 7 + [0.75, 0.5, 0.25])
