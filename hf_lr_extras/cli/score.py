"""``hf-lr-extras score``."""

import math
from itertools import count
from pathlib import Path
from typing import Any

from hf_lr_extras.cli.model_flags import load_model, model_parser
from hf_lr_extras.cli.outputs import check_output, write_csv, writing

_ABOUT = """Score mutations by masked marginals: for A24G, log p(G) - log p(A) with position 24 masked.

example:
  hf-lr-extras score --model_name_or_path facebook/esm2_t6_8M_UR50D --wild_type protein.fasta \\
      --mutations assay.csv --output scored.csv"""


def main(argv: list[str]) -> None:
    parser = model_parser("score", _ABOUT, "A .csv: the input's columns and model_score.")
    parser.add_argument("--wild_type", required=True, metavar="FILE", help="A file with one protein.")
    parser.add_argument("--mutations", metavar="FILE", help="A table. Default: every substitution, and a heat map.")
    parser.add_argument("--mutation_column", metavar="NAME", help="Default: mutant, mutation or variant.")
    parser.add_argument("--offset", type=int, default=0, help="What the numbers add to the places in the wild type.")
    options = parser.parse_args(argv)
    check_output(options.output, [".csv"], [options.wild_type, options.mutations])

    from hf_lr_extras.esm.assay import MEASURED, Assay
    from hf_lr_extras.esm.scoring import score_assay

    loaded = load_model(options, with_head=True)
    files = options.wild_type, options.mutations
    assay = Assay.read(*files, loaded.alphabet, loaded.model.config, options.offset, options.mutation_column)
    scores = score_assay(loaded, assay, progress=True)
    names = (f"model_score_{number}" if number > 1 else "model_score" for number in count(1))
    header = [*assay.header, next(name for name in names if name not in assay.header)]
    cells = ("" if math.isnan(score) else round(score, 6) for score in scores.tolist())
    write_csv(options.output, [header, *([*row, cell] for row, cell in zip(assay.rows, cells, strict=True))])
    if options.mutations is None:
        _draw_heat_map(assay, scores, options.output.with_name(f"{options.output.stem}_heat_map.png"))
    if assay.measurements is not None:
        print(f"Spearman correlation with {MEASURED}: {assay.spearman(scores):.3f}")


def _draw_heat_map(assay: Any, scores: Any, path: Path) -> None:
    import numpy as np
    from matplotlib.colors import CenteredNorm
    from matplotlib.figure import Figure

    order, length = "GAVLIMFWYPCSTNQDEHKR", len(assay.residues)  # Alike residues together.
    grid = np.zeros((len(order), length))
    for [substitution], score in zip(assay.mutants, scores, strict=True):
        grid[order.index(substitution.new), substitution.number - assay.offset - 1] = score
    figure = Figure(figsize=(min(4 + length / 20, 40), 4), layout="constrained")
    axes = figure.subplots()
    edges = (assay.offset + 0.5, assay.offset + length + 0.5, len(order) - 0.5, -0.5)
    image = axes.imshow(grid, "RdBu", CenteredNorm(), aspect="auto", interpolation="nearest", extent=edges)
    axes.set(yticks=range(len(order)), yticklabels=list(order), xlabel="position", ylabel="new residue")
    figure.colorbar(image, label="log p(new) - log p(wild type)")
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=120)
