"""``ema_decay``: the average is what is evaluated and saved, and training does not notice it."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from hf_lr_extras import forecast
from hf_lr_extras.cli import main
from hf_lr_extras.ema import exchange
from hf_lr_extras.ema.average import WeightAverage
from hf_lr_extras.ema.window import share_of_newest
from hf_lr_extras.optim.kernels import choice, formats
from hf_lr_extras.study.runs import read_runs
from tests.helpers import examples, logged, make_trainer, read_json, same_weights, tiny_model
from tests.trainer.test_good_models import DRIFT, Drifting

SEEN = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}


def trained(folder, model, resume=None, **flags):
    """The trainer, with the raw weights after each step as ``trainer.raw``."""
    trainer = make_trainer(folder, model, {"eval_dataset": examples(4)}, **{"learning_rate": 1e-2} | flags)
    trainer.raw = []
    trainer.rates.on_step_end = lambda *_, **__: trainer.raw.append([p.detach().clone() for p in model.parameters()])
    trainer.train(resume and str(resume))
    return trainer


def lora():
    import peft

    return peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules=["value"]))


@pytest.mark.parametrize("decay", [0.8, "auto"])
def test_evaluations_checkpoints_and_the_final_model_are_the_weighted_mean_of_the_steps(tmp_path, decay, device):
    trainer = trained(tmp_path, tiny_model(), ema_decay=decay, use_cpu=device == "cpu", **SEEN)

    def mean_of_first(count):
        steps = torch.arange(1.0, count + 1, dtype=torch.float64)
        weights = steps**12 - (steps - 1) ** 12 if decay == "auto" else decay ** (count - steps)
        history = zip(*trainer.raw[:count], strict=True)
        return [(torch.stack(each, -1).cpu().double() @ weights / weights.sum()).float() for each in history]

    saved = transformers.BertForMaskedLM.from_pretrained(tmp_path / "checkpoint-6")
    torch.testing.assert_close(list(saved.parameters()), mean_of_first(6), rtol=0, atol=3e-7)
    torch.testing.assert_close(list(trainer.model.cpu().parameters()), mean_of_first(10), rtol=0, atol=3e-7)
    loss = saved(**transformers.default_data_collator(examples(4))).loss.item()
    assert logged(tmp_path / "checkpoint-10", "eval_loss")[6] == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "optim"),
    [
        (tiny_model, "sgd"),
        (lambda: tiny_model("gpt2").bfloat16(), "radam"),
        (lambda: tiny_model("esm").bfloat16(), "adamw_torch"),
        (lambda: tiny_model().half(), "muon"),
        (lambda: tiny_model().bfloat16(), "radam_8bit"),
        (lambda: lora().bfloat16(), "adamw"),
    ],
)
def test_training_is_bit_identical_and_so_is_a_resume(tmp_path, monkeypatch, model, optim, device):
    monkeypatch.setattr(exchange, "_CHUNK", {device: 100})
    run = partial(trained, use_cpu=device == "cpu")
    plain = run(tmp_path / "plain", model(), optim=optim, **SEEN)
    averaged = run(tmp_path / "whole", model(), optim=optim, ema_decay=0.9, **SEEN)
    torch.testing.assert_close(averaged.raw, plain.raw, rtol=0, atol=0)
    start = tmp_path / "whole/checkpoint-3"
    assert same_weights(run(tmp_path / "resumed", model(), start, **SEEN).model, averaged.model)
    assert not same_weights(averaged.model, plain.model)
    assert same_weights(run(tmp_path / "off", model(), start, ema_decay=0).model, plain.model)


def test_a_cooldown_starts_from_the_raw_weights(tmp_path):
    for name, decay in (("plain", 0), ("averaged", "auto")):
        trained(tmp_path / name, tiny_model(), ema_decay=decay, **SEEN)
    plain, averaged = (
        trained(tmp_path / "cooled", tiny_model(), tmp_path / name / "checkpoint-6", cooldown=3).raw
        for name in ("plain", "averaged")
    )
    torch.testing.assert_close(averaged, plain, rtol=0, atol=0)


def test_it_is_of_the_exact_16_bit_weights_and_the_best_model_is_an_average(tmp_path):
    trainer = trained(tmp_path, Drifting(), ema_decay=0.9, load_best_model_at_end=True, **DRIFT | SEEN)
    best = trainer.state.best_global_step
    mean_step = sum(k * 0.9**-k for k in range(1, best + 1)) / sum(0.9**-k for k in range(1, best + 1))
    assert (1.5 - trainer.model.weight.double()).mean().item() / 1e-5 == pytest.approx(mean_step, rel=0.08)
    assert torch.equal(trainer.model.weight, load_file(tmp_path / f"checkpoint-{best}/model.safetensors")["weight"])


def test_a_skipped_step_does_not_enter_it_and_buffers_stay_live(tmp_path):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1)

        def forward(self, x):
            return {"loss": self.norm(x).mean()}

    data = [{"x": torch.tensor([float(value)])} for value in (1, 3, 0, math.nan, 5, 7)]
    flags = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    flags |= {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    trainer = make_trainer(tmp_path, Normed(), {"train_dataset": data}, max_steps=3, ema_decay=0.5, **flags)
    trainer.train()
    assert trainer.model.norm.bias.item() == pytest.approx((0.5 * -1 + -2) / 1.5)
    assert trainer.model.norm.running_mean.item() == pytest.approx(0.9 * 0.2 + 0.6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernel_and_plain_torch_give_the_mean_of_the_exact_weights(monkeypatch, dtype, device):
    def averaged():
        torch.manual_seed(0)
        model = torch.nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in [(300, 70), (), (3,), (0,)])
        average, history = WeightAverage(model.to(device), 0.5), []
        for _ in range(2):
            history.append([1 + torch.rand(param.shape, device=device) for param in model])
            state = {}
            for param, exact in zip(model, history[-1], strict=True):
                if dtype != torch.float32:
                    exact, remainder = formats.narrow(exact, dtype)
                    state[param] = {"remainder": remainder}
                param.data.copy_(exact)
            average.update(state)
        expected = [(first + 2 * second) / 3 for first, second in zip(*history, strict=True)]
        torch.testing.assert_close(list(average.held.values()), expected, rtol=3e-7, atol=0)

    averaged()
    monkeypatch.setattr(choice, "ran_on_numba", lambda *_: False)
    monkeypatch.setattr(exchange, "_CHUNK", {device: 1000})
    averaged()


def test_the_window_of_auto_grows_and_a_long_run_averages_few_updates():
    mean_step, last, averaged = 0.0, 0, 0
    for step in range(1, 20_001):
        if share := share_of_newest("auto", step, last):
            mean_step, last, averaged = mean_step + share * (step - mean_step), step, averaged + 1
        assert step % 2000 or mean_step == pytest.approx(step * 12 / 13, rel=0.01)
    assert averaged < 1500


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_takes_four_bytes_a_trained_parameter_and_no_copy_to_show(dtype):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(8, 8).requires_grad_(False)).to(dtype)
    average = WeightAverage(model, 0.9)
    assert sum(held.nbytes for held in average.held.values()) == 4 * 2049 * 2048
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        average.update({}), average.show(True), average.show(False)
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) <= 2**20


def test_compare_and_forecast_keep_its_loss_apart(tmp_path, capsys):
    logging = {"eval_strategy": "steps", "eval_steps": 2, "logging_strategy": "steps", "logging_steps": 1}
    for name, decay in (("plain", 0), ("averaged", "auto")):
        trained(tmp_path / name, tiny_model(), ema_decay=decay, max_steps=24, **logging)
    history = read_json(tmp_path, "averaged/trainer_state.json")["log_history"]
    rows = [f"{e['step']},{e['eval_loss']},{e['eval_ema_updates']}\n" for e in history if "eval_loss" in e]
    (tmp_path / "export.csv").write_text("train/global_step,eval/loss,eval/ema_updates\n" + "".join(rows))
    runs = read_runs([tmp_path / name for name in ("plain", "averaged", "export.csv")])
    assert [run.metrics()[-1:] for run in runs] == [["eval_loss"], ["eval_ema_loss"], ["eval_ema_loss"]]
    main(["compare", str(tmp_path / "plain"), str(tmp_path / "averaged")])
    assert "eval_ema_loss" in capsys.readouterr().out
    assert forecast(tmp_path / "averaged").evidence.metric == "loss"
    for metric, message in (("eval_loss", "has no eval_loss"), ("eval_ema_loss", "law is for raw weights")):
        with pytest.raises(ValueError, match=message):
            forecast(tmp_path / "averaged", metric)


@pytest.mark.parametrize("decay", [1, -0.1, "atuo", True])
def test_a_bad_decay_is_named(tmp_path, decay):
    with pytest.raises(ValueError, match=r'ema_decay: .* should be "auto"'):
        make_trainer(tmp_path, ema_decay=decay)


def test_what_it_cannot_follow_is_refused_before_training(tmp_path):
    trained(tmp_path, tiny_model(), ema_decay="auto", **SEEN)
    with pytest.raises(ValueError, match=r"average of .*float32.* but the model has .*bfloat16"):
        trained(tmp_path, tiny_model().bfloat16(), tmp_path / "checkpoint-3")
    trainer = make_trainer(tmp_path, ema_decay="auto")
    trainer.plan_from_flags(None)
    trainer.accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=SimpleNamespace(deepspeed_config={})))
    with pytest.raises(ValueError, match="cannot run under DeepSpeed"):
        trainer.averaging.check()
