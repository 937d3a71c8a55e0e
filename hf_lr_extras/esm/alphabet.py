"""ESM-2's 33 tokens and its masking rates."""

import numpy as np

TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]
CLS, PAD, EOS, UNK, MASK = map(TOKENS.index, ("<cls>", "<pad>", "<eos>", "<unk>", "<mask>"))
STANDARD = range(4, 24)
"""The ids of the twenty standard residues."""

TARGET_SHARE = 0.15
MASKED, RANDOMISED, UNCHANGED = 0.8, 0.1, 0.1
IGNORED = -100

IDS = np.array([TOKENS.index(chr(byte)) if chr(byte) in TOKENS else UNK for byte in range(256)])
"""The token of each byte of a cleaned sequence."""
