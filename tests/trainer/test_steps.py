"""Which steps are made, and with what gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.helpers import examples, make_trainer, same_weights, tiny_model

LOGGING = {"logging_strategy": "steps", "logging_steps": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def spoil(trainer, steps, factor=math.inf):
    trainer.model.cls.predictions.bias.register_hook(
        lambda grad: grad * factor if trainer.state.global_step in steps else grad
    )


@pytest.mark.parametrize("optim", ["radam", "muon", "adam", "adamw_torch_fused", "adafactor", "sgd"])
@pytest.mark.parametrize("flags", [{}, {"max_grad_norm": 0}, {"scaler": True}], ids=str)
def test_a_non_finite_gradient_leaves_weights_state_and_schedule(tmp_path, optim, flags, device):
    flags = flags | {"lr_scheduler_type": "warmup_linear", "lr_scheduler_kwargs": {"total_steps": 4}, "optim": optim}
    flags |= {"learning_rate": 4e-3, "weight_decay": 0.1, "use_cpu": device == "cpu"}
    scaler, runs = flags.pop("scaler", False), []
    for steps in (2, 3):
        trainer = make_trainer(tmp_path, max_steps=steps, fp16=scaler and device == "cuda", **flags)
        if scaler and device == "cpu":  # Accelerate makes a loss scaler only on accelerators.
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
            trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        spoil(trainer, {2})
        trainer.train()
        runs.append(trainer)
    assert same_weights(runs[0].model, runs[1].model) and not same_weights(runs[0].model.cpu(), tiny_model())
    torch.testing.assert_close(*(run.optimizer.state_dict()["state"] for run in runs), rtol=0, atol=0)
    assert trainer.lr_scheduler.get_last_lr()[0] == 2e-3
    assert not scaler or runs[1].accelerator.scaler.get_scale() == runs[0].accelerator.scaler.get_scale() / 2


@pytest.mark.parametrize("optim", ["radam", "adamw_torch"])
@pytest.mark.parametrize("flags", [{}, {"max_grad_norm": 0}], ids=str)
@pytest.mark.parametrize("overflows", ["loss", "norm"])
def test_a_finite_gradient_is_used_even_if_the_loss_or_the_norm_is_not_finite(tmp_path, optim, flags, overflows):
    trainer = make_trainer(tmp_path, optim=optim, max_steps=1, **flags)
    if overflows == "norm":
        spoil(trainer, {0}, 1e25)
    else:
        trainer.model.register_forward_hook(lambda _, __, output: {"loss": output.loss + math.inf})
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {1}
    assert all(p.isfinite().all() for p in trainer.model.parameters())


def test_a_skipped_step_leaves_running_statistics_too(tmp_path):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1)

        def forward(self, x):
            return {"loss": self.norm(x).square().mean()}

    data = [{"x": torch.tensor([value])} for value in (1.0, 3, 1, 3, 5, 5, 5, math.nan)]
    trainer = make_trainer(
        tmp_path, Normed(), {"train_dataset": data}, max_steps=2, train_sampling_strategy="sequential"
    )
    trainer.train()
    assert (trainer.model.norm.running_mean.item(), trainer.model.norm.num_batches_tracked) == (pytest.approx(0.2), 1)


@pytest.mark.parametrize("optim", ["radam", "adamw_torch_fused"])
def test_a_run_that_stays_non_finite_stops_and_keeps_the_last_good_checkpoint(tmp_path, optim):
    saving = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1}
    trainer = make_trainer(tmp_path, optim=optim, max_steps=100, **saving)
    spoil(trainer, range(7, 100))
    with pytest.raises(RuntimeError, match=r"step 27.*checkpoint-5$"):
        trainer.train()
    assert all(p.isfinite().all() for p in type(trainer.model).from_pretrained(tmp_path / "checkpoint-5").parameters())


def model_for(task):
    torch.manual_seed(0)
    if task == "seq2seq":
        sizes = {"vocab_size": 33, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "dropout_rate": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    if task == "tokens":
        return transformers.BertForTokenClassification(tiny_model(num_labels=33, **NO_DROPOUT).config)
    if task == "adapter":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model_for("bert"), peft.LoraConfig(r=2, target_modules=["value"]))
    return tiny_model(task, **NO_DROPOUT)


@pytest.mark.parametrize("task", ["esm", "bert", "tokens", "seq2seq", "adapter"])
@pytest.mark.parametrize(("batch_size", "accumulation"), [(1, 3), (2, 2), (3, 1)])
def test_the_loss_is_the_mean_over_the_steps_targets_however_it_is_split(tmp_path, task, batch_size, accumulation):
    rows = [row["input_ids"] for row in examples(3)]
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) >= count, -100)}
        for row, count in zip(rows, (1, 7, 0), strict=True)
    ]
    reference = model_for(task)
    whole = transformers.default_data_collator(data)
    loss = F.cross_entropy(reference(**whole).logits.flatten(0, 1), whole["labels"].flatten(), reduction="sum") / 8
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters() if p.grad is not None])

    split = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    parts = {"train_dataset": data}
    trainer = make_trainer(tmp_path, model_for(task), parts, optim="radam", max_steps=1, **split, **LOGGING)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert {state["step"] for state in trainer.optimizer.state.values()} == {1}


@pytest.mark.parametrize("family", ["Bert", "Llama"])
@pytest.mark.parametrize("label", [0.5, 1], ids=["regression", "classes"])
def test_the_same_holds_for_a_label_a_row(tmp_path, family, label):
    sizes = {"vocab_size": 33, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_labels": 1 if isinstance(label, float) else 2, **NO_DROPOUT}
    data, norms = [{"input_ids": row["input_ids"], "label": label} for row in examples(3)], []
    for size, accumulation in ((3, 1), (2, 2)):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(
            getattr(transformers, f"{family}Config")(**sizes)
        )
        split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        trainer = make_trainer(tmp_path, model, {"train_dataset": data}, max_steps=1, **split, **LOGGING)
        trainer.train()
        norms.append(trainer.state.log_history[0]["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
