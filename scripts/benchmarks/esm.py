"""Real tokens per second over one pass of the same proteins: our command against the stock Trainer.

"Stock" pads random batches. "Tuned stock" has batches of neighbours by length, so next to no padding.
"Packed stock" lays proteins end to end through ``position_ids``, on our attention kernel, and on a GPU is compiled.
"""

import argparse
import contextlib
import gc
import io
import json
import logging
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from common import DEVICE, SAMPLE, hardware, interleaved, spread, table

from hf_lr_extras.cli import main as command
from hf_lr_extras.esm import read_fasta
from hf_lr_extras.esm.model import encoder, loading
from hf_lr_extras.esm.model.alphabets import CLS, EOS, ESM2
from hf_lr_extras.esm.model.attention import Spans, attend
from hf_lr_extras.esm.model.packed import places_within
from hf_lr_extras.esm.pretraining.presets import PRESETS

GPU = DEVICE == "cuda"
NEIGHBOURS, STOCK_BATCH, TOKENS_PER_STEP = (40, 16, 131_072) if GPU else (4, 8, 8192)
TUNED_GPU_TOKENS = {"650M": 14_336}  # The most that fit 80 GB; smaller models take 32,768.


def choose(count: int) -> list[list[str]]:
    """Groups of neighbours by length, evenly over the sample, so that the lengths keep their distribution."""
    proteins, groups = sorted((sequence for _, sequence in read_fasta(SAMPLE)), key=len), count // NEIGHBOURS
    starts = (int((index + 0.5) * len(proteins) / groups - NEIGHBOURS / 2) for index in range(groups))
    return [proteins[start : start + NEIGHBOURS] for start in starts]


def encode(sequence: str) -> list[int]:
    return [CLS, *map(ESM2.tokens.index, sequence), EOS][:1024]


