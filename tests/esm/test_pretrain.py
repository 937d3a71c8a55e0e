"""The command, end to end."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import matplotlib.image
import pytest
import torch
import transformers
from filelock import FileLock

from hf_lr_extras.cli import main
from hf_lr_extras.esm.model.loading import new_config
from tests.helpers import SAMPLE, assert_same, read_json, saved_weights, write_fasta


def test_the_output_is_a_stock_model_with_its_results(run, device):
    out = run(logging_steps=4, use_cpu=device == "cpu")
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(out, output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert type(model) is transformers.EsmForMaskedLM and not any(report.values())
    assert not any("gamma" in key for key in saved_weights(out))
    assert tokenizer("MKTA")["input_ids"] == [0, 20, 15, 11, 5, 2]
    train, evaluation = read_json(out, "train_results.json"), read_json(out, "eval_results.json")
    assert train["world_size"] == 1 and 3200 - 64 < train["num_input_tokens_seen"] <= 3200
    assert "train_samples_per_second" not in train
    assert evaluation["eval_perplexity"] == pytest.approx(math.exp(evaluation["eval_loss"]))
    logged = read_json(out, "trainer_state.json")["log_history"][0]
    assert {"perplexity", "no_context_perplexity", "accuracy", "tokens_per_second", "seconds_left"} <= logged.keys()
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")
    assert "esm2(peak_lr=0.002" in (out / "README.md").read_text()
    groups = torch.load(out / "checkpoint-8" / "optimizer.pt", map_location="cpu")["param_groups"]
    assert [(g["betas"], g["weight_decay"], g["state_bits"]) for g in groups] == [
        ((0.9, 0.98), d, 32) for d in (0.01, 0)
    ]


def test_it_learns_more_from_real_proteins_than_the_shown_token_tells(run, device):
    flags = {"train_file": SAMPLE, "tokens_per_step": 1024, "tokens_per_batch": None, "use_cpu": device == "cpu"}
    results = read_json(run(max_steps=600, validation_share=0.2, **flags), "eval_results.json")
    assert 13 < results["eval_perplexity"] < results["eval_no_context_perplexity"] - 0.05


@pytest.mark.parametrize(
    "flags", [{"tokens_per_batch": 64}, {"dataloader_num_workers": 2}, {"gradient_checkpointing": True}], ids=str
)
def test_how_a_step_is_split_does_not_change_the_result(run, flags):
    assert_same(run("one", tokens_per_batch=1000), run("other", **flags), 2e-6)


@pytest.mark.parametrize("optim", ["radam", "radam_8bit"])
def test_the_same_command_continues_exactly(run, device, optim):
    flags = {
        "save_steps": 3,
        "use_cpu": device == "cpu",
        "optim": optim,
        "bf16": True,
        "max_steps": 10,
        "save_total_limit": 0,
    }
    whole = run("whole", **flags)
    stopped = shutil.copytree(
        whole, whole.with_name("stopped"), ignore=shutil.ignore_patterns("*_results.json", "*-10")
    )
    os.remove(stopped / "checkpoint-9" / "optimizer.pt")
    os.remove(stopped / "model.safetensors")
    assert_same(whole, run("stopped", **flags))
    seen = [read_json(folder, "train_results.json")["num_input_tokens_seen"] for folder in (whole, stopped)]
    assert seen[0] == seen[1]


def test_a_finished_run_stays_and_more_steps_continue_it(run, caplog):
    out = run()
    stamps = {path: path.stat().st_mtime_ns for path in out.rglob("[!.]*")}
    run(learning_rate=1)
    assert "is finished" in caplog.text
    assert stamps == {path: path.stat().st_mtime_ns for path in out.rglob("[!.]*")}
    run(max_steps=10)
    assert "Resuming at step 8" in caplog.text and read_json(out, "train_results.json")["global_step"] == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 42"),
        ({"tokens_per_step": 500}, "tokens_per_step was 400"),
        ({"model_size": "8M"}, "model was tiny"),
        ({"train_file": SAMPLE}, "data was"),
    ],
)
def test_a_different_run_is_refused(run, change, message):
    run(max_steps=1)
    with pytest.raises(SystemExit, match=message):
        run(**change)


def test_a_folder_in_use_or_with_another_model_is_refused(run, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out" / ".lock"), pytest.raises(SystemExit, match="another process"):
        run()
    (tmp_path / "out" / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match="already holds a model"):
        run()


def test_a_save_is_made_when_the_last_is_too_old(run, monkeypatch):
    monkeypatch.setattr("hf_lr_extras.esm.pretraining.trainer.EsmTrainer.seconds_between_saves", 0)
    assert {path.name[-1] for path in run(max_steps=3).glob("checkpoint-*")} == set("123")


def test_flags_override_a_config_file_as_people_type_it(run, tmp_path):
    text = "\ufefflearning_rate: 4e-4\r\nmax_steps: 1e5\r\nwarmup_steps: null\r\nsave_strategy: no\r\nseed: 2_000\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode())
    out = run("out", str(tmp_path / "run.yaml"), "--bf16", max_steps="1.2k tokens")
    card = (out / "README.md").read_text()
    assert all(part in card for part in ('"seed": 2000', '"max_steps": 3', "peak_lr=0.0004", '"precision": "bf16"'))


def test_continuing_and_evaluating_saved_weights(run, tmp_path):
    write_fasta(tmp_path / "held.fasta", seed=1)
    first = run(validation_file=tmp_path / "held.fasta")
    flags = {"model_name_or_path": first, "validation_file": tmp_path / "held.fasta"}
    scored = run("scored", train_file=None, seed=7, tokens_per_batch=100, **flags)
    losses = [read_json(folder, "eval_results.json")["eval_loss"] for folder in (first, scored)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert_same(first, run("continued", learning_rate=0, **flags))
    with pytest.raises(SystemExit, match=r"comes with no length.*--max_steps"):
        run("unbounded", max_steps=None, **flags)


@pytest.mark.hub
def test_the_released_model_scores_about_eleven(run, device):
    flags = {"model_name_or_path": "facebook/esm2_t6_8M_UR50D", "max_length": None, "tokens_per_step": None}
    flags |= {"tokens_per_batch": None, "use_cpu": device == "cpu", "max_eval_samples": 150}
    out = run(train_file=None, validation_file=SAMPLE, **flags)
    assert 10.3 < read_json(out, "eval_results.json")["eval_perplexity"] < 11.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train_file": "missing.fasta"}, "cannot read missing.fasta"),
        ({"train_file": None}, "give --train_file"),
        ({"model_size": "8m"}, "Did you mean '8M'"),
        ({"tokens_per_stp": 9}, "Did you mean 'tokens_per_step'"),
        ({"optim": "radm"}, "Did you mean 'radam'"),
        ({"lr_scheduler_kwargs": '{"decay_strat": 3}'}, "Did you mean 'decay_start'"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"tokens_per_batch": 10}, "tokens_per_batch is 10"),
        ({"gradient_accumulation_steps": 4}, "does not apply"),
        (
            {"model_size": "8M", "max_steps": None},
            r"pass over the data [\d,]+ times.*--tokens_per_step \d+ --max_steps",
        ),
        ({"resume_from_checkpoint": True}, "No valid checkpoint found"),
        ({"seed": -1}, "seed is -1"),
        ({"max_steps": 0}, "max_steps comes to 0"),
        ({"bf16": "perhaps"}, "bf16 is 'perhaps'"),
        ({"label_smoothing_factor": 0.1}, "does not apply"),
        ({"cache_dir": __file__}, "cache_dir: cannot write"),
        ({"save_strategy": "best"}, "metric_for_best_model"),
        ({"metric_for_best_model": "ppl"}, "unknown metric_for_best_model 'ppl'"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": '{"max_lr": 1}'}, "of cosine: .*max_lr.* fit .* esm2"),
        ({"max_steps": "ten"}, "max_steps: 'ten' is not a length"),
    ],
)
def test_bad_input_is_a_plain_message(run, flags, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        run(**flags)


def test_help_is_two_screens_and_the_rest_that_applies_is_behind_an_option(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    main(["pretrain", "--help"])
    short = capsys.readouterr().out
    main(["pretrain", "--help_all"])
    full = capsys.readouterr().out
    assert "--cluster_file" in short and "--adam_beta1" not in short and len(short.splitlines()) < 90
    assert "--adam_beta1" in full and "--per_device" not in full and "--label_smoothing_factor" not in full


def test_a_branch_needs_its_own_folder_and_then_continues_from_its_own_checkpoints(run, caplog):
    start = run(save_steps=2, save_total_limit=0) / "checkpoint-2"
    with pytest.raises(SystemExit, match=r"would abandon .*checkpoint-8"):
        run(resume_from_checkpoint=start, max_steps=10)
    flags = {"resume_from_checkpoint": start, "lr_scheduler_type": "warmup_linear", "save_steps": 3}
    whole = run("whole", **flags)
    assert sorted(path.name for path in whole.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in (3, 6, 8)]
    stopped = shutil.copytree(whole, whole.with_name("stopped"), ignore=shutil.ignore_patterns("*_results.json", "*-8"))
    shutil.rmtree(start)
    assert_same(run("stopped", **flags), whole)
    assert f"Resuming from {stopped / 'checkpoint-6'}" in caplog.text


def test_the_best_perplexity_is_the_lowest(run):
    out = run(eval_steps=4, save_steps=4, load_best_model_at_end=True, metric_for_best_model="perplexity")
    first, second = [
        e["eval_perplexity"] for e in read_json(out, "trainer_state.json")["log_history"] if "eval_loss" in e
    ][:2]
    assert read_json(out, "eval_results.json")["eval_perplexity"] == min(first, second) < max(first, second)


def test_a_users_readme_stays_and_a_typed_length_overrides_the_files(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("Mine")
    (tmp_path / "run.yaml").write_text("num_train_epochs: 50\nrun_name: 2024")
    out = run("out", str(tmp_path / "run.yaml"))
    assert (out / "README.md").read_text() == "Mine" and '"max_steps": 8' in (out / "model_card.md").read_text()


def steps_saved(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("*checkpoint-*"))


@pytest.mark.parametrize("optim", ["radam", "adamw_torch_fused", "sgd"])
@pytest.mark.parametrize("rate", [1e6, 20])
@pytest.mark.parametrize("steps", [2, 40])
def test_a_run_far_worse_than_uniform_guessing_fails(run, tmp_path, optim, rate, steps):
    with pytest.raises(SystemExit, match=r"^Error: .*Try a --learning_rate well below"):
        run(learning_rate=rate, optim=optim, max_steps=steps, lr_scheduler_type="constant", validation_share=0)
    assert not {"model.safetensors", "train_results.json"} & set(os.listdir(tmp_path / "out"))


def test_the_last_healthy_checkpoint_is_kept_named_and_continued_from(run, tmp_path, caplog):
    def curve(second_rate):
        return {"lr_scheduler_kwargs": f'{{"boundaries": [9], "values": [1e-3, {second_rate}]}}'}

    flags = {"lr_scheduler_type": "piecewise_constant", "warmup_steps": 0, "save_steps": 5, "max_steps": 40}
    with pytest.raises(SystemExit, match=r"last good checkpoint, .*checkpoint-5\.$"):
        run(save_total_limit=1, **flags, **curve(400))
    assert steps_saved(tmp_path / "out") == [5, 30]
    assert_same(run(**flags, **curve(1e-4)), run("unbroken", **flags, **curve(1e-4)))
    assert f"Resuming from {tmp_path}/out/checkpoint-5" in caplog.text


@pytest.mark.parametrize(
    ("first", "again", "message"),
    [
        ({"save_only_model": True}, {"save_only_model": True}, "checkpoint-8 cannot be resumed .*--save_only_model"),
        ({"save_total_limit": 1, "damaged": True}, {}, "checkpoint-8 cannot be resumed .*optimizer.pt"),
        ({}, {"resume_from_checkpoint": False}, "starting anew would delete"),
    ],
)
def test_a_run_that_would_start_over_its_own_checkpoints_is_refused(run, first, again, message):
    damaged = first.pop("damaged", False)
    out = run(save_steps=2, **first)
    os.remove(out / "train_results.json")
    if damaged:
        os.truncate(out / "checkpoint-8" / "optimizer.pt", 100)
    before = steps_saved(out)
    with pytest.raises(SystemExit, match=message):
        run(save_steps=2, **again)
    assert steps_saved(out) == before


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.txt", "run.json", "training.png", "eval_results.json"])
@pytest.mark.parametrize("content", ["mine", '{"format_version": 1}'])
def test_someones_file_is_never_overwritten(run, tmp_path, name, content):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(SystemExit, match=f"would overwrite .{name}"):
        run()
    assert (tmp_path / "out" / name).read_text() == content


def test_our_card_is_rewritten_only_while_it_has_no_notes(run):
    run(max_steps=1)
    card = run(max_steps=2) / "README.md"
    assert '"max_steps": 2' in card.read_text()
    card.write_text(noted := card.read_text().replace("## Results", "My notes.\n\n## Results"))
    assert '"max_steps": 3' in (run(max_steps=3) / "model_card.md").read_text() and card.read_text() == noted


@pytest.mark.parametrize("last_file", ["checkpoint-12/optimizer.pt", "_unfinished/training_args.bin"])
def test_a_full_disk_is_a_plain_error_and_leaves_the_old_model_with_its_results(run, monkeypatch, last_file):
    def files():
        return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}

    out, save = run(), torch.save
    before = files()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^Error: cannot write to .*(full|No space)"):
        patch.setattr(
            torch, "save", lambda value, file: save(value, "/dev/full" if str(file).endswith(last_file) else file)
        )
        run(max_steps=12)
    assert files() == before
    assert read_json(run(max_steps=12), "train_results.json")["global_step"] == 12


def test_a_branch_that_ends_with_its_parents_weights_says_so_and_keeps_its_own_checkpoint(run, caplog):
    best = {"eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True, "save_total_limit": 1}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    parent = run(**best) / "checkpoint-4"
    branch = run("branch", resume_from_checkpoint=parent, max_steps=12, **best)
    assert_same(branch, parent)
    assert steps_saved(branch) == [12] and f'"weights_from": "{parent}"' in (branch / "README.md").read_text()
    assert f"{parent}, which belongs to the run that this one went on from" in caplog.text


@pytest.mark.parametrize("name", ["linear_ramp_to_cosine", "cosine", "linear_ramp_to_constant", "esm2"])
def test_the_presets_warmup_holds_under_any_schedule(run, name):
    history = read_json(run(lr_scheduler_type=name, max_steps=20), "trainer_state.json")["log_history"]
    assert [entry["learning_rate"] for entry in history[:3]] == [0, 1e-3, 2e-3]


def test_the_no_context_figure_is_that_of_the_same_targets(run, tmp_path):
    (tmp_path / "held.fasta").write_text(">a\n" + "W" * 60 + "\n>b\n" + "W" * 61)
    results = read_json(run(validation_file=tmp_path / "held.fasta", max_eval_samples=1), "eval_results.json")
    assert results["eval_no_context_perplexity"] == 1
    results = read_json(run("few", train_file=SAMPLE, max_eval_samples=3, learning_rate=0), "eval_results.json")
    assert 5 < results["eval_no_context_perplexity"] < 15 < results["eval_perplexity"]


def test_the_hub_gets_our_card_and_plot_and_nothing_of_the_runs_own(run, monkeypatch):
    uploads = []

    def upload(self, *, folder_path, allow_patterns=None, ignore_patterns=None, **_):
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        chosen = huggingface_hub.utils.filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        uploads.append({name: Path(folder_path, name).read_bytes() for name in chosen})
        return mock.Mock()

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: mock.Mock(repo_id="me/out"))
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload)
    out = run(push_to_hub=True, save_steps=4)
    assert len(uploads) == 3 and all("model.safetensors" in files for files in uploads)
    assert not any(name.startswith((".", "_", "checkpoint")) for files in uploads for name in files)
    assert b"ESM-2 protein language model" in uploads[-1]["README.md"] and "training.png" in uploads[-1]
    assert uploads[-1]["model.safetensors"] == (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize("flags", [{}, {"logging_steps": 50}])
def test_a_short_run_has_its_losses_in_the_plot(run, flags):
    pixels = matplotlib.image.imread(run(**flags) / "training.png")[:350, :915, :3]  # The loss panel, with no legend.
    for colour in ("C0", "C1"):  # Training and validation.
        assert (abs(pixels - matplotlib.colors.to_rgb(colour)).max(-1) < 0.1).any()


@pytest.mark.parametrize("weights", [None, b"damaged", "headless"])
def test_weights_that_are_absent_damaged_or_incomplete_are_a_plain_error(run, tmp_path, weights):
    model = transformers.EsmForMaskedLM(new_config(1, 8, 2))
    (model.esm if weights == "headless" else model.config).save_pretrained(tmp_path / "model")
    if isinstance(weights, bytes):
        (tmp_path / "model" / "model.safetensors").write_bytes(weights)
    with pytest.raises(SystemExit, match=r"^Error: model_name_or_path: .* weights"):
        run(model_name_or_path=tmp_path / "model")


def test_running_out_of_memory_is_not_an_input_error(run, monkeypatch):
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    monkeypatch.setattr(transformers.Trainer, "__init__", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError, match="allocate memory"):
        run()


def test_a_repeated_train_file_adds_to_the_data(run, tmp_path, caplog):
    write_fasta(tmp_path / "more.fasta", 7, seed=1)
    run(
        "out",
        "--train_file",
        str(tmp_path / "more.fasta"),
        "--no-dataloader-pin-memory",
        validation_share=0,
        max_steps=1,
    )
    assert "on 67 proteins" in caplog.text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max_steps=1e19", "max_steps comes to 1e.19"),
        ("--max_steps=1e30 tokens", "max_steps comes to"),
        ("--max_length=1e10", "max_length is 10000000000, .* less than"),
        ("--seed=4294967296", "seed is 4294967296"),
        ("--tokens_per_step=5B", "tokens_per_step is 5000000000, .* less than"),
        ("--lr_groups=" + "[" * 1000, "nested deeper"),
    ],
    ids=lambda value: value[:24],
)
def test_flags_past_their_limits_are_refused_before_torch_is_imported(flag, message):
    code = "import sys; sys.modules['torch'] = None; from hf_lr_extras.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "pretrain", "--train_file=a", flag], capture_output=True, text=True
    )
    assert re.match(f"Error: .*{message}", done.stderr)
