"""The two small models on which ``forecast_loop.py`` tries a recommendation. A finished run is not repeated."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from hf_lr_extras import Trainer, TrainingArguments
from hf_lr_extras.cli import main as run_command

SHARED_FLAGS = {"optim": "adamw", "adam_beta2": 0.98, "weight_decay": 0.01, "save_strategy": "no", "logging_steps": 10}
PROTEIN_SHAPE = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
CONTEXT_BYTES, HELD_OUT_ROWS = 64, 384


@dataclass
class ProteinModel:
    """ESM-2 with 2 layers of width 64, trained by ``hf-lr-extras pretrain`` on 1,024 tokens a step."""

    train_file: Path
    validation_file: Path
    name = "protein"
    peaks = (5e-4, 1e-3, 2e-3)

    def train(self, folder: Path, flags: dict) -> None:
        shape_file = folder.with_name("protein_shape.json")
        shape_file.write_text(json.dumps(PROTEIN_SHAPE))
        flags = flags | {"model_size": shape_file, "max_length": 128, "tokens_per_step": 1024, "max_eval_samples": 300}
        flags |= {"train_file": self.train_file, "validation_file": self.validation_file, "output_dir": folder}
        words = [f"--{name}={json.dumps(v) if isinstance(v, dict) else v}" for name, v in flags.items()]
        run_command(["pretrain", *words, "--disable_tqdm"])


@dataclass
class LanguageModel:
    """Llama with 2 layers of width 64 on the bytes of a text file, 16 rows of 64 bytes a step."""

    text_file: Path
    name = "language"
    peaks = (1e-3, 2e-3, 4e-3)

    def train(self, folder: Path, flags: dict) -> None:
        text = torch.frombuffer(bytearray(self.text_file.read_bytes()), dtype=torch.uint8).long()
        rows = text[: len(text) // CONTEXT_BYTES * CONTEXT_BYTES].view(-1, CONTEXT_BYTES)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        examples = [{"input_ids": row, "labels": row} for row in rows[order]]
        transformers.set_seed(flags["seed"])
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        batches = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 32}
        args = TrainingArguments(str(folder), eval_strategy="steps", disable_tqdm=True, **flags | batches)
        trainer = Trainer(model, args, train_dataset=examples[HELD_OUT_ROWS:], eval_dataset=examples[:HELD_OUT_ROWS])
        trainer.train()
        trainer.save_model()
        trainer.save_state()


def trained(model: ProteinModel | LanguageModel, work_dir: Path, flags: dict) -> Path:
    """The output folder of the run with these flags."""
    settings = flags.get("lr_scheduler_kwargs", {}).values()
    parts = [flags["lr_scheduler_type"], *settings, *(flags[key] for key in ("learning_rate", "max_steps", "seed"))]
    folder = work_dir / "-".join(map(str, [model.name, *parts]))
    if not (folder / "trainer_state.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        work_dir.mkdir(parents=True, exist_ok=True)
        model.train(folder, SHARED_FLAGS | flags)
    return folder
