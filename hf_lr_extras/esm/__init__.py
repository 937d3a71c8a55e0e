"""ESM-2 pretraining (Lin et al., bioRxiv 2022.07.20.500902)."""

from typing import TYPE_CHECKING

from hf_lr_extras.lazy import exports

if TYPE_CHECKING:
    from hf_lr_extras.esm.data.sources import read_fasta as read_fasta
    from hf_lr_extras.esm.data.sources import read_sequences as read_sequences

__all__ = ["read_fasta", "read_sequences"]
__getattr__ = exports(__name__, {"read_fasta": "data.sources", "read_sequences": "data.sources"})
