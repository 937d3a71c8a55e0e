"""The terms of a loss and the count that each was divided by, as the autograd graph records them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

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
    outer_divisors: tuple[Tensor, ...] = ()
    """What a mean was divided by afterwards, as when the means of single rows are averaged."""
    is_opaque: bool = False
    """Whether a fused or compiled kernel, or offloading, hides what the term was divided by."""
    is_summed_cross_entropy: bool = False
    """With ``reduction="sum"``, and neither multiplied nor divided."""


class _Scaling(NamedTuple):
    """The constants that lie between a reduction and the loss."""

    divisors: tuple[Tensor, ...] = ()
    factors: tuple[Tensor, ...] = ()
    is_by_shape: bool = False


def loss_terms(loss: Tensor) -> list[Term]:
    """Follow the arithmetic on single numbers back from ``loss``, up to each reduction."""
    found = {(node, output): scaling for node, output, scaling in _reductions(loss.grad_fn, loss.output_nr, _Scaling())}
    has_mean = any(_takes_mean(node) for node, _ in found)
    return [
        _mean(node, output, scaling) if _takes_mean(node) else _sum(node, output, scaling, has_mean)
        for (node, output), scaling in found.items()
    ]


def _reductions(node: Any, output: int, scaling: _Scaling) -> Iterator[tuple[Any, int, _Scaling]]:
    if node is None:
        return
    inputs = [(child, number) for child, number in node.next_functions if child is not None]
    if stacked := _stacked_numbers(node):
        inputs = stacked
        if node.name().startswith("MeanBackward"):
            scaling = scaling._replace(divisors=(torch.tensor(len(stacked)), *scaling.divisors))
    elif passed := _passed_through(node, output):
        inputs = passed
    elif hasattr(node, "_saved_reduction") or _takes_mean(node) or any(_shape(*each).numel() > 1 for each in inputs):
        yield node, output, scaling
        return
    elif node.name() == "DivBackward1":  # Only torch's own losses divide by a plain number: that of their elements.
        scaling = scaling._replace(divisors=(torch.as_tensor(node._saved_other), *scaling.divisors), is_by_shape=True)
    elif node.name() == "DivBackward0":
        scaling = scaling._replace(divisors=(*_constant_operand(node), *scaling.divisors))
    elif node.name() == "MulBackward0":
        scaling = scaling._replace(factors=(*_constant_operand(node), *scaling.factors))
    for child, number in inputs:
        yield from _reductions(child, number, scaling)


def _constant_operand(node: Any) -> list[Tensor]:
    """The operand of a product or a quotient that gets no gradient, if there is one."""
    is_constant = dict(zip(("self", "other"), (child is None for child, _ in node.next_functions), strict=True))
    operands = (_saved(node, name) for name, constant in is_constant.items() if constant)
    return [_as_single_number(each) for each in operands if each is not None]


def _as_single_number(constant: Tensor | float) -> Tensor:
    if not isinstance(constant, Tensor):
        return torch.tensor(constant, dtype=torch.float64)
    if constant.is_cpu and constant.dim() == 0:
        # Autograd saves a Python number in a tensor that a dispatch mode, such as a FLOP counter, unwraps again.
        # That tensor is valid only as a second operand, so the product turns it into an ordinary one.
        return torch.ones((), dtype=constant.dtype) * constant
    return constant.detach().reshape(())


def _takes_mean(node: Any) -> bool:
    if hasattr(node, "_saved_reduction"):  # One of torch's loss functions.
        return node._saved_reduction == _MEAN
    return node.name().startswith("MeanBackward") and bool(_shape(*node.next_functions[0]))


def _sum(node: Any, output: int, scaling: _Scaling, is_beside_mean: bool) -> Term:
    """Beside a mean, a factor is an auxiliary loss's coefficient. Otherwise it may be the inverse of a count."""
    factors = [] if scaling.divisors else [each for each in scaling.factors if not each.is_cpu or each != 1]
    divisors: list[Tensor | int] = [*scaling.divisors, *(1 / each for each in factors if not is_beside_mean)]
    if node.name().startswith("SumBackward") and len(shape := _shape(*node.next_functions[0])) > 2:
        divisors += [each / shape[-1] for each in scaling.divisors]  # As in mask.sum() * features.
    return Term(
        node,
        output,
        divisors,
        depends_on_values=not scaling.is_by_shape,
        is_opaque=isinstance(node, BackwardCFunction),
        is_summed_cross_entropy=node.name().startswith("NllLoss") and not (scaling.divisors or factors),
    )


def _stacked_numbers(node: Any) -> list[tuple[Any, int]]:
    """The parts of ``torch.stack(losses).sum()`` or ``.mean()``."""
    below = node.next_functions[0][0] if node.name().startswith(("SumBackward", "MeanBackward")) else None
    parts = [each for each in below.next_functions if each[0]] if below and below.name() == "StackBackward0" else []
    return parts if all(_shape(*part).numel() == 1 for part in parts) else []


def _passed_through(node: Any, output: int) -> list[tuple[Any, int]]:
    """DDP and backward hooks pass all of a model's outputs through one node, each from the input at its place."""
    leading = node.next_functions[: output + 1]
    if len(node._input_metadata) < 2 or len(leading) <= output or leading[-1][0] is None:
        return []
    same = all(not child or _shape(child, at) == _shape(node, place) for place, (child, at) in enumerate(leading))
    return [leading[-1]] if same else []


def _mean(node: Any, output: int, scaling: _Scaling) -> Term:
    shape = _shape(*next(each for each in node.next_functions if each[0] is not None))
    if not node.name().startswith("NllLoss"):
        if shares := [
            each for each in scaling.divisors if each.dtype == torch.float32
        ]:  # As in (x * m).mean() / m.mean().
            return Term(node, output, [each * shape.numel() for each in shares], is_mean=True)
        counts: list[Tensor | int] = [*reversed([*accumulate(shape, mul)])]  # All the elements, ..., the rows.
        return Term(
            node,
            output,
            counts,
            is_mean=True,
            depends_on_values=_follows_selection(node, shape),
            outer_divisors=scaling.divisors,
        )
    if (total_weight := _saved(node, "total_weight")) is None:
        return Term(node, output, is_opaque=True)
    classes = shape[1] if len(shape) > 1 else shape[0]
    ignore_index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # Autograd returns it as unsigned.
    targets = Targets(shape.numel() // classes, classes, ignore_index, _saved(node, "weight"))
    return Term(node, output, [total_weight], is_mean=True, targets=targets, outer_divisors=scaling.divisors)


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
