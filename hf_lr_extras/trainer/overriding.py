"""Showing a library other values than an object holds, for the length of one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def overriding(target: Any, **values: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(target).items() if name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(target)[name]
        vars(target).update(before)


class static_or_bound:
    """Decorates a method whose first argument is the instance, or the class if it is called on the class."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: type) -> Callable[..., Any]:
        return partial(self.method, owner if instance is None else instance)
