"""Stopping and resuming."""

import os
import shutil
import signal

import pytest
import torch
import transformers

from hf_lr_extras.trainer import checkpoints
from tests.helpers import SCHEDULES, examples, make_trainer, random_masks, same_weights, tiny_model

SAVING = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2, "weight_decay": 0.1}
STOCK = (transformers.Trainer, transformers.TrainingArguments)


def check_resume(folder, model=tiny_model, starts=(7,), **flags):
    flags = {**SAVING, "max_steps": 12, "trainer": {"data_collator": random_masks}, **flags}
    whole = make_trainer(folder, model(), **flags)
    whole.train()
    for start in starts:
        resumed = make_trainer(folder / "resumed", model(), **{**flags, "save_strategy": "no"})
        resumed.train(str(folder / f"checkpoint-{start}"))
        assert resumed.rates.groups == whole.rates.groups[start:]
        assert same_weights(resumed.model, whole.model), start


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("kind", ["bert", "gpt2", "esm"])
def test_every_schedule_resumes_exactly(tmp_path, name, kind):
    flags = {"lr_scheduler_type": name, "lr_scheduler_kwargs": SCHEDULES[name], "save_steps": 7}
    check_resume(tmp_path, lambda: tiny_model(kind), optim="radam", **flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"optim": "adam"},
        {"optim": "radam_8bit"},
        {"optim": "adamw_torch", "lr_scheduler_type": "cosine", "warmup_steps": 2},
        {"optimizer_config": {"sgd": {"lr": 1e-2, "momentum": 0.9}}},
        {"optimizer_config": {"adagrad": {"lr": 1e-2}}},
        {"optim": "radam", "lr_groups": {"bias": {"name": "esm2"}}, "layerwise_lr_decay": 0.8},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bert", "gpt2", "esm"])
def test_every_optimizer_resumes_exactly(tmp_path, flags, kind):
    check_resume(tmp_path, lambda: tiny_model(kind), save_steps=7, **flags)


@pytest.mark.parametrize("optim", ["radam", "radam_8bit"])
def test_bf16_weights_resume_exactly(tmp_path, optim, device):
    check_resume(tmp_path, lambda: tiny_model("esm").bfloat16(), optim=optim, use_cpu=device == "cpu")


@pytest.mark.parametrize("accumulation", [1, 2])
def test_random_masks_resume_exactly_at_every_place_in_an_epoch(tmp_path, accumulation):
    check_resume(tmp_path, starts=range(1, 8), optim="radam", gradient_accumulation_steps=accumulation)


def test_a_stock_checkpoint_with_renamed_keys_resumes_exactly(tmp_path):
    stock = make_trainer(tmp_path, tiny_model("esm"), classes=STOCK, **SAVING)
    stock.train()
    ours = make_trainer(tmp_path / "ours", tiny_model("esm"), **SAVING)
    ours.train(str(tmp_path / "checkpoint-4"))
    assert same_weights(ours.model, stock.model)


def test_the_stock_trainer_resumes_our_checkpoint(tmp_path):
    ours = make_trainer(tmp_path, tiny_model("gpt2"), **SAVING)
    ours.train()
    stock = make_trainer(tmp_path / "stock", tiny_model("gpt2"), classes=STOCK, **SAVING)
    stock.train(str(tmp_path / "checkpoint-4"))
    assert same_weights(ours.model, stock.model)


def test_the_best_model_is_loaded_with_its_renamed_keys(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(
        tmp_path, tiny_model("esm"), {"eval_dataset": examples(4)}, save_total_limit=2, **SAVING, **best
    )
    trainer.train()
    assert trainer.state.best_global_step < 10
    assert same_weights(trainer.model, type(trainer.model).from_pretrained(trainer.state.best_model_checkpoint))
    assert {p.name for p in tmp_path.iterdir()} == {f"checkpoint-{trainer.state.best_global_step}", "checkpoint-10"}


@pytest.mark.parametrize("name", ["constant", "warmup_constant", "reduce_lr_on_plateau"])
def test_new_settings_win_from_the_first_resumed_update(tmp_path, caplog, name):
    flags = {**SAVING, "lr_scheduler_type": name, "optim": "radam", "trainer": {"eval_dataset": examples(4)}}
    flags |= {"eval_strategy": "steps", "eval_steps": 100}
    make_trainer(tmp_path, **{**flags, "learning_rate": 1e-3}, max_steps=2).train()
    flags |= {"learning_rate": 1e-4, "weight_decay": 0.3, "adam_beta2": 0.9}
    resumed = make_trainer(tmp_path, **flags, max_steps=4, resume_from_checkpoint="true")
    resumed.train()
    assert resumed.rates.first == pytest.approx([1e-4, 1e-4], rel=1e-12)
    assert [(g["weight_decay"], g["betas"]) for g in resumed.optimizer.param_groups] == [
        (0.3, (0.9, 0.9)),
        (0, (0.9, 0.9)),
    ]
    assert "rate 0.0001; it would have been 0.001" in caplog.text


@pytest.mark.parametrize("names", [("linear", "linear"), ("warmup_linear", "linear"), ("linear", "warmup_linear")])
def test_a_finished_run_continues_on_a_longer_curve(tmp_path, names):
    flags = {**SAVING, "learning_rate": 1e-3}
    make_trainer(tmp_path, lr_scheduler_type=names[0], max_steps=4, **flags).train()
    longer = make_trainer(tmp_path, lr_scheduler_type=names[1], max_steps=8, **flags)
    longer.train(True)
    assert longer.rates.first == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4], rel=1e-12)


