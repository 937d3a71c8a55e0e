"""A resumed Trainer takes every flag that is left out from its checkpoint."""

import dataclasses
import random

import pytest
import torch
import transformers
from transformers import HfArgumentParser

from hf_lr_extras import AdamW, Trainer, TrainingArguments
from hf_lr_extras.scheduler import unwrap
from tests.helpers import Rates, StopAt, examples, make_trainer, random_masks, read_json, same_weights, tiny_model

RUN = {"optim": "radam", "learning_rate": 0.01, "lr_scheduler_type": "warmup_cosine", "warmup_steps": 2, "seed": 3}
RUN |= {"lr_scheduler_kwargs": {"min_lr": 0.004}, "weight_decay": 0.1, "adam_beta2": 0.9, "lr_groups": {"cls": 2}}
RUN |= {"max_grad_norm": 0.1, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 8}
RUN |= {"save_steps": 2, "save_total_limit": 0, "data_seed": 5}


def trained(folder, resume=None, stop=None, library=None, **flags):
    classes = (library.Trainer, library.TrainingArguments) if library else (Trainer, TrainingArguments)
    args = classes[1](str(folder), use_cpu=True, disable_tqdm=True, **flags)
    trainer = classes[0](tiny_model(), args, random_masks, examples(), callbacks=[rates := Rates(), StopAt(stop)])
    trainer.train(resume if resume in (None, True) else str(resume))
    trainer.rates = rates
    return trainer


@pytest.mark.parametrize("seed", range(4))
def test_a_chain_with_random_flags_left_out_ends_as_one_with_every_flag_repeated(tmp_path, seed):
    def chain(root, repeated):
        trained(root / "run", stop=3, **RUN)
        trained(root / "run", True, **repeated(RUN))
        trained(root / "run", True, **repeated(RUN) | {"max_steps": 10, "weight_decay": 0.0})
        now = RUN | {"max_steps": 10, "weight_decay": 0.0}
        trained(root / "branch", root / "run/checkpoint-10", **repeated(now) | {"max_steps": 12, "adam_beta1": 0.8})
        now |= {"max_steps": 12, "adam_beta1": 0.8}
        trained(root / "cooled", root / "branch/checkpoint-12", stop=14, **repeated(now), cooldown=4)
        return trained(root / "cooled", True, **repeated(now | {"cooldown": 4}))

    draw = random.Random(seed)
    forgetful = chain(tmp_path / "a", lambda flags: {k: v for k, v in flags.items() if draw.random() < seed / 6})
    careful = chain(tmp_path / "b", lambda flags: flags)
    assert forgetful.state.global_step == 16 and same_weights(forgetful.model, careful.model)
    saved = [sorted(path.relative_to(root) for path in root.glob("*/checkpoint-*")) for root in tmp_path.iterdir()]
    assert saved[0] == saved[1] and len(saved[0]) == 9


@pytest.mark.parametrize("through", ["python", "parser"])
def test_a_typed_default_wins_and_is_logged(tmp_path, caplog, through):
    trained(tmp_path, stop=4, **RUN | {"save_total_limit": 1})
    words = f"--output_dir {tmp_path} --use_cpu --weight_decay 0 --max_grad_norm 1 --save_total_limit 0"
    args = TrainingArguments(tmp_path, use_cpu=True, weight_decay=0.0, max_grad_norm=1.0, save_total_limit=None)
    [args] = (
        HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words.split())
        if through == "parser"
        else [args]
    )
    trainer = Trainer(tiny_model(), args, train_dataset=examples())
    trainer.train(True)
    group = trainer.optimizer.param_groups[0]
    assert (group["weight_decay"], group["betas"], args.max_grad_norm) == (0, (0.9, 0.9), 1)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 3
    assert "weight_decay was 0.1 and is now 0.0" in caplog.text and "adam_beta2=0.9" in caplog.text


def test_settings_of_the_old_schedule_lapse_and_a_new_peak_wins_over_the_old_flag(tmp_path):
    trained(tmp_path / "run", **RUN)
    start = tmp_path / "run/checkpoint-4"
    assert trained(tmp_path / "a", start, lr_scheduler_type="constant").rates.first == [0.01] * 4
    peak = {"lr_scheduler_type": "warmup_constant", "lr_scheduler_kwargs": {"peak_lr": 0.5}}
    assert trained(tmp_path / "b", start, **peak).rates.first == [0.5] * 4


def test_a_stock_checkpoint_gives_its_flags_too(tmp_path):
    flags = {"learning_rate": 0.01, "weight_decay": 0.1, "adam_beta2": 0.9, "lr_scheduler_type": "cosine"}
    stock = trained(
        tmp_path, library=transformers, save_steps=5, num_train_epochs=2, per_device_train_batch_size=4, **flags
    )
    assert same_weights(trained(tmp_path / "ours", tmp_path / "checkpoint-5").model, stock.model)


