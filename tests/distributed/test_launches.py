"""Every file in ``scripts/accelerate``, unedited and at its own precision, on CPU processes."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch
import torch.distributed.checkpoint
import transformers
from ruamel.yaml import YAML

from hf_lr_extras.cli import main
from tests.distributed.fine_tune import fine_tune
from tests.distributed.launching import CPU, environment_with, error_in_movement, free_port, halfway, in_one_launch
from tests.helpers import ROOT, assert_same, logged, pretrain_flags, read_json, tiny_model, write_fasta

ENGINES = {
    "one_device": "EsmForMaskedLM",
    "cpu_processes": "DistributedDataParallel",
    "multi_gpu": "DistributedDataParallel",
    "fsdp2": "FSDPEsmForMaskedLM",
    "deepspeed_zero2": "DeepSpeedEngine",
    "deepspeed_zero3": "DeepSpeedEngine",
    "deepspeed_offload": "DeepSpeedEngine",
}
FP32 = "ACCELERATE_MIXED_PRECISION=no"
UNSHARDED_CHECKPOINTS = "FSDP_STATE_DICT_TYPE=FULL_STATE_DICT"
AVERAGED = {"ema_decay": 0.8, "adam_epsilon": 1e-4}
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the deepspeed extra")


@pytest.fixture
def flags(tmp_path):
    """Proteins of unequal lengths in four or so batches a step, so that no two batches hold as many targets."""
    write_fasta(tmp_path / "proteins.fasta")
    shared = {"save_steps": 4, "logging_steps": 1, "tokens_per_batch": 128, "learning_rate": 0.02, "weight_decay": 0.1}
    return lambda output, **own: pretrain_flags(tmp_path / "proteins.fasta", tmp_path / output, **shared | own)


def pretraining(flags, ranks=2):
    words = [word for word in flags if not word.startswith("--use_cpu")]
    return ["hf_lr_extras.esm", *words, *["--ddp_backend=gloo"] * (ranks > 1)]


def fine_tuning(folder, **flags):
    return ["tests.distributed.fine_tune", folder, json.dumps(flags)]


def pretraining_and_resuming(tmp_path, flags, name, *variables, **own):
    """Commands that train into ``name``, and again from its step 4 into ``name`` with the ending ``_resumed``."""
    return [
        [*variables, *pretraining(flags(name, **own))],
        ["tests.distributed.launching", tmp_path / name, f"{name}_resumed"],
        [*variables, *pretraining(flags(f"{name}_resumed", **own))],
    ]


def fine_tuning_and_resuming(folder, *variables, **flags):
    flags |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 5}
    resumed = fine_tuning(f"{folder}_resumed", **flags, resume_from_checkpoint=f"{folder}/checkpoint-2")
    return [[*variables, *fine_tuning(folder, **flags)], [*variables, *resumed]]


def assert_equals_one_process(tmp_path, flags, name, bf16, **own):
    main(["pretrain", *flags("start", learning_rate=0)])
    main(["pretrain", *flags(f"{name}_alone", bf16=bf16, **own)])
    assert error_in_movement(tmp_path / name, tmp_path / f"{name}_alone", tmp_path / "start") < (0.05 if bf16 else 1e-4)
    histories = (read_json(tmp_path, each, "trainer_state.json")["log_history"] for each in (name, f"{name}_alone"))
    logs = [[entry for entry in history if "loss" in entry][:8] for history in histories]
    for key, relative in (("learning_rate", 0), ("grad_norm", 0.03 if bf16 else 1e-4)):
        assert [entry[key] for entry in logs[0]] == pytest.approx([entry[key] for entry in logs[1]], rel=relative)
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / name, output_loading_info=True)
    assert model.dtype == torch.float32 and not any(report.values())


def assert_resumed_exactly(done, *folders):
    assert done.stderr.count("Resuming from") == len(folders)
    for folder in folders:
        assert_same(f"{folder}_resumed", folder)


def assert_skipped_its_bad_step_and_saved_a_whole_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and all(p.isfinite().all() for p in model.parameters())
    rates, losses = logged(folder, "learning_rate"), logged(folder, "loss")
    assert rates[1] == pytest.approx(0.04) and rates[1] > rates[2] == rates[3] > rates[4]
    assert losses[4] < losses[1]


def assert_is_the_average_of_one_process(tmp_path, name):
    tiny_model("gpt2").save_pretrained(tmp_path / "untrained")
    fine_tune(tmp_path / "one", max_steps=5, **AVERAGED)
    assert error_in_movement(tmp_path / name, tmp_path / "one", tmp_path / "untrained") < 1e-4


def test_every_file_is_tested():
    assert {path.name for path in (ROOT / "scripts/accelerate").iterdir()} == {
        "slurm.sh",
        *(f"{n}.yaml" for n in ENGINES),
    }


@pytest.mark.parametrize("config", [pytest.param(c, marks=needs_deepspeed if "deep" in c else ()) for c in ENGINES])
def test_it_trains_as_one_process_does_and_resumes_exactly(tmp_path, flags, config):
    """A user's own script runs in the same launch. Under FSDP2 and ZeRO-3, the resume is in new processes."""
    ranks, launched = 1 if config == "one_device" else 2, tmp_path / "launched"
    precision = YAML().load(ROOT / f"scripts/accelerate/{config}.yaml").get("mixed_precision", "no")
    first, again = (pretraining(flags(name), ranks) for name in ("launched", "launched_resumed"))
    if config in ("fsdp2", "deepspeed_zero3"):
        in_one_launch(config, ranks, fine_tuning(tmp_path / "tuned"), first)
        halfway(launched, "launched_resumed")
        done = in_one_launch(config, ranks, again)
    else:
        copy = ["tests.distributed.launching", launched, "launched_resumed"]
        averaging = fine_tuning_and_resuming(tmp_path / "averaged", **AVERAGED) if config == "cpu_processes" else []
        done = in_one_launch(config, ranks, fine_tuning(tmp_path / "tuned"), first, copy, again, *averaging)
    results = read_json(launched, "train_results.json")
    assert (results["engine"], results["world_size"]) == (ENGINES[config], ranks)
    assert f'"precision": "{precision}"' in (launched / "README.md").read_text()
    assert_equals_one_process(tmp_path, flags, "launched", bf16=precision == "bf16")
    assert_resumed_exactly(done, launched, *tmp_path.glob("averaged"))
    assert_skipped_its_bad_step_and_saved_a_whole_model(tmp_path / "tuned")
    if config == "cpu_processes":
        assert_is_the_average_of_one_process(tmp_path, "averaged")


