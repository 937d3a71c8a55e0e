"""The rates and optimizers that ``Trainer.train()`` really uses."""

import pytest
import torch
import transformers

from hf_lr_extras import RAdam, Schedule, TrainingArguments, register_schedule
from hf_lr_extras.scheduler import unwrap
from tests.helpers import Stream, examples, make_trainer, random_masks, same_weights, tiny_model

approx = lambda values: pytest.approx(values, rel=1e-12, abs=0)  # noqa: E731
STOCK = (transformers.Trainer, transformers.TrainingArguments)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_each_update_uses_the_scheduled_rate(tmp_path, accumulation):
    trainer = make_trainer(
        tmp_path,
        optim="radam",
        learning_rate=1e-3,
        lr_scheduler_type="esm2",
        lr_scheduler_kwargs={"warmup_steps": 2, "decay_start": 4},
        gradient_accumulation_steps=accumulation,
        logging_strategy="steps",
        logging_steps=1,
    )
    trainer.train()
    expected = [0, 5e-4, 1e-3, 1e-3, 1e-3, 8.5e-4, 7e-4, 5.5e-4, 4e-4, 2.5e-4]
    assert trainer.rates.first == approx(expected)
    assert [entry["learning_rate"] for entry in trainer.state.log_history[:-1]] == approx(expected)
    assert {state["step"] for state in trainer.optimizer.state.values()} == {10}


def test_flags_reach_radam_and_no_decay_groups_survive(tmp_path):
    flags = {"learning_rate": 3e-3, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.2}
    trainer = make_trainer(tmp_path, optim="radam", optim_args="degenerated_to_sgd=False", **flags)
    trainer.create_optimizer_and_scheduler(10)
    assert isinstance(trainer.optimizer, RAdam)
    keys = ("initial_lr", "betas", "eps", "degenerated_to_sgd", "weight_decay")
    settings = [[group[key] for key in keys] for group in trainer.optimizer.param_groups]
    assert settings == [[3e-3, (0.8, 0.9), 1e-5, False, 0.2], [3e-3, (0.8, 0.9), 1e-5, False, 0.0]]


@pytest.mark.parametrize(
    "flags",
    [
        {"trainer": {"data_collator": random_masks}},
        {
            "trainer": {"data_collator": random_masks},
            "lr_scheduler_type": "cosine",
            "warmup_steps": 0.25,
            "optim": "sgd",
        },
        {"trainer": {"data_collator": random_masks}, "train_sampling_strategy": "group_by_length", "max_grad_norm": 0},
        {"dataloader_num_workers": 1},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"trainer": {"train_dataset": Stream(16)}},
        {"gradient_accumulation_steps": 2, "kind": "gpt2"},
        {"gradient_accumulation_steps": 2, "kind": "esm"},
    ],
    ids=lambda flags: " ".join(flags),
)
def test_stock_flags_train_exactly_as_the_stock_trainer(tmp_path, flags):
    flags, runs = dict(flags), []
    kind = flags.pop("kind", "bert")
    for classes in ({}, {"classes": STOCK}):
        runs.append(make_trainer(tmp_path, tiny_model(kind), **classes, **flags))
        runs[-1].train()
    assert runs[0].rates.groups == runs[1].rates.groups
    assert same_weights(runs[0].model, runs[1].model)


def test_a_second_run_starts_a_fresh_curve_with_the_flags_of_the_moment(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=2, lr_scheduler_type="warmup_linear", learning_rate=1e-3)
    trainer.train()
    trainer.train()
    trainer.args.learning_rate = 1e-2
    trainer.train()
    assert trainer.rates.first == approx([1e-3, 5e-4, 1e-3, 5e-4, 1e-2, 5e-3])


@pytest.mark.parametrize("name", ["linear_ramp_to_constant", "constant_with_warmup"])
@pytest.mark.parametrize("length", [4, "4e0", 0.4, "40%", "0.8 epochs", "1.2k tokens"])
def test_lengths_in_every_unit(tmp_path, name, length):
    trainer = make_trainer(tmp_path, lr_scheduler_type=name, warmup_steps=length, learning_rate=1, tokens_per_step=320)
    trainer.create_optimizer_and_scheduler(10)
    assert [trainer.lr_scheduler.curves[0](step) for step in (1, 3, 4)] == [0.25, 0.75, 1]


