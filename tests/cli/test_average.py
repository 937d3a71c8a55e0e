import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import save_file

from hf_lr_extras.cli import main
from hf_lr_extras.study import saved_models
from tests.helpers import make_trainer, saved_weights, tiny_model


def average(output, *folders):
    main(["average", *map(str, folders), f"--output_dir={output}"])
    return output


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_mean_of_checkpoints_is_a_stock_model(tmp_path, kind):
    make_trainer(tmp_path / "run", tiny_model(kind), learning_rate=0.01, save_strategy="steps", save_steps=4).train()
    folders = [tmp_path / f"run/checkpoint-{step}" for step in (4, 8, 10)]
    stock = type(tiny_model(kind))
    model, report = stock.from_pretrained(average(tmp_path / "mean", *folders), output_loading_info=True)
    assert not any(report.values()) and not (tmp_path / "mean/optimizer.pt").exists()
    each = [stock.from_pretrained(folder).state_dict() for folder in folders]
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(tensor, torch.stack([weights[name] for weights in each]).mean(0))


def test_16_bit_weights_are_summed_in_fp32_and_may_be_in_shards(tmp_path):
    for number, value in enumerate([1, 1, 1, 256]):  # In bf16, 256 + 1 is 256.
        model = tiny_model().bfloat16()
        for param in model.parameters():
            param.data.fill_(value)
        model.save_pretrained(tmp_path / str(number), max_shard_size="5KB" if number % 2 else "1GB")
    for tensor in saved_weights(average(tmp_path / "mean", *(tmp_path / str(n) for n in range(4)))).values():
        assert tensor.dtype == torch.bfloat16 and (tensor == 65).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, r"do not match: the weight .* is \[16\] in .*, but \[32\]"),
        ({"num_hidden_layers": 3}, "do not match: .*layer.2.* absent"),
        ({"num_attention_heads": 4}, "do not match: the setting num_attention_heads is 2"),
    ],
)
def test_models_that_do_not_match_are_refused(tmp_path, changes, message):
    tiny_model().save_pretrained(tmp_path / "a")
    tiny_model(**changes).save_pretrained(tmp_path / "b")
    with pytest.raises(SystemExit, match=message):
        average(tmp_path / "mean", tmp_path / "a", tmp_path / "b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_nothing_is_overwritten_and_damage_is_found(tmp_path):
    make_trainer(tmp_path, save_strategy="steps", save_steps=5).train()
    first, last = tmp_path / "checkpoint-5", tmp_path / "checkpoint-10"
    with pytest.raises(SystemExit, match="is not empty"):
        average(last, first, last)
    content = (first / "model.safetensors").read_bytes()
    (first / "model.safetensors").write_bytes(content[:-4] + b"1234")
    with pytest.raises(SystemExit, match=r"checkpoint-5: .*model\.safetensors"):
        average(tmp_path / "mean", first, last)
    with pytest.raises(SystemExit, match=r"has no model\.safetensors"):
        average(tmp_path / "mean", tmp_path, last)


def save_tensors(folder, config=None, **tensors):
    folder.mkdir(parents=True)
    save_file({name: torch.as_tensor(value) for name, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or {}))
    return folder


def test_a_sentence_transformer_is_averaged_with_all_its_modules(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    tiny_model().bert.save_pretrained(tmp_path / "trunk")
    transformers.BertTokenizer({"[UNK]": 0, "[PAD]": 1, "[CLS]": 2, "[SEP]": 3}).save_pretrained(tmp_path / "trunk")
    models = []
    for name in "ab":
        parts = [modules.Transformer(str(tmp_path / "trunk")), modules.Pooling(16, "cls"), modules.Dense(16, 4)]
        models.append(library.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu"))
        models[-1].save(str(tmp_path / name), create_model_card=False)
    mean = library.SentenceTransformer(str(average(tmp_path / "mean", tmp_path / "a", tmp_path / "b")), device="cpu")
    assert str(mean) == str(models[0]) and len(mean) == 4
    for name, tensor in mean.state_dict().items():
        torch.testing.assert_close(tensor, sum(model.state_dict()[name] for model in models) / 2)


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ([1.0, torch.nan], [1.0, 2.0], "/a: the weight w is not finite"),
        ([1.0, 2.0], [1.0, torch.nan], "/b: the weight w is not finite"),
        ([1.0, torch.inf], [1.0, 2.0], "/a: the weight w is not finite"),
        ([1.0, 2.0], [1.0, torch.inf], "/b: the weight w is not finite"),
        ([1, 2], [1, 3], "w holds integers that differ"),
        (torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2).to(torch.float8_e4m3fn), "is quantised"),
    ],
)
def test_weights_with_no_meaningful_mean_are_refused(tmp_path, first, last, message):
    with pytest.raises(SystemExit, match=message):
        average(tmp_path / "mean", save_tensors(tmp_path / "a", w=first), save_tensors(tmp_path / "b", w=last))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_masks_indices_and_counters_are_kept(tmp_path):
    buffers = {"mask": [-torch.inf, torch.finfo().min, 0], "positions": [0, 1, 2]}
    folders = [save_tensors(tmp_path / str(count), count=count, **buffers) for count in (5, 9)]
    mean = saved_weights(average(tmp_path / "mean", *folders))
    assert {name: tensor.tolist() for name, tensor in mean.items()} == buffers | {"count": 9}


def test_a_model_that_would_not_come_out_whole_is_refused(tmp_path):
    quantised = save_tensors(tmp_path / "quantised", {"quantization_config": {"bits": 4}}, w=[1.0])
    (save_tensors(tmp_path / "headed", w=[1.0]) / "sparse_linear.pt").touch()
    for folder, message in ((quantised, "it is quantised"), (tmp_path / "headed", "sparse_linear.pt may hold a part")):
        with pytest.raises(SystemExit, match=message):
            average(tmp_path / "mean", folder, folder)


@pytest.mark.parametrize("output", [".", "../link", "../new"])
def test_any_empty_folder_works_and_what_a_killed_run_left_is_cleared(tmp_path, monkeypatch, output):
    folders = [save_tensors(tmp_path / str(value), w=[value]) for value in (1.0, 3.0)]
    abandoned = [tmp_path / ".averaging-killed", tmp_path / "empty/.averaging-killed"][: 1 if "new" in output else 2]
    running = tmp_path / ".averaging-running"
    for scratch in (*abandoned, running):
        save_tensors(scratch / "model", w=[0.0])
    (tmp_path / "empty").mkdir(exist_ok=True)
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    with FileLock(running / "lock"):
        average(output, *folders)
    assert sorted(path.name for path in Path(output).iterdir()) == ["config.json", "model.safetensors"]
    assert saved_weights(output)["w"] == 2 and list(tmp_path.glob(".averaging-*")) == [running]


def test_a_file_is_opened_again_only_to_release_what_was_read(tmp_path, monkeypatch):
    folder = save_tensors(tmp_path / "a", **{f"w{index}": [float(index)] for index in range(100)})
    [part] = saved_models.open_model(folder).values()
    monkeypatch.setattr(saved_models, "_MOST_MAPPED_BYTES", 99)  # 25 of these tensors exceed it.
    monkeypatch.setattr(saved_models, "safe_open", opened := Mock(wraps=saved_models.safe_open))
    assert [part.tensor(f"w{index}").item() for index in range(100)] == list(range(100))
    assert opened.call_count == 4
