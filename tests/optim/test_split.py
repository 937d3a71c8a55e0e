"""Which matrices Muon orthogonalises, in models whose names and containers tell nothing."""

import copy

import pytest
import torch
from torch import nn

from hf_lr_extras import Muon
from tests.helpers import make_trainer, same_weights, tiny_model


def square():
    return nn.Linear(8, 8)


class Built(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


class Opaque(nn.Module):
    """Fills its output out of torch's sight, as a Triton kernel does."""

    def forward(self, x):
        return torch.from_numpy(x.numpy().copy()) if not x.requires_grad else x


def routed(model, x):
    hidden = model.first(x)
    mixed = torch.zeros(hidden.shape)
    mixed[:2] = model.experts[0](hidden[:2])
    mixed[2:].add_(hidden[2:] @ model.stacked[torch.tensor(1)])
    return model.last(mixed)


MODELS = {
    "heads in a list": (
        lambda: Built(
            lambda m, x: m.layers[0](m.trunk(x)),
            layers=nn.ModuleList([square(), square()]),
            trunk=nn.Sequential(square(), nn.ReLU(), square(), square()),
        ),
        {"trunk.2.weight", "trunk.3.weight"},
    ),
    "misleading names, declared backwards": (
        lambda: Built(
            lambda m, x: m.hidden(m.lm_head(m.embedder(m.layer(x)))),
            hidden=square(),
            lm_head=square(),
            embedder=square(),
            layer=square(),
        ),
        {"lm_head.weight", "embedder.weight"},
    ),
    "learnt positions and queries": (
        lambda: Built(
            lambda m, x: m.out(m.attention(m.queries, *[m.into(x + m.positions)] * 2)[0]),
            positions=nn.Parameter(torch.randn(4, 8)),
            queries=nn.Parameter(torch.randn(3, 8)),
            into=square(),
            attention=nn.MultiheadAttention(8, 2),
            out=square(),
        ),
        {"attention.in_proj_weight", "attention.out_proj.weight"},
    ),
    "frozen ends": (
        lambda: Built(
            lambda m, x: m.net(x),
            net=nn.Sequential(square().requires_grad_(False), square(), Opaque(), square().requires_grad_(False)),
        ),
        {"net.1.weight"},
    ),
    "experts, one of them idle": (
        lambda: Built(
            routed,
            first=square(),
            experts=nn.ModuleList([square(), square()]),
            stacked=nn.Parameter(torch.randn(2, 8, 8)),
            last=square(),
        ),
        {"experts.0.weight", "experts.1.weight", "stacked"},
    ),
}


def step(model, optimizer):
    model(torch.ones(4, 8)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def arranged(model, **settings):
    optimizer = Muon([param for param in model.parameters() if param.requires_grad], **settings)
    optimizer.arrange_for(model)
    return optimizer


def orthogonalised(model, optimizer):
    chosen = {param for group in optimizer.param_groups if group["orthogonalize"] for param in group["params"]}
    return {name for name, param in model.named_parameters() if param in chosen}


@pytest.mark.parametrize("kind", MODELS)
def test_hidden_matrices_and_only_those(kind):
    build, hidden = MODELS[kind]
    optimizer = arranged(model := build())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step(model, optimizer)
    scheduler.step()
    assert orthogonalised(model, optimizer) == hidden
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([1e-4, 1e-4])


def test_under_torch_compile():
    build, hidden = MODELS["heads in a list"]
    optimizer = arranged(model := build())
    step(torch.compile(model, backend="aot_eager"), optimizer)
    assert orthogonalised(model, optimizer) == hidden


def test_the_log_says_what_went_where(caplog):
    model = MODELS["heads in a list"][0]()
    step(model, arranged(model))
    assert "128 parameters in hidden matrices (trunk.2.weight, trunk.3.weight)" in caplog.text
    assert "other 232 (vectors; output: layers.0.weight, layers.1.weight; input: trunk.0.weight)" in caplog.text


def test_no_hidden_matrix_is_an_error_before_anything_changes():
    model = nn.Sequential(square(), square())
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"no hidden matrix .*input: 0.weight; output: 1.weight.* hidden_matrices"):
        step(model, arranged(model))
    assert same_weights(model, before)
    with pytest.raises(ValueError, match="during a call of the model, and none was made"):
        arranged(model).step()


def test_users_name_the_split(tmp_path):
    trainer = make_trainer(tmp_path, optim="muon", optim_args="hidden_matrices=query|position", max_steps=1)
    trainer.train()
    queries = {f"bert.encoder.layer.{n}.attention.self.query.weight" for n in (0, 1)}
    assert orthogonalised(trainer.model, trainer.optimizer) == {*queries, "bert.embeddings.position_embeddings.weight"}
    with pytest.raises(ValueError, match="no hidden matrix"):
        make_trainer(tmp_path, tiny_model(), optim="muon", optim_args="hidden_matrices=nothing").train()


def test_a_saved_state_brings_its_split():
    model = MODELS["heads in a list"][0]()
    optimizer = arranged(model, hidden_matrices=r"trunk\.0")
    step(model, optimizer)
    again = arranged(copied := copy.deepcopy(model))
    again.load_state_dict(optimizer.state_dict())
    step(model, optimizer), step(copied, again)
    assert orthogonalised(copied, again) == {"trunk.0.weight"} and same_weights(model, copied)
