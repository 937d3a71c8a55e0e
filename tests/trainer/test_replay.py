"""A resumed run is the unbroken one, whatever its data draws its randomness from."""

import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import Phase, example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from transformers.trainer_callback import ExportableState

from hf_lr_extras.esm.model.loading import build_tokenizer
from tests.helpers import Stream, examples, make_trainer, random_masks, same_weights, tiny_model

MODULE_GENERATOR = random.Random()


def masked(features, draws):
    ids = torch.stack([feature["input_ids"] for feature in features])
    return {"input_ids": ids.masked_fill(torch.as_tensor(draws(ids.numel())).view(ids.shape) < 0.3, 32), "labels": ids}


class OwnGenerator:
    def __init__(self):
        self.parts = {"generator": np.random.default_rng(5)}

    def __call__(self, features):
        return masked(features, self.parts["generator"].random)


def closure_collator():
    generator = torch.Generator().manual_seed(5)
    return lambda features: masked(features, lambda count: torch.rand(count, generator=generator))


def module_collator():
    MODULE_GENERATOR.seed(5)
    return lambda features: masked(features, lambda count: [MODULE_GENERATOR.random() for _ in range(count)])


COLLATORS = {
    "torch": lambda: random_masks,
    "numpy": lambda: lambda features: masked(features, np.random.rand),
    "python": lambda: lambda features: masked(features, lambda count: [random.random() for _ in range(count)]),
    "attribute": OwnGenerator,
    "closure": closure_collator,
    "module": module_collator,
    "stock": lambda: transformers.DataCollatorForLanguageModeling(build_tokenizer(), mlm_probability=0.5, seed=5),
}


class Augmented(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = examples(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index]["input_ids"][torch.randperm(8)]}


class Shuffled(Stream):
    """It draws as it goes, and counts its own passes."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        for row in super().__iter__():
            yield {"input_ids": row["input_ids"][torch.randperm(8)].roll(self.passes)}


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def streamed_dataset(count):
    import datasets

    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in examples(count)])
    return rows.to_iterable_dataset(2).shuffle(seed=1, buffer_size=4).with_format("torch")


DATASETS = {"map": examples, "augmented": Augmented, "stream": Stream, "shuffled": Shuffled, "sized": SizedStream}
DATASETS["datasets"] = streamed_dataset


class Shrinker(transformers.TrainerCallback, ExportableState):
    """It changes the weights by what evaluations have given so far, so a lost or repeated evaluation shows."""

    def __init__(self):
        self.total = 0.0

    def on_evaluate(self, args, state, control, metrics, model, **kwargs):
        self.total += metrics["eval_loss"]
        next(p for p in model.parameters() if p.requires_grad).data.mul_(1 - self.total / 100)

    def state(self):
        return {"args": {}, "attributes": {"total": self.total}}


def build(folder, case):
    model = tiny_model(num_hidden_layers=1).to(case["dtype"])
    if case["adapter"]:
        import peft

        config = peft.LoraConfig(r=2, target_modules=["query", "value"], lora_dropout=0.1)
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    parts = {"train_dataset": DATASETS[case["dataset"]](case["rows"]), "data_collator": COLLATORS[case["collator"]]()}
    parts |= {"eval_dataset": examples(4), "callbacks": [Shrinker()]}
    flags = {"max_steps": 7, "learning_rate": 1e-2, "optim": "radam", "save_steps": 1, "eval_steps": 3}
    flags |= {"save_strategy": case["save"], "eval_strategy": case["evaluate"], "label_names": ["labels"]}
    flags |= {"gradient_accumulation_steps": case["accumulation"], "train_sampling_strategy": case["sampling"]}
    flags |= {"dataloader_num_workers": case["workers"], "remove_unused_columns": case["dataset"] != "datasets"}
    return make_trainer(
        folder, model, parts, dataloader_persistent_workers=case["persistent"] and case["workers"] > 0, **flags
    )


CHOICES = {
    "dataset": list(DATASETS),
    "rows": [14, 6, 16, 64],
    "collator": list(COLLATORS),
    "workers": [0, 0, 1, 2],
    "persistent": [False, True],
    "accumulation": [1, 2, 3],
    "dtype": [torch.float32, torch.bfloat16],
    "adapter": [False, True],
    "sampling": ["random", "group_by_length"],
    "evaluate": ["steps", "epoch", "no"],
    "save": ["steps", "epoch"],
}


def case(**changes):
    return {name: values[0] for name, values in CHOICES.items()} | changes


@pytest.mark.filterwarnings("ignore")
@given(st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CHOICES.items()}), st.integers(0, 6))
@example(case(dataset="stream", rows=16), 5)
@example(case(dataset="shuffled", collator="stock"), 4)
@example(case(workers=2, persistent=True, collator="stock"), 4)
@example(case(dataset="augmented", collator="stock", evaluate="epoch", accumulation=3), 1)
@example(case(dtype=torch.bfloat16, adapter=True), 1)
@example(case(sampling="group_by_length", collator="module"), 4)
@example(case(dataset="sized", rows=6), 3)
@example(case(), 6)
@example(case(evaluate="epoch"), 6)
@hypothesis_settings(max_examples=30, phases=[Phase.explicit, Phase.generate])
def test_a_resumed_run_is_bit_identical(tmp_path_factory, case, stop):
    folder = tmp_path_factory.mktemp("run")
    whole = build(folder / "whole", case)
    whole.train()
    checkpoints = sorted((folder / "whole").glob("checkpoint-*"))
    resumed = build(folder / "resumed", case)
    resumed.train(str(checkpoints[stop % len(checkpoints)]))
    assert same_weights(resumed.model, whole.model)
    assert [p.dtype for p in resumed.model.parameters()] == [p.dtype for p in whole.model.parameters()]


@pytest.mark.parametrize("saved_by", ["ours", "stock"])
def test_a_short_iterable_dataset_goes_on_where_it_stopped(tmp_path, saved_by):
    classes = {"classes": (transformers.Trainer, transformers.TrainingArguments)} if saved_by == "stock" else {}
    make_trainer(
        tmp_path, trainer={"train_dataset": Stream(16)}, save_strategy="steps", save_steps=6, **classes
    ).train()
    resumed, seen = make_trainer(tmp_path, trainer={"train_dataset": Stream(16)}), []
    resumed.model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["labels"][0]), with_kwargs=True)
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert torch.equal(torch.stack(seen), torch.stack([examples(16)[4 * batch]["labels"] for batch in (2, 3, 0, 1)]))


def test_with_workers_no_two_batches_share_their_masks(tmp_path):
    rows, masks = examples(1) * 12, []
    parts = {"train_dataset": rows, "data_collator": OwnGenerator()}
    trainer = make_trainer(tmp_path, trainer=parts, dataloader_num_workers=2, max_steps=6)
    trainer.model.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs["input_ids"]), with_kwargs=True)
    trainer.train()
    assert len(torch.stack(masks).unique(dim=0)) == 6
