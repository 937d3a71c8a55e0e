"""Muon against an SVD and against ``torch.optim.Muon``, and as one flag for many kinds of model."""

import math
import re
from types import SimpleNamespace

import pytest
import scipy.linalg
import torch
import transformers

from hf_lr_extras import Muon
from hf_lr_extras.optim.kernels import formats, numba
from hf_lr_extras.trainer import engines
from tests.helpers import StopAt, examples, make_trainer, tiny_model
from tests.optim.test_optimizer import through_a_file
from tests.trainer.test_arguments import arguments

POLYNOMIALS = {
    3: [(7.7172, -21.434, 15.172), (3.3045, -2.3437, 0.4497), (1.8051, -0.5113, 0)],
    5: [(3.4445, -4.775, 2.0315)] * 5,
}


def by_svd(direction, iterations):
    direction, (rows, columns) = direction.double(), direction.shape[-2:]
    if iterations == 3:
        direction = direction / direction.norm(dim=-1 if rows > columns else -2, keepdim=True)
    u, s, vh = torch.linalg.svd(direction, full_matrices=False)
    s = s / s.norm(4 if iterations == 3 else 2, dim=-1, keepdim=True)
    for a, b, c in POLYNOMIALS[iterations]:
        s = a * s + b * s**3 + c * s**5
    return 0.2 * math.sqrt(max(rows, columns)) * (u * s[..., None, :]) @ vh


def first_update(gradient, **settings):
    """The direction that a first step takes, with singular values of about 1."""
    p = torch.nn.Parameter(torch.zeros_like(gradient))
    p.grad = gradient
    Muon([p], lr=1 / (0.2 * math.sqrt(max(gradient.shape))), **settings).step()
    return -p.detach()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(64, 64), (16, 256), (128, 512), (512, 128)], ids=str)
def test_three_iterations_bring_singular_values_25_times_apart_to_about_1(shape, precision):
    torch.manual_seed(0)
    short, long = sorted(shape)
    # Rows of a Hadamard matrix give columns of one length, so equalising leaves the singular values as they are.
    signs = torch.tensor(scipy.linalg.hadamard(long)[:short], dtype=torch.float32)
    gradient = torch.linalg.qr(torch.randn(short, short)).Q * torch.logspace(0, -1.4, short) @ signs
    values = torch.linalg.svdvals(first_update(gradient if shape[0] == short else gradient.T, precision=precision))
    least, most = (0.69, 1.31) if precision == "float32" else (0.6, 1.4)
    assert least < values.min() and values.max() < most


def test_a_unit_whose_gradient_has_faded_hardly_moves():
    torch.manual_seed(0)
    gradient = torch.randn(64, 16) * torch.tensor([0, 1e-5, 0.1, *[1] * 61])[:, None]
    zero, faded, small, *others = first_update(gradient).norm(dim=1)
    assert zero == 0 and faded < 1e-3 and small > min(others) * 0.8


@pytest.mark.parametrize("iterations", [3, 5])
@pytest.mark.parametrize(("precision", "most"), [("float32", 1e-4), ("bfloat16", 0.06)])
@pytest.mark.parametrize("shape", [(24, 30), (16, 64), (256, 64), (3, 50), (3, 20, 8), (12, 4, 3, 3)], ids=str)
def test_two_updates_are_those_worked_out_with_an_svd(shape, precision, most, iterations, device):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.zeros(shape, device=device)) for _ in range(3)]
    optimizer = Muon(params, lr=0.5, weight_decay=0.2, momentum=0.75, precision=precision, iterations=iterations)
    first, second = torch.randn(2, 3, *shape, device=device) * torch.tensor([1e-6, 1, 1e3], device=device).view(
        3, *[1] * len(shape)
    )
    for grads in (first, second):
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.clone()
        optimizer.step()
    for p, g1, g2 in zip(params, first, second, strict=True):
        g1, g2 = (g.flatten(1) if g.dim() == 4 else g for g in (g1, g2))
        momentum = 0.75 * 0.25 * g1 + 0.25 * g2
        expected = -0.5 * (0.9 * by_svd(g1, iterations) + by_svd(0.25 * g2 + 0.75 * momentum, iterations))
        assert (p.view(expected.shape) - expected).norm() / expected.norm() < most


