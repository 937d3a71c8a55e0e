import itertools

import pytest

from hf_lr_extras.esm import read_sequences
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.sources import Source


def pytest_make_parametrize_id(val):
    """Binary files hold the time of their making, and test ids must be the same in every worker."""
    if isinstance(val, str):
        return ascii(val[:40])
    return "bytes" if isinstance(val, bytes) else None


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def saved(content, suffix=".fasta"):
        path = tmp_path / f"file [{next(numbers)}]{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.fixture
def proteins_in(saved):
    def proteins_in(content, suffix=".fasta", **options):
        return [sequence for _, sequence in read_sequences(saved(content, suffix), **options)]

    return proteins_in


@pytest.fixture
def prepared(tmp_path, saved):
    def prepared(content, suffix=".fasta", **options):
        return prepare(Source((saved(content, suffix),), **options), tmp_path / "cache")

    return prepared
