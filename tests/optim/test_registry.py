"""Any torch optimizer as an ``optim`` value."""

import pytest
import torch

from hf_lr_extras import register_optimizer
from hf_lr_extras.cli import main
from hf_lr_extras.optim.registry import OPTIMIZERS
from hf_lr_extras.scheduler import unwrap
from tests.helpers import make_trainer, pretrain_flags, same_weights, write_fasta
from tests.trainer.test_resume import check_resume
from tests.trainer.test_steps import spoil


@pytest.fixture(autouse=True)
def nadam():
    ours = set(OPTIMIZERS)
    register_optimizer("nadam", torch.optim.NAdam)
    yield
    for name in set(OPTIMIZERS) - ours:
        del OPTIMIZERS[name]


def test_it_gets_its_settings_the_groups_and_the_schedule(tmp_path):
    flags = {"optim_args": "momentum_decay=1e-2, eps=1e-6", "adam_beta2": 0.9, "weight_decay": 0.1, "max_steps": 2}
    flags |= {"lr_groups": {"cls": 3}, "lr_scheduler_type": "warmup_linear", "learning_rate": 0.01}
    trainer = make_trainer(tmp_path, optim="nadam", **flags)
    trainer.train()
    assert type(unwrap(trainer.optimizer)) is torch.optim.NAdam
    keys = ("momentum_decay", "eps", "betas", "weight_decay")
    assert [[group[key] for key in keys] for group in trainer.optimizer.param_groups] == 2 * [
        [1e-2, 1e-6, (0.9, 0.9), decay] for decay in (0.1, 0)
    ]
    assert trainer.rates.groups == [[0.01, 0.01, 0.03, 0.03], [0.005, 0.005, 0.015, 0.015]]


def test_it_is_guarded_and_resumes_exactly_with_the_settings_given_now(tmp_path):
    runs = [make_trainer(tmp_path, optim="nadam", lr_scheduler_type="constant", max_steps=steps) for steps in (2, 3)]
    for trainer in runs:
        spoil(trainer, {2})
        torch.manual_seed(0)
        trainer.train()
    assert same_weights(runs[0].model, runs[1].model)
    check_resume(tmp_path, optim="nadam", save_steps=7)
    resumed = make_trainer(tmp_path, optim="nadam", optim_args="momentum_decay=0.5")
    resumed.train(str(tmp_path / "checkpoint-7"))
    assert resumed.optimizer.param_groups[0]["momentum_decay"] == 0.5


def test_a_class_keeps_its_own_defaults_and_may_hand_settings_on_to_its_base(tmp_path):
    class Mine(torch.optim.Adamax):
        def __init__(self, params, flavour, betas=(0.5, 0.6), **others):
            super().__init__(params, betas=betas, **others)
            self.flavour = flavour

    register_optimizer("mine", Mine)
    optimizer = make_trainer(tmp_path, optim="mine", optim_args="flavour=mint, eps=0.25").create_optimizer()
    assert (optimizer.flavour, optimizer.defaults["betas"], optimizer.defaults["eps"]) == ("mint", (0.5, 0.6), 0.25)
    with pytest.raises(ValueError, match="flavour is required"):
        make_trainer(tmp_path, optim="mine")


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'momentum_decay'"):
        make_trainer(tmp_path, optim="nadam", optim_args="momentum_decoy=1")
    for name in ("radam", "adafactor", "nadam"):
        with pytest.raises(ValueError, match="is taken"):
            register_optimizer(name, torch.optim.SGD)
    with pytest.raises(TypeError, match="subclass"):
        register_optimizer("other", dict)


def test_the_commands_take_it_from_a_plugin(tmp_path, capsys):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("import torch, hf_lr_extras\nhf_lr_extras.register_optimizer('rms', torch.optim.RMSprop)")
    words = [f"--plugin={plugin}", "--optim=rms", "--optim_args=lr=3e-4, alpha=0.5"]
    main(["preview", *words, "--lr_scheduler_type=warmup_constant"])
    assert "peak_lr=0.0003" in capsys.readouterr().out
    write_fasta(tmp_path / "a.fasta")
    main(["pretrain", *words, *pretrain_flags(tmp_path / "a.fasta", tmp_path / "out")])
    assert torch.load(tmp_path / "out/checkpoint-8/optimizer.pt")["param_groups"][0]["alpha"] == 0.5
