"""Preparing, checking, opening and feeding generated corpora. Ten million sequences need 16 GB of temporary disk."""

import argparse
import csv
import gzip
import json
import os
import tempfile
import time
from collections import defaultdict
from itertools import islice, product
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import SAMPLE, hardware, table, watched

from hf_lr_extras.esm import read_fasta
from hf_lr_extras.esm.data.cache import is_intact
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Mixture
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import split
from hf_lr_extras.esm.pretraining.batches import Packer, TrainingSteps
from hf_lr_extras.plan.stages import Stage, Stages

READING_CASES = [
    *("peptides", "peptides_crlf_gzip", "proteins", "proteins_crlf_gzip"),
    *("clusters", "clusters_crlf_gzip", "clusters_uniprot", "clusters_commented"),
]
PREPARE = """import sys; from pathlib import Path
from hf_lr_extras.esm.data.corpus import Source, prepare
prepare(Source((Path(sys.argv[1]),)), Path(sys.argv[2]))"""

TIME_STAGES = """import json, sys, tempfile, time
from collections import deque
from pathlib import Path
import pyarrow
pyarrow.array([""])  # The first array imports pandas, which is no cost of a record.
checkout, result, file, *cluster_file = map(Path, sys.argv[1:])
sys.path.insert(0, str(checkout))
from hf_lr_extras.esm import read_fasta
if (checkout / "hf_lr_extras/esm/data").is_dir():
    from hf_lr_extras.esm.data import clusters, corpus, fasta, origin
    def split(): return fasta.fasta_entries(file, origin.Origin(""))
else:  # Version 0.1.0, whose splitter calls the cleaning.
    from unittest.mock import patch
    from hf_lr_extras.esm import clusters, corpus, fasta
    def split():
        with patch.object(fasta, "cleaned", lambda records, *_: records): return fasta.fasta_records(file)
seconds = {}
def timed(stage, run):
    start, value = time.process_time(), run()
    seconds[stage] = time.process_time() - start
    return value
with tempfile.TemporaryDirectory() as cache:
    if cluster_file:
        prepared = corpus.prepare(corpus.Source((file,)), result.parent / "cache")
        timed("cluster_keys", lambda: clusters.cluster_keys(prepared, cluster_file[0], Path(cache)))
    else:
        timed("splitting", lambda: deque(split(), 0))
        timed("read_fasta", lambda: deque(read_fasta(file), 0))
        timed("prepare", lambda: corpus.prepare(corpus.Source((file,)), Path(cache)))
result.write_text(json.dumps(seconds))"""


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

        order = Mixture([split(corpus, None, None, 0.05)[0]], [1], 1024, 0)
        steps = TrainingSteps(order, Packer(1024, 32_768), Stages([Stage(0, 0, 262_144)]))
        steps[0]
        start = time.perf_counter()
        feeding = sum(steps[step].tokens for step in range(1, 41)) / (time.perf_counter() - start)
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


def write_table(fasta: Path, path: Path) -> None:
    """The same proteins as a table of four columns."""
    schema = pa.schema({"id": pa.string(), "organism": pa.string(), "sequence": pa.string(), "tm": pa.float64()})
    rows = (
        dict(zip(schema.names, (name, "Homo sapiens", text, 51.5), strict=True)) for name, text in read_fasta(fasta)
    )
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, schema) as writer:
            while group := list(islice(rows, 200_000)):
                writer.write_table(pa.Table.from_pylist(group, schema))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, schema.names)
            writer.writeheader()
            writer.writerows(rows)


def checking_seconds(path: Path, from_disk: bool) -> float:
    if from_disk:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    assert is_intact(path)
    return time.perf_counter() - start


