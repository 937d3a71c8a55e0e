"""An epoch's batches, drawn so that the epoch can be entered again at any batch, with the same random numbers."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from hf_lr_extras.trainer.checkpoints.generators import Generators, States, without_globals
from hf_lr_extras.trainer.checkpoints.preemption import SignalIgnoringLoader, make_workers_ignore_signals
from hf_lr_extras.trainer.overriding import overriding

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)


def unchanged(batch: Any) -> Any:
    return batch


class Feed:
    """Accelerate fetches one batch ahead. So the first batch after a checkpoint drew its numbers before the checkpoint
    was saved, and a feed keeps the states from before its last fetch."""

    generators: Generators

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        self.loader, self.seed, self.rank = loader, seed, rank
        self.inner: DataLoader = getattr(loader, "base_dataloader", loader)
        self._source = self.inner
        self.marks: dict[str, Any] = {}
        self._fetches = 0

    def close(self) -> None:
        if isinstance(self._source, SignalIgnoringLoader):
            self._source.stop_workers()

    def _mark_fetch(self, batch: int) -> None:
        self._fetches += 1
        if self._fetches == 2:  # A collator may make its generator on first use.
            self.generators.search()
        self.marks |= {"last_fetch": batch, "before_last_fetch": self.generators.states()}

    def _set_epoch(self, epoch: int) -> None:
        sharded_sampler = getattr(self.loader.batch_sampler, "batch_sampler", None)
        for part in (self.loader, sharded_sampler):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _draw_as_torch_does(self, epoch: int) -> None:
        """torch's loader draws one number when it starts. With that draw, dropout is that of the stock Trainer."""
        if epoch == 0 or not self.inner.persistent_workers:
            torch.empty((), dtype=torch.int64).random_(generator=self.inner.generator)


class _Request(NamedTuple):
    indices: Any
    key: tuple[int, ...] | None
    """What seeds the batch in a worker."""


class _Batches(Dataset):
    """A dataset whose items are whole batches."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate
        self.generators: Generators | None = None

    def __getattr__(self, name: str) -> Any:
        """A ``worker_init_fn`` may ask for the dataset, and gets this in its place."""
        return getattr(object.__getattribute__(self, "dataset"), name)

    def examples(self, indices: Any) -> list[Any]:
        at_once = getattr(self.dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self.dataset[index] for index in indices]

    def warm_up(self, indices: Any) -> None:
        """Collate one throwaway batch, so that random generators that are created on first use exist."""
        self.collate(copy.deepcopy(self.examples(indices)))

    def __getitem__(self, request: _Request) -> Any:
        if request.key is not None:
            if self.generators is None:
                self.warm_up(request.indices)
                self.generators = Generators(collator=self.collate, dataset=self.dataset)
            self.generators.seed(*request.key)
        return self.collate(self.examples(request.indices))


class _Replacement:
    """Stands in for an iterable, with an iterator that can be exchanged."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


class IndexedFeed(Feed):
    """For a dataset with indices. Batches that are skipped are never read.

    Without workers, the random numbers are those of the stock Trainer. A worker seeds each batch by its place.
    """

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        super().__init__(loader, seed, rank)
        inner = self.inner
        self.generators = Generators(
            collator=inner.collate_fn, dataset=inner.dataset, sampler=(inner.batch_sampler, inner.generator)
        )
        self._batches, self._requests = _Batches(inner.dataset, inner.collate_fn), _Replacement(iter(()))
        options = {name: getattr(inner, name) for name in _WORKER_OPTIONS}
        self._source = SignalIgnoringLoader(
            self._batches, None, sampler=self._requests, collate_fn=unchanged, generator=torch.Generator(), **options
        )

    def restore(self, states: States) -> None:
        if states.keys() - self.generators.states().keys():
            before = self.generators.states()
            self._batches.warm_up(next(iter(self.inner.batch_sampler or ())))
            self.generators.search()
            self.generators.restore(before)
        self.generators.restore(states)

    def batches(self, epoch: int, skip: int, saved: dict[str, Any]) -> Iterator[Any]:
        """The epoch's batches after the first ``skip``. ``saved`` holds the marks of the run that made those."""
        self._set_epoch(epoch)
        fetched = self._fetch(epoch, skip, saved)
        if self.loader is self.inner:
            return fetched
        stand_in = copy.copy(self.inner)
        stand_in.__iter__ = lambda: fetched  # type: ignore[method-assign, assignment, return-value]
        with overriding(self.loader, base_dataloader=stand_in):
            placed = iter(self.loader)
            return chain(list(islice(placed, 1)), placed)

    def _fetch(self, epoch: int, skip: int, saved: dict[str, Any]) -> Iterator[Any]:
        generators, at_checkpoint = self.generators, _without_sampler(self.generators.states())
        if skip:  # A sampler may draw the epoch's order from any generator.
            generators.restore(saved.get("at_epoch_start", {}))
        self.marks["at_epoch_start"] = generators.states()
        self._draw_as_torch_does(epoch)
        order = enumerate(self.inner.batch_sampler or ())
        if skip:
            next(islice(order, skip - 1, None), None)
            generators.restore(at_checkpoint)
        fetched_ahead = skip > 0 and saved.get("last_fetch", skip) == skip and "before_last_fetch" in saved

        def requests() -> Iterator[_Request]:
            for batch, indices in order:
                if self.inner.num_workers:
                    yield _Request(indices, (self.seed, self.rank, epoch, batch))
                    continue
                if fetched_ahead and batch == skip:
                    generators.restore(_without_sampler(saved["before_last_fetch"]))
                self._mark_fetch(batch)
                yield _Request(indices, None)

        self._requests.iterator = requests()
        source = iter(self._source)
        first = list(islice(source, 1))
        if fetched_ahead:
            generators.restore(at_checkpoint)
        yield from chain(first, source)


def _without_sampler(states: States) -> States:
    """Within an epoch, the sampler's generators get to their place by drawing the order again."""
    return {path: state for path, state in states.items() if not path.startswith("sampler")}


class StreamFeed(Feed):
    """For an iterable dataset, which may hold any state: it is entered by reading it again from the run's start.

    It gets a stream of the global generators to itself, so that what the model draws in between does not matter.
    """

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        super().__init__(loader, seed, rank)
        self.generators = Generators(collator=self.inner.collate_fn)
        make_workers_ignore_signals(loader)

    def restore(self, states: States) -> None:
        self.generators.search()
        self.generators.restore(states)

    def batches(self, epoch: int, saved: dict[str, Any] | None = None) -> Iterator[Any]:
        """All of the epoch's batches. ``saved`` holds the marks of a checkpoint within it."""
        self._set_epoch(epoch)
        self._draw_as_torch_does(epoch)
        shared, source, ours = Generators(), None, None
        for batch in range(2**63):
            if saved and saved.get("last_fetch") == batch:  # Evaluations have drawn from the collator's generators too.
                self.restore(without_globals(saved["before_last_fetch"]))
            self._mark_fetch(batch)
            try:
                if source is None or ours is None:
                    shared.seed(self.seed, epoch)  # Alike on all ranks, which each take their part of one stream.
                    source = iter(self.loader)
                else:
                    shared.restore(ours)
                fetched = list(islice(source, 1))
                ours = shared.states()
            finally:
                shared.restore(self.marks["before_last_fetch"])
            if not fetched:
                return
            yield fetched.pop()
