import pytest

from hf_lr_extras.cli import main
from tests.helpers import pretrain_flags, write_fasta


@pytest.fixture
def run(tmp_path):
    """``pretrain`` for 8 steps on 60 random proteins. It returns the output folder."""
    write_fasta(tmp_path / "proteins.fasta")

    def run(output="out", *words, **flags):
        main(["pretrain", *map(str, words), *pretrain_flags(tmp_path / "proteins.fasta", tmp_path / output, **flags)])
        return tmp_path / output

    return run
