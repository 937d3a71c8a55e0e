"""What ``score`` and ``embed`` share: a model by name or as it is loaded, and sequences as tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from os import PathLike
from os.path import expanduser
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from hf_lr_extras.esm.data.cleaning import cleaned
from hf_lr_extras.esm.data.origin import Entry, Origin
from hf_lr_extras.esm.model import loading
from hf_lr_extras.esm.model.alphabets import CLS, EOS, Alphabet
from hf_lr_extras.esm.model.encoder import can_pack
from hf_lr_extras.esm.model.loading import SUPPORTED_MODELS
from hf_lr_extras.esm.workers import Batch, Result, map_side_by_side
from hf_lr_extras.settings import InputError, RunError
from hf_lr_extras.spinning import sharing_the_cores


class Ready(NamedTuple):
    """A loaded model, with what is needed to make its batches."""

    model: Any
    alphabet: Alphabet
    device: torch.device
    """Where the inputs go."""
    tokens_per_batch: int
    packs: bool
    """Whether the packed pass serves the model."""

    def map(self, run: Callable[[Batch], Result], batches: Sequence[Batch]) -> Iterator[Result]:
        """``map(run, batches)``. Any other pass than the packed one may have hooks that only one thread can run."""
        return map_side_by_side(run, batches) if self.packs and self.device.type == "cpu" else map(run, batches)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Without dropout or gradients. A model that was loaded by the caller is left as it was."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad(), sharing_the_cores(self.device):
                yield
        finally:
            for module, training in modes.items():
                module.training = training


def ready(
    model: Any, with_head: bool, alphabet: str | None = None, bf16: bool = False, tokens_per_batch: int | None = None
) -> Ready:
    """A name or a folder is loaded, onto the GPU if there is one. A loaded model stays where it is."""
    if tokens_per_batch is not None and tokens_per_batch < 1:
        raise InputError(f"tokens_per_batch should be at least 1, not {tokens_per_batch}")
    if isinstance(model, str | PathLike):
        name = expanduser(model)
        config, tokens = loading.describe(name, alphabet)
        model = _onto_device(loading.released_model(name, config, with_head), torch.bfloat16 if bf16 else torch.float32)
    else:
        model = _unwrapped(model, with_head)
        tokens = loading.alphabet_of(model.config, alphabet)
    # Offloaded weights are on the meta device, and their hooks fetch the inputs from anywhere.
    device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
    default_tokens = 1024 if device.type == "cpu" else 32_768  # A CPU is fastest with a batch that fits its cache.
    return Ready(
        model, tokens, device, tokens_per_batch or default_tokens, can_pack(model if with_head else model.base_model)
    )


def _onto_device(model: Any, dtype: torch.dtype) -> Any:
    """Each layer is cast as it moves, so neither the device nor the host holds a second copy of the model."""
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model.esm.encoder.layer.to(device, dtype)
    for weight in model.parameters():  # Casting the whole model would round the rotary frequencies, a buffer.
        weight.data = weight.data.to(dtype)
    return model.to(device)


def _unwrapped(model: Any, with_head: bool) -> Any:
    if hasattr(model, "get_base_model"):  # A peft model, whose adapters are inside the base model's layers.
        if model.active_peft_config.is_prompt_learning:
            raise InputError("model has learned prompts, which are not supported. Adapters such as LoRA are")
        model = model.get_base_model()
    if not isinstance(getattr(model, "base_model", None), transformers.EsmModel):
        raise InputError(f"model should be a name or an ESM model, not {type(model).__name__}. {SUPPORTED_MODELS}")
    if with_head and not hasattr(model, "lm_head"):
        raise InputError(f"scoring needs the head of an EsmForMaskedLM, which {type(model).__name__} does not have")
    return model


def not_finite(what: str) -> RunError:
    return RunError(
        f"the model's output for {what} is not finite. Its weights are damaged or have diverged, or they overflow "
        "in 16 bits"
    )


def cleaned_texts(sequences: Iterable[str], what: str, alphabet: Alphabet) -> Iterator[bytes]:
    """Sequences given in Python, cleaned as a file's are. Each has to be one protein."""

    def entry(index: int, text: Any) -> Entry:
        if not isinstance(text, str):
            raise InputError(f"{what}[{index}] should be a str, not {type(text).__name__}")
        return str(index), text, None

    entries = starmap(entry, enumerate(sequences))
    return (residues for _, residues in cleaned(entries, Origin(what, one_each=True), alphabet.name, True))


def tokens_of(residues: bytes, alphabet: Alphabet) -> np.ndarray:
    return np.concatenate([[CLS], alphabet.encode(np.frombuffer(residues, np.uint8)), [EOS]])
