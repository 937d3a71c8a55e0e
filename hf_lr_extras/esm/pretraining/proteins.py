"""The proteins that a run trains on, and those that it holds out. No protein ever changes sides."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from hf_lr_extras.esm.data.clusters import cluster_keys
from hf_lr_extras.esm.data.corpus import Corpus, prepare
from hf_lr_extras.esm.data.order import Mixture
from hf_lr_extras.esm.data.sources import Source
from hf_lr_extras.esm.data.split import Proteins, evaluation_sample, split
from hf_lr_extras.esm.model.alphabets import Alphabet
from hf_lr_extras.esm.pretraining import folder
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.esm.pretraining.masking import no_context_perplexity
from hf_lr_extras.log import logger
from hf_lr_extras.plan.flags import DATA_FLAGS, with_absolute_paths
from hf_lr_extras.plan.inheritance import listed
from hf_lr_extras.plan.record import DataSplit
from hf_lr_extras.settings import InputError


class Data(NamedTuple):
    training: Mixture | None
    """``None`` when only evaluating."""
    source: str
    held_out: dict[str, Proteins]
    """By the name of their file, if there are several."""
    no_context: float
    """The lowest perplexity that a model can reach on this data without looking at a target's neighbours."""
    splits: tuple[DataSplit, ...]
    """For the run's record."""


