"""``embed`` and ``score`` against loops over the stock model.

The loops take one protein or position at a time, with no padding or mask; padded batches of 8 in the file's order; or
batches of neighbours by length, with 2,048 tokens each on a CPU. "Strongest" is the fastest of them in each case.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from common import DEVICE, SAMPLE, hardware, interleaved, spread, table, watched

from hf_lr_extras import esm
from hf_lr_extras.esm.model import encoder, loading
from hf_lr_extras.esm.pretraining.presets import PRESETS

TUNED_TOKENS = 2048 if DEVICE == "cpu" else 32_768
PROTEINS = [sequence for _, sequence in esm.read_sequences(SAMPLE) if len(sequence) <= 1022]
LOOPS = ("one at a time", "eight", "by length")
TOKENIZER = loading.build_tokenizer()


@torch.no_grad()
def stock_embed(model: torch.nn.Module, sequences: list[str], loop: str) -> np.ndarray:
    if loop == "one at a time":
        alone = (TOKENIZER(each, return_tensors="pt")["input_ids"].to(DEVICE) for each in sequences)
        return torch.stack([model.esm(ids).last_hidden_state[0, 1:-1].mean(0) for ids in alone]).cpu().numpy()
    by_length = loop == "by length"
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]) if by_length else index)
    batches, rows = [[]], np.empty((len(sequences), model.config.hidden_size), np.float32)
    for index in order:
        if (len(batches[-1]) + 1) * len(sequences[index]) > TUNED_TOKENS if by_length else len(batches[-1]) == 8:
            batches.append([])
        batches[-1].append(index)
    for batch in batches:
        inputs = TOKENIZER([sequences[index] for index in batch], padding=True, return_tensors="pt").to(DEVICE)
        hidden, is_residue = model.esm(**inputs).last_hidden_state, (inputs["input_ids"] > 2)[..., None]
        rows[batch] = ((hidden * is_residue).sum(1) / is_residue.sum(1)).cpu()
    return rows


@torch.no_grad()
def stock_score(model: torch.nn.Module, sequence: str, positions: list[int], loop: str) -> np.ndarray:
    ids, scores = TOKENIZER(sequence, return_tensors="pt")["input_ids"].to(DEVICE), []
    per_batch = {"one at a time": 1, "eight": 8, "by length": max(TUNED_TOKENS // len(sequence), 1)}[loop]
    for chosen in torch.tensor(positions).split(per_batch):
        masked, rows = ids.repeat(len(chosen), 1), torch.arange(len(chosen))
        masked[rows, chosen] = TOKENIZER.mask_token_id
        logits = model(masked).logits[rows, chosen]
        scores.append(logits[:, TOKENIZER.convert_tokens_to_ids("A")] - logits[rows, ids[0, chosen]])
    return torch.cat(scores).cpu().numpy()


def flops(config: transformers.EsmConfig, lengths: list[int], one_row: bool) -> float:
    """Of the matrix products that are needed. For one row, the last layer needs only its keys and values."""
    width, layers = config.hidden_size, config.num_hidden_layers - one_row
    return sum(n * (layers * (24 * width**2 + 4 * n * width) + one_row * 4 * width**2) for n in lengths)


def calls(options: argparse.Namespace) -> None:
    if options.model == "random":
        model = transformers.EsmForMaskedLM(loading.new_config(*PRESETS["8M"].shape)).eval().to(DEVICE)
    else:
        model = transformers.EsmForMaskedLM.from_pretrained(options.model).to(DEVICE)
    matrix = torch.randn(2048, 2048, device=DEVICE)
    product = partial(encoder.linear, matrix, matrix, matrix[0])
    scale, cases = 1 if DEVICE == "cpu" else 20, {}
    for name, chosen in {
        "embed, peptides of 10 to 40": [each[: 10 + index % 31] for index, each in enumerate(PROTEINS[: 600 * scale])],
        "embed, natural lengths": PROTEINS[: 64 * scale],
        "embed, 800 to 1,022": [each for each in PROTEINS if len(each) >= 800][: 16 * scale],
    }.items():
        work = flops(model.config, [len(each) + 2 for each in chosen], one_row=False)
        cases[name] = partial(esm.embed, model, chosen), partial(stock_embed, model, chosen), work
    for length, count in ((70, 70), (286, 64), (1000, 16)):
        sequence = next(each for each in PROTEINS if len(each) >= length and "X" not in each)[:length]
        positions = sorted(random.Random(0).sample(range(1, length + 1), count))
        ours = partial(esm.score, model, sequence, [f"{sequence[at - 1]}{at}A" for at in positions])
        work = flops(model.config, [length + 2] * count, one_row=True)
        cases[f"score, {length:,} residues"] = ours, partial(stock_score, model, sequence, positions), work

    rows = []
    for name, (ours, stock, work) in cases.items():
        np.testing.assert_allclose(ours(), stock(LOOPS[0]), atol=2e-3)
        runs = {"ours": ours, **{loop: partial(stock, loop) for loop in LOOPS}, "product": product}
        seconds = interleaved(runs, options.rounds)
        own, theirs = median(seconds["ours"]), [median(seconds[loop]) for loop in LOOPS]
        least = work / (2 * len(matrix) ** 3 / min(seconds["product"]))
        ratios = (f"{each / own:.2f}" for each in (*theirs, min(theirs)))
        rows.append([name, f"{own:.2f}", spread(seconds["ours"]), *ratios, f"{least / own:.0%}"])
    header = ["", "ours, s", "spread", *(f"{loop} / ours" for loop in (*LOOPS, "strongest")), "of the matrix rate"]
    table(f"{options.model}, fp32", header, rows)


def write_fasta(file: Path, sequences: list[str]) -> Path:
    file.write_text("".join(f">p{index}\n{sequence}\n" for index, sequence in enumerate(sequences)))
    return file


def commands(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        one = write_fasta(Path(folder, "one.fasta"), [next(each for each in PROTEINS if len(each) >= 286)[:286]])
        many = write_fasta(Path(folder, "many.fasta"), PROTEINS[:1000])
        words = {
            "embed, one protein": ["embed", f"--input={one}", f"--output={folder}/a.npy"],
            "embed, 1,000 proteins": ["embed", f"--input={many}", f"--output={folder}/a.npy"],
            "the same with --bf16": ["embed", f"--input={many}", f"--output={folder}/a.npy", "--bf16"],
            "score, every substitution of 286 residues": ["score", f"--wild_type={one}", f"--output={folder}/a.csv"],
        }
        model = f"--model_name_or_path={options.model}"
        runs = {name: partial(watched, "-m", "hf_lr_extras", *each, model) for name, each in words.items()}
        loading_only = f"import transformers as t; t.EsmForMaskedLM.from_pretrained({options.model!r})"
        seconds = interleaved(runs | {"loading the stock model": partial(watched, "-c", loading_only)}, options.rounds)
    table("Whole commands", ["", "s", "spread"], [[name, f"{median(s):.1f}", spread(s)] for name, s in seconds.items()])


def per_residue(options: argparse.Namespace) -> None:
    """Through Python and through the command, at a small size, a usual one and ten times that."""
    model, rows = transformers.EsmModel.from_pretrained(options.model, add_pooling_layer=False).to(DEVICE), []
    esm.embed(model, PROTEINS[:1])
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 30, 300):
            proteins = PROTEINS[-count:]
            runs = {"means": partial(esm.embed, model, proteins)}
            runs["per residue"] = partial(esm.embed, model, proteins, per_residue=True)
            words = ["embed", f"--model_name_or_path={options.model}", "--per_residue"]
            words.append(f"--input={write_fasta(Path(folder, 'a.fasta'), proteins)}")
            for suffix in (".safetensors", ".parquet"):
                runs[suffix] = partial(watched, "-m", "hf_lr_extras", *words, f"--output={folder}/a{suffix}")
            rows.append([count, *(f"{median(each):.2f}" for each in interleaved(runs, 1).values())])
    table("Per-residue embeddings", ["proteins", *(f"{name}, s" for name in runs)], rows)


def memory(_: argparse.Namespace) -> None:
    """With the 8M model's width and one layer. A million means take 1.2 GiB, as do 100,000 peptides' matrices."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        transformers.EsmForMaskedLM(loading.new_config(1, 320, 20)).save_pretrained(folder)
        for count, words in ((10_000, []), (1_000_000, []), (10_000, ["--per_residue"]), (100_000, ["--per_residue"])):
            peptides = [PROTEINS[index % len(PROTEINS)][: 8 + index % 5] for index in range(count)]
            flags = [
                f"--input={write_fasta(Path(folder, 'a.fasta'), peptides)}",
                f"--output={folder}/a.parquet",
                *words,
            ]
            seconds, sizes = watched("-m", "hf_lr_extras", "embed", f"--model_name_or_path={folder}", *flags)
            rows.append([" ".join([f"{count:,}", *words]), f"{seconds:.0f}", f"{max(sizes) / 2**20:.0f}"])
    table("Streaming", ["sequences", "s", "peak private MiB"], rows)


