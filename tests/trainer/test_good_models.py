"""No good model is lost: not to 16-bit rounding, and not to rotation after a blow-up."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hf_lr_extras import AdamW
from hf_lr_extras.trainer.checkpoints.rises import LossWatch
from tests.helpers import examples, logged, make_trainer, same_weights, tiny_model


class Drifting(torch.nn.Module):
    """The gradient is 1 everywhere, so AdamW lowers each weight by the rate at every step."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((300, 300), 1.5, dtype=dtype))

    def forward(self, input_ids, labels):
        return {"loss": (self.weight.float() - 1.5).sum()}


DRIFT = {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 20}
EVERY_10 = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_movement_far_below_a_16_bit_step_shows_wherever_the_model_is_seen(tmp_path, dtype):
    parts = {"eval_dataset": examples(4)}
    trainer = make_trainer(tmp_path, Drifting(dtype), parts, load_best_model_at_end=True, **DRIFT | EVERY_10)
    trainer.rates.on_step_end = lambda _, state, *__, **___: (
        trainer.save_model(tmp_path / "by_hand") if state.global_step == 15 else None
    )
    trainer.train()

    def steps_shown(weight):
        return (1.5 - weight.double()).mean().item() / 1e-5

    saved = [load_file(tmp_path / name / "model.safetensors")["weight"] for name in ("checkpoint-10", "by_hand")]
    evaluated = [-loss / 90_000 / 1e-5 for loss in logged(tmp_path / "checkpoint-20", "eval_loss").values()]
    seen = [*map(steps_shown, saved), *evaluated, steps_shown(trainer.model.weight)]
    assert seen == pytest.approx([10, 15, 10, 20, 20], rel=0.08)


@pytest.mark.parametrize("optim", ["adamw", "radam", "muon"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_evaluating_saving_and_resuming_change_no_step(tmp_path, optim, dtype, device):
    def run(checkpoint=None, **flags):
        flags |= {"optim": optim, "learning_rate": 1e-3, "use_cpu": device == "cpu"}
        trainer = make_trainer(tmp_path, tiny_model().to(dtype), {"eval_dataset": examples(4)}, **flags)
        trainer.train(checkpoint)
        return trainer.model

    unseen, seen = run(), run(eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=1)
    assert same_weights(unseen, seen) and same_weights(seen, run(str(tmp_path / "checkpoint-4")))
    assert same_weights(seen, type(seen).from_pretrained(tmp_path / "checkpoint-10").to(device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_is_undone_for_every_finite_weight_and_remainder(dtype):
    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = torch.cat([every[every.isfinite()], every[2**15 : 2**15 + 2].repeat(500)])  # Many zeros and tiniest values.
    param = torch.nn.Parameter(every.clone())
    optimizer, half = AdamW([param]), 2**15 if dtype == torch.bfloat16 else 2**12
    optimizer.state[param]["remainder"] = torch.randint(-half, half, every.shape).short()
    with optimizer.unbiased_weights(), optimizer.unbiased_weights():
        moved = param.detach().view(torch.int16).int() - every.view(torch.int16)
        assert moved.abs().max() == 1 and moved.abs().float().mean() == pytest.approx(0.25, abs=0.02)
        assert not param[every == 0].any()
    assert torch.equal(param.detach().view(torch.int16), every.view(torch.int16))


def test_a_stock_optimizer_on_16_bit_weights_is_used_as_asked_and_warned_of(tmp_path, caplog):
    trainer = make_trainer(tmp_path, Drifting(), optim="adamw_torch", **DRIFT)
    trainer.train()
    assert trainer.model.weight.eq(1.5).all() and caplog.text.count('optim="adamw" keeps') == 1
    make_trainer(tmp_path, Drifting(), **DRIFT).train()
    make_trainer(tmp_path, optim="adamw_torch").train()
    assert caplog.text.count('optim="adamw" keeps') == 1


def checkpoints(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(("rate", "limit"), [(3, 2), (0.6, 1)])
def test_the_last_checkpoint_before_a_blow_up_is_kept_and_named(tmp_path, caplog, rate, limit):
    def build(max_steps):
        flags = {"lr_scheduler_kwargs": {"boundaries": [50], "values": [1e-3, rate]}, "save_total_limit": limit}
        flags |= {"lr_scheduler_type": "piecewise_constant", "save_strategy": "steps", "save_steps": 20}
        return make_trainer(tmp_path, max_steps=max_steps, **flags)

    build(100).train()
    assert checkpoints(tmp_path) == [40, 100] and "checkpoint-40 is the last checkpoint before" in caplog.text
    build(120).train(True)
    assert checkpoints(tmp_path)[0] == 40 and f"resume from {tmp_path / 'checkpoint-40'}" in caplog.text


def run_with_loss(tmp_path, added, steps, **flags):
    trainer = make_trainer(tmp_path, max_steps=steps, save_strategy="steps", **flags)
    trainer.model.register_forward_hook(lambda _, __, out: {"loss": out.loss + added(trainer.state.global_step + 1)})
    most = []
    trainer.rates.on_save = lambda *_, **__: most.append(len(checkpoints(tmp_path)))
    assert trainer.train().global_step == steps
    return max(most)


def test_rises_for_good_reasons_cost_one_checkpoint_at_most_until_the_loss_is_back(tmp_path):
    def added(step):
        return 3 * (step // 30) if step < 120 else 0

    assert run_with_loss(tmp_path, added, 140, save_steps=10, save_total_limit=2) <= 3
    assert checkpoints(tmp_path) == [130, 140]


@pytest.mark.parametrize("limit", [1, 2])
def test_a_rise_on_new_data_does_not_hide_a_later_blow_up(tmp_path, limit):
    run_with_loss(
        tmp_path, lambda s: 500 if s > 63 else 0 if s > 23 else -1.2, 80, save_steps=10, save_total_limit=limit
    )
    assert checkpoints(tmp_path) == [[60, 80], [20, 60, 80]][limit - 1]


def test_a_checkpoint_that_was_saved_right_after_the_bad_update_does_not_count_as_good(tmp_path):
    run_with_loss(tmp_path, lambda step: 500 * (step > 20), 40, save_steps=10, save_total_limit=2)
    assert checkpoints(tmp_path) == [10, 40]


@pytest.mark.parametrize(
    "losses",
    [
        lambda draw, steps: 2 + 9 / (1 + steps / 50) + draw.normal(0, 0.15, len(steps)),
        lambda draw, steps: draw.normal(0, 0.02, len(steps)),
    ],
    ids=["pretraining", "reinforcement learning"],
)
def test_noise_is_not_a_rise_but_a_slow_divergence_is(losses):
    watch, steps = LossWatch(), np.arange(1, 3001)
    values = losses(np.random.default_rng(0), steps) + (steps - 2500).clip(0) / 100
    for step, value in zip(steps, values, strict=True):
        watch.extend([(step, value)])
        assert step > 2500 or not watch.rises
    assert 2500 < watch.worth_keeping()[0].step < 2620