class _Divided(NamedTuple):
    split: DataSplit
    source: Source | None
    training: Mixture | None
    validation: Corpus | None
    held_out: np.ndarray
    """The members of the training corpus that are evaluated on, if there is no validation corpus."""

    def hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the proteins that are trained on, and of all that are kept from training."""
        assert self.training is not None
        every = self.training.corpus.hashes()
        trained = np.concatenate([every[order.proteins.members] for order in self.training.orders])
        validation = [self.validation.hashes()] if self.validation else []
        return trained, np.concatenate([np.setdiff1d(every, trained), *validation])


def load_data(command: Command, args: PretrainArguments, alphabet: Alphabet) -> Data:
    earlier, flags = command.record.splits, {name: getattr(args, name) for name in DATA_FLAGS}
    same_share = (each for each in earlier if float(each.flags["validation_share"]) == args.validation_share)
    now = _divide(flags, next((each.boundary for each in same_share), None), args, alphabet)
    if earlier and now.split.training_digest != earlier[-1].training_digest != "":
        _check_other_data_is_meant(command, earlier[-1], now.split)
    if not earlier or _digests(now.split) != _digests(earlier[-1]):
        for each in earlier:
            _check_no_protein_changes_sides(each, now, args, alphabet, trains=not command.only_evaluates)
        earlier = (*earlier, now.split)

    if command.saved_record is None and args.model_name_or_path and now.training:
        _warn_if_models_run_held_out_others(Path(args.model_name_or_path).expanduser(), now.split)

    held_out = {}
    if now.validation:
        for name, span in zip(_short_names(_paths(args.validation_file)), now.validation.parts, strict=True):
            held_out[name] = evaluation_sample(now.validation, np.arange(span.start, span.stop), args.max_eval_samples)
    elif now.training and len(now.held_out):
        held_out[""] = evaluation_sample(now.training.corpus, now.held_out, args.max_eval_samples)
    evaluated = now.validation or (now.training.corpus if now.training else None)
    assert evaluated is not None
    no_context = no_context_perplexity(alphabet, evaluated)
    return Data(now.training, str(now.source), held_out, no_context, (*earlier[:-1], now.split))


def _divide(flags: dict[str, Any], boundary: int | None, args: PretrainArguments, alphabet: Alphabet) -> _Divided:
    """Read the files that ``flags`` name. With the ``boundary`` of an earlier split, the same hashes are held out."""
    reading = flags.get("sequence_column"), bool(flags.get("allow_nucleotides")), alphabet.name
    files, validation_files = _paths(flags.get("train_file")), _paths(flags.get("validation_file"))
    source = Source(files, flags.get("dataset_name"), *reading) if files or flags.get("dataset_name") else None
    validation_source = Source(validation_files, None, *reading) if validation_files else None
    for each in filter(None, (source, validation_source)):  # A missing file should not wait for another's preparing.
        each.version()
    corpus, validation = (prepare(each, args.corpus_cache) if each else None for each in (source, validation_source))
    validation_digest = xxh3_64_hexdigest(np.unique(validation.hashes()).data) if validation else ""
    flags = with_absolute_paths(flags, Path.cwd())
    if corpus is None:
        return _Divided(DataSplit(flags, "", validation_digest), None, None, validation, np.empty(0))

    clusters = (
        cluster_keys(corpus, Path(flags["cluster_file"]), args.corpus_cache) if flags.get("cluster_file") else None
    )
    proteins, held_out, boundary = split(corpus, clusters, validation, float(flags["validation_share"]), boundary)
    parts = [proteins.within(span) for span in corpus.parts] if flags.get("train_weights") else [proteins]
    for file, part in zip(files, parts, strict=False):
        if not len(part.members):
            raise InputError(f"no protein of {file} is left to train on once those for validation are held out")
    seed = args.seed if args.data_seed is None else args.data_seed
    assert args.max_length and seed is not None
    training = Mixture(parts, flags.get("train_weights") or [1], args.max_length, seed)
    return _Divided(
        DataSplit(flags, training.digest, validation_digest, boundary), source, training, validation, held_out
    )


def _digests(split: DataSplit) -> tuple[str, str | None]:
    return split.training_digest, split.validation_digest


def _check_other_data_is_meant(command: Command, before: DataSplit, now: DataSplit) -> None:
    """Only a branch may train on other proteins, and only if a flag that is typed now asks for that."""
    if command.continues_folder:
        difference = f"data was {before.training_digest} and is now {now.training_digest}"
        raise folder.different_run(
            command.output, f"{difference} (the training proteins, after clusters and validation)"
        )
    if not command.typed.keys() & set(DATA_FLAGS):
        raise InputError(
            f"the run's data has changed since it was trained on: {_files_of(before)}. To use it as it is now, name it "
            "again with --train_file or --dataset_name"
        )


def _check_no_protein_changes_sides(
    before: DataSplit, now: _Divided, args: PretrainArguments, alphabet: Alphabet, trains: bool
) -> None:
    if before.training_digest in ("", now.split.training_digest) or _same_rule(before, now.split):
        return
    try:
        earlier = _divide(before.flags, before.boundary, args, alphabet)
        if earlier.split.training_digest != before.training_digest:
            raise InputError("they have changed")
    except InputError as error:
        raise InputError(
            f"to check that no protein changes sides, the run's files are needed ({_files_of(before)}): {error}"
        ) from None
    (trained_before, held_out_before), (trained_now, _) = earlier.hashes(), now.hashes()
    assert now.training is not None
    evaluated_now = now.validation.hashes() if now.validation else now.training.corpus.hashes()[now.held_out]
    moved: dict[str, Any] = {
        "that the run trained on would be evaluated": np.intersect1d(trained_before, evaluated_now),
        "that the run held out would be trained on": np.intersect1d(held_out_before, trained_now) if trains else [],
    }
    if problems := [f"{len(hashes):,} proteins {what}" for what, hashes in moved.items() if len(hashes)]:
        raise InputError(
            f"{', and '.join(problems)}. Leave out --validation_file, --validation_share and --cluster_file, to keep "
            "the run's own"
        )


def _warn_if_models_run_held_out_others(model: Path, now: DataSplit) -> None:
    """A new run from saved weights is free to take any data, but its held-out loss may then flatter it."""
    splits = run.splits if (run := folder.record_of_model(model)) else ()
    if any(each.training_digest != now.training_digest and not _same_rule(each, now) for each in splits):
        flags = {k: v for k, v in splits[-1].flags.items() if v and k.startswith(("validation", "cluster"))}
        logger.warning(
            "The run that made %s held out proteins by %s. This run divides its data otherwise, so it may evaluate on "
            "proteins that the model has trained on.",
            *(model, listed(flags) or "nothing"),
        )


def _same_rule(first: DataSplit, second: DataSplit) -> bool:
    """Whether, in both, a protein's sequence alone decides its side, and in the same way."""
    has_clusters = first.flags.get("cluster_file") or second.flags.get("cluster_file")
    digest = first.validation_digest if first.flags.get("validation_file") else ""
    return not has_clusters and (digest, first.boundary) == (second.validation_digest, second.boundary)


def _files_of(split: DataSplit) -> str:
    names = ("train_file", "dataset_name", "validation_file", "cluster_file")
    return ", ".join(str(path) for name in names for path in _paths(split.flags.get(name)))


def _paths(files: str | list[str] | None) -> tuple[Path, ...]:
    return tuple(Path(file).expanduser() for file in ([files] if isinstance(files, str) else files or ()))


def _short_names(files: tuple[Path, ...]) -> list[str]:
    """A distinct name for each file, fit to be part of a metric's name."""
    stems = [re.sub(r"\W", "_", file.name.partition(".")[0]) for file in files]
    return [stem if Counter(stems)[stem] == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
