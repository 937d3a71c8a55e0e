"""A step that is split into micro-batches has the gradient of one large batch, whatever the loss averages over."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hf_lr_extras
from scripts.sweep import checks, tiny_models
from tests.helpers import make_trainer, same_weights


def gradient_of(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def error_of(model, batch, size, expected, **options):
    return checks.relative_error(checks.one_step(hf_lr_extras, model, batch, size, **options).gradient, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DistilBertForMaskedLM", {}),
        ("LukeForMaskedLM", {}),
        ("ElectraForPreTraining", {}),
        ("BertForPreTraining", {}),
        ("ProphetNetForCausalLM", {}),
        ("SegformerForSemanticSegmentation", {}),
        ("Wav2Vec2ForCTC", {"ctc_loss_reduction": "sum"}),
        ("Wav2Vec2ForCTC", {"ctc_loss_reduction": "mean"}),
    ],
    ids=str,
)
def test_stock_models_with_each_kind_of_loss(name, settings, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # A GPU's convolutions would round to 1e-3.
    model, batch = tiny_models.build(name, **settings)
    expected = gradient_of(model, model(**batch).loss).to(device)
    assert max(error_of(model, batch, size, expected, use_cpu=device == "cpu") for size in (1, 3)) < 2e-5


def test_a_router_loss_counts_once():
    model, batch = tiny_models.build("Qwen3MoeForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = checks.rows_of(batch, [0] * 4)
    loss = model(**batch).loss
    expected = gradient_of(model, loss)
    trainer = checks.one_step(hf_lr_extras, model, batch, 1)
    assert checks.relative_error(trainer.gradient, expected) < 1e-5
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_seeded_sample_of_the_sweep():
    names, agreed = sorted(tiny_models.classes()), 0
    random.Random(0).shuffle(names)
    for name in names[:40]:
        try:
            model, batch = tiny_models.build(name)
            expected = checks.large_batch_gradient(model, batch)
        except Exception:  # The class cannot be built tiny or trained this way, even without us.
            continue
        error = checks.accumulation_error(hf_lr_extras, model, batch, expected)
        assert error <= checks.AGREES or checks.why_no_weighting_fits(model, batch, expected), name
        assert checks.misplaced_by_muon(model, batch) == [], name
        agreed += error <= checks.AGREES
    assert agreed >= 20


def flat_cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def token_losses(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


WEIGHTS = torch.tensor([0.1, 1, 5, 2, 0.5])
LOSSES = {
    "mean": lambda y, labels, mask, count: flat_cross_entropy(y, labels),
    "sum": lambda y, labels, mask, count: flat_cross_entropy(y, labels, reduction="sum"),
    "half a sum": lambda y, labels, mask, count: y.square().sum() / 7,
    "the given count": lambda y, labels, mask, count: flat_cross_entropy(y, labels, reduction="sum") / count,
    "times the count's inverse": lambda y, labels, mask, count: token_losses(y, labels).sum() * (1 / count),
    "class weights": lambda y, labels, mask, count: flat_cross_entropy(y, labels, weight=WEIGHTS.to(y)),
    "smoothed": lambda y, labels, mask, count: flat_cross_entropy(y, labels, label_smoothing=0.3),
    "ignoring 0": lambda y, labels, mask, count: flat_cross_entropy(y, labels.clamp(min=0), ignore_index=0),
    "next token": lambda y, labels, mask, count: flat_cross_entropy(y[:, :-1], labels[:, 1:]),
    "masked by hand": lambda y, labels, mask, count: (y[..., 0].square() * mask).sum() / mask.sum(),
    "selected": lambda y, labels, mask, count: y[mask.bool()].square().mean(),
    "padding included": lambda y, labels, mask, count: y.square().mean(),
    "mean of rows' sums": lambda y, labels, mask, count: token_losses(y, labels).sum(1).mean(),
    "sum over rows": lambda y, labels, mask, count: token_losses(y, labels).sum() / len(y),
    "two means": lambda y, labels, mask, count: flat_cross_entropy(y, labels) + 3 * y[:, 0].abs().mean(),
    "a loop over rows": lambda y, labels, mask, count: sum(map(F.cross_entropy, y, labels)) / len(y),
    "stacked rows": lambda y, labels, mask, count: torch.stack(list(map(F.cross_entropy, y, labels))).mean(),
    "times the rows' inverse": lambda y, labels, mask, count: token_losses(y, labels).sum() * (1 / len(y)),
    "soft labels": lambda y, labels, mask, count: F.cross_entropy(
        y.flatten(0, 1), WEIGHTS.to(y).softmax(0).expand(mask.numel(), 5)
    ),
    "mean over mean": lambda y, labels, mask, count: token_losses(y, labels).mean() / (labels >= 0).float().mean(),
    "count times features": lambda y, labels, mask, count: (y.square() * (labels >= 0)[..., None]).sum() / (count * 5),
    "a sum beside a mean": lambda y, labels, mask, count: (
        flat_cross_entropy(y, labels, reduction="sum") + y.square().mean()
    ),
    "mean of two": lambda y, labels, mask, count: torch.stack(
        [flat_cross_entropy(y * k, labels) for k in (1, 2)]
    ).mean(),
    "stacked": lambda y, labels, mask, count: torch.stack([flat_cross_entropy(y, labels), y.square().mean()]).sum(),
}


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 5)), loss

    def forward(self, input_ids, attention_mask, labels, num_items_in_batch=None, **kwargs):
        logits = self.net(input_ids)
        return {"loss": self.loss(logits, labels, attention_mask, num_items_in_batch), "logits": logits}


def tagged():
    """The first row has no padding and no ignored label, so there every count is the same."""
    draw, places = torch.Generator().manual_seed(0), torch.arange(8)
    labels = torch.randint(1, 5, (4, 8), generator=draw).masked_fill(places >= torch.tensor([[8], [2], [5], [3]]), -100)
    mask = (places < torch.tensor([[8], [3], [7], [4]])).long()
    return {"input_ids": torch.randint(9, (4, 8), generator=draw), "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("place", ["model", "compute_loss", "compute_loss_func"])
def test_a_users_own_loss(kind, place, device):
    batch, model = tagged(), Tagger(LOSSES[kind])
    expected = gradient_of(model, model(**batch, num_items_in_batch=torch.tensor(18))["loss"]).to(device)

    class Own(hf_lr_extras.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits, labels = model.net(inputs.pop("input_ids")), inputs.pop("labels")
            return LOSSES[kind](logits, labels, inputs["attention_mask"], num_items_in_batch)

    def with_function(*args, **kwargs):
        model.forward = lambda input_ids, attention_mask, **_: (model.net(input_ids), attention_mask)
        function = lambda outputs, labels, num_items_in_batch: LOSSES[kind](  # noqa: E731
            outputs[0], labels, outputs[1], num_items_in_batch
        )
        return hf_lr_extras.Trainer(*args, **kwargs, compute_loss_func=function)

    trainer_class = {"model": None, "compute_loss": Own, "compute_loss_func": with_function}[place]
    # In the first row, nothing tells the mask from the labels. Only the rows after it do.
    options = {"trainer_class": trainer_class, "max_steps": 2 if kind in ("masked by hand", "selected") else 1}
    options["use_cpu"] = device == "cpu"
    assert max(error_of(model, batch, size, expected, **options) for size in (1, 2, 3)) < 1e-5


def test_a_penalty_on_the_weights_counts_once_also_beside_a_micro_batch_without_targets():
    batch, model = tagged(), Tagger(None)
    model.loss = lambda y, labels, *_: flat_cross_entropy(y, labels) + model.net[1].weight.square().sum()
    batch["labels"][1] = -100
    assert error_of(model, batch, 1, gradient_of(model, model(**batch)["loss"])) < 1e-5


@pytest.mark.parametrize("kind", ["mean", "sum"])
def test_a_compiled_loss_which_hides_its_graph(kind):
    batch, model = tagged(), Tagger(LOSSES[kind])
    expected = gradient_of(model, model(**batch)["loss"])
    assert error_of(model, batch, 2, expected, torch_compile_backend="aot_eager") < 1e-5


def test_offloaded_activations_are_read_only_by_the_backward_pass():
    batch, model = tagged(), Tagger(LOSSES["mean"])
    expected = gradient_of(model, model(**batch)["loss"])

    class Offloading(hf_lr_extras.Trainer):
        def training_step(self, *args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], list.pop):
                return super().training_step(*args, **kwargs)

    assert error_of(model, batch, 1, expected, trainer_class=Offloading) < 1e-5


def test_measuring_a_sum_changes_no_random_draw_and_resumes_exactly(tmp_path):
    batch = tagged()
    data = [{key: value[row] for key, value in batch.items()} for row in range(4)]

    def run(library, checkpoint=None):
        model = Tagger(lambda y, labels, *_: flat_cross_entropy(y + torch.rand(5) / 10, labels, reduction="sum"))
        flags = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
        classes = library.Trainer, library.TrainingArguments
        trainer = make_trainer(tmp_path, model, {"train_dataset": data}, classes, save_strategy="steps", **flags)
        trainer.train(checkpoint)
        return model

    stock, ours = run(transformers), run(hf_lr_extras)  # For a sum, the stock Trainer is right too.
    assert same_weights(ours, stock) and same_weights(ours, run(hf_lr_extras, str(tmp_path / "checkpoint-2")))


def test_a_subclass_may_rebuild_the_list_of_batches():
    class Reversing(hf_lr_extras.Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return batches[::-1], count

    batch, model = tagged(), Tagger(LOSSES["mean"])
    assert error_of(model, batch, 1, gradient_of(model, model(**batch)["loss"]), trainer_class=Reversing) < 1e-5
