"""The flags that choose and run a model for ``score`` and ``embed``."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import expanduser
from pathlib import Path
from typing import Any

from hf_lr_extras.settings import RunError, whole


def user_path(text: str) -> Path:
    """A shell leaves the ``~`` in ``--flag=~/file`` as it is."""
    return Path(expanduser(text))


def model_parser(command: str, about: str, output: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"hf-lr-extras {command}", description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model_name_or_path",
        required=True,
        type=expanduser,
        metavar="MODEL",
        help="ESM-2, ESM-1b, ESM-1v or SaProt, by name or folder.",
    )
    parser.add_argument("--output", "-o", required=True, type=user_path, help=output)
    parser.add_argument("--alphabet", choices=["esm2", "saprot"], help="Default: that of the model's tokenizer.")
    parser.add_argument("--bf16", action="store_true", help="Compute in bf16: half the memory, and less exact.")
    parser.add_argument(
        "--tokens_per_batch", type=whole, metavar="N", help="Default: 32,768 on a GPU, and 1,024 on a CPU."
    )
    return parser


@contextmanager
def loaded_model(options: argparse.Namespace, with_head: bool) -> Iterator[Any]:
    """Running out of memory, while loading or inside the block, is a plain error."""
    import torch
    import transformers
    from accelerate.utils.memory import should_reduce_batch_size

    from hf_lr_extras.esm.inference import ready

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # We report missing weights ourselves, where they are needed.
    loaded = None
    try:
        loaded = ready(options.model_name_or_path, with_head, options.alphabet, options.bf16, options.tokens_per_batch)
        yield loaded
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not should_reduce_batch_size(error):
            raise
        remedies = [] if options.bf16 else ["--bf16"]
        if loaded is None:
            raise RunError(
                f"out of memory loading the model. Try {' or '.join([*remedies, 'a smaller one'])}"
            ) from None
        remedies.insert(0, f"a --tokens_per_batch below {loaded.tokens_per_batch}")
        raise RunError(f"out of memory. Try {' or '.join(remedies)}; a longer protein still runs whole") from None
