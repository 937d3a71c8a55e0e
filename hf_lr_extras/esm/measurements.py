"""An assay's measured values, from cells as spreadsheets write them, and their rank correlation with scores."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from hf_lr_extras.settings import InputError


def _number(cell: str, decimal_mark: str, thousands_mark: str) -> float:
    """NaN if the cell is no number with these marks."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    text = text.removeprefix("'")  # Our own output has '-Inf, so that a spreadsheet does not run it as a formula.
    text = re.sub(r"(?<=\d) (?=\d{3}\b|%)", "", text)
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{thousands_mark}]\d{{3}})+([{decimal_mark}]\d*)?%?", text):
        text = text.replace(thousands_mark, "")
    if thousands_mark in text or "_" in text:
        return math.nan
    try:
        return float(text.removesuffix("%").replace(decimal_mark, ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def read_measurements(cells: Sequence[str], places: Sequence[str]) -> np.ndarray:
    """A number for each cell, or NaN. The other cells of the column decide whether ``1,875`` is near 2 or 2,000."""
    with_point = np.array([_number(cell, ".", ",") for cell in cells])
    with_comma = np.array([_number(cell, ",", ".") for cell in cells])
    needs_point = np.isnan(with_comma) & ~np.isnan(with_point)
    needs_comma = np.isnan(with_point) & ~np.isnan(with_comma)
    if needs_comma.any() and not needs_point.any():
        return with_comma
    values = np.where(needs_comma, with_comma, with_point)
    if needs_point.any() and not needs_comma.any():
        return values

    # Nothing tells which mark the column uses. That matters only if the ranks depend on it.
    doubtful = np.array(["," in cell for cell in cells], bool) & ~needs_point & ~needs_comma & ~np.isnan(values)
    if not np.array_equal(_ranks(values), _ranks(np.where(doubtful, with_comma, values))):
        index = int(doubtful.argmax())
        raise InputError(
            f"{places[index]}: the comma in {cells[index]!r} may mark decimals or thousands. Write the column with "
            "decimal points, and without marks for thousands"
        )
    return values


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def spearman(scores: np.ndarray, measurements: np.ndarray) -> float:
    """Over the mutants that have both numbers. It is NaN if either side has no two values that differ."""
    both = ~np.isnan(scores) & ~np.isnan(measurements)
    ranks = [_ranks(values[both]) for values in (scores, measurements)]
    return float(np.corrcoef(ranks)[0, 1]) if all(len(set(each)) > 1 for each in ranks) else math.nan
