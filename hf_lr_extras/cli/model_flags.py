"""The flags that choose a model for ``score`` and ``embed``."""

import argparse
from pathlib import Path
from typing import Any


def model_parser(command: str, about: str, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"hf-lr-extras {command}", description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model_name_or_path", required=True, metavar="MODEL", help="An ESM model, by name or folder.")
    parser.add_argument("--output", "-o", required=True, type=Path, help=output)
    parser.add_argument("--alphabet", choices=["esm2", "saprot"], help="Default: that of the model's tokenizer.")
    parser.add_argument("--bf16", action="store_true", help="Compute in bf16: faster on a GPU, and less exact.")
    return parser


def load_model(options: argparse.Namespace, with_head: bool) -> Any:
    import transformers

    from hf_lr_extras.esm.inference import ready

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Weights that are missing and needed are an error of ours.
    return ready(options.model_name_or_path, with_head, options.alphabet, options.bf16)