def measure_formats(count: int) -> tuple[list[list[object]], list[object]]:
    """A row for each format, prepared in a process of its own; and one for the check against damage."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        fasta, cache = Path(name, "proteins.fasta"), Path(name, "cache")
        generate(fasta, count)
        for suffix in (".csv", ".jsonl", ".parquet", ".fasta"):
            file = fasta.with_suffix(suffix)
            if file != fasta:
                write_table(fasta, file)
            os.sync()
            before = os.times().children_user
            seconds, memory = watched("-c", PREPARE, file, cache)
            used = os.times().children_user - before
            corpus = prepare(Source((file,)), cache)
            path, speed = corpus.path, corpus.lengths.sum(dtype=np.int64) / seconds
            rows.append([f"{count:,}{suffix}", f"{seconds:.1f}", f"{used:.1f}", f"{speed / 1e6:.0f}M"])
            rows[-1].append(f"{max(memory) / 2**30:.2f}")
            del corpus  # Mapped pages would stay in memory.
            if file != fasta:
                file.unlink()
                path.unlink()
        checks = [f"{checking_seconds(path, from_disk):.2f}" for from_disk in (True, False)]
        return rows, [f"{count:,}", f"{path.stat().st_size / 2**30:.2f}", *checks]


def write_peptides(path: Path, count: int, name: bytes = b"p%d") -> None:
    """Peptides of 8 to 15 residues."""
    random = np.random.default_rng(0)
    letters = random.choice(list(b"ACDEFGHIKLMNPQRSTVWY"), count + 15).astype(np.uint8).tobytes()
    stops = (np.arange(count) + random.integers(8, 16, count)).tolist()
    with path.open("wb") as file:
        file.writelines(b">%s\n%s\n" % (name % start, letters[start:stop]) for start, stop in enumerate(stops))


def write_clusters(path: Path, count: int, title: bytes = b"") -> None:
    """Clusters of four, in another order than the proteins."""
    members = np.random.default_rng(0).permutation(count).tolist()
    with path.open("wb") as file:
        file.write(title)
        file.writelines(b"p%d\tp%d\n" % (members[row // 4 * 4], member) for row, member in enumerate(members))


def files_to_read(case: str, count: int, folder: Path) -> list[Path]:
    """A FASTA file, and for the cases of clusters its cluster file."""
    fasta, clusters = folder / "sequences.fasta", folder / "clusters.tsv"
    if case.startswith("proteins"):
        generate(fasta, count)
    else:
        write_peptides(fasta, count, b"sp|p%d|NAME_HUMAN" if case == "clusters_uniprot" else b"p%d")
    files = [fasta]
    if case.startswith("clusters"):
        write_clusters(clusters, count, b"# A comment\n" if case == "clusters_commented" else b"")
        files.append(clusters)
    if case.endswith("_crlf_gzip"):
        files[-1].write_bytes(gzip.compress(files[-1].read_bytes().replace(b"\n", b"\r\n"), 1))
    return files


def measure_reading(case: str, count: int, checkouts: list[Path], rounds: int) -> list[list[object]]:
    """A row for each stage, and one for memory. Each round reads with each checkout, in a process of its own."""
    figures: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as name:
        files, result = files_to_read(case, count, Path(name)), Path(name, "result.json")
        for checkout in checkouts * rounds:
            _, memory = watched("-c", TIME_STAGES, checkout.resolve(), result, *files)
            for stage, seconds in json.loads(result.read_text()).items():
                figures[f"{stage}, µs"][checkout].append(seconds / count * 1e6)
            figures["private GiB"][checkout].append(max(memory) / 2**30)
    return [
        [f"{count:,} {case}", what, *(f"{median(values):.2f}" for values in by_checkout.values())]
        for what, by_checkout in figures.items()
    ]


def report_corpora(counts: list[int], table_counts: list[int]) -> None:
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

    formats, checks = zip(*map(measure_formats, table_counts), strict=True)
    header = ["rows", "preparing, s", "user CPU, s", "residues/s", "private GiB"]
    table("Formats; the times include starting Python", header, [row for rows in formats for row in rows])
    table("The check against damage", ["sequences", "corpus, GiB", "from disk, s", "from memory, s"], list(checks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[10_000, 1_000_000, 10_000_000])
    parser.add_argument("--table_counts", nargs="+", type=int, default=[1_000_000, 10_000_000])
    parser.add_argument("--reading", nargs="+", choices=READING_CASES, help="Time only the reading of these files.")
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="Other checkouts to read them with.")
    parser.add_argument("--rounds", type=int, default=3, help="How often each checkout reads each file.")
    arguments = parser.parse_args()
    if arguments.reading:
        checkouts = [Path(__file__).parents[2], *arguments.against]
        cases = product(arguments.reading, arguments.counts)
        rows = [row for case, count in cases for row in measure_reading(case, count, checkouts, arguments.rounds)]
        header = ["records", "", "this checkout", *map(str, arguments.against)]
        table(f"Reading; CPU time for each record or row ({hardware()})", header, rows)
    else:
        report_corpora(arguments.counts, arguments.table_counts)
