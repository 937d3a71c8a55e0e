"""The proteins that a run trains on, and those that it holds out."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import prepare
from hf_lr_extras.esm.data.order import Mixture
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import Proteins, evaluation_sample, split
from hf_lr_extras.esm.model.alphabets import Alphabet
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.masking import no_context_perplexity
from hf_lr_extras.settings import InputError


class Data(NamedTuple):
    training: Mixture | None
    """``None`` when only evaluating."""
    source: str
    held_out: dict[str, Proteins]
    """By the name of their file, if there are several."""
    no_context: float
    boundaries: dict[str, int | None]
    """That of the split, by its ``validation_share``. A branch keeps it."""


def _as_list(files: str | Path | list[str] | None) -> list[Path]:
    return [Path(file).expanduser() for file in ([files] if isinstance(files, str | Path) else files or ())]


def _short_names(files: list[Path]) -> list[str]:
    """Distinct, and fit to be part of a metric's name."""
    stems = [re.sub(r"\W", "_", file.name.partition(".")[0]) for file in files]
    return [stem if Counter(stems)[stem] == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]


def load_data(args: PretrainArguments, alphabet: Alphabet, boundaries: dict[str, int | None]) -> Data:
    reading = args.sequence_column, args.allow_nucleotides, alphabet.name
    files, validation_files = _as_list(args.train_file), _as_list(args.validation_file)
    source = Source(tuple(files), args.dataset_name, *reading) if files or args.dataset_name else None
    validation_source = Source(tuple(validation_files), None, *reading) if validation_files else None
    for each in filter(None, (source, validation_source)):  # A missing file should not wait for another's preparing.
        each.version()
    corpus, validation = (prepare(each, args.corpus_cache) if each else None for each in (source, validation_source))

    held_out, training = {}, None
    if validation:
        for name, span in zip(_short_names(validation_files), validation.parts, strict=True):
            held_out[name] = evaluation_sample(validation, np.arange(span.start, span.stop), args.max_eval_samples)
    if corpus:
        cluster_file = Path(args.cluster_file).expanduser() if args.cluster_file else None
        clusters = cluster_keys(corpus, cluster_file, args.corpus_cache) if cluster_file else None
        share = args.validation_share
        proteins, members, boundary = split(corpus, clusters, validation, share, boundaries.get(str(share)))
        boundaries = {str(share): boundary}
        if len(members):
            held_out[""] = evaluation_sample(corpus, members, args.max_eval_samples)
        parts = [proteins.within(span) for span in corpus.parts] if args.train_weights else [proteins]
        for file, part in zip(files, parts, strict=False):
            if not len(part.members):
                raise InputError(f"no protein of {file} is left to train on once those for validation are held out")
        assert args.max_length
        seed = args.seed if args.data_seed is None else args.data_seed
        training = Mixture(parts, args.train_weights or [1], args.max_length, seed)
    evaluated = validation or corpus
    assert evaluated is not None
    return Data(training, str(source), held_out, no_context_perplexity(alphabet, evaluated), boundaries)
