"""Every file in ``scripts/accelerate``, unedited and at its own precision, on CPU processes."""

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
from tests.distributed.launching import environment_with, error_in_movement, free_port, halfway, launch
from tests.helpers import ROOT, pretrain_flags, read_json, saved_weights, write_fasta

ENGINES = {
    "one_device": "EsmForMaskedLM",
    "cpu_processes": "DistributedDataParallel",
    "multi_gpu": "DistributedDataParallel",
    "fsdp2": "FSDPEsmForMaskedLM",
    "deepspeed_zero2": "DeepSpeedEngine",
    "deepspeed_zero3": "DeepSpeedEngine",
    "deepspeed_offload": "DeepSpeedEngine",
}
CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
WITHOUT_GPUS = ROOT / "tests/distributed/without_gpus.py"


@pytest.fixture
def flags(tmp_path):
    """Proteins of unequal lengths in four or so batches a step, so that no two batches hold as many targets."""
    write_fasta(tmp_path / "proteins.fasta")
    shared = {"save_steps": 4, "logging_steps": 1, "tokens_per_batch": 128, "learning_rate": 0.02, "weight_decay": 0.1}
    return lambda output, **own: pretrain_flags(tmp_path / "proteins.fasta", tmp_path / output, **shared | own)


def pretrain_under(config, flags, **options):
    ranks = 1 if config == "one_device" else 2
    words = [word for word in flags if not word.startswith("--use_cpu")] + ["--ddp_backend=gloo"] * (ranks > 1)
    return launch(config, ranks, WITHOUT_GPUS, "hf_lr_extras.esm", *words, **CPU, **options)


def assert_equals_one_process(tmp_path, flags, name, bf16, **own):
    main(["pretrain", *flags("start", learning_rate=0)])
    main(["pretrain", *flags("one", bf16=bf16, **own)])
    assert error_in_movement(tmp_path / name, tmp_path / "one", tmp_path / "start") < (0.05 if bf16 else 1e-4)
    histories = (read_json(tmp_path, each, "trainer_state.json")["log_history"] for each in (name, "one"))
    logs = [[entry for entry in history if "loss" in entry][:8] for history in histories]
    for key, relative in (("learning_rate", 0), ("grad_norm", 0.03 if bf16 else 1e-4)):
        assert [entry[key] for entry in logs[0]] == pytest.approx([entry[key] for entry in logs[1]], rel=relative)
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / name, output_loading_info=True)
    assert model.dtype == torch.float32 and not any(report.values())


def assert_resumes_exactly(tmp_path, config, resumed_flags):
    halfway(tmp_path / "launched", "resumed")
    assert "Resuming from" in pretrain_under(config, resumed_flags).stderr
    torch.testing.assert_close(
        saved_weights(tmp_path / "resumed"), saved_weights(tmp_path / "launched"), rtol=0, atol=0
    )


def test_every_file_is_tested():
    assert {path.name for path in (ROOT / "scripts/accelerate").iterdir()} == {
        "slurm.sh",
        *(f"{n}.yaml" for n in ENGINES),
    }


@pytest.mark.parametrize("config", ENGINES)
def test_it_trains_as_one_process_does_and_resumes_exactly(tmp_path, flags, config):
    if "deepspeed" in config and not find_spec("deepspeed"):
        pytest.skip("needs the deepspeed extra")
    precision = YAML().load(ROOT / f"scripts/accelerate/{config}.yaml").get("mixed_precision", "no")
    pretrain_under(config, flags("launched"))
    results = read_json(tmp_path, "launched/train_results.json")
    assert (results["engine"], results["world_size"]) == (ENGINES[config], 1 if config == "one_device" else 2)
    assert f'"precision": "{precision}"' in (tmp_path / "launched/README.md").read_text()
    assert_equals_one_process(tmp_path, flags, "launched", bf16=precision == "bf16")
    assert_resumes_exactly(tmp_path, config, flags("resumed"))


def test_8_bit_state_under_fsdp2_resumes_exactly(tmp_path, flags):
    main(["pretrain", *flags("released", max_steps=1)])
    own = {"optim": "radam_8bit", "model_name_or_path": tmp_path / "released"}
    pretrain_under("fsdp2", flags("launched", **own))
    metadata = torch.distributed.checkpoint.FileSystemReader(
        tmp_path / "launched/checkpoint-4/optimizer_0"
    ).read_metadata()
    moments = [saved for key, saved in metadata.state_dict_metadata.items() if key.endswith("weight.exp_avg")]
    assert {saved.properties.dtype for saved in moments if len(saved.size) == 2} == {torch.int8}
    assert_resumes_exactly(tmp_path, "fsdp2", flags("resumed", **own))


def test_radam_goes_on_as_torchs_adamw_under_fsdp2_as_in_one_process(tmp_path, flags):
    fp32 = {"options": ["--mixed_precision=no"]}
    pretrain_under("fsdp2", flags("launched", max_steps=6, lr_scheduler_type="constant"), **fp32)
    main(["pretrain", *flags("one", max_steps=6, lr_scheduler_type="constant")])
    then = {"optim": "adamw_torch", "lr_scheduler_type": "constant", "adam_epsilon": 1e-4}
    pretrain_under("fsdp2", flags("launched", **then), **fp32)
    assert_equals_one_process(tmp_path, flags, "launched", bf16=False, **then)


@pytest.mark.parametrize("config", ["fsdp2", "deepspeed_zero3"])
def test_a_users_trainer_skips_a_bad_step_and_saves_a_whole_model(tmp_path, config):
    if "deepspeed" in config and not find_spec("deepspeed"):
        pytest.skip("needs the deepspeed extra")
    launch(config, 2, WITHOUT_GPUS, "tests.distributed.fine_tune", tmp_path, **CPU)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and all(p.isfinite().all() for p in model.parameters())
    history = read_json(tmp_path, "trainer_state.json")["log_history"]
    assert [entry["learning_rate"] for entry in history[:4]] == pytest.approx([0.04, 0.03, 0.03, 0.02])
    assert history[3]["loss"] < history[0]["loss"]


def test_two_nodes(tmp_path, flags):
    def node(rank):
        options = ["--num_machines=2", f"--machine_rank={rank}", "--same_network"]
        return pretrain_under("multi_gpu", flags("launched"), options=options, port=port)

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
