"""Real processes on loopback, started with the configs that we ship."""

import itertools
import subprocess
import sys

import pytest
import torch

from hf_lr_extras.cli import main
from scripts.sweep.checks import relative_error
from tests.distributed.launching import error_in_movement, halfway, in_one_launch, launch, on_cpu
from tests.distributed.worker import JOBS
from tests.helpers import ROOT, pretrain_flags, read_json, saved_weights, write_fasta

GPUS = torch.cuda.device_count()


def test_one_rank_and_two_agree_under_ddp_fsdp2_and_a_plain_loop(tmp_path):
    write_fasta(tmp_path / "proteins.fasta")
    for ranks in (1, 2):
        on_cpu(ranks, ROOT / "tests/distributed/worker.py", tmp_path)
    one, two = (torch.load(tmp_path / f"results-{ranks}.pt") for ranks in (1, 2))
    assert (one["world_size"], two["world_size"]) == (1, 2)
    assert [*one["loop"].values(), *two["loop"].values()] == [[1, 0.75, 0.5, 0.25]] * 6
    assert one["resume"] == two["resume"] == [True] * 3
    assert [*one["partial"], *two["partial"]] == [(2, pytest.approx(0.8))] * 3
    torch.testing.assert_close(two["blocks"], one["blocks"], rtol=0, atol=0)
    assert max(map(relative_error, two["losses"], one["losses"])) < 2e-5
    for costs, cost in itertools.product((one["costs"], two["costs"]), ("waits", "collectives")):
        stock = sum(costs["stock"][cost].values())
        assert all(sum(costs[name][cost].values()) <= stock + 1 for name in costs), costs
    assert all(two["costs"]["stock"].values())
    for job in JOBS.keys() - {"losses", "loop", "resume", "partial", "blocks", "costs"}:
        engine = "DistributedDataParallel" if job.startswith("ddp") else "DTensor"
        assert two[job]["engine"] == engine != one[job]["engine"]
        assert two[job].get("rates") == one[job].get("rates")
        torch.testing.assert_close(two[job]["weights"], one[job]["weights"], rtol=1e-5, atol=2e-6)
    assert two["ddp"]["rates"][6] != two["ddp"]["rates"][7] == two["ddp"]["rates"][8]  # One rank's overflow holds both.
    for job, dtype in itertools.product(["fully_shard", "fully_shard muon"], [torch.float32, torch.bfloat16]):
        resumed, unbroken = (two[job][f"{kind} {dtype}"] for kind in ("resumed", "unbroken"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        finished, exact = two[job][f"finished {dtype}"], unbroken[1:]
        torch.testing.assert_close(finished, exact, rtol=torch.finfo(dtype).eps, atol=0)
        are_nearest = all(map(torch.equal, finished, (weight.to(dtype).float() for weight in exact)))
        assert are_nearest == (dtype == torch.float32)


@pytest.fixture
def flags(tmp_path):
    write_fasta(tmp_path / "proteins.fasta")
    shared = {"save_steps": 4, "eval_steps": 4, "logging_steps": 1, "tokens_per_batch": 128, "max_grad_norm": 0.5}
    return lambda output, **own: pretrain_flags(tmp_path / "proteins.fasta", tmp_path / output, **shared | own)


def assert_agree(folder, reference, world_size, engine, tolerance=2e-6):
    results = read_json(folder, "train_results.json")
    assert (results["world_size"], results["engine"]) == (world_size, engine)
    assert results["num_input_tokens_seen"] == read_json(reference, "train_results.json")["num_input_tokens_seen"]
    logs = [[e for e in read_json(f, "trainer_state.json")["log_history"] if "loss" in e] for f in (folder, reference)]
    for key, relative in (("learning_rate", 0), ("loss", 10 * tolerance), ("grad_norm", 100 * tolerance)):
        assert [e[key] for e in logs[0]] == pytest.approx([e[key] for e in logs[1]], rel=relative, abs=0)
    losses = [read_json(f, "eval_results.json")["eval_loss"] for f in (folder, reference)]
    assert losses[0] == pytest.approx(losses[1], rel=10 * tolerance, abs=0)
    tied = ["lm_head.decoder.weight"]  # Some engines save it beside the embeddings.
    weights = [{k: v for k, v in saved_weights(f).items() if k not in tied} for f in (folder, reference)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_pretraining_under_ddp_equals_one_rank_and_continues_on_either(tmp_path, flags):
    main(["pretrain", *flags("one")])
    on_cpu(2, ROOT / "scripts/pretrain_esm.py", *flags("two", use_cpu=None))
    assert_agree(tmp_path / "two", tmp_path / "one", 2, "DistributedDataParallel")
    halfway(tmp_path / "one", "up"), halfway(tmp_path / "two", "down")
    assert "Resuming from" in on_cpu(2, "-m", "hf_lr_extras.esm", *flags("up")).stderr
    assert_agree(tmp_path / "up", tmp_path / "one", 2, "DistributedDataParallel")
    main(["pretrain", *flags("down")])
    assert_agree(tmp_path / "down", tmp_path / "one", 1, "EsmForMaskedLM")


def test_compiled_layers_under_ddp_which_splits_their_graphs_by_bucket(tmp_path, flags):
    size = {"model_size": "8M", "max_steps": 2, "save_strategy": "no", "ddp_bucket_cap_mb": 1, "logging_strategy": "no"}
    main(["pretrain", *flags("one", **size)])
    assert "uncompiled" not in on_cpu(2, "-m", "hf_lr_extras.esm", *flags("two", torch_compile=True, **size)).stderr
    losses = [read_json(tmp_path, name, "train_results.json")["train_loss"] for name in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_agree(tmp_path / "two", tmp_path / "one", 2, "DistributedDataParallel")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("config", "ranks", "engine"),
    [
        ("fsdp2", 1, "FSDPEsmForMaskedLM"),
        ("fsdp2", 2, "FSDPEsmForMaskedLM"),
        ("multi_gpu", 2, "DistributedDataParallel"),
    ],
)
def test_pretraining_over_nccl_equals_the_cpu_and_resumes(tmp_path, flags, config, ranks, engine):
    if ranks > GPUS:
        pytest.skip("needs two GPUs")

    def run(output):
        command = ["-m", "hf_lr_extras.esm", *flags(output, use_cpu=None, bf16=False, torch_compile=False)]
        return launch(config, ranks, *command, options=["--mixed_precision=no"])

    main(["pretrain", *flags("cpu")])
    run("gpu")
    assert_agree(tmp_path / "gpu", tmp_path / "cpu", ranks, engine, 1e-5)
    halfway(tmp_path / "gpu", "resumed")
    assert "Resuming from" in run("resumed").stderr
    assert_agree(tmp_path / "resumed", tmp_path / "gpu", ranks, engine)


@pytest.mark.cuda
def test_fsdp2_runs_in_bf16_with_compiled_layers(tmp_path, flags):
    main(["pretrain", *flags("start", learning_rate=0)])
    main(["pretrain", *flags("cpu")])
    launch("fsdp2", min(GPUS, 2), "-m", "hf_lr_extras.esm", *flags("gpu", use_cpu=None, gradient_checkpointing=True))
    assert read_json(tmp_path, "gpu/train_results.json")["engine"] == "FSDPEsmForMaskedLM"
    assert error_in_movement(tmp_path / "gpu", tmp_path / "cpu", tmp_path / "start") < 0.1


def test_killed_runs_end_bit_identical():
    command = [sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills", "4", "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "4 of 4 restarts ended bit-identical" in done.stdout, done.stdout + done.stderr


def test_a_timed_fast_mixture_and_its_cooldown_are_the_same_on_two_ranks(tmp_path, flags):
    sequences = write_fasta(tmp_path / "more.fasta", seed=1)
    (tmp_path / "wild.fasta").write_text(f">wild\n{sequences[0]}\n")
    rows = (f"{old}{number}W,{number % 5}\n" for number, old in enumerate(sequences[0], 1))
    (tmp_path / "assay.csv").write_text("mutant,DMS_score\n" + "".join(rows))
    words = ["--train_file", str(tmp_path / "more.fasta"), "--train_weights", "1", "2"]
    study = {"recipe": "fast", "optim": "adamw", "adam_epsilon": 1e-4, "wild_type": tmp_path / "wild.fasta"}
    study |= {"mutations": tmp_path / "assay.csv", "save_total_limit": 0}
    main(["pretrain", *words, *flags("parent", **study)])
    cooldown = [f"--resume_from_checkpoint={tmp_path}/parent/checkpoint-4", "--cooldown=4", "--tokens_per_step=600"]
    main(["pretrain", *cooldown, f"--output_dir={tmp_path}/one"])
    timed = ["tests.distributed.uneven_clocks", *words, *flags("timed", **study | {"max_steps": "3 hours"})]
    in_one_launch("cpu_processes", 2, timed, ["hf_lr_extras.esm", *cooldown, f"--output_dir={tmp_path}/two"])
    # 10,800 s hold 5 steps of the mean, 2,000 s. By its own clock, rank 0 would make 10 and rank 1 would make 3.
    assert read_json(tmp_path, "timed/run.json")["fixed_steps"] == 5
    assert read_json(tmp_path, "timed/trainer_state.json")["global_step"] == 5
    assert_agree(tmp_path / "two", tmp_path / "one", 2, "DistributedDataParallel")
    one, two = (read_json(tmp_path, name, "eval_results.json")["eval_spearman"] for name in ("one", "two"))
    assert one == pytest.approx(two, abs=1e-3)
