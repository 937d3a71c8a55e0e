"""The terms of a loss and the count that each was divided by, as the autograd graph records them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
"""The label that transformers and torch leave out of a loss."""
_MEAN = 1
"""How autograd records ``reduction="mean"``."""
_SELECTIONS = ("IndexBackward0", "MaskedSelectBackward0")


@dataclass(frozen=True)
class Targets:
    """The class labels of a cross-entropy."""

    size: int
    classes: int
    ignore_index: int
    class_weights: Tensor | None


@dataclass(frozen=True)
class Term:
    """One reduction from many values to a single number that goes into the loss."""

    node: Any
    output: int
    """Which of the node's outputs goes into the loss."""
    divisors: list[Tensor | int] = field(default_factory=list)
    """The numbers that may be the count of a mean. Empty for a plain sum, or an operation that hides its inside."""
    is_mean: bool = False
    """Whether torch itself took the mean. A sum that was divided by hand may have been divided by a constant."""
    depends_on_values: bool = True
    """False where the count follows from shapes alone, so that no mask or label can change it."""
    targets: Targets | None = None


def loss_terms(loss: Tensor) -> list[Term]:
    """Follow the arithmetic on single numbers back from ``loss``, up to each reduction."""
    terms = {(term.node, term.output): term for term in _terms_below(loss.grad_fn, loss.output_nr, [])}
    return list(terms.values())


def _terms_below(node: Any, output: int, divisors: list[Tensor | int]) -> Iterator[Term]:
    if node is None:
        return
    inputs = [(child, number) for child, number in node.next_functions if child is not None]
    reduces = any(_shape(*each).numel() > 1 for each in inputs)
    if hasattr(node, "_saved_reduction"):  # One of torch's loss functions.
        yield _mean(node, output) if node._saved_reduction == _MEAN else Term(node, output, divisors)
    elif node.name().startswith("MeanBackward") and _shape(*inputs[0]):
        yield _mean(node, output)
    elif sources := _stacked_numbers(node) or _passed_through(node, output):
        for child, number in sources:
            yield from _terms_below(child, number, divisors)
    elif reduces:
        yield Term(node, output, divisors)
    else:
        if node.name() == "DivBackward0" and (divisor := _saved(node, "other")) is not None:
            divisors = [divisor.detach().reshape(()), *divisors] if divisor.numel() == 1 else divisors
        for child, number in inputs:
            yield from _terms_below(child, number, divisors)


def _stacked_numbers(node: Any) -> list[tuple[Any, int]]:
    """The parts of ``torch.stack(losses).sum()``."""
    below = node.next_functions[0][0] if node.name().startswith("SumBackward") else None
    parts = [each for each in below.next_functions if each[0]] if below and below.name() == "StackBackward0" else []
    return parts if all(_shape(*part).numel() == 1 for part in parts) else []


def _passed_through(node: Any, output: int) -> list[tuple[Any, int]]:
    """DDP and backward hooks pass all of a model's outputs through one node, each from the input at its place."""
    leading = node.next_functions[: output + 1]
    if len(node._input_metadata) < 2 or len(leading) <= output or leading[-1][0] is None:
        return []
    same = all(not child or _shape(child, at) == _shape(node, place) for place, (child, at) in enumerate(leading))
    return [leading[-1]] if same else []


def _mean(node: Any, output: int) -> Term:
    shape = _shape(*next(each for each in node.next_functions if each[0] is not None))
    if not node.name().startswith("NllLoss"):
        counts: list[Tensor | int] = [*reversed([*accumulate(shape, mul)])]  # All the elements, ..., the rows.
        return Term(node, output, counts, is_mean=True, depends_on_values=_follows_selection(node, shape))
    if (total_weight := _saved(node, "total_weight")) is None:
        return Term(node, output)
    classes = shape[1] if len(shape) > 1 else shape[0]
    ignore_index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # Autograd returns it as unsigned.
    targets = Targets(shape.numel() // classes, classes, ignore_index, _saved(node, "weight"))
    return Term(node, output, [total_weight], is_mean=True, targets=targets)


def _follows_selection(node: Any, shape: torch.Size) -> bool:
    """Whether the averaged values were picked with an index, as in ``losses[mask].mean()``."""
    while node.name() not in _SELECTIONS:
        same_length = (
            child for child, number in node.next_functions if child and _shape(child, number)[:1] == shape[:1]
        )
        if (node := next(same_length, None)) is None:
            return False
    return True


def _shape(node: Any, output: int) -> torch.Size:
    return torch.Size(node._input_metadata[output].shape)


def _saved(node: Any, name: str) -> Tensor | None:
    """A tensor that the node saved. One that is offloaded or recomputed may be read only once, by the backward pass."""
    return None if getattr(node, f"_raw_saved_{name}").unpack_hook else getattr(node, f"_saved_{name}")