def test_fsdp2_with_8_bit_state_offloading_and_bf16_weights_resumes_exactly(tmp_path, flags):
    main(["pretrain", *flags("released", learning_rate=0, max_steps=1)])
    eight_bits = {"optim": "radam_8bit", "model_name_or_path": tmp_path / "released"}
    done = in_one_launch(
        *("fsdp2", 2),
        *pretraining_and_resuming(tmp_path, flags, "eight", **eight_bits),
        *pretraining_and_resuming(tmp_path, flags, "offloaded", "FSDP_OFFLOAD_PARAMS=true"),
        *fine_tuning_and_resuming(tmp_path / "bf16", FP32, dtype="bfloat16", learning_rate=1e-4),
        *fine_tuning_and_resuming(tmp_path / "muon", FP32, UNSHARDED_CHECKPOINTS, dtype="bfloat16", optim="muon"),
        *fine_tuning_and_resuming(tmp_path / "averaged", FP32, **AVERAGED),
        *fine_tuning_and_resuming(tmp_path / "averaged_bf16", FP32, dtype="bfloat16", **AVERAGED),
    )
    names = ("eight", "offloaded", "bf16", "muon", "averaged", "averaged_bf16")
    assert_resumed_exactly(done, *(tmp_path / name for name in names))
    assert_is_the_average_of_one_process(tmp_path, "averaged")
    assert (tmp_path / "averaged/checkpoint-2/raw_weights/__1_0.distcp").exists()
    assert {saved.properties.dtype for saved in saved_state(tmp_path / "eight/checkpoint-4", "exp_avg")} == {torch.int8}
    assert_equals_one_process(tmp_path, flags, "offloaded", bf16=True)
    assert saved_state(tmp_path / "bf16/checkpoint-2", "remainder")
    assert logged(tmp_path / "bf16_resumed", "eval_loss") == logged(tmp_path / "bf16", "eval_loss")


def saved_state(checkpoint, name):
    """The description of each matrix's state of that name."""
    tensors = torch.distributed.checkpoint.FileSystemReader(checkpoint / "optimizer_0").read_metadata()
    of_weights = (saved for key, saved in tensors.state_dict_metadata.items() if key.endswith(f"weight.{name}"))
    return [saved for saved in of_weights if len(saved.size) == 2]


