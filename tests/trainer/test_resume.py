"""Stopping and resuming."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers

from hf_lr_extras.trainer.checkpoints import store
from tests.helpers import ROOT, SCHEDULES, StopAt, examples, make_trainer, random_masks, same_weights, tiny_model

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
        {"optim": "adamw", "optim_args": "state_bits=8"},
        {"optim": "muon", "lr_groups": {"value|c_attn": 2}, "layerwise_lr_decay": 0.8},
        {"optim": "adamw_torch", "lr_scheduler_type": "cosine", "warmup_steps": 2},
        {"optimizer_config": {"sgd": {"lr": 1e-2, "momentum": 0.9}}},
        {"optimizer_config": {"adagrad": {"lr": 1e-2}}},
        {"optim": "radam", "lr_groups": {"bias": {"name": "esm2"}}, "layerwise_lr_decay": 0.8},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bert", "gpt2", "esm"])
def test_every_optimizer_resumes_exactly(tmp_path, flags, kind, device):
    check_resume(tmp_path, lambda: tiny_model(kind), save_steps=7, use_cpu=device == "cpu", **flags)


@pytest.mark.parametrize("optim", ["radam", "radam_8bit", "muon", "adam", None])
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
@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json"])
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
    assert store.defect(tmp_path / "checkpoint-2") is None


def test_saving_a_step_again_keeps_the_old_copy_until_the_new_one_is_whole(tmp_path):
    make_trainer(tmp_path, max_steps=1, **SAVING).train()
    store.begin(tmp_path / "checkpoint-1")
    assert [store.defect(folder) for folder in store.newest_first(tmp_path)] == [
        "its save was interrupted",
        None,
    ]


def test_rotation_prefers_whole_checkpoints(tmp_path):
    make_trainer(tmp_path, max_steps=2, **SAVING).train()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-9")
    cut(tmp_path / "checkpoint-9" / "optimizer.pt")
    store.rotate(tmp_path / "checkpoint-2", 2, None)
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


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip, cut, os.remove])
def test_damage_to_any_file_is_found(tmp_path, harm):
    first = make_trainer(tmp_path, max_steps=2, **SAVING)
    first.train()
    for file in list((tmp_path / "checkpoint-2").iterdir()):
        content = file.read_bytes()
        harm(file)
        assert store.defect(file.parent), file.name
        file.write_bytes(content)
    assert store.defect(tmp_path / "checkpoint-2") is None
    harm(tmp_path / "checkpoint-2" / "model.safetensors")
    again = make_trainer(tmp_path, max_steps=2, **SAVING)
    again.train(True)
    assert len(again.rates.first) == 1 and same_weights(again.model, first.model)


def test_a_damaged_best_model_is_not_loaded(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(tmp_path, trainer={"eval_dataset": examples(4)}, max_steps=3, **SAVING, **best)
    trainer.rates.on_save = lambda *_, **__: flip(tmp_path / "checkpoint-1" / "model.safetensors")
    with pytest.raises(ValueError, match=r"cannot load the best model .* model.safetensors"):
        trainer.train()


def test_a_limit_of_one_keeps_the_newest_checkpoint_beside_the_best(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    make_trainer(tmp_path, trainer={"eval_dataset": examples(4)}, save_total_limit=1, **SAVING, **best).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-10"]


def test_weights_that_are_not_finite_never_replace_the_last_healthy_checkpoint(tmp_path):
    trainer = make_trainer(tmp_path, save_total_limit=1, max_steps=6, **SAVING)

    def ruin(args, state, control, model, **_):
        if state.global_step == 3:
            model.cls.predictions.bias.data[5] = torch.inf

    trainer.rates.on_step_end = ruin
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-6"]
    again = make_trainer(tmp_path, max_steps=6, **SAVING)
    again.train(True)
    assert len(again.rates.first) == 4


@pytest.mark.parametrize(("code", "kept"), [(errno.EINVAL, ["checkpoint-1"]), (errno.EIO, [])])
def test_a_file_system_without_fsync_keeps_the_checkpoint_and_a_failing_one_does_not(tmp_path, monkeypatch, code, kept):
    def refuse(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    with contextlib.nullcontext() if kept else pytest.raises(OSError, match="Input/output"):
        make_trainer(tmp_path, max_steps=1, **SAVING).train()
    assert [folder.name for folder in tmp_path.iterdir() if store.defect(folder) is None] == kept


def test_a_checkpoint_as_ray_tune_saves_it_resumes(tmp_path):
    flags = {"optim": "radam", "lr_scheduler_type": "esm2", "learning_rate": 0.01}
    whole = make_trainer(tmp_path, **flags)
    whole.rates.on_step_end = lambda *_, **__: whole._tune_save_checkpoint(str(tmp_path))
    whole.train()
    resumed = make_trainer(tmp_path, **flags)
    resumed.train(str(tmp_path / "checkpoint-7"))
    assert resumed.rates.first == whole.rates.first[7:]


PHASES = {"phases": [{"name": "warmup_constant", "warmup_steps": "20%"}]}


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({"lr_scheduler_type": "esm2"}, 1),
        ({"lr_scheduler_type": "linear_ramp_to_constant", "warmup_steps": 0.2}, 1),
        ({"lr_scheduler_type": "warmup_linear", "lr_scheduler_kwargs": {"warmup_steps": "20%"}}, 990 / 998),
        ({"lr_scheduler_type": "linear", "warmup_steps": 0.2}, 990 / 998),
        ({"lr_scheduler_type": "linear", "warmup_steps": 0.2, "first": {"classes": STOCK}}, 990 / 998),
        ({"lr_scheduler_type": "sequence", "lr_scheduler_kwargs": PHASES}, 1),
        ({"lr_groups": {".": {"name": "warmup_constant", "warmup_steps": "20%"}}}, 1),
        (
            {"lr_scheduler_type": "linear_ramp_to_constant", "warmup_steps": 0.5, "first": {"warmup_steps": 0.2}},
            10 / 500,
        ),
    ],
)
def test_a_finished_warmup_stays_finished_unless_its_setting_changed(tmp_path, flags, rate):
    flags = {**SAVING, "save_steps": 10, **flags}
    first = flags.pop("first", {})
    make_trainer(tmp_path, **flags | first).train()
    runs = []
    for stop in (12, 11, 12):  # The last two make the same steps in two sittings.
        runs.append(make_trainer(tmp_path, max_steps=1000, **flags))
        runs[-1].add_callback(StopAt(stop))
        runs[-1].train(str(tmp_path / f"checkpoint-{10 if len(runs) < 3 else 11}"))
    assert runs[0].rates.first[0] == pytest.approx(rate * 1e-2, rel=1e-12)
    assert runs[1].rates.first + runs[2].rates.first == runs[0].rates.first


def test_early_stopping_keeps_its_count_and_takes_a_new_patience(tmp_path):
    def run(patience, checkpoint=None):
        def metrics(_):
            return {"score": -abs(trainer.state.global_step - 2)}

        parts = {"eval_dataset": examples(4), "compute_metrics": metrics}
        flags = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "eval_on_start": True}
        trainer = make_trainer(tmp_path / str(checkpoint), trainer=parts, **SAVING, **flags)
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
        return trainer.train(checkpoint and str(tmp_path / f"None/checkpoint-{checkpoint}")).global_step

    assert [run(3), run(3, 4), run(3, 5), run(4, 4)] == [5, 5, 5, 6]


SIGNALS = """
import multiprocessing, os, signal, sys
from tests.helpers import examples, make_trainer, random_masks, Stream

def metrics(_):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(signal.pause)  # Leaving the block has to terminate it.
        return {"sum": sum(pool.map(abs, [-1, -2]))}

def terminate(args, state, control, **_):
    if state.global_step == 3:
        os.killpg(0, signal.SIGTERM)

for name, data in (("map", examples(40)), ("stream", Stream(40))):
    parts = {"eval_dataset": examples(4), "compute_metrics": metrics, "train_dataset": data}
    flags = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 2, "dataloader_num_workers": 2}
    trainer = make_trainer(f"{sys.argv[1]}/{name}", trainer=parts, dataloader_persistent_workers=True, **flags)
    trainer.rates.on_step_begin = terminate
    try:
        trainer.train()
    except SystemExit as stop:
        kept = stop  # As in a real exit, the workers are still alive.
raise kept
"""


def test_sigterm_to_the_group_spares_data_workers_and_a_pool_can_still_be_terminated(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SIGNALS, tmp_path], cwd=ROOT, start_new_session=True, timeout=120, capture_output=True
    )
    assert done.returncode == 143 and b"Traceback" not in done.stderr, done.stderr.decode()
    assert [store.defect(tmp_path / name / "checkpoint-4") for name in ("map", "stream")] == [None, None]
