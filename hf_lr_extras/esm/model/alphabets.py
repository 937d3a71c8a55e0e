"""The tokens that a model reads."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from hf_lr_extras.settings import InputError

SPECIAL = ("<cls>", "<pad>", "<eos>", "<unk>")
CLS, PAD, EOS, UNK = range(4)
STANDARD = "LAGVSERTIDPKQNFYMHWC"


@dataclass(frozen=True)
class Alphabet:
    """A residue's token is its letter, or under ``saprot`` its letter and a structure letter."""

    name: str
    tokens: tuple[str, ...]

    @classmethod
    def of_vocabulary(cls, tokens: list[str]) -> "Alphabet":
        """The alphabet of a model's own tokenizer, whatever the order of its residues."""
        for known in ALPHABETS.values():
            needed = {token for token in known.tokens if token == "<mask>" or token[0] in STANDARD}
            if tuple(tokens[:4]) == SPECIAL and needed <= set(tokens):
                return cls(known.name, tuple(tokens))
        raise InputError(f"its {len(tokens)} tokens are neither ESM-2's residues nor SaProt's pairs")

    @property
    def letters_per_residue(self) -> int:
        return 2 if self.name == "saprot" else 1

    def residues_of(self, sequence: bytes) -> str:
        """A cleaned sequence without its structure letters."""
        return sequence[:: self.letters_per_residue].decode()

    @cached_property
    def mask(self) -> int:
        return self.tokens.index("<mask>")

    @cached_property
    def _ids_by_code(self) -> np.ndarray:
        ids = np.full(256**self.letters_per_residue, UNK)
        for index, token in enumerate(self.tokens):
            if len(token.encode()) == self.letters_per_residue:
                ids[int.from_bytes(token.encode())] = index
        return ids

    def encode(self, letters: np.ndarray, starts: np.ndarray | None = None) -> np.ndarray:
        """The tokens of cleaned sequences, or of the residues that begin at some of their bytes."""
        starts = np.arange(0, len(letters), self.letters_per_residue) if starts is None else starts
        if self.letters_per_residue == 1:
            return self._ids_by_code[letters[starts]]
        return self._ids_by_code[256 * letters[starts].astype(np.int64) + letters[starts + 1]]

    def _with_residue(self, residue: str) -> list[int]:
        """For each token, the id of the token with this residue and the same structure letter."""
        ids = {token: index for index, token in enumerate(self.tokens)}
        structures = (token[1] if len(token) == 2 else "#" for token in self.tokens)
        return [ids.get(residue + structure if self.name == "saprot" else residue, UNK) for structure in structures]

    @cached_property
    def hidden(self) -> np.ndarray:
        """For each token, the token that masks its residue."""
        return np.array(self._with_residue("#")) if self.name == "saprot" else np.full(len(self.tokens), self.mask)

    @cached_property
    def substitutes(self) -> np.ndarray:
        """For each token, the twenty tokens that replace its residue with a standard one."""
        return np.array([self._with_residue(residue) for residue in STANDARD]).T

    @cached_property
    def by_residue(self) -> np.ndarray:
        """For each standard residue, all the tokens that have it."""
        return np.array([np.unique(column) for column in self.substitutes.T])


ESM2 = Alphabet("esm2", (*SPECIAL, *STANDARD, *"XBUZO.-", "<null_1>", "<mask>"))
SAPROT = Alphabet(
    "saprot", (*SPECIAL, "<mask>", *map("".join, product("ACDEFGHIKLMNPQRSTVWY#", "pynwrqhgdlvtmfsaeikc#")))
)
ALPHABETS = {"esm2": ESM2, "saprot": SAPROT}