def test_one_log_line_gives_the_schedule_and_short_runs_are_told(tmp_path, caplog):
    def messages(**flags):
        caplog.clear()
        make_trainer(tmp_path, lr_scheduler_type="esm2", learning_rate=1e-3, **flags).create_optimizer_and_scheduler(
            100
        )
        return caplog.messages

    assert messages() == [
        "Schedule for 100 steps: esm2(peak_lr=0.001, warmup_steps=10, init_lr=0, min_lr=0.0001, decay_start=10, "
        "total_steps=100)"
    ]
    assert "inside its warm-up" in messages(warmup_steps=200)[1]
    assert "never reaches its decay" in messages(lr_scheduler_kwargs={"decay_start": 500, "total_steps": 900})[1]
    assert "only 22%" in messages(optim="radam")[1]


def test_a_registered_schedule_works_from_flags(tmp_path):
    @register_schedule("halving")
    class Halving(Schedule):
        every: int = 1

        def after_warmup(self, step):
            return self.peak_lr / 2 ** ((step - self.warmup_steps) // self.every)

    flags = {"lr_scheduler_kwargs": ' {"every": 2}', "warmup_steps": 2, "learning_rate": 1e-3, "max_steps": 6}
    trainer = make_trainer(tmp_path, lr_scheduler_type="halving", **flags)
    trainer.train()
    assert trainer.rates.first == approx([0, 5e-4, 1e-3, 1e-3, 5e-4, 5e-4])


def test_a_users_optimizer_keeps_its_ratios_down_to_the_floor(tmp_path):
    model = tiny_model()
    first, *others = model.parameters()
    optimizer = torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": others}], lr=0.1)
    settings = {"lr_scheduler_kwargs": {"total_steps": 2, "min_lr": 0.02}, "max_steps": 3}
    trainer = make_trainer(
        tmp_path, model, {"optimizers": (optimizer, None)}, lr_scheduler_type="warmup_linear", **settings
    )
    trainer.train()
    assert trainer.rates.groups == [approx([0.01, 0.1]), approx([0.006, 0.06]), approx([0.002, 0.02])]


def rates_by_name(trainer):
    names = {param: name for name, param in trainer.model.named_parameters()}
    groups = zip(trainer.optimizer.param_groups, trainer.rates.groups[-1], strict=True)
    return {names[p]: (rate, group["weight_decay"]) for group, rate in groups for p in group["params"]}


@pytest.mark.parametrize("main", ["linear", "warmup_linear"])
def test_groups_by_pattern(tmp_path, main):
    own = {"name": "linear_ramp_to_constant", "warmup_steps": 10, "peak_lr": 1e-5}
    flags = {"learning_rate": 1e-3, "weight_decay": 0.1, "logging_strategy": "steps", "logging_steps": 10}
    trainer = make_trainer(tmp_path, lr_scheduler_type=main, lr_groups={"^cls": 10, "embeddings": own}, **flags)
    trainer.train()
    used = rates_by_name(trainer)
    assert used["cls.predictions.transform.dense.weight"] == approx((1e-3, 0.1))
    assert used["cls.predictions.transform.dense.bias"] == approx((1e-3, 0))
    assert used["bert.encoder.layer.0.output.dense.weight"] == approx((1e-4, 0.1))
    assert used["bert.embeddings.LayerNorm.weight"] == approx((9e-6, 0))
    logged = trainer.state.log_history[0]
    assert [logged[f"learning_rate{key}"] for key in ("", "/^cls", "/embeddings")] == approx([1e-4, 1e-3, 9e-6])


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("bert", ["cls.predictions.bias", "layer.1.output", "layer.0.output", "embeddings.LayerNorm"]),
        ("gpt2", ["ln_f", "h.1.mlp", "h.0.mlp", "wpe"]),
        ("esm", ["emb_layer_norm_after", "layer.1.output", "layer.0.output", "word_embeddings"]),
    ],
)
def test_layerwise_decay(tmp_path, kind, names):
    trainer = make_trainer(tmp_path, tiny_model(kind), layerwise_lr_decay=0.5, learning_rate=8e-3, max_steps=1)
    trainer.train()
    used = rates_by_name(trainer)
    assert [{rate for key, (rate, _) in used.items() if name in key} for name in names] == [
        {8e-3},
        {4e-3},
        {2e-3},
        {1e-3},
    ]


@pytest.mark.parametrize(
    ("patterns", "message"), [({"clasifier": 2}, "'clasifier' matches no"), ({"cls": 2, "cls.pred": 3}, "earlier")]
)
def test_a_pattern_without_parameters_is_an_error(tmp_path, patterns, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, lr_groups=patterns).train()


