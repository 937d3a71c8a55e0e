"""The tokens that a model reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

CLS, PAD, EOS, UNK = range(4)


@dataclass(frozen=True)
class Alphabet:
    name: str
    tokens: tuple[str, ...]
    standard: tuple[str, ...] = tuple("LAGVSERTIDPKQNFYMHWC")
    """The twenty standard residues."""

    @cached_property
    def mask(self) -> int:
        return self.tokens.index("<mask>")

    @cached_property
    def _ids_by_byte(self) -> np.ndarray:
        return np.array([self.tokens.index(chr(byte)) if chr(byte) in self.tokens else UNK for byte in range(256)])

    def encode(self, letters: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The tokens of the residues that begin at these bytes of cleaned sequences."""
        return self._ids_by_byte[letters[starts]]

    @cached_property
    def hidden(self) -> np.ndarray:
        """For each token, the one that hides its residue."""
        return np.full(len(self.tokens), self.mask)

    @cached_property
    def substitutes(self) -> np.ndarray:
        """For each token, the twenty with a standard residue in the place of its own."""
        return np.tile([self.tokens.index(residue) for residue in self.standard], (len(self.tokens), 1))


ESM2 = Alphabet("esm2", ("<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"))
