"""The recipes under "Adding to it" in docs/architecture.md."""

import types
from unittest import mock

import numpy as np
import pytest
import torch

from hf_lr_extras import AdamW, Length, Schedule, register_schedule
from hf_lr_extras.cli import main
from hf_lr_extras.esm.model.encoder import encode
from hf_lr_extras.esm.model.packed import Packed
from hf_lr_extras.optim.kernels import choice
from hf_lr_extras.optim.kernels.coefficients import adamw_coefficients
from hf_lr_extras.optim.registry import OPTIMIZERS, OptimizerKind
from hf_lr_extras.optim.settings import KernelSettings
from hf_lr_extras.schedules import SCHEDULES
from tests.helpers import make_trainer, random_esm, same_weights, tiny_model
from tests.trainer.test_resume import check_resume


@mock.patch.dict(SCHEDULES)
def test_a_schedule(tmp_path, capsys):
    @register_schedule("dip")
    class Dip(Schedule):
        at: Length = 3

        def after_warmup(self, step):
            return self.peak_lr / 2 if step == self.at else self.peak_lr

        def stages(self):
            return [(self.warmup_steps, "high"), (self.at, "the dip")]

    main(["preview", "--lr_scheduler_type=dip", '--lr_scheduler_kwargs={"at": "40%"}', "--max_steps=1M"])
    assert "the dip 400,000 2.5e-05" in " ".join(capsys.readouterr().out.split())
    check_resume(tmp_path, lr_scheduler_type="dip", save_steps=7)


class HalfAdamW(AdamW):
    @staticmethod
    def coefficients(group, update):
        usual = adamw_coefficients(group, update)
        return usual._replace(step_size=usual.step_size / 2)


@mock.patch.dict(OPTIMIZERS, half=OptimizerKind("half", HalfAdamW, KernelSettings))
def test_an_optimizer_on_our_kernels(tmp_path):
    models = []
    for optim, rate in (("half", 2**-7), ("adamw", 2**-8)):
        models.append(tiny_model().bfloat16())
        make_trainer(tmp_path, models[-1], optim=optim, learning_rate=rate, optim_args="state_bits=8").train()
    assert same_weights(*models) and not same_weights(models[0], tiny_model().bfloat16())


def test_a_kernel(monkeypatch):
    def run(batch):
        for piece in batch.pieces():
            piece.weight.sub_(piece.grad * batch.coefficients.gain1)

    monkeypatch.setattr(choice, "choose", lambda *_: types.SimpleNamespace(run=run))
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.full((3,), 2.0)
    AdamW([weight]).step()
    assert weight.tolist() == pytest.approx([0.8] * 3)


def test_a_task_on_proteins():
    model, head, proteins = random_esm().esm, torch.nn.Linear(64, 1), [[0, 20, 15, 2], [0, 5, 6, 7, 8, 2]]
    batch = Packed.of(np.concatenate(proteins), np.array([4, 6]), rows=np.array([0, 4]))
    expected = [head(model(torch.tensor([ids])).last_hidden_state[0, 0]) for ids in proteins]
    torch.testing.assert_close(encode(model, batch, head=head), torch.stack(expected))