def test_a_state_that_would_be_misread_is_refused(tmp_path):
    make_trainer(tmp_path, lr_groups={"query": 2}, max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match="other parameter groups"):
        make_trainer(tmp_path, lr_groups={"key": 2}, **SAVING).train(True)
    with pytest.raises(ValueError, match="sgd cannot continue"):
        make_trainer(tmp_path, lr_groups={"query": 2}, optim="sgd", **SAVING).train(True)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("classes", [{}, {"classes": STOCK}], ids=["ours", "stock"])
@pytest.mark.parametrize("harm", [os.remove, cut])
@pytest.mark.parametrize(
    "file", ["optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json", "rng_state.pth"]
)
def test_a_broken_checkpoint_is_skipped_and_is_an_error_if_named(tmp_path, caplog, classes, harm, file):
    first = make_trainer(tmp_path, max_steps=3, **classes, **SAVING)
    first.train()
    harm(tmp_path / "checkpoint-3" / file)
    again = make_trainer(tmp_path, max_steps=3, **SAVING)
    with pytest.raises(ValueError, match="cannot resume from"):
        again.train(str(tmp_path / "checkpoint-3"))
    again.train(True)
    assert "Skipping" in caplog.text and len(again.rates.first) == 1
    assert same_weights(again.model, first.model)


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    save = torch.save

    def fill_up(value, file):
        if str(file).endswith("checkpoint-3/scheduler.pt"):
            raise OSError(28, "No space left on device")
        save(value, file)

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(OSError, match="No space"):
        make_trainer(tmp_path, save_total_limit=1, **SAVING).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert checkpoints.defect(tmp_path / "checkpoint-2") is None


def test_saving_a_step_again_keeps_the_old_copy_until_the_new_one_is_whole(tmp_path):
    make_trainer(tmp_path, max_steps=1, **SAVING).train()
    checkpoints.begin(tmp_path / "checkpoint-1")
    assert [checkpoints.defect(folder) for folder in checkpoints.newest_first(tmp_path)] == [
        "its save was interrupted",
        None,
    ]


def test_rotation_prefers_whole_checkpoints(tmp_path):
    make_trainer(tmp_path, max_steps=2, **SAVING).train()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-9")
    cut(tmp_path / "checkpoint-9" / "optimizer.pt")
    checkpoints.rotate(tmp_path / "checkpoint-2", 2, None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("event", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("step", [1, 2])
def test_sigterm_saves_at_a_step_boundary_and_resumes_exactly(tmp_path, jit, event, step):
    def terminate(self, args, state, control, **kwargs):
        if state.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    flags = {**SAVING, "save_steps": 100, "gradient_accumulation_steps": 2, "eval_strategy": "epoch", "optim": "radam"}
    flags["trainer"] = {"data_collator": random_masks, "train_dataset": examples(24), "eval_dataset": examples(4)}
    whole = make_trainer(tmp_path / "whole", **flags)
    whole.train()
    handler = signal.getsignal(signal.SIGTERM)
    stopped = make_trainer(tmp_path, enable_jit_checkpoint=jit, **flags)
    stopped.add_callback(type("Terminate", (transformers.TrainerCallback,), {event: terminate}))
    if jit:
        stopped.train()
    else:
        with pytest.raises(SystemExit, match="143"):
            stopped.train()
    assert stopped.state.global_step == step + (event != "on_step_end")
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = make_trainer(tmp_path, **flags)
    resumed.train(True)
    assert len(resumed.rates.first) == 10 - stopped.state.global_step
    assert same_weights(resumed.model, whole.model)
