"""What the optimizers do to a validation loss on text: that of 16 bits in fine-tuning, and Muon's against AdamW's.

The text comes with Python: its language reference, and the source of its standard library.
"""

import argparse
import contextlib
import copy
import io
import logging
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from common import DEVICE, hardware, table

from hf_lr_extras import Trainer, TrainingArguments


def blocks(ids: list[int], size: int, held_out: int) -> tuple[list[dict], list[dict]]:
    rows = torch.tensor(ids).unfold(0, size, size)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return examples[held_out:], examples[:held_out]


def train(model: torch.nn.Module, data: tuple[list[dict], list[dict]], **flags: object) -> dict[str, float]:
    """The validation loss, computed in fp32, of the weights at each place where the flags let one see them."""
    seen = {}

    class Evaluated(transformers.TrainerCallback):
        def on_prediction_step(self, *_: object, **__: object) -> None:
            seen["as evaluated in training"] = copy.deepcopy(model)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
        if flags["max_steps"]:
            Trainer(model, TrainingArguments(folder, **quiet | flags), None, *data, callbacks=[Evaluated()]).train()
        for checkpoint in Path(folder).glob("checkpoint-*"):
            seen["the checkpoint"] = type(model).from_pretrained(checkpoint)
        seen["the best model" if flags.get("load_best_model_at_end") else "the final model"] = model
        evaluators = {
            place: transformers.Trainer(each.float(), transformers.TrainingArguments(folder, **quiet))
            for place, each in seen.items()
        }
        return {place: evaluator.evaluate(data[1])["eval_loss"] for place, evaluator in evaluators.items()}


def precision(options: argparse.Namespace) -> None:
    text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    data = blocks(transformers.AutoTokenizer.from_pretrained(options.model)(text)["input_ids"], 128, 64)
    best = {"eval_strategy": "steps", "eval_steps": 100, "save_strategy": "steps", "save_steps": 100}
    variants = [
        ("not trained", torch.float32, {"max_steps": 0}),
        ("fp32, stock", torch.float32, {}),
        ("bf16, ours", torch.bfloat16, {}),
        ("bf16, ours", torch.bfloat16, best | {"load_best_model_at_end": True}),
        ("bf16, ours with 8 bits", torch.bfloat16, {"optim_args": "state_bits=8"}),
        ("bf16, stock", torch.bfloat16, {"optim": "adamw_torch_fused"}),
    ]
    losses = []
    for name, dtype, flags in variants:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        flags = {"max_steps": 100, "learning_rate": 1e-5, "per_device_train_batch_size": 2} | flags
        losses += [(name, place, loss) for place, loss in train(model, data, **flags).items()]
    untrained, in_fp32 = losses[0][2], losses[1][2]
    rows = [[*names, f"{loss:.4f}", f"{(untrained - loss) / (untrained - in_fp32):.1%}"] for *names, loss in losses]
    table(f"{options.model}, 100 steps at 1e-5", ["weights, AdamW", "seen", "validation loss", "of fp32's gain"], rows)


def muon(options: argparse.Namespace) -> None:
    """A four-layer Llama on bytes, from scratch. Each run has its own decay to 0, and sees no byte twice."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = blocks(list(b"".join(file.read_bytes() for file in files)), 128, 1000)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    rates, rows = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2), []
    for optim, steps in (("adamw", 800), ("muon", 800), ("muon", 500)):
        rows.append([optim, f"{steps * 2048:,}"])
        for rate in rates:
            transformers.set_seed(0)
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
            flags = {"warmup_steps": 0.1, "weight_decay": 0.1, "adam_beta2": 0.95, "per_device_train_batch_size": 16}
            [loss] = train(model, data, optim=optim, learning_rate=rate, max_steps=steps, **flags).values()
            rows[-1].append(f"{loss:.4f}")
    table("Validation loss by peak rate", ["optimizer", "tokens", *rates], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (precision, muon)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    logging.getLogger("hf_lr_extras").setLevel(logging.ERROR)
    print(f"\n## Quality ({hardware()})")
    for name in options.parts:
        parts[name](options)
