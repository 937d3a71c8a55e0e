"""What each launched process runs: ``worker.py FOLDER``. The first process saves what the test compares."""

import math
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from packaging.version import Version
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import hf_lr_extras
from hf_lr_extras import AdamW, Muon, RAdam, get_scheduler
from hf_lr_extras.cli import main
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM
from hf_lr_extras.optim.kernels import formats
from hf_lr_extras.scheduler import unwrap
from hf_lr_extras.trainer.launch import leave_together
from scripts.sweep import checks, tiny_models
from tests.costs import CostOfAStep
from tests.esm.test_model import packed_batch
from tests.helpers import (
    Stream,
    examples,
    make_trainer,
    pretrain_flags,
    random_esm,
    random_masks,
    same_weights,
    tiny_model,
)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def trainer_job(folder, sharded=False, **flags):
    """The same global batch of 4 on any number of processes, with clipping and one gradient that is not finite."""
    ranks = PartialState(cpu=True).num_processes
    model = tiny_model(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    if sharded:
        from transformers import AutoModelForCausalLM, LlamaConfig
        from transformers.distributed import DistributedConfig

        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=33, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
        )
        with PartialState().main_process_first():
            if not (folder / "start").exists():
                AutoModelForCausalLM.from_config(config).save_pretrained(folder / "start")
        options = {"distributed_config": DistributedConfig(fsdp_size=ranks)} if ranks > 1 else {}
        model = AutoModelForCausalLM.from_pretrained(folder / "start", **options)
    flags = {"optim": "radam", "lr_scheduler_type": "esm2", "learning_rate": 1e-2, "max_grad_norm": 0.5} | flags
    rows = enumerate(row["input_ids"] for row in examples())  # Ranks get unequal numbers of targets.
    data = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) > 1 + n % 7, -100)} for n, ids in rows]
    flags |= {"per_device_train_batch_size": 4 // ranks, "lr_groups": {"norm|Norm": 2}}
    trainer = make_trainer(folder, model, {"train_dataset": data}, **flags)

    def spoil(module, args, output):
        if trainer.state.global_step == 7 and PartialState().is_last_process:
            output.loss = output.loss * math.inf

    model.register_forward_hook(spoil)
    trainer.train()
    if flags["optim"] == "muon":
        assert (unwrap(trainer.optimizer).process_group is not None) == (ranks > 1)
    engine = DTensor if isinstance(next(model.parameters()), DTensor) else type(trainer.model_wrapped)
    return {"rates": trainer.rates.groups, "weights": [whole(p) for p in model.parameters()], "engine": engine.__name__}


def losses_job(folder):
    """The gradient of four rows, in micro-batches of one: two means over different counts, a sum, and a router loss."""
    ranks, gradients = PartialState(cpu=True).num_processes, []
    router = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    for name, settings in (("BertForPreTraining", {}), ("Wav2Vec2ForCTC", {}), ("Qwen3MoeForCausalLM", router)):
        model, batch = tiny_models.build(name, **settings)
        batch = checks.rows_of(batch, [0] * 4) if settings else batch
        split = {"size": 1, "gradient_accumulation_steps": 2} if ranks > 1 else {"size": 4}
        gradients.append(checks.one_step(hf_lr_extras, model, batch, **split).gradient)
    return gradients


def costs_job(folder):
    """The waits and collectives of one step with two micro-batches, in a run that saves checkpoints."""
    flags = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "ddp_find_unused_parameters": False}
    flags |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 100}
    runs = {
        "stock": {"classes": (transformers.Trainer, transformers.TrainingArguments), "optim": "adamw_torch_fused"},
        "ours": {"optim": "adamw_torch_fused"},
        "radam": {"optim": "radam", "optim_args": "kernel=torch"},  # The CPU's kernel reads the clipping factor.
    }
    costs = {name: CostOfAStep() for name in (*runs, "pretraining")}
    folder = folder / f"costs-{PartialState(cpu=True).num_processes}"
    for name, own in runs.items():
        make_trainer(folder / name, tiny_model("gpt2"), {"callbacks": [costs[name]]}, **flags | own).train()
    words = pretrain_flags(folder.parent / "proteins.fasta", folder / "pretraining", max_steps=4, logging_steps=100)
    like_gpt2 = ["--ddp_bucket_cap_mb=100", "--ddp_broadcast_buffers=False"]  # One bucket, and no buffers.
    with (
        patch("transformers.trainer.DEFAULT_CALLBACKS", [transformers.DefaultFlowCallback, costs["pretraining"]]),
        patch("hf_lr_extras.trainer.launch.leave_together"),
    ):
        main(["pretrain", *words, "--optim_args=kernel=torch", *like_gpt2])
    return {name: cost.counts() for name, cost in costs.items()}


def loop_job(folder):
    """A scheduler that is registered, prepared, or prepared inside a combinator, with two batches to an update."""
    results = {}
    for way in ("registered", "prepared", "combined"):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = torch.nn.Linear(1, 1)
        optimizer = RAdam(model.parameters(), lr=1.0)
        scheduler = get_scheduler("warmup_linear", optimizer, num_training_steps=4)
        scheduler = torch.optim.lr_scheduler.ChainedScheduler([scheduler]) if way == "combined" else scheduler
        model, optimizer = accelerator.prepare(model, optimizer)
        scheduler, results[way] = scheduler if way == "registered" else accelerator.prepare(scheduler), []
        for _ in range(8):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(1)).sum())
                if accelerator.sync_gradients:
                    results[way].append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                if accelerator.sync_gradients or way != "registered":
                    scheduler.step()
    return results