@pytest.mark.parametrize(
    ("block", "kind", "settings"),
    [
        ({"adam": {"lr": 0.01}}, torch.optim.Adam, {"betas": (0.9, 0.999), "eps": 1e-7}),
        ({"sgd": {"lr": 0.01, "momentum": 0.5}, "adam": None}, torch.optim.SGD, {"momentum": 0.5}),
        ({"adagrad": {"lr": 7}, "learning_rate": {"constant": 0.01}}, torch.optim.Adagrad, {}),
        ({"radam": {"lr": 0.01, "weight_decay": 0.3}}, RAdam, {"weight_decay": 0.3}),
    ],
)
def test_optimizer_config(tmp_path, block, kind, settings):
    trainer = make_trainer(tmp_path, optimizer_config=block, max_steps=3)
    trainer.train()
    assert type(unwrap(trainer.optimizer)) is kind
    assert settings.items() <= trainer.optimizer.param_groups[0].items()
    assert trainer.rates.first == [0.01] * 3
    assert all(p.isfinite().all() for p in trainer.model.parameters())  # Most embeddings have a zero gradient.


def test_folded_clipping_equals_clipping_then_stepping(tmp_path, device):
    flags = {"learning_rate": 1e-2, "max_grad_norm": 0.1, "logging_strategy": "steps", "logging_steps": 1}
    flags["use_cpu"] = device == "cpu"
    ours = make_trainer(tmp_path, optim="radam", **flags)
    ours.train()
    reference = {"optimizer_cls_and_kwargs": (torch.optim.RAdam, {"lr": 1e-2})}
    stock = make_trainer(tmp_path, trainer=reference, classes=STOCK, **flags)
    stock.train()
    norms = [[entry["grad_norm"] for entry in run.state.log_history[:-1]] for run in (ours, stock)]
    assert min(norms[0]) > 0.5 and norms[0] == pytest.approx(norms[1], rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-5, atol=2e-7)


def test_model_card_names_our_schedule(tmp_path):
    trainer = make_trainer(tmp_path, optim="radam", lr_scheduler_type="esm2", max_steps=1)
    trainer.train()
    trainer.create_model_card()
    assert "lr_scheduler_type: esm2" in (tmp_path / "README.md").read_text()


def test_lone_processes_are_refused(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, trainer={"train_dataset": examples(4)})
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="train alone"):
        trainer.train()


def test_the_logged_rate_is_the_main_curve_even_if_no_group_follows_it(tmp_path):
    flags = {"learning_rate": 0.01, "lr_scheduler_type": "warmup_constant", "logging_strategy": "steps"}
    trainer = make_trainer(tmp_path, layerwise_lr_decay=0.5, lr_groups={"^cls": 3}, logging_steps=10, **flags)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["learning_rate"], logged["learning_rate/layer_1"]) == (0.01, 0.005)


def test_a_second_run_trains_what_was_unfrozen_since(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=2)
    encoder = trainer.model.bert.encoder.requires_grad_(False)
    trainer.train()
    assert same_weights(encoder, tiny_model().bert.encoder)
    encoder.requires_grad_(True)
    trainer.train()
    assert not torch.equal(encoder.layer[0].output.dense.weight, tiny_model().bert.encoder.layer[0].output.dense.weight)


def test_unfreezing_within_a_run_is_not_silently_ignored(tmp_path):
    trainer = make_trainer(tmp_path)
    encoder = trainer.model.bert.encoder.requires_grad_(False)
    trainer.rates.on_epoch_end = lambda *_, **__: encoder.requires_grad_(True) and None
    with pytest.raises(RuntimeError, match=r"encoder.* was unfrozen during the run"):
        trainer.train()


@pytest.mark.parametrize("kind", [RAdam, torch.optim.NAdam])
def test_an_optimizer_class_gets_the_flags(tmp_path, kind):
    flags = {"learning_rate": 1e-5, "adam_beta2": 0.9, "max_steps": 1}
    trainer = make_trainer(tmp_path, trainer={"optimizer_cls_and_kwargs": (kind, {})}, **flags)
    trainer.train()
    assert (trainer.rates.first, trainer.optimizer.param_groups[0]["betas"]) == ([1e-5], (0.9, 0.9))
    with pytest.raises(ValueError, match="lr is given twice"):
        make_trainer(tmp_path, trainer={"optimizer_cls_and_kwargs": (kind, {"lr": 1e-3})}, **flags).train()


def test_a_stock_trainer_does_not_drop_our_flags(tmp_path):
    with pytest.raises(TypeError, match="TrainerMixin"):
        make_trainer(tmp_path, classes=(transformers.Trainer, TrainingArguments), lr_groups={"cls": 2}).train()
