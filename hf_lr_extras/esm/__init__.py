"""ESM-2 pretraining (Lin et al., bioRxiv 2022.07.20.500902)."""

from typing import TYPE_CHECKING

from hf_lr_extras.lazy import exports

if TYPE_CHECKING:
    from hf_lr_extras.esm.data.fasta import read_fasta as read_fasta

__all__ = ["read_fasta"]
__getattr__ = exports(__name__, {"read_fasta": "data.fasta"})
