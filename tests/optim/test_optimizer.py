"""RAdam against the original's weights, torch's RAdam and values worked out by hand."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_lr_extras import RAdam
from hf_lr_extras.optim.kernels import formats
from tests.helpers import ROOT, read_json

kernels = pytest.mark.parametrize("kernel", ["auto", "fused", "torch"])
HALVES = [torch.bfloat16, torch.float16]


def ones(count=1, **options):
    p = torch.nn.Parameter(torch.ones(count, **options))
    p.grad = torch.ones_like(p)
    return p


def run(optimizer, steps):
    for _ in range(steps):
        optimizer.step()
    return optimizer


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@kernels
@pytest.mark.parametrize("case", read_json(ROOT, "tests/data/radam.json"))
def test_reference_weights(case, kernel, device):
    p = torch.nn.Parameter(torch.tensor([1, -2, 0.5], device=device))
    optimizer = RAdam([p], case["lr"], case["betas"], case["eps"], case["weight_decay"], kernel=kernel)
    for update in range(1, 101):
        p.grad = p.detach() * torch.tensor([1, 0.1, 1e-4], device=device) + 0.01 * (-1) ** update
        optimizer.step()
        if expected := case["after_update"].get(str(update)):
            assert p.tolist() == pytest.approx(expected, rel=5e-7 if update < 100 else 1e-5)


@kernels
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_a_thousand_updates_of_several_groups_agree_with_torch(kernel, dtype, tolerance, device):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(40, dtype=dtype, device=device)) for _ in range(4)]
    theirs = copy.deepcopy(ours)
    settings = [{"lr": 1e-2, "weight_decay": 0.1}, {"betas": (0.5, 0.9), "eps": 1e-3}, {"betas": (0.0, 0.6)}]
    settings.append({"weight_decay": 0.1, "decoupled_weight_decay": False})
    a, b = ([{"params": [p], **own} for p, own in zip(params, settings, strict=True)] for params in (ours, theirs))
    optimizers = RAdam(a, kernel=kernel), torch.optim.RAdam(b, decoupled_weight_decay=True)
    for step in range(1000):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            grad = None if index == 1 and step % 3 else torch.randn_like(pair[0])  # One has a gradient only sometimes.
            pair[0].grad = pair[1].grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 2)


def test_each_group_has_its_own_rate_also_when_added_later():
    a, b = ones(), ones()
    optimizer = RAdam([a], lr=torch.tensor(0.1))
    optimizer.add_param_group({"params": [b], "lr": 0.001})
    optimizer.step()
    assert [a.item(), b.item()] == pytest.approx([0.9, 0.999], rel=1e-7)


@kernels
@pytest.mark.parametrize("bits", [32, 8])
def test_small_updates_move_a_bf16_weight(kernel, bits):
    p = ones(512, dtype=torch.bfloat16)
    run(RAdam([p], lr=4e-4, kernel=kernel, state_bits=bits), 1000)
    assert p.float().mean().item() == pytest.approx(0.820, abs=2**-8)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_decay_is_decoupled(kernel, dtype):
    p = ones(dtype=dtype)
    p.grad.zero_()
    optimizer = run(RAdam([p], lr=0.1, weight_decay=0.1, eps=0, kernel=kernel), 10)
    assert formats.widen(p.detach(), optimizer.state[p].get("remainder")).item() == pytest.approx(0.9043821, rel=3e-7)


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_weights_follow_the_fp32_trajectory_exactly(kernel, dtype, device):
    torch.manual_seed(0)
    narrow = torch.nn.Parameter((torch.rand(4099, device=device) + 0.1).to(dtype))
    wide = torch.nn.Parameter(narrow.detach().float())
    optimizers = [RAdam([p], lr=1e-4, weight_decay=0.1, kernel=kernel) for p in (narrow, wide)]
    for _ in range(50):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(formats.widen(narrow.detach(), optimizers[0].state[narrow]["remainder"]), wide)


@given(st.floats(width=32, allow_nan=False), st.sampled_from(HALVES))
def test_a_weight_is_a_nearest_one_and_its_remainder_restores_the_value(number, dtype):
    value = torch.tensor([number])
    weight, remainder = formats.narrow(value, dtype)
    nearest = value.to(dtype)
    assert weight == nearest or (weight.double() - value).abs() == (nearest.double() - value).abs()
    if weight.isfinite():
        assert (formats.widen(weight, remainder) - value).abs() <= (2**-37 if dtype == torch.float16 else 0)


def test_8bit_moments_follow_slow_changes():
    torch.manual_seed(0)
    sizes = 10 ** -(2 * torch.rand(4096))
    params = [torch.nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    optimizers = [RAdam([p], state_bits=bits) for p, bits in zip(params, (32, 8), strict=True)]
    for step in range(1500):  # Half of the gradients shrink, while the largest in each block stay.
        grad = sizes * (1 + torch.randn(4096)) * (1 - 0.9 * (torch.arange(4096) % 2) * (step > 300))
        for p, optimizer in zip(params, optimizers, strict=True):
            p.grad = grad
            optimizer.step()
    ratios = (params[1] / params[0]).view(-1, 2)
    # Single elements scatter by about a tenth. Moments stuck on their level would leave the second half far behind.
    assert ratios.mean(0).tolist() == pytest.approx([1, 1], abs=0.04) and ratios.std() < 0.15


@pytest.mark.parametrize(("bits", "most"), [(32, 14), (8, 6.2)])
def test_bytes_per_parameter(bits, most):
    p = ones(12_800, dtype=torch.bfloat16)
    state = run(RAdam([p], state_bits=bits), 1).state[p]
    assert sum(t.nbytes for t in (p, p.grad, *state.values()) if torch.is_tensor(t)) <= most * p.numel()


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("dtype", HALVES)
def test_state_is_bit_equal_after_a_file_and_after_a_copy(dtype, bits):
    p = ones(300, dtype=dtype)
    p.grad *= 1e-3  # Its square is below what fp16 holds.
    optimizer = run(RAdam([p], state_bits=bits), 8)
    copied = copy.deepcopy(optimizer)
    twin = copy.deepcopy(p)
    loaded = RAdam([twin], state_bits=bits)
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    for other in (loaded, copied):
        other.param_groups[0]["params"][0].grad = p.grad
    for each in (optimizer, loaded, copied):
        run(each, 3)
    for other in (loaded, copied):
        torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
        assert torch.equal(other.param_groups[0]["params"][0], p)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("kind", [torch.optim.RAdam, torch.optim.AdamW])
def test_a_torch_state_continues(kind, bits):
    p, q = ones(), ones()
    saved = run(kind([p], lr=0.01, weight_decay=0.1), 20).state_dict()
    q.data.copy_(p)
    ours, theirs = RAdam([p], state_bits=bits), torch.optim.RAdam([q])
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(through_a_file(saved))
        run(optimizer, 5)
    assert ours.state[p]["step"] == 25 and p.item() == pytest.approx(q.item(), rel=1e-6)


def test_a_state_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="another model"):
        RAdam([ones(2)]).load_state_dict(run(RAdam([ones(3)]), 1).state_dict())
    with pytest.raises(ValueError, match="momentum_buffer"):
        RAdam([ones()]).load_state_dict(run(torch.optim.SGD([ones()], momentum=0.9), 1).state_dict())


def test_a_weight_that_is_replaced_or_cast_between_steps_is_respected():
    p = ones(5, dtype=torch.bfloat16)
    optimizer = run(RAdam([p], lr=0.25), 1)
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        p.grad, p.data = None, torch.full((5,), 4, dtype=dtype)
        p.grad = torch.ones_like(p)
        optimizer.step()
        assert p.tolist() == [3.75] * 5


@kernels
def test_folded_clipping_equals_clip_grad_norm(kernel, device):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(size, device=device)) for size in (300_000, 7)]
    theirs = copy.deepcopy(ours)
    optimizers = RAdam(ours, lr=0.1, eps=1e-3, kernel=kernel), torch.optim.RAdam(theirs, lr=0.1, eps=1e-3)
    for step in range(10):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a) * 10.0 ** -(step % 4)
            b.grad = a.grad.clone()
        norm = optimizers[0].clip_next_step(2.0)
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, 2.0), rtol=2e-5, atol=0)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_a_closure_runs_with_gradients_and_autograd_sees_the_change():
    p = torch.nn.Parameter(torch.ones(1))
    stale = (p * p).sum()
    assert RAdam([p], lr=0.1).step(lambda: (3 * p).sum().backward() or 7) == 7
    assert p.item() == pytest.approx(0.7)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()


def test_without_the_sgd_start_the_first_updates_only_gather_moments():
    p = ones()
    optimizer = run(RAdam([p], degenerated_to_sgd=False), 5)
    assert p == 1 and run(optimizer, 1) and p < 1


def test_a_sparse_gradient_is_refused_before_anything_changes():
    dense, sparse = ones(), ones()
    sparse.grad = sparse.grad.to_sparse()
    optimizer = RAdam([{"params": [dense]}, {"params": [sparse]}])
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert dense == 1 and optimizer.state[dense].get("step", 0) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"betas": (0.9, 1)}, "betas"),
        ({"kernel": "cuda"}, "kernel"),
        ({"betas": (0.9, 0.6), "degenerated_to_sgd": False}, "no update"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        RAdam([{"params": [ones()], **settings}])


CHANGES = {
    "weight moved": lambda p, state: setattr(p, "data", p.data.clone()),
    "weight transposed": lambda p, state: setattr(p, "data", p.data.t()),
    "gradient transposed": lambda p, state: setattr(p, "grad", p.grad.t()),
    "gradient gone": lambda p, state: setattr(p, "grad", None),
    "moment replaced": lambda p, state: state.update(exp_avg=state["exp_avg"] * 2),
    "moment moved": lambda p, state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"] * 4),
    "moment narrowed": lambda p, state: state.update(exp_avg=state["exp_avg"].half()),
    "remainder dropped": lambda p, state: state.pop("remainder"),
    "count changed": lambda p, state: state.update(step=50),
    "state cleared": lambda p, state: state.clear(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_whatever_changes_between_steps_the_next_is_that_of_a_fresh_optimizer(change):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(4, 4).bfloat16()) for _ in range(3)]
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = run(RAdam(params, lr=0.1), 8)
    change(params[1], optimizer.state[params[1]])
    fresh = copy.deepcopy(optimizer)
    for p, twin in zip(params, fresh.param_groups[0]["params"], strict=True):
        twin.grad = p.grad
    run(optimizer, 2), run(fresh, 2)
    torch.testing.assert_close(params, fresh.param_groups[0]["params"], rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], fresh.state_dict()["state"], rtol=0, atol=0)


def test_a_weight_that_has_shrunk_in_place_is_refused():
    p = ones(8)
    optimizer = run(RAdam([p]), 1)
    p.data = p.data[:4]
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()
