"""``hf-lr-extras embed``."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from hf_lr_extras.cli.model_flags import load_model, model_parser
from hf_lr_extras.cli.outputs import check_output, writing

_ABOUT = """Write each protein's mean last hidden state over its residues, in the input's order.

example:
  hf-lr-extras embed --model_name_or_path facebook/esm2_t6_8M_UR50D --input proteins.fasta --output vectors.npy"""
Chunks = Iterable[tuple[list[str], Any]]


def main(argv: list[str]) -> None:
    parser = model_parser("embed", _ABOUT, "A .npy, or a .parquet with the columns id and embedding.")
    parser.add_argument("--input", required=True, type=Path, help="Sequences in any format that pretrain reads.")
    parser.add_argument("--sequence_column", metavar="NAME", help="The column of a table that holds the sequences.")
    parser.add_argument("--allow_nucleotides", action="store_true", help="Accept what looks like DNA or RNA.")
    options = parser.parse_args(argv)
    check_output(options.output, [".npy", ".parquet"], [options.input])

    from tqdm import tqdm

    from hf_lr_extras.esm.data.sources import Source
    from hf_lr_extras.esm.embedding import embed_records

    loaded = load_model(options, with_head=False)
    source = Source(
        (options.input.expanduser(),), None, options.sequence_column, options.allow_nucleotides, loaded.alphabet.name
    )
    source.version()
    # Reading is far quicker than embedding, and a bad record should not show only after hours.
    shape = sum(1 for _ in source.records(one_each=True)), loaded.model.config.hidden_size

    def chunks() -> Iterator[tuple[list[str], Any]]:
        with tqdm(desc="Embedding", total=shape[0], unit=" proteins", delay=1) as progress:
            for names, rows in embed_records(loaded, source.records(one_each=True)):
                yield names, rows
                progress.update(len(names))

    with writing(options.output) as file:
        (_write_npy if options.output.suffix.lower() == ".npy" else _write_parquet)(file, shape, chunks())


def _write_npy(file: IO[bytes], shape: tuple[int, int], chunks: Chunks) -> None:
    import numpy as np

    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    for _, rows in chunks:
        file.write(rows.astype("<f4").tobytes())


def _write_parquet(file: IO[bytes], shape: tuple[int, int], chunks: Chunks) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    _, width = shape
    schema = pa.schema({"id": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    with ParquetWriter(file, schema, use_dictionary=False) as writer:
        for names, rows in chunks:
            writer.write_table(pa.table([names, pa.FixedSizeListArray.from_arrays(rows.ravel(), width)], schema=schema))
