"""The output folder belongs to one run: the same command continues that run, and nothing else is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from hf_lr_extras.esm.pretraining.flags import AllFlags
from hf_lr_extras.files import read_json
from hf_lr_extras.plan import record as records
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import choice, saved_arguments, store
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint
from hf_lr_extras.trainer.fields import with_annotated_types

TRAIN_RESULTS, EVAL_RESULTS, PLOT = "train_results.json", "eval_results.json", "training.png"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_WRITTEN = (
    *(*WEIGHTS, "config.json", "vocab.txt", "tokenizer_config.json", saved_arguments.FILE),
    *(store.TRAINER_STATE, store.CHECKSUMS, TRAIN_RESULTS, EVAL_RESULTS, PLOT),
)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=5)
    except Timeout:
        raise InputError(
            f"another process is training into {folder}. Processes share a run only if `accelerate launch` or "
            "`torchrun` starts them together"
        ) from None
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {folder}: {error.strerror}") from None
    with lock:
        yield


def _contents(folder: Path) -> list[Path]:
    """The files and checkpoints that a run would overwrite or rotate out."""
    return [*(path for pattern in _WRITTEN for path in folder.glob(pattern)), *store.newest_first(folder)]


def record_of_run(folder: Path) -> Record | None:
    """The record of the pretraining run in an output folder: its newest checkpoint's, or else its final model's."""
    has_saved = any(not (path / store.UNFINISHED).exists() for path in _contents(folder))
    if not (has_saved and records.read_saved(folder).get("data")) or (folder / store.MANIFEST).exists():
        return None
    record = (choice.newest(folder, choice.FOR_READING) or Checkpoint.open(folder)).record
    return _pretraining_record(record)


def record_of_model(folder: Path) -> Record | None:
    """The record of the pretraining run that saved a model or a checkpoint, if any did."""
    record = Checkpoint.open(folder).record if (folder / store.MANIFEST).exists() else records.load(folder)
    if record is None:
        return record_of_run(folder) if folder.is_dir() else None
    return _pretraining_record(record)


def _pretraining_record(record: Record) -> Record | None:
    """``None`` for another kind of run. Flags that an earlier release saved as text get their annotated types."""
    return replace(record, typed=with_annotated_types(AllFlags, record.typed)) if record.splits else None


def check_free_for_new_run(folder: Path) -> None:
    """A run that was stopped before it had saved anything may be replaced. Nothing else may."""
    was_claimed = bool(records.read_saved(folder).get("data"))
    found = [path for path in _contents(folder) if not (was_claimed and (path / store.UNFINISHED).exists())]
    if found := found if was_claimed else [*found, *folder.glob(records.FILE)]:
        raise InputError(
            f"{folder} already holds a model or files that this run would overwrite ({found[0].name}); "
            "choose another --output_dir"
        )


def claim(folder: Path, record: Record) -> None:
    """Mark the folder as this run's. A final model keeps its own record until a new model replaces it."""
    if not finished_at(folder):
        record.save(folder)


def check_free_for_results(folder: Path) -> None:
    """An evaluation may replace only the results of an earlier evaluation."""
    for path in _contents(folder):
        if path.name != EVAL_RESULTS or b'"eval_no_context_perplexity"' not in path.read_bytes():
            raise InputError(f"{folder} holds a model or its results ({path.name}); choose another --output_dir")


def different_run(folder: Path, difference: str) -> InputError:
    return InputError(f"{folder} holds a different run: {difference}. Choose another --output_dir")


def finished_at(folder: Path) -> int:
    """The step of the final model that the folder holds; 0 if it holds none."""
    return read_json(folder / TRAIN_RESULTS).get("global_step", 0)
