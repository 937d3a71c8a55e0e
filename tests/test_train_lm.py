import math

import pytest

from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import read_json, tiny_model


def train(tmp_path, model, text, *flags, rate=1e-3):
    from scripts.train_lm import main

    (tmp_path / "text.txt").write_text(text)
    paths = [f"--model_name_or_path={model}", f"--train_file={tmp_path}/text.txt", f"--output_dir={tmp_path}/out"]
    schedule = ["--optim=radam", "--lr_scheduler_type=tanh_restarts", '--lr_scheduler_kwargs={"cycle_steps": 2}']
    size = [
        "--block_size=16",
        "--per_device_train_batch_size=4",
        "--max_steps=4",
        f"--learning_rate={rate}",
        "--adam_beta2=0.9",
    ]
    quiet = ["--logging_steps=1", "--save_strategy=no", "--use_cpu", "--disable_tqdm"]
    main([*paths, *schedule, *size, *quiet, *flags])
    logs = read_json(tmp_path, "out", "trainer_state.json")["log_history"][:-1]
    cycle = [rate * (1 - math.tanh(x)) / 2 for x in (-6, -1)]
    assert [entry["learning_rate"] for entry in logs[:4]] == pytest.approx(cycle * 2)
    return [entry["loss"] for entry in logs]


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.mark.parametrize(("kind", "flags"), [("gpt2", []), ("bert", ["--masked"])])
def test_causal_and_masked(tmp_path, kind, flags):
    for part in (tiny_model(kind), build_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    losses = train(
        tmp_path, tmp_path / "model", "MKMKMKMKMKMKMKMKMKMKMKMKMKMKMKMK\n" * 60, *flags, "--max_steps=60", rate=0.03
    )
    assert losses[0] == pytest.approx(math.log(33), rel=0.1) and max(losses[-5:]) < 1.5  # Two letters give 0.7.
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.hub
def test_smollm2_fine_tunes(tmp_path):
    losses = train(tmp_path, "HuggingFaceTB/SmolLM2-135M", "A ribosome reads three letters at once.\n" * 20)
    assert losses[-1] < losses[0] < 8
