"""What a loss may be a mean over, counted in a batch: its rows, its elements, its labels and its masks."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from hf_lr_extras.trainer.accumulation.terms import IGNORED, Targets, Term


class Denominator(NamedTuple):
    """One way to count in a batch."""

    what: Literal["rows", "items", "elements", "labels", "mask"]
    """``items`` is the Trainer's ``num_items_in_batch``; the last three are counted in the input named ``key``."""
    key: str = ""
    shifted: bool = False
    """Whether the first position of each row is left out, as in next-token prediction."""
    term: int = -1
    """The number of the term whose ``ignore_index`` and class weights apply; -1 for plain labels."""


ROWS, ITEMS = Denominator("rows"), Denominator("items")


def count_everything(batch: Any, items: Any, terms: list[Term]) -> dict[Denominator, Tensor | int]:
    counts: dict[Denominator, Tensor | int] = {ROWS: find_batch_size(batch) or 1}
    if items is not None:
        counts[ITEMS] = torch.as_tensor(items).flatten()[0]  # Under DataParallel, each device gets a copy.
    for key, whole in tensors_in(batch).items():
        counts[Denominator("elements", key)] = whole.numel()
        holds_integers = not whole.is_floating_point() and whole.dtype != torch.bool
        if whole.dim() > 2 and not holds_integers:  # Images and the like, which are slow to add up.
            continue
        for shifted in (False, True) if whole.dim() == 2 else (False,):
            values = whole[:, 1:] if shifted else whole
            if whole.dim() == 2 or not holds_integers:
                counts[Denominator("mask", key, shifted)] = values.sum(dtype=torch.float32)
            if holds_integers or whole.dim() == 2:
                counts[Denominator("labels", key, shifted)] = values.ne(IGNORED).sum()
            for number, term in enumerate(terms if holds_integers else ()):
                if term.targets and _counts_its_own_way(term.targets, whole):
                    counts[Denominator("labels", key, shifted, number)] = _weight_of(values, term.targets)
    return counts | _count_objects(batch)


def _count_objects(batch: Any) -> dict[Denominator, int]:
    """Object detection has a list of labels, with a dictionary for each image and a row for each object."""
    counts: Counter[Denominator] = Counter()
    images = batch.get("labels") if isinstance(batch, Mapping) else None
    for image in images if isinstance(images, list) else ():
        counts.update({Denominator("labels", f"labels.{key}"): len(value) for key, value in tensors_in(image).items()})
    return counts


def tensors_in(batch: Any) -> dict[str, Tensor]:
    inputs = batch.items() if isinstance(batch, Mapping) else ()
    return {key: value for key, value in inputs if isinstance(value, Tensor) and value.dim() and not value.is_sparse}


def _counts_its_own_way(targets: Targets, labels: Tensor) -> bool:
    # For answer spans, the classes are the positions of one batch, and so is the index that is ignored.
    is_span = labels.dim() == 1 and targets.ignore_index == targets.classes
    return targets.class_weights is not None or not (targets.ignore_index == IGNORED or is_span)


def _weight_of(labels: Tensor, targets: Targets) -> Tensor:
    counted = labels.ne(targets.ignore_index) & labels.ne(IGNORED)
    if targets.class_weights is None:
        return counted.sum()
    weights = targets.class_weights.detach().to(labels.device, torch.float32)
    return (weights[labels.long().clamp(0, targets.classes - 1)] * counted).sum()


def is_mean_of_one_row(term: Term, batch: Any) -> bool:
    """Whether the loss averages each row by itself, and then the rows."""
    rows, labels = find_batch_size(batch) or 1, tensors_in(batch).get("labels")
    covers_more = term.targets and labels is not None and term.targets.size * rows > labels.numel()
    return not covers_more and any(each.is_cpu and each == rows for each in term.outer_divisors)


def divisors_per_label(term: Term, batch: Any) -> list[Tensor | int]:
    """The term's divisors. A model that predicts each label several times divides by a multiple of their count."""
    labels = tensors_in(batch).get("labels")
    if term.targets and labels is not None and 0 < labels.numel() < term.targets.size:
        repeats, rest = divmod(term.targets.size, labels.numel())
        return term.divisors if rest else [*term.divisors, torch.as_tensor(term.divisors[0]) / repeats]
    return term.divisors


def precedence(counted: Denominator, number: int, term: Term, inputs: dict[str, Tensor], shifts_labels: bool) -> float:
    """Where several counts equal a term's divisor, the lowest precedence wins. Infinity rules a count out.

    1 and 2 are labels of the loss's own size, 3 other labels and masks, 4 unexpected shifts, 5 rows and 6 elements.
    """
    if counted.term not in (-1, number):
        return math.inf
    if counted.what in ("rows", "elements"):
        return 5 if counted == ROWS else 6
    if not term.depends_on_values:
        return math.inf
    labels = inputs.get(counted.key)
    if term.targets and counted.what == "labels" and labels is not None:
        is_shorter = counted.shifted and term.targets.size == labels.numel() - len(labels)
        if is_shorter or term.targets.size == labels.numel():
            return 1 if is_shorter or counted.shifted == shifts_labels else 2
    return 4 if counted.shifted and not shifts_labels else 3
