"""The default ``--tokens_per_batch``, for an 80 GB GPU that is only described."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hf_lr_extras.cli import main
from hf_lr_extras.esm.model import initial, loading
from hf_lr_extras.esm.pretraining import sizing
from hf_lr_extras.esm.pretraining.presets import PRESETS
from tests.helpers import pretrain_flags, write_fasta


def zero(stage):
    return {"deepspeed_plugin": SimpleNamespace(deepspeed_config={"zero_optimization": {"stage": stage}})}


FSDP2 = {"fsdp_plugin": SimpleNamespace(fsdp_version=2)}


@pytest.mark.parametrize(("engine", "each"), [({}, 20), (zero(1), 6), (zero(2), 4.25), (zero(3), 2.5), (FSDP2, 2.5)])
def test_bytes_for_each_parameter_on_eight_ranks(engine, each):
    assert sizing.fixed_bytes(1, SimpleNamespace(num_processes=8, **engine)) == each


@pytest.mark.parametrize(("size", "engine", "tokens"), [("650M", {}, 28_672), ("3B", FSDP2, 14_336)])
def test_the_documented_sizes(monkeypatch, size, engine, tokens):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=85e9))
    args = SimpleNamespace(max_length=1024, tokens_per_batch=None, gradient_checkpointing=False, mixed_precision="bf16")
    args.device = torch.device("cuda")
    model = initial.empty_model(loading.new_config(*PRESETS[size].shape))
    assert sizing.tokens_per_batch(args, model, SimpleNamespace(num_processes=8, **engine)) == tokens


@pytest.mark.parametrize(("tokens", "advice"), [(None, "--tokens_per_batch 200;"), (64, "--gradient_checkpointing;")])
def test_running_out_of_memory_says_what_to_give(tmp_path, monkeypatch, tokens, advice):
    write_fasta(tmp_path / "a.fasta")
    monkeypatch.setattr(
        torch.nn.functional, "gelu", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    )
    with pytest.raises(SystemExit, match=f"^Error: The GPU ran out of memory .* with {advice}"):
        main(["pretrain", *pretrain_flags(tmp_path / "a.fasta", tmp_path / "out", tokens_per_batch=tokens)])
