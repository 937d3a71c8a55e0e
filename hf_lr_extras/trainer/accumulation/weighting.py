"""Weighting each micro-batch's loss, term by term, by its share of the step."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from hf_lr_extras.optim.transfer import to_device
from hf_lr_extras.trainer.accumulation import sums
from hf_lr_extras.trainer.accumulation.counts import (
    ITEMS,
    ROWS,
    Denominator,
    count_everything,
    divisors_per_label,
    is_mean_of_one_row,
    precedence,
    tensors_in,
)
from hf_lr_extras.trainer.accumulation.shares import MicroBatches, Shares
from hf_lr_extras.trainer.accumulation.terms import Term, loss_terms
from hf_lr_extras.trainer.launch import on_any_process
from hf_lr_extras.trainer.overriding import overriding

_AFTER_ALL_OTHERS = 10
"""Added to the precedence of a count that has ever differed from a term's divisor."""


class LossWeighting:
    """The weighting of one run. ``state()`` goes into checkpoints, so that a resumed run decides nothing anew."""

    def __init__(self, trainer: Any, saved: Mapping[str, Any] | None = None) -> None:
        self.trainer, saved = trainer, saved or {}
        self.loss_is_sum: bool | None = saved.get("loss_is_sum")
        self.ways_of_all_ranks = [Denominator(*way) for way in saved.get("ways_of_all_ranks", ())]
        by_rank = saved.get("has_differed", [{}])
        own = by_rank[trainer.args.process_index % len(by_rank)]
        self.has_differed = {key: torch.tensor(flags, device=trainer.args.device) for key, flags in own.items()}
        """For each term and table of counts: which counts have ever differed from the term's divisor."""

    def state(self) -> dict[str, Any]:
        """Every process has to call it."""
        by_rank = gather_object([{key: flags.tolist() for key, flags in self.has_differed.items()}])
        return {"loss_is_sum": self.loss_is_sum, "ways_of_all_ranks": self.ways_of_all_ranks, "has_differed": by_rank}

    @property
    def ranks(self) -> int:
        """The number of ranks whose batches make up the one large batch."""
        args = self.trainer.args
        return args.world_size if args.average_tokens_across_devices else 1

    @property
    def _table_replaces_gather(self) -> bool:
        """The table of counts holds ``num_items_in_batch`` too, so its sum over the ranks can replace the stock gather.

        That is not so if a count needs the loss's class weights or ``ignore_index``, which the forward pass shows.
        """
        ways = self.ways_of_all_ranks
        return ITEMS in ways and all(way.term < 0 for way in ways) and self.ranks > 1

    def without_stock_gather(self) -> AbstractContextManager[None]:
        """Surrounds the fetching of a step's batches. Call ``items_of_step`` next."""
        args = self.trainer.args
        return overriding(args, average_tokens_across_devices=False) if self._table_replaces_gather else nullcontext()

    def items_of_step(self, batches: MicroBatches, fetched: Any) -> Any:
        """The step's ``num_items_in_batch``, from the one that was fetched with the batches."""
        if not (self._table_replaces_gather and batches) or fetched is None:
            return fetched
        batches.shares = self._shares(batches, [])
        return batches.shares.totals[batches.shares.ways.index(ITEMS)]

    def applies_to(self, batches: MicroBatches) -> bool:
        trainer = self.trainer
        splits_sequences = trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1
        scales_itself = getattr(trainer, "loss_is_scaled_for_ga", None)
        is_split = len(batches) * self.ranks > 1
        return is_split and batches.current is not None and not (splits_sequences or scales_itself)

    def weighted_loss(
        self, batches: MicroBatches, compute_loss: Callable[..., Any], model: Any, inputs: Any, **kwargs: Any
    ) -> Any:
        """Stands in for ``compute_loss`` during a training step."""
        trainer, column = self.trainer, batches.current
        assert column is not None
        stock_divides = not trainer.loss_is_scaled(kwargs.pop("num_items_in_batch", None))
        loss_of = partial(self._loss_as_whole_step, partial(compute_loss, **kwargs))
        loss, items = loss_of(model, inputs)
        terms = loss_terms(loss[0] if isinstance(loss, tuple) else loss)
        if batches.shares is None:
            batches.shares = self._shares(batches, terms)
        if self.loss_is_sum is None:
            self.loss_is_sum = self._is_sum(terms, items, lambda *given: loss_of(*given)[0], batches[column])

        factor = len(batches) if stock_divides else 1
        by_rows = batches.shares.weight(ROWS, column)
        if self.loss_is_sum:
            weights = [torch.full_like(by_rows, self.ranks)]
        else:
            weights = [self._weight(batches, number, terms, items) for number in range(len(terms))] or [by_rows]
        weigh = partial(_weighted, terms=terms, weights=weights, by_rows=by_rows, factor=factor)
        return (weigh(loss[0]), *loss[1:]) if isinstance(loss, tuple) else weigh(loss)

    def _loss_as_whole_step(self, compute_loss: Callable[..., Any], model: Any, inputs: Any) -> tuple[Any, Any]:
        """The loss that these inputs would have as the only batch of a step, and the count that it was given."""
        trainer, args = self.trainer, self.trainer.args
        items = self._items(inputs)
        items = items if items is None else torch.as_tensor(items).clamp(min=1)
        alone = {"average_tokens_across_devices": False} if args.world_size > 1 else {}
        with (
            overriding(args, gradient_accumulation_steps=1, **alone),
            overriding(trainer, current_gradient_accumulation_steps=1),
        ):
            return compute_loss(model, inputs, num_items_in_batch=items), items

    def _items(self, batch: Any) -> Any:
        args = self.trainer.args
        with overriding(
            args, average_tokens_across_devices=args.world_size == 1 and args.average_tokens_across_devices
        ):
            return self.trainer.count_items(batch)

    def _is_sum(self, terms: list[Term], items: Any, loss_of: Callable[[Any, Any], Tensor], batch: Any) -> bool:
        """Measured only where the graph shows no mean. All ranks measure together, and agree."""
        device = self.trainer.args.device
        divisors = [divisor for term in terms for divisor in term.divisors]
        by_items = items is not None and any(math.isclose(divisor, items.max(), rel_tol=1e-5) for divisor in divisors)
        shows_mean = by_items or any(term.is_mean for term in terms)
        if not on_any_process([not shows_mean], device)[0]:
            return False
        return on_any_process([sums.doubles_with_batch(self.trainer, loss_of, batch)], device)[0]

    def _shares(self, batches: MicroBatches, terms: list[Term]) -> Shares:
        columns = [count_everything(batch, self._items(batch), terms) for batch in batches[:]]
        ways = sorted(set().union(*columns))
        if self.ranks > 1:  # All ranks have to add up the same table.
            self.ways_of_all_ranks = ways = self.ways_of_all_ranks or sorted(set(gather_object(ways)))
        return Shares.of(columns, ways, self.trainer.accelerator, self.ranks)

    def _weight(self, batches: MicroBatches, number: int, terms: list[Term], items: Any) -> Tensor:
        shares, column, term = batches.shares, batches.current, terms[number]
        assert shares is not None and column is not None
        if items is not None and ITEMS in shares.ways and any(_same_memory(each, items) for each in term.divisors):
            return shares.weight(ITEMS, column)
        otherwise = self._by_labels(shares, column) if term.is_opaque and number == 0 else shares.weight(ROWS, column)
        if term.is_summed_cross_entropy:
            return torch.full_like(otherwise, self.ranks)
        if not term.divisors or is_mean_of_one_row(term, batches[column]):
            return otherwise

        equal = shares.equal_to(divisors_per_label(term, batches[column]), column)
        key = f"term {number + 1} of {len(terms)}, table {xxh3_64_hexdigest(repr(shares.ways).encode())}"
        self.has_differed[key] = has_differed = ~equal | self.has_differed.get(key, False)
        shifts, inputs = self.trainer.loss_shifts_labels, tensors_in(batches[column])
        precedences = torch.tensor([float(precedence(way, number, term, inputs, shifts)) for way in shares.ways])
        precedences = to_device(precedences, shares.counts.device)
        precedences = (precedences + _AFTER_ALL_OTHERS * has_differed).where(equal, torch.inf)
        return shares.best_weight(precedences, column, otherwise)

    def _by_labels(self, shares: Shares, column: int) -> Tensor:
        labels = Denominator("labels", "labels", self.trainer.loss_shifts_labels)
        return shares.weight(next(way for way in (ITEMS, labels, ROWS) if way in shares.ways), column)


def _same_memory(divisor: Tensor | int, items: Tensor) -> bool:
    return isinstance(divisor, Tensor) and divisor.data_ptr() == items.data_ptr()


def _weighted(loss: Tensor, terms: list[Term], weights: list[Tensor], by_rows: Tensor, factor: int) -> Tensor:
    """The loss times its first term's weight. In the backward pass, each term gets its own weight instead."""
    first = (weights[0] * factor).to(loss.device)
    value = (loss.detach() * first).masked_fill(first == 0, 0)  # The mean over no targets is NaN.
    if len(weights) > 1:
        for term, weight in zip(terms, weights, strict=True):
            term.node.register_prehook(partial(_scale_gradient, term.output, weight / by_rows))
        first = (by_rows * factor).to(loss.device)
    weighted = loss * first
    with torch.no_grad():
        return weighted.copy_(value)


def _scale_gradient(output: int, scale: Tensor, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    scaled = gradients[output] * scale.to(gradients[output])
    return (*gradients[:output], scaled, *gradients[output + 1 :])
