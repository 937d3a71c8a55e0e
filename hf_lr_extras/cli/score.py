"""``hf-lr-extras score``."""

import argparse
import math
from itertools import count
from typing import Any

from hf_lr_extras.cli.model_flags import loaded_model, model_parser, user_path
from hf_lr_extras.cli.outputs import check_output, write_csv
from hf_lr_extras.settings import InputError

_ABOUT = """Score mutations by masked marginals: for A24G, log p(G) - log p(A) with position 24 masked.

example:
  hf-lr-extras score --model_name_or_path facebook/esm2_t6_8M_UR50D --wild_type protein.fasta \\
      --mutations assay.csv --output scored.csv"""


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = model_parser("score", _ABOUT, "A .csv: the input's columns and model_score.")
    parser.add_argument("--wild_type", required=True, type=user_path, metavar="FILE", help="A file with one protein.")
    parser.add_argument(
        "--mutations",
        type=user_path,
        metavar="FILE",
        help="A table, or variants as FASTA. Default: every substitution, and a heat map.",
    )
    parser.add_argument("--mutation_column", metavar="NAME", help="Default: mutant, hgvs_pro or mutated_sequence.")
    parser.add_argument("--score_column", metavar="NAME", help="The measurements. Default: DMS_score or score.")
    parser.add_argument(
        "--offset", type=int, default=0, help="The wild type's first residue has the number 1 + OFFSET."
    )
    return parser.parse_args(argv)


def main(argv: list[str]) -> None:
    options = _parse(argv)
    check_output(options.output, [".csv"], [options.wild_type, options.mutations])
    if options.mutations is None and (options.mutation_column or options.score_column):
        raise InputError("--mutation_column and --score_column name columns of --mutations, which is not given")

    from hf_lr_extras.cli import heat_map
    from hf_lr_extras.esm.assay import Assay
    from hf_lr_extras.esm.data.sources import Source
    from hf_lr_extras.esm.model.loading import files_of
    from hf_lr_extras.esm.scoring import score_assay

    picture = options.output.with_name(f"{options.output.stem}_heat_map.png")
    if options.mutations is None:
        heat_map.check_free(picture)
    with loaded_model(options, with_head=True) as loaded:
        inputs = [*Source((options.wild_type,)).paths, *files_of(options.model_name_or_path)]
        check_output(options.output, [".csv"], inputs)
        assay = Assay.read(
            options.wild_type,
            options.mutations,
            loaded.alphabet,
            loaded.model.config,
            options.offset,
            options.mutation_column,
            options.score_column,
        )
        scores = score_assay(loaded, assay, progress=True)
    write_csv(options.output, _scored_rows(assay, scores))
    if options.mutations is None:
        heat_map.draw(assay, scores, f"{options.wild_type.name}, scored by {options.model_name_or_path}", picture)
    if assay.table.measurements is not None:
        _print_correlation(assay, scores)


def _scored_rows(assay: Any, scores: Any) -> list[list[Any]]:
    """The user's table with the scores, and if some mutants have none, with a column that says why."""
    header = assay.table.header
    names = (f"model_score_{number}" if number > 1 else "model_score" for number in count(1))
    name = next(name for name in names if name not in header and f"{name}_note" not in header)
    rows = [[*header, name, f"{name}_note"]]
    for cells, mutant, score in zip(assay.table.rows, assay.mutants, scores.tolist(), strict=True):
        rows.append([*cells, "", str(mutant)] if math.isnan(score) else [*cells, round(score, 6), ""])
    return [row[:-1] for row in rows] if assay.scorable.all() else rows


def _print_correlation(assay: Any, scores: Any) -> None:
    import numpy as np

    table = assay.table
    both = np.sum(assay.scorable & ~np.isnan(table.measurements))
    name = table.header[table.score_column].strip().encode(errors="replace").decode()
    print(f"{both:,} of {len(scores):,} rows have both a score and a measurement.")
    correlation = assay.spearman(scores)
    result = "none, since it takes numbers that differ" if math.isnan(correlation) else f"{correlation:.3f}"
    print(f"Spearman correlation with {name}: {result}")