def test_with_five_iterations_matrices_follow_torchs_muon_and_all_else_its_adamw(device):
    torch.manual_seed(0)
    start = [torch.randn(shape, device=device) for shape in [(32, 32), (96, 32), (32, 96), (32,), (1, 1, 32), (50, 32)]]
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))
    settings = {"lr": 1e-2, "weight_decay": 0.1}
    muon = Muon([{"params": ours[:-1]}, {"params": ours[-1:], "orthogonalize": False}], iterations=5, **settings)
    references = (
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[3:], **settings),
    )
    for step in range(20):
        for p, q in zip(ours, theirs, strict=True):
            p.grad = torch.randn_like(p) * 10.0 ** -(step % 3)
            q.grad = p.grad.clone()
        muon.clip_next_step(20.0)
        torch.nn.utils.clip_grad_norm_(theirs, 20.0)
        for optimizer in (muon, *references):
            optimizer.step()
    for p, q, first in zip(ours[:3], theirs, start, strict=False):
        assert (p - q).norm() < 0.03 * (q - first).norm()  # torch's iterates in bf16.
    torch.testing.assert_close(ours[3:], theirs[3:], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_the_fp32_trajectory_exactly_through_a_save(dtype, device):
    torch.manual_seed(0)
    narrow = torch.nn.Parameter((torch.rand(8, 20) + 0.1).to(device, dtype))
    wide = torch.nn.Parameter(narrow.detach().float())
    optimizers = [Muon([p], lr=1e-4) for p in (narrow, wide)]
    for _ in range(10):
        saved, optimizers[0] = through_a_file(optimizers[0].state_dict()), Muon([narrow])
        optimizers[0].load_state_dict(saved)
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(formats.widen(narrow.detach(), optimizers[0].state[narrow]["remainder"]), wide)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_numba_kernel_moves_the_weights_as_plain_torch_does(dtype, precision, monkeypatch):
    sizes, descend = [], numba.descend
    monkeypatch.setattr(
        numba, "descend", lambda weights, *rest: sizes.append(weights[0].numel()) or descend(weights, *rest)
    )
    found = {}
    for kernel in ("torch", "numba"):
        torch.manual_seed(0)
        weights = [torch.randn(3, 5), torch.randn(3, 5), torch.randn(129, 131), torch.randn(7, 4).T]
        params = [torch.nn.Parameter(each.to(dtype)) for each in weights]
        optimizer, stale = (
            Muon(params, lr=0.1, weight_decay=0.3, kernel=kernel, precision=precision),
            params[0].square(),
        )
        for _ in range(2):
            for p in params:
                p.grad = torch.randn_like(p)
            optimizer.step()
        found[kernel] = [formats.widen(p.detach(), optimizer.state[p].get("remainder")) for p in params]
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            stale.sum().backward()
    assert sizes == [15, 129 * 131] * 2  # The kernel cannot walk the transposed weight.
    torch.testing.assert_close(found["numba"], found["torch"], rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize(("first", "then", "expected"), [(5, None, 5), (None, None, 3), (5, 3, 3), (None, 5, 5)])
def test_a_resumed_run_keeps_its_iterations_unless_others_are_typed(tmp_path, first, then, expected):
    def optim_args(iterations):
        return "momentum=0.9" if iterations is None else f"iterations={iterations}"

    stopped = make_trainer(tmp_path, optim="muon", optim_args=optim_args(first))
    stopped.add_callback(StopAt(2))
    stopped.train()
    resumed = make_trainer(tmp_path, optim_args=optim_args(then), max_steps=3)
    resumed.train(True)
    assert {group["iterations"] for group in resumed.optimizer.param_groups} == {expected}


def test_a_zero_gradient_only_decays():
    p = torch.nn.Parameter(torch.ones(4, 4))
    p.grad = torch.zeros(4, 4)
    Muon([p], lr=0.5, weight_decay=0.5).step()
    assert p.eq(0.75).all()


SIZES = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["query", "word_embeddings", "transform.dense"])
    return peft.get_peft_model(tiny_model(), config)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(33, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 33))

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(input_ids).mT, labels)}


MODELS = {
    "bert": (tiny_model, r"(query|key|value|dense)\.weight"),
    "gpt2": (lambda: tiny_model("gpt2"), r"h\.\d\..*c_\w+\.weight"),
    "tied llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)),
        r"_proj\.weight",
    ),
    "experts": (
        lambda: transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
        ),
        r"_proj|gate\.weight",
    ),
    "t5": (
        lambda: transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=33, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
        ),
        r"\.(q|k|v|o|wi|wo)\.weight",
    ),
    "vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=4, patch_size=2)),
        r"layers?\.\d\.(?!layernorm).*\.weight",
    ),
    "lora": (lora, r"(query|dense)\.lora_[AB]|lora_embedding_B"),
    "plain": (Plain, r"net\.1\.weight"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_one_flag_splits_any_model_and_trains_it(tmp_path, kind, caplog):
    torch.manual_seed(0)
    build, hidden = MODELS[kind]
    data = [{"pixel_values": torch.randn(3, 4, 4), "labels": n % 2} for n in range(4)] if kind == "vit" else examples(4)
    flags = {"learning_rate": 0.03, "logging_strategy": "steps", "logging_steps": 1, "max_steps": 20}
    trainer = make_trainer(tmp_path, build(), {"train_dataset": data}, optim="muon", **flags)
    trainer.train()
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    orthogonalised = {name for name, p in trained.items() if "momentum_buffer" in trainer.optimizer.state[p]}
    assert orthogonalised == {name for name in trained if re.search(hidden, name)} != set()
    assert f"Muon updates {sum(trained[name].numel() for name in orthogonalised):,} parameters" in caplog.text
    assert trainer.state.log_history[19]["loss"] < trainer.state.log_history[0]["loss"] - 0.1


def zero(stage):
    return {"deepspeed_plugin": SimpleNamespace(deepspeed_config={"zero_optimization": {"stage": stage}})}


@pytest.mark.parametrize("state", [zero(0), zero(3), {"fsdp_plugin": SimpleNamespace(fsdp_version=1)}])
def test_engines_that_hide_the_matrices_are_refused(state):
    with pytest.raises(ValueError, match="needs whole matrices"):
        engines.check_engine(arguments(optim="muon").plan(), SimpleNamespace(**state))
