"""Preparing, opening and feeding generated corpora. Ten million sequences need 10 GB of temporary disk."""

import argparse
import gzip
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SAMPLE, hardware, table, watched

from hf_lr_extras.esm import read_fasta
from hf_lr_extras.esm.batches import Packer, TrainingSteps
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Order
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import split


def generate(path: Path, count: int) -> None:
    """Distinct proteins with the sample's lengths, under UniRef's headers and wrapped at 60 letters."""
    random = np.random.default_rng(0)
    letters = random.choice(list(b"ACDEFGHIKLMNPQRSTVWY"), (1 << 20, 61)).astype(np.uint8)
    letters[:, 60] = ord("\n")
    text, lengths = letters.tobytes(), random.choice([len(sequence) for _, sequence in read_fasta(SAMPLE)], count)
    starts = random.integers(len(letters) - 1000, size=count) * 61
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        for index, (start, length) in enumerate(zip(starts, lengths + lengths // 60, strict=True)):
            header = b">UniRef50_A%09d Uncharacterized protein n=1 Tax=Bacteria TaxID=2 RepID=A%09d_BACT" % (
                index,
                index,
            )
            file.write(b"%s\n%s\n" % (header, text[start : start + length]))


def measure(count: int, suffix: str) -> list[object]:
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, f"proteins{suffix}")
        generate(file, count)
        os.sync()
        start, used = time.perf_counter(), os.times().user
        corpus = prepare(Source((file,)), folder / "cache")
        preparing, used = time.perf_counter() - start, os.times().user - used

        order = Order(split(corpus, None, None, 0.05)[0], 1024, 262_144, 0)
        steps = TrainingSteps(order, Packer(1024, 32_768), 100)
        steps[0]
        start = time.perf_counter()
        feeding = sum(steps[step]["tokens"] for step in range(1, 41)) / (time.perf_counter() - start)
        residues = corpus.lengths.sum(dtype=np.int64)
        corpus.path.unlink()
        del corpus, order, steps

        command = ["-m", "hf_lr_extras", "pretrain", f"--train_file={file}", f"--cache_dir={folder}/cache"]
        command += ["--max_steps=2", "--max_eval_samples=10"]
        (first, memory), (second, _) = (watched(*command, f"--output_dir={folder}/{run}") for run in "ab")
    speeds = [f"{preparing:.1f}", f"{used:.1f}", f"{residues / preparing / 1e6:.0f}M"]
    return [
        f"{count:,}{suffix}",
        *speeds,
        f"{first:.1f}",
        f"{second:.1f}",
        f"{max(memory) / 2**30:.2f}",
        f"{feeding / 1e6:.0f}M",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[10_000, 1_000_000, 10_000_000])
    counts = parser.parse_args().counts
    header = [
        "sequences",
        "preparing, s",
        "user CPU, s",
        "residues/s",
        "first run, s",
        "second run, s",
        "private GiB",
        "tokens/s fed",
    ]
    rows = [*(measure(count, ".fasta") for count in counts), measure(counts[len(counts) // 2], ".fasta.gz")]
    table(f"Corpora; a run is the command for two steps ({hardware()})", header, rows)
