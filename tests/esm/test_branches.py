"""Cooldowns, branches that change the batch or the data, and mixtures."""

import shutil
from collections import Counter

import pytest
import torch

from hf_lr_extras.cli import main
from hf_lr_extras.cli.curves import drawing, read_saved_flags
from hf_lr_extras.esm.model.alphabets import ESM2
from hf_lr_extras.esm.pretraining.batches import Packer
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from tests.helpers import ROOT, assert_same, logged, read_json, stopped_at, write_fasta
from tests.test_formats import needs_the_saving_transformers

HELD = {"lr_scheduler_type": "warmup_constant", "warmup_steps": 2, "save_steps": 2, "save_total_limit": 0}


def cool(checkpoint, length, *words):
    main(["pretrain", f"--resume_from_checkpoint={checkpoint}", f"--cooldown={length}", *map(str, words)])


@pytest.mark.parametrize("optim", ["radam", "muon", "adamw_torch"])
def test_a_cooldown_needs_no_other_flag_and_is_the_run_that_was_planned_so(run, tmp_path, optim):
    held = run("held", optim=optim, seed=5, **HELD)
    cool(held / "checkpoint-4", "1.6k tokens")
    cooled = tmp_path / "held-cooled-4"
    assert list(logged(cooled, "learning_rate").values())[2:] == pytest.approx([2e-3, 2e-3, 2e-3, 1.5e-3, 1e-3, 5e-4])
    phases = '{"phases": [{"name": "warmup_constant", "length": 4}, {"name": "warmup_linear", "warmup_steps": 0}]}'
    planned = run(
        "planned", optim=optim, seed=5, lr_scheduler_type="sequence", lr_scheduler_kwargs=phases, warmup_steps=2
    )
    assert_same(cooled, planned, 1e-7)


def test_a_stopped_cooldown_continues_exactly_and_a_finished_one_stays(run, tmp_path, caplog):
    start = run("held", recipe="fast", **HELD) / "checkpoint-8"
    cool(start, 4, "--output_dir", tmp_path / "whole")
    stopped = stopped_at(tmp_path / "whole", 10)
    cool(start, 4, "--output_dir", stopped)
    assert_same(stopped, tmp_path / "whole")
    cool(start, 4, "--output_dir", stopped)
    assert "is finished, at step 12" in caplog.text


@needs_the_saving_transformers
def test_a_released_checkpoint_cools_down(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/v1/pretraining", tmp_path / "v1"))
    rate = torch.load("out/checkpoint-2/optimizer.pt")["param_groups"][0]["lr"]
    cool("out/checkpoint-2", 2, "--train_file=proteins.fasta", "--use_cpu", "--logging_steps=1")
    assert [logged("out-cooled-2", "learning_rate")[step] for step in (3, 4)] == [rate, rate / 2]


def test_a_cooldown_that_would_not_do_what_was_asked_is_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="--cooldown starts from a checkpoint"):
        run(cooldown=4)
    held = run("held", **HELD)
    cool(held / "checkpoint-4", 2, "--learning_rate=2e-3", "--warmup_steps=2")
    for words, message in [
        ([held / "checkpoint-4", 4], "holds a cooldown of 2"),
        ([tmp_path / "held-cooled-4/checkpoint-6", 4], "the rate at step 6 is 0 already"),
        ([held / "checkpoint-6", 4, "--learning_rate=1e-4"], "learning_rate cannot change from 0.002"),
        ([held / "checkpoint-6", 4, "--lr_scheduler_type=cosine"], "lr_scheduler_type cannot change"),
        ([held / "checkpoint-5", 4], "checkpoint-5 is not a whole checkpoint"),
        ([held, 4], "held is not a whole checkpoint"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cool(*words)


def test_the_masking_carries_on_in_a_cooldown_and_a_change_is_told(run, tmp_path, caplog):
    held = run("held", mlm_probability="0.5 to 0.1", **HELD)
    cool(held / "checkpoint-2", 2)
    assert read_json(tmp_path, "held-cooled-2/checkpoint-4/hf_lr_extras.json")["target_share"] == pytest.approx(0.3)
    assert "Resuming with an mlm_probability" not in caplog.text
    run(stopped_at(held, 4), mlm_probability=0.15)
    assert "mlm_probability of 0.15; it would have been 0.3" in caplog.text


def test_a_branch_with_a_larger_batch_carries_on_in_rate_tokens_and_state(run):
    flags = {"max_steps": "4800 tokens", "lr_scheduler_type": "warmup_linear", "warmup_steps": 0, "save_steps": 2}
    parent = run("parent", save_total_limit=0, **flags)
    flags |= {"resume_from_checkpoint": parent / "checkpoint-4", "tokens_per_step": 800}
    branch = run("branch", **flags)
    shares = [1 - tokens / 4800 for tokens in (0, 400, 800, 1200, 1600, 2400, 3200, 4000)]
    assert list(logged(branch, "learning_rate").values()) == pytest.approx([2e-3 * share for share in shares])
    tokens = [logged(folder, "num_input_tokens_seen") for folder in (parent, branch)]
    assert [tokens[1][step] for step in (5, 8)] == [tokens[0][step] for step in (6, 12)]
    assert int(torch.load(branch / "checkpoint-8" / "optimizer.pt")["state"][0]["step"]) == 8
    assert '"first_step": 4' in (branch / "README.md").read_text()
    assert_same(run(stopped_at(branch, 6), **flags), branch)

    cool(branch / "checkpoint-6", 2, "--tokens_per_step=700")
    drawn = drawing(read_saved_flags(str(branch.with_name("branch-cooled-6") / "checkpoint-8")), {})
    assert [next(iter(drawn.curves.values()))(step) for step in (5, 6, 7)] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])
    assert drawing(read_saved_flags(str(branch / "checkpoint-6")), {}).outline[-1] == (8, "floor")