def ours(size: str, bf16: bool, groups: list[list[str]], extra: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        fasta = Path(folder, "proteins.fasta")
        fasta.write_text("".join(f">p\n{sequence}\n" for group in groups for sequence in group))
        tokens = sum(len(encode(sequence)) for group in groups for sequence in group)
        steps = max(round(tokens / TOKENS_PER_STEP), 1)
        flags = {
            "train_file": fasta,
            "output_dir": f"{folder}/out",
            "cache_dir": folder,
            "model_size": size,
            "bf16": bf16,
        }
        flags |= {"max_steps": steps, "tokens_per_step": -(-tokens // steps), "validation_share": 0}
        flags |= {"save_strategy": "no", "disable_tqdm": True}
        command(["pretrain", *(f"--{name}={value}" for name, value in flags.items()), *extra])
        results = json.loads(Path(folder, "out", "train_results.json").read_text())
    return results["num_input_tokens_seen"] / results["train_runtime"]


def packed_attention(module: object, *qkv_and_mask: torch.Tensor, spans: Spans, **_: object) -> tuple:
    q, k, v = (x[0].transpose(0, 1).to(qkv_and_mask[2].dtype) for x in qkv_and_mask[:3])
    return attend(q, k, v, spans, spans)[None], None


class PackedStock(transformers.EsmForMaskedLM):
    def forward(self, *, lengths: torch.Tensor, **inputs: torch.Tensor) -> object:
        positions = torch.from_numpy(places_within(lengths.cpu().numpy())).to(DEVICE)
        return super().forward(**inputs, position_ids=positions[None], spans=Spans(lengths.tolist(), positions.device))


transformers.AttentionInterface.register("packed", torch.compiler.disable(packed_attention))


def stock(size: str, bf16: bool, groups: list[list[str]], tuned: bool, packed: bool = False) -> float:
    encoded = [[encode(sequence) for sequence in group] for group in groups]
    proteins = [ids for group in encoded for ids in group]
    if not tuned:
        random.Random(0).shuffle(proteins)
        batches = [proteins[start : start + STOCK_BATCH] for start in range(0, len(proteins), STOCK_BATCH)]
    elif GPU:
        batches = [[]]
        for ids in proteins:
            if (len(batches[-1]) + 1) * len(ids) > TUNED_GPU_TOKENS.get(size, 32_768):
                batches.append([])
            batches[-1].append(ids)
    else:
        batches = encoded
    tokens = sum(map(len, proteins))
    mask = transformers.DataCollatorForLanguageModeling(
        loading.build_tokenizer(), pad_to_multiple_of=8 if GPU else None
    )
    config = loading.new_config(*PRESETS[size].shape)
    config._attn_implementation = "packed" if packed else None
    with torch.device(DEVICE):
        model = (PackedStock if packed else transformers.EsmForMaskedLM)(config)
    if packed and GPU:
        for layer in model.esm.encoder.layer:
            layer.compile(dynamic=True)

    def collate(items: list[list[list[int]]]) -> dict:
        [batch] = items
        if not packed:
            return mask([{"input_ids": ids} for ids in batch])
        ids, labels = mask.torch_mask_tokens(torch.tensor([[token for ids in batch for token in ids]]))
        return {"input_ids": ids, "labels": labels, "lengths": torch.tensor([len(ids) for ids in batch])}

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=max(round(len(batches) * TOKENS_PER_STEP / tokens), 1),
            num_train_epochs=1,
            bf16=bf16,
            use_cpu=not GPU,
            dataloader_num_workers=4 if GPU else 0,
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(model, args, collate, batches)
        return tokens / trainer.train().metrics["train_runtime"]


def compare(size: str, bf16: bool, options: argparse.Namespace, extra: list[str], matmul_rate: float) -> None:
    groups = choose(options.proteins)
    runs = {"ours": lambda g: ours(size, bf16, g, extra), "tuned stock": lambda g: stock(size, bf16, g, True)}
    runs["stock"] = lambda g: stock(size, bf16, g, False)
    runs["packed stock"] = lambda g: stock(size, bf16, g, True, packed=True)
    speeds: dict[str, list[float]] = {name: [] for name in options.only or runs}
    for warm in [True] + [False] * options.rounds:  # Compiling and loading kernels is not timed.
        for name in speeds:
            with contextlib.redirect_stdout(io.StringIO()):
                speed = runs[name](groups[len(groups) // 2 :][:2] if warm and not GPU else groups)
            speeds[name] += [] if warm else [speed]
            gc.collect()
            torch.cuda.empty_cache()

    if options.profile:
        with torch.profiler.profile() as profile, contextlib.redirect_stdout(io.StringIO()):
            runs["ours"](groups)
        events = profile.key_averages()
        print(f"\n```\n{events.table('self_device_time_total' if GPU else 'self_cpu_time_total', 20)}```")
        print("Waits for the device:", {event.key: event.count for event in events if "Synchronize" in event.key})

    preset, lengths = PRESETS[size].shape, [len(encode(sequence)) for group in groups for sequence in group]
    attended = sum(length**2 for length in lengths) / sum(lengths)
    flops = preset.layers * (72 * preset.width**2 + 12 * preset.width * attended)
    best = median(next(iter(speeds.values())))
    rows = []
    for name, samples in speeds.items():
        speed = median(samples)
        use = [f"{speed * flops / 1e12:.3g}", f"{speed * flops / matmul_rate:.0%}"]
        rows.append([name, f"{speed:,.0f}", spread(samples), f"{best / speed:.2f}", *use])
    title = f"{size}, {'bf16' if bf16 else 'fp32'}, {sum(lengths):,} tokens; "
    title += f"a large product runs at {matmul_rate / 1e12:.3g} TFLOP/s"
    table(title, ["", "tokens/s", "spread", "ours / it", "model TFLOP/s", "of the product's rate"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to hf-lr-extras pretrain.")
    parser.add_argument("--sizes", nargs="+", default=["150M", "650M"] if GPU else ["8M", "35M"])
    parser.add_argument("--precisions", nargs="+", default=["bf16"] if GPU else ["fp32", "bf16"])
    parser.add_argument("--proteins", type=int, default=1000 if GPU else 64)
    parser.add_argument("--rounds", type=int, default=1 if GPU else 3)
    parser.add_argument("--only", nargs="+", choices=["ours", "tuned stock", "stock", "packed stock"])
    parser.add_argument("--whole_layers", action="store_true", help="Compile each of our layers as one graph.")
    parser.add_argument("--profile", action="store_true", help="Print where our time goes, waits for the GPU included.")
    options, extra = parser.parse_known_args()
    if options.whole_layers:
        encoder._run_layer = torch.compile(encoder._run_layer, dynamic=True)
        extra.append("--torch_compile=false")
    logging.getLogger("hf_lr_extras").setLevel(logging.ERROR)
    print(f"\n## ESM-2 pretraining ({hardware()})")
    for precision in options.precisions:
        side, dtype = 8192 if GPU else 2048, torch.bfloat16 if precision == "bf16" else torch.float32
        matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
        rate = (
            2
            * side**3
            / min(interleaved({"product": partial(encoder.linear, matrix, matrix, matrix[0])}, 5, 3)["product"])
        )
        for size in options.sizes:
            compare(size, precision == "bf16", options, extra, rate)


if __name__ == "__main__":
    main()
