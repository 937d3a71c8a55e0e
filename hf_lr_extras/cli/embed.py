"""``hf-lr-extras embed``."""

import argparse
from collections.abc import Iterator
from typing import Any

from hf_lr_extras.cli.model_flags import loaded_model, model_parser, user_path
from hf_lr_extras.cli.outputs import check_output, writing
from hf_lr_extras.settings import InputError

_ABOUT = """Write each protein's hidden states, in the input's order: their mean over its residues, or a row for each.

examples:
  hf-lr-extras embed --model_name_or_path facebook/esm2_t6_8M_UR50D --input proteins.fasta --output vectors.npy
  hf-lr-extras embed --model_name_or_path facebook/esm2_t6_8M_UR50D --input proteins.fasta --per_residue --layer 4 \\
      --output residues.safetensors"""


def _parse(argv: list[str]) -> argparse.Namespace:
    output = "A .npy; a .parquet with the columns id and embedding; or a .safetensors with a tensor for each id."
    parser = model_parser("embed", _ABOUT, output)
    parser.add_argument("--input", required=True, type=user_path, help="Sequences in any format that pretrain reads.")
    parser.add_argument("--sequence_column", metavar="NAME", help="The column of a table that holds the sequences.")
    parser.add_argument("--id_column", metavar="NAME", help="Default: id, accession, entry or name; else 1, 2, 3.")
    parser.add_argument("--allow_nucleotides", action="store_true", help="Accept what looks like DNA or RNA.")
    parser.add_argument("--per_residue", action="store_true", help="A matrix for each protein, in place of its mean.")
    parser.add_argument(
        "--layer", type=int, default=-1, metavar="N", help="hidden_states[N] of transformers. Default: -1, the last."
    )
    return parser.parse_args(argv)


def main(argv: list[str]) -> None:
    options = _parse(argv)

    from hf_lr_extras.cli.embedding_files import WRITERS, Shapes

    suffix = options.output.suffix.lower()
    check_output(options.output, WRITERS)
    if options.per_residue and suffix == ".npy":
        raise InputError("output: with --per_residue the matrices differ in size. Write a .parquet or a .safetensors")

    from tqdm import tqdm

    from hf_lr_extras.esm.data.sources import Source
    from hf_lr_extras.esm.embedding import check_length, embed_records, layers_to_run
    from hf_lr_extras.esm.model.loading import files_of

    with loaded_model(options, with_head=False) as loaded:
        layers_to_run(loaded, options.layer)
        source = Source(
            (options.input,),
            sequence_column=options.sequence_column,
            allow_nucleotides=options.allow_nucleotides,
            alphabet=loaded.alphabet.name,
            id_column=options.id_column,
        )
        check_output(options.output, WRITERS, [*source.paths, *files_of(options.model_name_or_path)])
        version = source.version()

        def lengths() -> Iterator[tuple[str, int]]:
            for name, sequence in source.records(one_each=True):
                residues = len(sequence) // loaded.alphabet.letters_per_residue
                check_length(loaded, name, residues)
                yield name, residues

        # Reading is far quicker than embedding, so a first pass finds a bad record before any work is done.
        writer = WRITERS[suffix](Shapes(lengths(), loaded.model.config.hidden_size, options.per_residue))

        def chunks() -> Iterator[tuple[list[str], Any]]:
            records = source.records(one_each=True, quiet=True)
            with tqdm(desc="Embedding", total=writer.count, unit=" proteins", delay=1) as progress:
                for names, embeddings in embed_records(loaded, records, options.per_residue, options.layer):
                    yield names, embeddings
                    progress.update(len(names))
            if source.version() != version:
                raise InputError(f"{source} changed while it was being embedded")

        with writing(options.output) as file:
            writer.write(file, chunks())