def test_what_cannot_be_taken_over_is_named(tmp_path, caplog):
    trained(tmp_path, stop=2, label_smoothing_factor=0.1, **RUN)
    trained(tmp_path, True)
    assert "The run had label_smoothing_factor=0.1, which this trainer cannot apply" in caplog.text


def test_the_same_arguments_start_a_new_run_with_their_own_defaults(tmp_path):
    trained(tmp_path, stop=2, **RUN)
    trainer = trained(tmp_path, True)
    trainer.train()
    args = trainer.args
    assert (args.learning_rate, args.weight_decay, args.save_steps, trainer.state.global_step) == (5e-5, 0, 500, 9)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", transformers.training_args.OptimizerNames.ADAMW_TORCH_FUSED])
def test_a_copy_gets_the_optimizer_that_was_asked_for(optim):
    def optimizer_of(args):
        return type(unwrap(Trainer(tiny_model().bfloat16(), args).create_optimizer()))

    args = TrainingArguments("unused", use_cpu=True)
    assert optimizer_of(dataclasses.replace(args, optim=optim)) is torch.optim.AdamW
    assert optimizer_of(dataclasses.replace(args, seed=1)) is AdamW
    args.optim = optim
    assert optimizer_of(args) is torch.optim.AdamW


def test_the_record_lies_beside_the_model_but_never_replaces_a_users_file(tmp_path):
    trainer = make_trainer(tmp_path, weight_decay=0.1, hub_token="secret")
    trainer.train()
    assert read_json(tmp_path, "trainer_state.json")["global_step"] == 10  # No checkpoint was saved.
    trainer.save_model()
    assert read_json(tmp_path, "run.json")["typed"]["weight_decay"] == 0.1
    assert "secret" not in (tmp_path / "run.json").read_text()
    (tmp_path / "run.json").write_text("{}")
    trainer.save_model()
    assert read_json(tmp_path, "run.json") == {}


def test_what_follows_from_a_typed_flag_is_not_overridden_and_no_stale_best_model_is_loaded(tmp_path):
    def resumed(name, start, **flags):
        args = TrainingArguments(tmp_path / name, use_cpu=True, disable_tqdm=True, **flags)
        trainer = Trainer(tiny_model(), args, None, examples(), examples(4))
        trainer.train(start and str(tmp_path / start))
        return trainer

    resumed("plain", None, max_steps=2, save_steps=2, learning_rate=0.01)
    best = resumed(
        "best", "plain/checkpoint-2", max_steps=6, logging_steps=2, eval_strategy="steps", load_best_model_at_end=True
    )
    assert [entry["step"] for entry in best.state.log_history if "eval_loss" in entry] == [4, 6]
    assert best.state.best_model_checkpoint is not None
    for off in ({"eval_strategy": "no"}, {"save_strategy": "no"}):
        model = resumed("off", "best/checkpoint-6", max_steps=9, **off).model
        assert not same_weights(model, best.model)


def test_a_peak_in_the_old_schedules_settings_outlives_them(tmp_path, caplog):
    trained(tmp_path, stop=2, max_steps=4, lr_scheduler_type="esm2", lr_scheduler_kwargs={"peak_lr": 0.01})
    assert trained(tmp_path, True, lr_scheduler_type="constant").rates.first == [0.01] * 2
    assert "lr_scheduler_kwargs={'peak_lr': 0.01} no longer applies" in caplog.text


def test_a_subclasss_default_length_holds(tmp_path):
    short = dataclasses.make_dataclass("Short", [("max_steps", int, 3)], bases=(TrainingArguments,))
    args = short(tmp_path, use_cpu=True, save_strategy="no")
    assert Trainer(tiny_model(), args, None, examples()).train().global_step == 3


@dataclasses.dataclass
class OwnDefaults(TrainingArguments):
    learning_rate: float = 1e-3
    warmup_steps: int = dataclasses.field(default=4, metadata={"help": "Ours."})
    rows_per_step: int = 16

    def __post_init__(self):
        self.gradient_accumulation_steps = self.rows_per_step // self.per_device_train_batch_size
        super().__post_init__()


def test_a_subclass_reads_defaults_and_its_own_yield_to_the_run_unless_they_are_typed(tmp_path):
    def rates(folder, start=None, **flags):
        args = OwnDefaults(tmp_path / folder, use_cpu=True, disable_tqdm=True, **flags)
        Trainer(tiny_model(), args, None, examples(), callbacks=[seen := Rates()]).train(start)
        assert args.gradient_accumulation_steps == 2
        return seen.first

    first = rates("run", learning_rate=0.1, lr_scheduler_type="esm2", max_steps=4, save_steps=2)
    assert first == pytest.approx([0, 0.025, 0.05, 0.075])
    start = str(tmp_path / "run/checkpoint-2")
    assert rates("kept", start) == first[2:]
    assert rates("typed", start, learning_rate=1e-3) == pytest.approx([5e-4, 7.5e-4])
