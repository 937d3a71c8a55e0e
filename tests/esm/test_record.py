"""What you leave out is the run's own, and no protein changes sides."""

import os
import random
import shutil
import signal

import pytest
import torch

from hf_lr_extras.cli import main
from hf_lr_extras.esm.pretraining.batches import Packer
from hf_lr_extras.esm.pretraining.trainer import EsmTrainer
from tests.helpers import assert_same, logged, read_json, saved_weights, stopped_at, write_fasta

SHAPE = '{"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}'


def pretrain(**flags):
    words = [[f"--{name}", *map(str, value if isinstance(value, list) else [value])] for name, value in flags.items()]
    main(["pretrain", *(word for each in words for word in each)])


def write_clusters(path, size, count=60):
    path.write_text("".join(f"p{index - index % size}\tp{index}\n" for index in range(count)))
    return path


@pytest.fixture
def sides(monkeypatch):
    """The sequences that any step has trained on, and those that any step has evaluated."""
    seen, step = {"trained": set(), "evaluated": set()}, Packer.step

    def watched(packer, corpus, proteins, *rest):
        seen["trained" if len(rest) == 2 else "evaluated"].update(corpus.sequence(p).tobytes() for p in proteins)
        return step(packer, corpus, proteins, *rest)

    monkeypatch.setattr(Packer, "step", watched)
    return seen


CHOICES = {
    "weight_decay": [0.1, 0.01, 0.0],
    "adam_beta2": [0.9, 0.98],
    "adam_epsilon": [1e-6, 1e-8],
    "max_grad_norm": [0.5, 1.0],
    "mlm_probability": ["0.3", "0.15"],
    "save_steps": [1, 2],
}
ACTIONS = ["continue", "extend", "branch", "cool down", "evaluate"]


@pytest.mark.parametrize("seed", range(6))
def test_random_chains_keep_the_settings_the_checkpoints_and_the_sides(tmp_path, monkeypatch, sides, seed):
    draw = random.Random(seed)
    for number, name in enumerate(("train.fasta", "more.fasta", "valid.fasta")):
        write_fasta(tmp_path / name, 60 if number == 0 else 12, number)
    with (tmp_path / "train.fasta").open("a") as file:  # The validation proteins are in the training file too.
        file.write((tmp_path / "valid.fasta").read_text().replace(">p", ">v"))
    write_clusters(tmp_path / "3.tsv", 3), write_clusters(tmp_path / "5.tsv", 5)
    splits = [{"validation_share": 0.3}, {"cluster_file": "3.tsv", "validation_share": 0.3}]
    splits.append({"validation_file": "valid.fasta"})
    (tmp_path / "elsewhere").mkdir()
    write_fasta(tmp_path / "elsewhere/train.fasta", seed=9)

    settings = {name: values[0] for name, values in CHOICES.items()}
    fixed = {"model_size": SHAPE, "max_length": 64, "tokens_per_step": 2000, "save_total_limit": 0, "seed": 7}
    fixed |= {"learning_rate": 0.01, "lr_scheduler_type": "warmup_constant", "warmup_steps": 0, "use_cpu": True}
    monkeypatch.chdir(tmp_path)
    pretrain(train_file="train.fasta", output_dir="0", max_steps=4, **fixed, **settings, **splits[seed % 3])
    runs, checkpoints = [(tmp_path / "0", 4, settings)], set(tmp_path.glob("0/checkpoint-*"))

    for number, action in enumerate(draw.sample(ACTIONS, 5) + draw.choices(ACTIONS[2:], k=2), 1):
        monkeypatch.chdir(tmp_path / draw.choice([".", "elsewhere"]))
        folder, steps, expected = runs[index := draw.randrange(len(runs))]
        typed = {name: draw.choice(values) for name, values in CHOICES.items() if draw.random() < 0.3}
        flags = typed | {name: value for name, value in fixed.items() if draw.random() < 0.3}
        output, start = tmp_path / str(number), folder / f"checkpoint-{steps}"
        if action == "evaluate":
            flags = {"model_name_or_path": folder, "do_eval": True}
        elif action == "continue":
            output = folder
            shutil.rmtree(start)
            os.remove(folder / "train_results.json")
        elif action == "extend":
            output, steps = folder, steps + 4
            flags["max_steps"] = steps
        else:
            steps += 4
            flags |= {"resume_from_checkpoint": start} | (
                {"max_steps": steps} if action == "branch" else {"cooldown": 4}
            )
        other_data = [{"train_file": [tmp_path / "train.fasta", tmp_path / "more.fasta"]}, {"validation_share": 0.6}]
        other_data += [{"cluster_file": tmp_path / "5.tsv"}, {"validation_file": tmp_path / "more.fasta"}]
        if output != folder and draw.random() < 0.6:
            flags |= draw.choice(other_data[: 3 if action == "evaluate" else 4])
        try:
            pretrain(output_dir=output, **flags)
        except SystemExit as refusal:
            assert "proteins that the run" in str(refusal) and flags.keys() & {key for d in other_data for key in d}
            continue

        checkpoints |= set(output.glob("checkpoint-*"))
        assert all(checkpoint.is_dir() for checkpoint in checkpoints)
        if action == "evaluate":
            continue
        expected = expected | typed
        args = torch.load(output / "training_args.bin", weights_only=False)
        assert {name: getattr(args, name) for name in CHOICES} == expected and (args.seed, args.max_length) == (7, 64)
        group = torch.load(output / f"checkpoint-{steps}/optimizer.pt")["param_groups"][0]
        in_optimizer = group["weight_decay"], group["betas"][1], group["eps"], group["initial_lr"]
        assert in_optimizer == (expected["weight_decay"], expected["adam_beta2"], expected["adam_epsilon"], 0.01)
        if action != "cool down":
            runs[index : index + 1] = [*runs[index : index + (output != folder)], (output, steps, expected)]
        if "train_file" in flags:  # Other lines of descent have never seen those proteins, so they may hold them out.
            for side in sides.values():
                side.intersection_update(line.encode() for line in (tmp_path / "train.fasta").read_text().split())
        assert sides["trained"] and sides["evaluated"] and not sides["trained"] & sides["evaluated"]
    assert not sides["trained"] & sides["evaluated"]


