"""Final validation loss with 16-bit weights and 8-bit moments against fp32, on a small ESM and a small text model."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from common import DEVICE, SAMPLE, hardware, table

from hf_lr_extras import RAdam, get_scheduler
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Order
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import Proteins, split
from hf_lr_extras.esm.model.loading import new_config
from hf_lr_extras.esm.pretraining.batches import Packer, TrainingSteps
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM
from hf_lr_extras.esm.pretraining.presets import PRESETS

VARIANTS = {
    "fp32": (torch.float32, RAdam),
    "bf16": (torch.bfloat16, RAdam),
    "bf16, 8-bit": (torch.bfloat16, partial(RAdam, state_bits=8)),
    "bf16, torch's RAdam": (torch.bfloat16, partial(torch.optim.RAdam, decoupled_weight_decay=True)),
}
Task = tuple[torch.nn.Module, Callable[[int, bool], torch.Tensor]]
"""A model, and its loss on the training or validation batch of a step."""


def proteins(seed: int, cache: Path) -> Task:
    corpus = prepare(Source((SAMPLE,)), cache)
    train, held_out = split(corpus, None, None, 0.1)
    orders = Order(train, 128, 1024, seed), Order(Proteins(corpus, held_out), 128, 1024, 0)
    steps = [TrainingSteps(order, Packer(128, 2048), 0) for order in orders]
    model = EsmForMaskedLM.adopt(transformers.EsmForMaskedLM(new_config(*PRESETS["tiny"].shape)))

    def loss(step: int, validation: bool) -> torch.Tensor:
        batch = steps[validation][step].batches[0].to(DEVICE)
        return F.cross_entropy(model(packed=batch).float(), batch.labels)

    return model, loss


def text(seed: int, cache: Path) -> Task:
    """A two-layer Llama on the bytes of Python's language reference, which comes with the interpreter."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    parts = [p for index, p in enumerate(paragraphs) if index % 10], paragraphs[::10]
    ids = [torch.tensor(list("\n\n".join(part).encode())).unfold(0, 64, 1) for part in parts]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))

    def loss(step: int, validation: bool) -> torch.Tensor:
        draw = np.random.default_rng([0 if validation else seed, step])
        rows = ids[validation][draw.integers(len(ids[validation]), size=16)].to(DEVICE)
        return model(rows, labels=rows).loss

    return model, loss


def final_loss(task: Callable[[int, Path], Task], variant: str, seed: int, steps: int, cache: Path) -> float:
    torch.manual_seed(seed)
    (model, loss), (dtype, build) = task(seed, cache), VARIANTS[variant]
    optimizer = build(model.to(DEVICE, dtype).parameters(), lr=2e-3, betas=(0.9, 0.98), weight_decay=0.01)
    scheduler = get_scheduler("esm2", optimizer, num_training_steps=steps)
    for step in range(steps):
        loss(step, False).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return mean(loss(step, True).item() for step in range(200))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        for task in (proteins, text):
            losses = {v: [final_loss(task, v, seed, steps, Path(folder)) for seed in (1, 2, 3)] for v in VARIANTS}
            rows = [
                [name, *(f"{loss:.4f}" for loss in found), f"{mean(found) / mean(losses['fp32']) - 1:+.2%}"]
                for name, found in losses.items()
            ]
            header = ["", "seed 1", "seed 2", "seed 3", "mean over fp32"]
            table(f"Validation loss on {task.__name__} after {steps:,} steps ({hardware()})", header, rows)
