import pytest
import torch

from hf_lr_extras.cli import main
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