def test_radam_goes_on_as_torchs_adamw_under_fsdp2_as_in_one_process(tmp_path, flags):
    first = {"max_steps": 6, "lr_scheduler_type": "constant"}
    then = {"optim": "adamw_torch", "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
    in_one_launch("fsdp2", 2, *([FP32, *pretraining(flags("launched", **own))] for own in (first, then)))
    main(["pretrain", *flags("launched_alone", **first)])
    assert_equals_one_process(tmp_path, flags, "launched", bf16=False, **then)


def test_fsdp1_trains_as_one_process_does_and_resumes_exactly(tmp_path, flags):
    commands = pretraining_and_resuming(tmp_path, flags, "launched")
    commands += fine_tuning_and_resuming(tmp_path / "tuned", UNSHARDED_CHECKPOINTS)
    options = ["--fsdp_version=1", "--fsdp_reshard_after_forward=FULL_SHARD", "--mixed_precision=no"]
    options += ["--fsdp_sync_module_states=false"]  # It needs an accelerator.
    done = in_one_launch("fsdp2", 2, *commands, options=options)
    assert read_json(tmp_path, "launched/train_results.json")["engine"] == "FullyShardedDataParallel"
    assert_equals_one_process(tmp_path, flags, "launched", bf16=False)
    assert_resumed_exactly(done, tmp_path / "launched", tmp_path / "tuned")
    assert_skipped_its_bad_step_and_saved_a_whole_model(tmp_path / "tuned")


def deepspeed_config(folder, **sections):
    """Write a config, and return the variables that put it in place of the launch's."""
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    (path := folder.with_suffix(".json")).write_text(json.dumps(auto | sections))
    return [f"ACCELERATE_DEEPSPEED_CONFIG_FILE={path}", "ACCELERATE_CONFIG_DS_FIELDS="]


@needs_deepspeed
def test_muon_under_zero_1_and_2_equals_one_process_skips_and_resumes_exactly(tmp_path, flags):
    muon = {"optim": "muon", "optim_args": "precision=float32, eps=1e-4", "weight_decay": 0.1}
    stages = {
        "zero1": {"stage": 1},
        "zero2": {"stage": 2},
        "offloaded": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "round_robin_gradients": True},
    }
    commands = pretraining_and_resuming(tmp_path, flags, "pretrained", FP32, **muon)
    for name, stage in stages.items():
        config = deepspeed_config(tmp_path / name, zero_optimization=stage)
        commands += fine_tuning_and_resuming(tmp_path / name, FP32, *config, **muon)
    fp32_accumulation = {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    }
    only_skipping = {
        "bf16": ([], "muon"),
        "zero0": ([FP32, *deepspeed_config(tmp_path / "zero0", zero_optimization={"stage": 0})], "adamw"),
        "accumulated": (deepspeed_config(tmp_path / "accumulated", **fp32_accumulation), "muon"),
    }
    commands += [
        [*config, *fine_tuning(tmp_path / name, optim=optim)] for name, (config, optim) in only_skipping.items()
    ]
    done = in_one_launch("deepspeed_zero2", 2, *commands)
    assert_resumed_exactly(done, tmp_path / "pretrained", *(tmp_path / name for name in stages))
    tiny_model("gpt2").save_pretrained(tmp_path / "untrained")
    fine_tune(tmp_path / "one", max_steps=5, **muon)
    for name in stages:
        assert error_in_movement(tmp_path / name, tmp_path / "one", tmp_path / "untrained") < 1e-4
    for name in stages | only_skipping:
        assert_skipped_its_bad_step_and_saved_a_whole_model(tmp_path / name)
    assert_equals_one_process(tmp_path, flags, "pretrained", bf16=False, **muon)


def test_two_nodes(tmp_path, flags):
    def node(rank):
        options = ["--num_machines=2", f"--machine_rank={rank}", "--same_network"]
        return in_one_launch("multi_gpu", 2, pretraining(flags("launched")), options=options, port=port)

    port = free_port()
    with ThreadPoolExecutor() as threads:
        list(threads.map(node, range(2)))
    assert read_json(tmp_path, "launched/train_results.json")["world_size"] == 2
    assert_equals_one_process(tmp_path, flags, "launched", bf16=True)


SRUN = """#!/bin/bash
for rank in 0 1; do
    SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" &
    echo $! >> "$(dirname "$0")/tasks"
done
wait %1; first=$?
wait %2; second=$?
exit $((first > second ? first : second))
"""
SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then printf '127.0.0.1\\nunused\\n'; else echo "$@" > "$(dirname "$0")/asked"; fi
"""


def test_the_slurm_script_requeues_itself_after_sigterm_and_then_finishes(tmp_path, flags):
    for name, text in (("srun", SRUN), ("scontrol", SCONTROL)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def submit():
        job = {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
        environment = environment_with(**job, **CPU, MASTER_PORT=str(free_port()))
        environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
        script = ROOT / "scripts/accelerate/slurm.sh"
        return subprocess.Popen(["bash", script, *flags("launched", **length)], env=environment)

    length = {"max_steps": 60, "learning_rate": 1e-3, "save_total_limit": 0}
    first = submit()
    while not (tmp_path / "launched/checkpoint-4").exists() and first.poll() is None:
        time.sleep(0.01)
    subprocess.run(["bash", "-c", f'kill -{signal.SIGTERM.value} $(cat "$0")', tmp_path / "tasks"], check=True)
    assert first.wait(120) == 143 and (tmp_path / "asked").read_text() == "requeue 7\n"
    assert submit().wait(300) == 0 and read_json(tmp_path, "launched/train_results.json")["world_size"] == 2
    assert_equals_one_process(tmp_path, flags, "launched", bf16=False, **length)
