"""Small models, data and a record of what each update really used."""

import json
import random
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from hf_lr_extras import Trainer, TrainingArguments
from hf_lr_extras.esm.model.alphabets import ESM2
from hf_lr_extras.esm.model.loading import new_config

SCHEDULES = {
    "esm2": {},
    "warmup_constant": {"warmup_steps": 3, "warmup_factor": 0.2},
    "warmup_cosine": {"warmup_steps": 3, "min_lr": 1e-4},
    "warmup_linear": {"warmup_steps": 3, "decay_step": 2},
    "linear_ramp_to_constant": {"warmup_steps": 4},
    "linear_ramp_to_cosine": {"warmup_steps": "25%"},
    "wsd": {"warmup_steps": 2, "decay_steps": "50%", "shape": "sqrt", "min_lr": 1e-4},
    "piecewise_constant": {"boundaries": [3, 8], "values": [1e-2, 5e-3, 1e-3]},
    "tanh_restarts": {"cycle_steps": 3, "cycle_growth": 1.5, "cycle_decay": 0.8},
    "sequence": {
        "phases": [
            {"name": "linear_ramp_to_constant", "warmup_steps": 2},
            {"name": "warmup_linear", "peak_lr": "previous", "length": "50%"},
        ]
    },
}


def tiny_model(kind="bert", **overrides):
    transformers.set_seed(0)
    sizes = {"vocab_size": 33, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "max_position_embeddings": 32} | overrides
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=33, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=2)
        return transformers.GPT2LMHeadModel(config)
    if kind == "esm":
        config = transformers.EsmConfig(**sizes, position_embedding_type="rotary", pad_token_id=1, mask_token_id=32)
        return transformers.EsmForMaskedLM(config)
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))


def examples(count=20):
    rows = torch.randint(4, 24, (count, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    """``examples`` with no length, shared out among workers."""

    def __init__(self, count):
        self.rows = examples(count)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


def random_masks(features):
    ids = torch.stack([feature["input_ids"] for feature in features])
    return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 32), "labels": ids}


class Rates(transformers.TrainerCallback):
    """The rates in the optimizer's groups as each update is made."""

    def __init__(self):
        self.groups = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.groups.append([group["lr"] for group in optimizer.param_groups])

    @property
    def first(self):
        return [rates[0] for rates in self.groups]


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


QUIET = {"disable_tqdm": True, "report_to": "none", "logging_strategy": "no", "save_strategy": "no", "use_cpu": True}


def make_trainer(folder, model=None, trainer=None, classes=(Trainer, TrainingArguments), **flags):
    """A trainer for a tiny model, with its ``Rates`` as ``trainer.rates``."""
    args = classes[1](str(folder), **{**QUIET, "per_device_train_batch_size": 4, "max_steps": 10, **flags})
    extra = {"train_dataset": examples(), **(trainer or {})}
    if "model_init" not in extra:
        extra["model"] = tiny_model() if model is None else model
    made = classes[0](args=args, **extra)
    made.rates = Rates()
    made.add_callback(made.rates)
    return made


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "data" / "uniprot_4000.fasta.gz"


def write_fasta(path, count=60, seed=0, longest=90):
    """Random proteins; returns their sequences."""
    draw = random.Random(seed)
    sequences = ["M" + "".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=draw.randint(8, longest))) for _ in range(count)]
    path.write_text("".join(f">p{index} protein\n{sequence}\n" for index, sequence in enumerate(sequences)))
    return sequences


def pretrain_flags(fasta, output, **flags):
    flags = {"max_steps": 8, "max_length": 64, "tokens_per_step": 400, "tokens_per_batch": 256, "use_cpu": True} | flags
    flags = {"train_file": fasta, "output_dir": output, "disable_tqdm": True} | flags
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def saved_weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(saved_weights(a), saved_weights(b), rtol=0, atol=tolerance)


def logged(folder, key):
    """By step."""
    return {
        entry["step"]: entry[key] for entry in read_json(folder, "trainer_state.json")["log_history"] if key in entry
    }


def stopped_at(finished, step):
    """A copy of a run's folder, as it was after saving that step."""
    copy = finished.with_name(f"{finished.name}_stopped")
    shutil.copytree(finished, copy, ignore=lambda folder, names: names if Path(folder) == finished else [])
    shutil.copytree(finished / f"checkpoint-{step}", copy / f"checkpoint-{step}")
    shutil.copy(finished / "run.json", copy)
    return copy


def random_esm(alphabet=ESM2, **changes):
    config = new_config(3, 64, 4, alphabet)
    config.update(changes)
    torch.manual_seed(0)
    model = transformers.EsmForMaskedLM(config)
    for p in model.parameters():  # Biases and norms too, and large enough for attention to matter.
        p.data += 0.1 * torch.randn_like(p)
    return model