def ridge(options: argparse.Namespace) -> None:
    """The example of docs/scoring.md, on each table of --assays. Its wild type is the .fasta of the same name."""
    import pandas as pd
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows = []
    for file in options.assays:
        assay, [(_, wild_type)] = pd.read_csv(file), esm.read_sequences(file.with_suffix(".fasta"))
        positions = [int(mutant[1:-1]) for mutant in assay["mutant"]]
        variants = [
            wild_type[: position - 1] + mutant[-1] + wild_type[position:]
            for position, mutant in zip(positions, assay["mutant"], strict=True)
        ]
        regression = make_pipeline(StandardScaler(), RidgeCV(alphas=[1, 10, 100, 1000, 10_000]))
        predict = partial(cross_val_predict, regression, esm.embed(options.model, variants), assay["DMS_score"])
        predictions = (
            esm.score(options.model, wild_type, assay["mutant"]),
            predict(cv=KFold(5, shuffle=True, random_state=0)),
            predict(cv=GroupKFold(5, shuffle=True, random_state=0), groups=positions),
        )
        correlations = (assay["DMS_score"].corr(pd.Series(each), method="spearman") for each in predictions)
        rows.append([file.stem, f"{len(assay):,}", *(f"{each:.2f}" for each in correlations)])
    table("Spearman correlations", ["assay", "variants", "score", "ridge, random folds", "ridge, by position"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, commands, per_residue, memory, ridge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["calls", "commands", "per_residue", "memory"])
    parser.add_argument("--assays", nargs="+", type=Path, default=[], help="For ridge: tables of single substitutions.")
    parser.add_argument("--model", default="facebook/esm2_t6_8M_UR50D", help="For calls, random needs no network.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"\n## Scoring and embedding ({hardware()})")
    for name in options.parts:
        parts[name](options)
