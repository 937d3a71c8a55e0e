"""``accelerate launch -m hf_lr_extras.esm`` runs ``hf-lr-extras pretrain``."""

import sys

from hf_lr_extras.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