def test_a_branch_with_more_data_neither_repeats_the_runs_start_nor_trains_on_what_was_held_out(
    run, tmp_path, monkeypatch
):
    drawn, step = [], Packer.step
    monkeypatch.setattr(Packer, "step", lambda *args: drawn.append((len(args) == 5, args[2])) or step(*args))
    monkeypatch.setattr("hf_lr_extras.esm.data.split.MOST_HELD_OUT", 20)

    def proteins(training):
        return {index for trains, indices in drawn if trains == training for index in indices if index < 400}

    for seed, name in enumerate(("a.fasta", "b.fasta")):
        write_fasta(tmp_path / name, 400, seed)
    start = run("parent", train_file=tmp_path / "a.fasta", validation_share=0.5, **HELD) / "checkpoint-8"
    seen, held_out = proteins(training=True), proteins(training=False)
    words = ["--train_file", tmp_path / "a.fasta", tmp_path / "b.fasta", "--train_weights", 3, 1]
    drawn.clear()
    cool(start, 8, *words)
    assert len(proteins(training=True) & seen) < len(proteins(training=True)) / 2
    drawn.clear()
    cool(
        start, 2, *words, "--tokens_per_step=20000", "--tokens_per_batch=4000", "--output_dir", tmp_path / "everything"
    )
    assert proteins(training=True) == set(range(400)) - held_out


@pytest.fixture
def residues(monkeypatch, tmp_path):
    """For each batch, how often each residue is a target. The files K.fasta and W.fasta have only that one."""
    for letter, count in (("K", 200), ("W", 20)):
        (tmp_path / f"{letter}.fasta").write_text("".join(f">{n}\n{letter * (20 + n % 40)}\n" for n in range(count)))
    counts, summed_loss = [], EsmTrainer.summed_loss

    def counted(self, model, batch):
        counts.append(Counter(ESM2.tokens[label] for label in batch.labels if label >= 0))
        return summed_loss(self, model, batch)

    monkeypatch.setattr(EsmTrainer, "summed_loss", counted)
    return counts


def test_a_branch_trains_on_its_own_data(run, tmp_path, residues, caplog):
    parent = run("parent", train_file=tmp_path / "K.fasta", **HELD)
    residues.clear()
    flags = {"train_file": tmp_path / "W.fasta", "resume_from_checkpoint": parent / "checkpoint-4", **HELD}
    branch = run("branch", **flags)
    assert set(sum(residues, Counter())) == {"W"} and "the data is not the checkpoint's" in caplog.text
    assert logged(branch, "num_input_tokens_seen")[8] == pytest.approx(3200, abs=130)
    assert all(name in (branch / "README.md").read_text() for name in ("K.fasta", "W.fasta"))
    assert_same(run(stopped_at(branch, 6), **flags), branch)


def test_weights_give_each_files_share_of_the_tokens(run, tmp_path, residues):
    words = ["--train_file", tmp_path / "K.fasta", tmp_path / "W.fasta", "--train_weights", 1, 3]
    flags = {"train_file": None, "tokens_per_step": 4000, "tokens_per_batch": 5000, "save_steps": 4}
    whole = run("whole", *words, **flags)
    total = sum(residues, Counter())
    assert total["W"] / total.total() == pytest.approx(0.75, abs=0.02)
    assert_same(run(stopped_at(whole, 4), *words, **flags), whole)
    with pytest.raises(SystemExit, match="different run: data"):
        run("whole", *words[:-1], 4, max_steps=9, **flags)
    with pytest.raises(SystemExit, match="has 1 numbers, but there are 2"):
        run("other", *words[:-1], **flags)


def test_several_validation_files_are_reported_apart(run, tmp_path):
    files = [tmp_path / "near.fasta", tmp_path / "far away.fasta.txt"]
    for seed, file in enumerate(files, 1):
        write_fasta(file, 10 * seed, seed)
    out = run("out", "--validation_file", *files)
    both = read_json(out, "eval_results.json")
    alone = run("alone", train_file=None, model_name_or_path=out, validation_file=files[1])
    assert both["eval_far_away_loss"] == pytest.approx(read_json(alone, "eval_results.json")["eval_loss"])
    sums = [both[f"eval_{name}loss"] * both[f"eval_{name}targets"] for name in ("near_", "far_away_", "")]
    assert sums[0] + sums[1] == pytest.approx(sums[2])
