"""AdamW against torch's, and as the Trainer's default for 16-bit weights."""

import copy

import pytest
import torch

from hf_lr_extras import AdamW, Muon, RAdam
from hf_lr_extras.optim.adam import Adam
from hf_lr_extras.optim.kernels import rounding
from hf_lr_extras.scheduler import unwrap
from tests.helpers import make_trainer, same_weights, tiny_model
from tests.optim.test_optimizer import HALVES, ones, run, through_a_file
from tests.trainer.test_resume import SAVING, STOCK


@pytest.mark.parametrize("kernel", ["auto", "fused", "torch"])
@pytest.mark.parametrize(("ours", "theirs"), [(AdamW, torch.optim.AdamW), (Adam, torch.optim.Adam)])
def test_it_matches_torch_with_folded_clipping_from_the_first_update(ours, theirs, kernel, device):
    torch.manual_seed(0)
    a = [torch.nn.Parameter(torch.randn(size, device=device)) for size in (300, 7)]
    b, settings = copy.deepcopy(a), {"lr": 1e-2, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}
    optimizers = ours(a, kernel=kernel, **settings), theirs(b, **settings)
    for step in range(200):
        for p, q in zip(a, b, strict=True):
            p.grad = torch.randn_like(p) * 10.0 ** -(step % 4)
            q.grad = p.grad.clone()
        optimizers[0].clip_next_step(2.0)
        torch.nn.utils.clip_grad_norm_(b, 2.0)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(a, b, rtol=5e-6, atol=1e-6)


@pytest.mark.parametrize("bits", [32, 8])
def test_small_updates_move_a_bf16_weight(bits):
    p = ones(512, dtype=torch.bfloat16)
    run(AdamW([p], lr=1e-4, weight_decay=0, state_bits=bits), 1000)
    assert p.float().mean().item() == pytest.approx(0.9, abs=2**-8)


@pytest.mark.parametrize(
    ("first", "second"), [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW), (RAdam, AdamW), (AdamW, RAdam)]
)
def test_saved_state_is_exchanged(first, second):
    p, q = ones(3), ones(3)
    p.grad = q.grad = torch.tensor([1.0, -2, 1e-3])
    saved = run(first([p], lr=0.01, weight_decay=0.1), 20).state_dict()
    q.data.copy_(p)
    reference = (
        torch.optim.RAdam([q], 0.01, weight_decay=0.1, decoupled_weight_decay=True)
        if second is RAdam
        else torch.optim.AdamW([q], 0.01, weight_decay=0.1)
    )
    moments = {"exp_avg": q.grad * (1 - 0.9**20), "exp_avg_sq": q.grad**2 * (1 - 0.999**20)}
    reference.state[q] = {"step": torch.tensor(20.0), **moments}
    optimizer = second([p])
    optimizer.load_state_dict(through_a_file(saved))
    run(optimizer, 5), run(reference, 5)
    torch.testing.assert_close(p, q, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("dtype", "flags", "kind", "bits"),
    [
        (torch.bfloat16, {}, AdamW, 32),
        (torch.bfloat16, {"optim_args": "state_bits=8"}, AdamW, 8),
        (torch.float32, {"optim_args": "state_bits=8"}, AdamW, 8),
        (torch.bfloat16, {"optim": "adam"}, Adam, 32),
        (torch.bfloat16, {"optim": "adamw_torch_fused"}, torch.optim.AdamW, None),
        (torch.float32, {}, torch.optim.AdamW, None),
        (torch.float32, {"optim": "adam"}, torch.optim.Adam, None),
        (torch.float32, {"optim": "adamw"}, AdamW, 32),
    ],
)
def test_which_one_the_trainer_takes(tmp_path, dtype, flags, kind, bits):
    trainer = make_trainer(tmp_path, tiny_model().to(dtype), max_steps=1, **flags)
    trainer.train()
    assert (type(unwrap(trainer.optimizer)), trainer.optimizer.param_groups[0].get("state_bits")) == (kind, bits)


class Slope(torch.nn.Module):
    """Every gradient is 1, so each of Adam's steps is the rate."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((50_000,), 1.5, dtype=torch.bfloat16))

    def forward(self, input_ids, labels):
        return {"loss": self.weight.sum()}


def test_by_default_a_run_ends_with_movements_far_below_a_step_of_bf16(tmp_path):
    trainer = make_trainer(tmp_path, Slope(), learning_rate=1e-4, lr_scheduler_type="constant", max_steps=10)
    trainer.train()
    assert 1.5 - trainer.model.weight.double().mean().item() == pytest.approx(1e-3, rel=0.04)  # A step is 7.8e-3.


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", [AdamW, RAdam, Muon])
def test_finishing_rounds_to_a_neighbour_without_bias(kind, dtype, device, monkeypatch):
    monkeypatch.setattr(rounding, "_CHUNK", {device: 5000})
    torch.manual_seed(0)
    step = torch.finfo(dtype).eps
    start = (1.25 + torch.rand(300, 200, device=device) / 2).to(dtype).t()
    p, scalar, idle = (torch.nn.Parameter(each.clone()) for each in (start, start[0, 0], start[0]))
    optimizer = kind([p, scalar, idle], lr=step / 8, weight_decay=1.0)
    p.grad, scalar.grad = torch.zeros_like(p), torch.zeros_like(scalar)
    optimizer.step()
    assert torch.equal(p, start)
    p.data[0] = 0  # Pruned.
    optimizer.finish()

    error = (p.double() - start.double() * (1 - step / 8))[1:] / step
    assert error.abs().max() < 1 and abs(error.mean()) < 0.006  # To the nearest, the mean would be 0.19.
    assert not p[0].any() and torch.equal(idle, start[0])
    finished = p.clone()
    optimizer.finish()
    assert torch.equal(p, finished)


def test_a_run_that_began_with_the_stock_default_keeps_it(tmp_path):
    stock = make_trainer(tmp_path, tiny_model().bfloat16(), classes=STOCK, **SAVING)
    stock.train()
    for folder in (tmp_path / "checkpoint-4", tmp_path / "ours/checkpoint-7"):
        ours = make_trainer(tmp_path / "ours", tiny_model().bfloat16(), **SAVING)
        ours.train(str(folder))
        assert same_weights(ours.model, stock.model)


def test_8_bit_state_is_not_handed_to_torch(tmp_path):
    make_trainer(tmp_path, optim="adamw", optim_args="state_bits=8", max_steps=1, **SAVING).train()
    with pytest.raises(ValueError, match="8-bit state"):
        make_trainer(tmp_path, optim="adamw_torch").train(True)
