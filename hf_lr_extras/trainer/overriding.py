"""Showing a library other values than an object holds, for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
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