def test_the_held_out_part_is_the_runs_own(run, tmp_path):
    out = run(cluster_file=write_clusters(tmp_path / "clusters.tsv", 3), validation_share=0.3)
    evaluating = {"model_name_or_path": out, "do_eval": True, "train_file": tmp_path / "proteins.fasta"}
    pretrain(output_dir=tmp_path / "again", **evaluating)
    first, again = (read_json(folder, "eval_results.json") for folder in (out, tmp_path / "again"))
    assert (again["eval_loss"], again["eval_targets"]) == (pytest.approx(first["eval_loss"]), first["eval_targets"])
    with pytest.raises(SystemExit, match="proteins that the run trained on would be evaluated"):
        pretrain(output_dir=tmp_path / "other", cluster_file=write_clusters(tmp_path / "other.tsv", 4), **evaluating)


def test_a_change_is_logged_and_a_flag_without_effect_is_named(run, caplog):
    out = run(weight_decay=0.1)
    pretrain(output_dir=out, optim="muon", learning_rate=4e-3, weight_decay="1e-1")
    assert "These flags had no effect: --optim, --learning_rate." in caplog.text.replace(
        "--learning_rate, --optim", "--optim, --learning_rate"
    )
    pretrain(output_dir=out, max_steps=9)
    assert "max_steps was 8 and is now 9" in caplog.text and "weight_decay=0.1" in caplog.text
    with pytest.raises(SystemExit, match="--max_steps has no effect beside --cooldown"):
        pretrain(resume_from_checkpoint=out / "checkpoint-8", cooldown=2, max_steps=20)


def test_an_origin_is_known_by_its_checksum(run, tmp_path):
    cooling = {"resume_from_checkpoint": tmp_path / "out/checkpoint-4", "cooldown": 2}
    run(save_steps=4), pretrain(**cooling)
    shutil.rmtree(tmp_path / "out")
    run(save_steps=4, learning_rate=1e-3)
    with pytest.raises(SystemExit, match="went on from other weights than"):
        pretrain(**cooling)


def test_data_that_has_changed_is_used_only_if_it_is_named_again(run, tmp_path):
    cooling = {"resume_from_checkpoint": run(save_steps=4) / "checkpoint-4", "cooldown": 2}
    write_fasta(tmp_path / "proteins.fasta", seed=1)
    with pytest.raises(SystemExit, match="data has changed since"):
        pretrain(**cooling)
    pretrain(train_file=tmp_path / "proteins.fasta", **cooling)
    assert len(read_json(tmp_path, "out-cooled-4/run.json")["stages"]) == 2


@pytest.mark.parametrize(("shape", "shares"), [("sqrt", [1, 0.5, 1 - 0.5**0.5]), ("cosine", [1, 0.5 + 0.5**1.5, 0.5])])
def test_a_cooldown_has_a_shape_and_keeps_it(run, tmp_path, shape, shares):
    start = run(lr_scheduler_type="warmup_constant", save_steps=1, save_total_limit=0) / "checkpoint-8"
    pretrain(resume_from_checkpoint=start, cooldown=4, cooldown_shape=shape)
    cooled = tmp_path / "out-cooled-8"
    assert [logged(cooled, "learning_rate")[step] / 2e-3 for step in (9, 10, 11)] == pytest.approx(shares)
    pretrain(output_dir=(stopped := stopped_at(cooled, 10)))
    assert_same(stopped, cooled)
    with pytest.raises(SystemExit, match="cooldown_shape has no effect without cooldown"):
        run("other", cooldown_shape=shape)