def resume_job(folder):
    """Whether a run with random masks resumes exactly, for each kind of data."""
    ranks, exact = PartialState(cpu=True).num_processes, []
    for data, workers in ((lambda: examples(20), 0), (lambda: examples(20), 1), (lambda: Stream(24), 0)):
        flags = {"dataloader_num_workers": workers, "save_strategy": "steps", "save_steps": 4, "max_steps": 7}
        runs = []
        for checkpoint in (None, str(folder / f"resume-{ranks}/checkpoint-4")):
            parts = {"train_dataset": data(), "data_collator": random_masks}
            runs.append(make_trainer(folder / f"resume-{ranks}", trainer=parts, **flags))
            runs[-1].train(checkpoint)
        exact.append(same_weights(runs[0].model, runs[1].model))
    return exact


def partial_job(folder):
    """A replicated weight of 1 whose gradients on the ranks, 3 and -1, are still to be summed."""
    state = PartialState(cpu=True)
    mesh = torch.distributed.init_device_mesh("cpu", (2,)) if state.num_processes > 1 else None
    p = torch.nn.Parameter(DTensor.from_local(torch.ones(1), mesh) if mesh else torch.ones(1))
    own = torch.tensor([(3.0, -1.0)[state.process_index]])
    p.grad = DTensor.from_local(own, mesh, [Partial()]) if mesh else torch.tensor([2.0])
    optimizer = RAdam([p], lr=0.1)
    norm = optimizer.clip_next_step(math.inf).item()
    optimizer.step()
    return gather_object([(norm, (p.to_local() if mesh else p).item())])


def blocks_job(folder):
    """8-bit state on shards of unequal size, from the same gradients on any number of ranks."""
    ranks = PartialState(cpu=True).num_processes
    mesh, draw = (
        torch.distributed.init_device_mesh("cpu", (2,)) if ranks > 1 else None,
        torch.Generator().manual_seed(0),
    )

    def drawn():
        tensor = torch.randn(5, 256, generator=draw).bfloat16()
        return distribute_tensor(tensor, mesh, [Shard(0)]) if mesh else tensor

    p = torch.nn.Parameter(drawn())
    optimizer = AdamW([p], lr=0.01, state_bits=8)
    for _ in range(5):
        p.grad = drawn()
        optimizer.step()
    return [whole(p), whole(optimizer.state[p]["exp_avg"]), whole(optimizer.state[p]["scales"]).view(-1, 2)]


def fully_shard_job(folder, kind=RAdam):
    """The packed ESM model under plain FSDP2: unbroken, and resumed from a sharded checkpoint."""
    ranks, batch = PartialState(cpu=True).num_processes, packed_batch()

    def build(dtype):
        model = EsmForMaskedLM.adopt(random_esm()).to(dtype)
        for module in [*model.esm.encoder.layer, model] * (ranks > 1):
            fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (ranks,)))
        return model, kind([p for p in model.parameters() if p.requires_grad], lr=1e-2, weight_decay=0.1)

    def train(model, optimizer, steps):
        for _ in range(steps):
            F.cross_entropy(model(packed=batch.packed).float(), batch.labels).backward()
            norm = optimizer.clip_next_step(0.5)
            optimizer.step()
            optimizer.zero_grad()
        params, state = optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]
        remainders = [whole(state[i]["remainder"]) if p.itemsize == 2 else None for i, p in enumerate(params)]
        return [norm, *map(formats.widen, map(whole, params), remainders)]

    results = {}
    for dtype in (torch.bfloat16, torch.float32):
        first, second, path = build(dtype), build(dtype), folder / f"sharded-{ranks}-{dtype.itemsize}"
        train(*first, 6)
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=path)
        saved = dict(zip("mo", get_state_dict(*second), strict=True))
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        results[f"resumed {dtype}"] = train(*second, 3)
        results["weights"] = results[f"unbroken {dtype}"] = train(*first, 3)
        first[1].finish()
        results[f"finished {dtype}"] = [whole(p).float() for p in first[1].param_groups[0]["params"]]
    return results | {"engine": type(next(first[0].parameters())).__name__}


JOBS = {
    "loop": loop_job,  # First, because a Trainer leaves its last loader in Accelerate's shared state.
    "ddp": trainer_job,
    "losses": losses_job,
    "sharded": lambda folder: trainer_job(folder, True),
    "ddp muon": lambda folder: trainer_job(folder, optim="muon", optim_args="precision=float32, eps=1e-4"),
    "costs": costs_job,
    "resume": resume_job,
    "partial": partial_job,
    "blocks": blocks_job,
    "fully_shard": fully_shard_job,
    "fully_shard muon": lambda folder: fully_shard_job(folder / "muon", partial(Muon, precision="float32", eps=1e-4)),
}
if Version(transformers.__version__) < Version("5.27"):  # Its Trainer would wrap such a model in DDP.
    del JOBS["sharded"]

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    state = PartialState(cpu=True)
    results = {name: job(folder) for name, job in JOBS.items()}
    if state.is_main_process:
        torch.save({"world_size": state.num_processes, **results}, folder / f"results-{state.num_processes}.pt")
    leave_together()
