"""``python -m hf_lr_extras`` runs ``hf-lr-extras``."""

from hf_lr_extras.cli import main

if __name__ == "__main__":
    main()