def test_the_default_step_fits_little_data_and_a_run_that_changes_nothing_is_refused(run):
    start = run(max_steps=1)
    assert logged(start, "learning_rate") == {1: 2e-3}
    adapted = run("adapted", model_name_or_path=start, max_steps="3 epochs", tokens_per_step=None)
    assert read_json(adapted, "train_results.json")["global_step"] >= 20
    assert not any(
        torch.equal(saved_weights(start)[name], weight)
        for name, weight in saved_weights(adapted).items()
        if "query" in name
    )
    with pytest.raises(SystemExit, match="would change nothing"):
        run("idle", max_steps=1, warmup_steps=5)
    with pytest.raises(SystemExit, match="neftune_noise_alpha does not apply"):
        run("noisy", neftune_noise_alpha=5)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_and_a_second_one_ends_at_once(run, tmp_path, monkeypatch, presses):
    def interrupted(trainer, *args):
        if trainer.state.global_step == 2 and not pressed:
            for _ in range(presses):
                pressed.append(signal.raise_signal(signal.SIGINT))
        return summed_loss(trainer, *args)

    pressed, summed_loss, whole = [], EsmTrainer.summed_loss, run("whole")
    monkeypatch.setattr(EsmTrainer, "summed_loss", interrupted)
    with pytest.raises(SystemExit, match="130"):
        run()
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-3"] * (presses == 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(run(), whole)


def test_no_input_is_overwritten_and_a_damaged_final_model_is_refused(run, tmp_path):
    out = run(save_steps=4)
    for model in (out, out / "checkpoint-4"):
        with pytest.raises(SystemExit, match="different run"):
            run(model_name_or_path=model, max_steps=20)
    (tmp_path / "data").mkdir()
    with pytest.raises(SystemExit, match=r"would overwrite .vocab.txt"):
        run("data", train_file=shutil.copy(tmp_path / "proteins.fasta", tmp_path / "data/vocab.txt"))
    content = bytearray((out / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (out / "model.safetensors").write_bytes(content)
    with pytest.raises(SystemExit, match="does not match checksums"):
        run("other", model_name_or_path=out)


def test_the_average_is_the_final_model_and_continues_exactly(run):
    whole = run("whole", ema_decay=0.9, save_steps=4, eval_steps=4)
    pretrain(output_dir=(stopped := stopped_at(whole, 4)))
    assert_same(stopped, whole), assert_same(whole / "checkpoint-8", whole)
    raw, plain = torch.load(whole / "checkpoint-8/raw_weights.pt"), saved_weights(run("plain"))
    torch.testing.assert_close(raw, {name: plain[name] for name in raw}, rtol=0, atol=0)
    assert read_json(whole, "eval_results.json")["eval_ema_updates"] == 8


def test_a_typed_length_ends_a_cooldown_and_naming_an_own_checkpoint_keeps_the_origin(run, tmp_path, caplog):
    cooled, start = tmp_path / "out-cooled-2", run(save_steps=2, save_total_limit=0) / "checkpoint-2"
    pretrain(resume_from_checkpoint=start, cooldown=2)
    for _ in range(2):
        pretrain(output_dir=cooled, resume_from_checkpoint=cooled / "checkpoint-4", max_steps=8)
    assert "is finished, at step 8" in caplog.text and read_json(cooled, "run.json")["origin"]["path"] == str(start)


def test_a_new_run_from_our_weights_warns_if_it_holds_out_otherwise(run, tmp_path, caplog):
    out = run(validation_share=0.3)
    run("same", model_name_or_path=out, validation_share=0.3)
    assert "may evaluate on" not in caplog.text
    run("other", model_name_or_path=out, validation_share=0.5)
    assert "held out proteins by validation_share=0.3" in caplog.text


def test_a_mean_of_checkpoints_keeps_the_held_out_proteins_and_no_model_folder_is_trained_into(run, tmp_path):
    out, mean = run(validation_share=0.3, save_steps=4), tmp_path / "mean"
    main(["average", str(out / "checkpoint-4"), str(out / "checkpoint-8"), f"--output_dir={mean}"])
    pretrain(model_name_or_path=mean, do_eval=True, output_dir=tmp_path / "scores")
    assert len({read_json(folder, "eval_results.json")["eval_targets"] for folder in (out, tmp_path / "scores")}) == 1
    for model in (mean, out / "checkpoint-4"):
        with pytest.raises(SystemExit, match="already holds a model"):
            run(model)
