"""The picture of every substitution of a protein."""

import math
from pathlib import Path

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from hf_lr_extras.cli.outputs import writing
from hf_lr_extras.esm.assay import Assay
from hf_lr_extras.esm.data.text import reading
from hf_lr_extras.esm.mutations import Unscored
from hf_lr_extras.settings import InputError

_ORDER = "GAVLIMFWYPCSTNQDEHKR"
"""Similar residues stand together."""
_STRIP = 100
"""Positions in one strip, which leaves room for each one's letter."""
_MOST_STRIPS = 25
"""A longer protein gets more positions in each strip."""
_MOST_LETTERS = 300
"""A strip grows no wider than this many letters take. With more positions, it shows no letters."""
_SOFTWARE = "hf-lr-extras score"


def check_free(path: Path) -> None:
    """The user did not name this file, so it may replace only a heat map, which its metadata marks as ours."""
    if not path.exists():
        return
    with reading(path), path.open("rb") as file:
        if f"Software\0{_SOFTWARE}".encode() not in file.read(256):
            raise InputError(f"output: the heat map would overwrite {path}. Move that file, or choose another --output")


def figure_of(assay: Assay, scores: np.ndarray, title: str) -> Figure:
    residues, first = assay.residues, assay.offset + 1
    grid = np.full((len(_ORDER), len(residues)), np.nan)  # A non-standard residue's column stays empty.
    for mutant, score in zip(assay.mutants, scores, strict=True):
        assert not isinstance(mutant, Unscored)
        [(old, number, new)] = mutant
        grid[_ORDER.index(new), number - first], grid[_ORDER.index(old), number - first] = score, 0
    width = min(max(_STRIP, math.ceil(len(residues) / _MOST_STRIPS)), len(residues))
    starts, extreme = range(0, len(residues), width), np.abs(scores).max()

    figure = Figure(figsize=(max(2 + 0.12 * min(width, _MOST_LETTERS), 7), 1 + 3.3 * len(starts)), layout="constrained")
    figure.suptitle(f"{title}\nA dot marks the wild type's residue", parse_math=False, wrap=True)
    strips = figure.subplots(len(starts), squeeze=False)[:, 0]
    for start, axes in zip(starts, strips, strict=True):
        letters = residues[start : start + width]
        numbers = range(first + start, first + start + len(letters))
        edges = (numbers.start - 0.5, numbers.stop - 0.5, len(_ORDER) - 0.5, -0.5)
        values, colours = grid[:, start : start + width], Normalize(-extreme, extreme)
        image = axes.imshow(values, "RdBu", colours, aspect="auto", interpolation="nearest", extent=edges)
        wild = [(number, _ORDER.index(old)) for number, old in zip(numbers, letters, strict=True) if old in _ORDER]
        axes.scatter([number for number, _ in wild], [row for _, row in wild], s=6, color="black")
        if width <= _MOST_LETTERS:
            axes.set_xticks([number for number in numbers if number % 5 == 0])
            for number, letter in zip(numbers, letters, strict=True):
                axes.text(number, -0.7, letter, ha="center", va="bottom", fontsize=8)
        axes.set_yticks(range(len(_ORDER)), list(_ORDER), fontsize=8)
        axes.set(xlim=(numbers.start - 0.5, numbers.start + width - 0.5), ylabel="new residue")
    strips[-1].set_xlabel("position")
    figure.colorbar(image, ax=strips[0], label="log p(new) - log p(wild type)", pad=0.01)
    return figure


def draw(assay: Assay, scores: np.ndarray, title: str, path: Path) -> None:
    with writing(path) as file:
        figure_of(assay, scores, title).savefig(file, format="png", dpi=120, metadata={"Software": _SOFTWARE})
