"""The models that ``score`` and ``embed`` take: modified, offloaded, damaged, or too large for the device."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from hf_lr_extras import esm
from hf_lr_extras.cli import main
from hf_lr_extras.esm import embedding, inference, scoring
from hf_lr_extras.esm.model.encoder import can_pack
from tests.esm.test_embedding import stock_rows
from tests.esm.test_scoring import WILD_TYPE, stock_score
from tests.helpers import random_esm

SEQUENCES = [WILD_TYPE, "MKW"]


def assert_stock_results(model):
    assert esm.score(model, WILD_TYPE, ["K2R"]) == pytest.approx([stock_score(model, WILD_TYPE, "K2R")], abs=2e-5)
    for layer in (2, -1):
        found = esm.embed(model, SEQUENCES, layer=layer)
        np.testing.assert_allclose(found, stock_rows(model, SEQUENCES, layer), atol=1e-5)


class Doubling(torch.Tensor):
    """Like a quantised weight, it gives the right product only through ``F.linear``."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.detach:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.nn.functional.linear else result


class Unchanging(torch.nn.Module):
    def forward(self, hidden, *args, **kwargs):
        return hidden


def halved(module, args, output):
    return output / 2


def halve_logits(module, args, output):
    output.logits = output.logits / 2


CHANGES = {
    "hook on a linear": lambda model, layer: layer.output.dense.register_forward_hook(halved),
    "hook on a layer": lambda model, layer: layer.register_forward_hook(halved),
    "pre-hook": lambda model, layer: layer.intermediate.register_forward_pre_hook(lambda _, args: args[0] / 2),
    "hook on the embeddings": lambda model, layer: model.esm.embeddings.register_forward_hook(halved),
    "hook on the whole model": lambda model, layer: model.register_forward_hook(halve_logits),
    "replaced forward": lambda model, layer: setattr(layer.output, "forward", lambda hidden, residual: residual),
    "replaced part": lambda model, layer: setattr(layer, "attention", Unchanging()),
    "no bias": lambda model, layer: setattr(layer.attention.self.key, "bias", None),
    "tensor subclass": lambda model, layer: setattr(
        layer.output.dense, "weight", torch.nn.Parameter(layer.output.dense.weight.data.as_subclass(Doubling))
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_modified_model_gives_its_own_results(change):
    model = random_esm()
    CHANGES[change](model, model.esm.encoder.layer[1])
    assert abs(stock_score(model, WILD_TYPE, "K2R") - stock_score(random_esm(), WILD_TYPE, "K2R")) > 1e-3
    assert_stock_results(model)


@pytest.mark.parametrize("on_disk", ["esm.encoder.layer.1", "esm.embeddings"])
def test_a_model_with_a_part_on_disk_gives_the_stock_results(tmp_path, on_disk):
    whole = random_esm(tie_word_embeddings=False)
    whole.save_pretrained(tmp_path)
    parts = [f"esm.{name}" for name, _ in whole.esm.named_children() if name != "encoder"]
    parts += ["lm_head", "esm.encoder.emb_layer_norm_after", *(f"esm.encoder.layer.{index}" for index in range(3))]
    device_map = dict.fromkeys(parts, "cpu") | {on_disk: "disk"}
    model = transformers.EsmForMaskedLM.from_pretrained(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "disk"
    )
    assert next(model.get_submodule(on_disk).parameters()).is_meta
    assert_stock_results(model)
    np.testing.assert_allclose(esm.embed(model, SEQUENCES), stock_rows(whole, SEQUENCES), atol=1e-5)


def test_a_plain_model_stays_on_the_packed_pass_after_it_has_recorded_hidden_states():
    model = random_esm()
    stock_rows(model, SEQUENCES)
    assert can_pack(model)


def test_learned_prompts_are_refused():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="learned prompts"):
        esm.embed(peft.get_peft_model(random_esm().esm, config), SEQUENCES)


@pytest.fixture(params=["score", "embed"])
def command(request, tmp_path):
    """Runs with the model in ``tmp_path / "model"``. Each test makes it fail, so it must write nothing."""
    random_esm().save_pretrained(tmp_path / "model")
    (tmp_path / "wild.fasta").write_text(f">wild\n{WILD_TYPE}\n")
    flag, output = ("wild_type", "result.csv") if request.param == "score" else ("input", "result.npy")
    flags = {"model_name_or_path": "model", flag: "wild.fasta", "output": output}
    yield lambda *words: main([request.param, *(f"--{name}={tmp_path / file}" for name, file in flags.items()), *words])
    assert not list(tmp_path.glob("*result*"))


def test_a_checkpoint_with_a_flipped_bit_is_refused_by_every_command(run, tmp_path):
    checkpoint = run(max_steps=2, save_steps=2) / "checkpoint-2"
    (checkpoint / "optimizer.pt").unlink()  # Only the model's own files count.
    assert esm.embed(checkpoint, SEQUENCES).shape[0] == 2
    weights = bytearray((checkpoint / "model.safetensors").read_bytes())
    weights[-100] ^= 1
    (checkpoint / "model.safetensors").write_bytes(weights)
    refusal = r"model\.safetensors is missing, damaged or edited"
    for words in (["score", "--wild_type=a", "-o", "a.csv"], ["embed", "--input=a", "-o", "a.npy"]):
        with pytest.raises(SystemExit, match=refusal):
            main([*words, f"--model_name_or_path={checkpoint}"])
    with pytest.raises(SystemExit, match=refusal):
        run("continued", model_name_or_path=checkpoint)


@pytest.mark.parametrize(("value", "message"), [(float("nan"), "weight is not finite"), (3e38, "output for .* finite")])
def test_weights_or_output_that_are_not_finite_are_an_error(command, tmp_path, value, message):
    model = random_esm()
    model.esm.encoder.layer[0].LayerNorm.weight.data[:] = value
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit, match=message):
        command()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"adapter_config.json": {"peft_type": "LORA"}}, "holds only an adapter.*merge_and_unload"),
        ({"config.json": {"model_type": "esmc"}}, "of the type 'esmc'.*not ESM-C"),
        ({"config.json": {}}, "no config.json with a model_type.*not ESM-C"),
        ({"UNFINISHED": ""}, "was interrupted"),
    ],
)
def test_other_folders_are_named_for_what_they_are(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        esm.embed(tmp_path, SEQUENCES)


def test_with_bf16_no_weight_reaches_the_device_in_fp32(tmp_path, monkeypatch):
    """The meta device stands in for a GPU."""
    model, arrived = random_esm(), []
    model.save_pretrained(tmp_path)

    class Arrivals(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and result.is_meta and not args[0].is_meta:
                arrived.append(result.nbytes)
            return result

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    with Arrivals():
        loaded = inference.ready(tmp_path, with_head=True, bf16=True).model
    assert sum(arrived) == sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers()))
    assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert {buffer.dtype for buffer in loaded.buffers() if buffer.is_floating_point()} == {torch.float32}


def test_the_batch_size_has_a_flag_which_the_error_for_no_memory_names(command, monkeypatch, tmp_path):
    sizes = []

    def out_of_memory(model, batch, **_):
        sizes.append(len(batch.input_ids))
        raise torch.OutOfMemoryError("CUDA out of memory")

    for module in (scoring, embedding):
        monkeypatch.setattr(module, "encode_packed", out_of_memory)
    with pytest.raises(SystemExit, match=r"out of memory\. Try a --tokens_per_batch below 40 or --bf16"):
        command("--tokens_per_batch=40")
    assert sizes == [len(WILD_TYPE) + 2]

    monkeypatch.setattr(inference, "_onto_device", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=r"out of memory loading the model\. Try --bf16"):
        command()
