"""The output folder belongs to one run: the same command continues it, and nothing else in it is overwritten."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils.memory import should_reduce_batch_size
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from hf_lr_extras.files import flush, read_json, write_json
from hf_lr_extras.plan.stages import Stage
from hf_lr_extras.settings import InputError, RunError
from hf_lr_extras.trainer.checkpoints import resuming, store

FORMAT_VERSION = 1
RUN, TRAIN_RESULTS, EVAL_RESULTS, PLOT = "run.json", "train_results.json", "eval_results.json", "training.png"
ORIGIN = "went_on_from"
STAGING = "_unfinished"
"""Where the final files are written before they take the place of earlier ones."""

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_WRITTEN = (
    *(*_WEIGHTS, "config.json", "vocab.txt", "tokenizer_config.json", "training_args.bin"),
    *(store.TRAINER_STATE, TRAIN_RESULTS, EVAL_RESULTS, PLOT),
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


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Make a plain error of a failed write. torch and safetensors report a full disk in types of their own."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        by_torch = any(sign in str(error) for sign in ("PytorchStreamWriter", "inline_container", "iostream error"))
        if isinstance(error, RuntimeError) and (should_reduce_batch_size(error) or not by_torch):
            raise
        cause = "is the disk full?" if by_torch else f"{getattr(error, 'strerror', None) or error}."
        raise RunError(
            f"cannot write to {folder}: {cause} What was saved before is as it was, and the same command continues"
        ) from error


def _contents(folder: Path) -> list[Path]:
    """What a run would overwrite or rotate out."""
    return [*(path for pattern in _WRITTEN for path in folder.glob(pattern)), *store.newest_first(folder)]


def _read_ours(file: Path, key: str) -> dict[str, Any]:
    """A JSON file that we wrote, known by one of its keys. Empty if it is absent or someone else's."""
    try:
        content = read_json(file)
    except (ValueError, OSError):
        return {}
    return content if isinstance(content, dict) and key in content else {}


def check_free_for_results(folder: Path) -> None:
    """An evaluation may replace only the results of an earlier evaluation."""
    replaceable = bool(_read_ours(folder / EVAL_RESULTS, "eval_no_context_perplexity"))
    for path in _contents(folder):
        if not (replaceable and path.name == EVAL_RESULTS):
            raise InputError(f"{folder} holds a model or its results ({path.name}); choose another --output_dir")


def check_same_run(folder: Path, identity: dict[str, Any]) -> None:
    """Refuse a folder that holds the work of any run but this one."""
    saved, contents = _read_ours(folder / RUN, "format_version"), _contents(folder)
    if "data" not in saved and (foreign := [*contents, *folder.glob(RUN)]):
        raise InputError(
            f"{folder} already holds a model or files that this run would overwrite ({foreign[0].name}); "
            "choose another --output_dir"
        )
    if not contents:
        return
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later hf-lr-extras; upgrade to continue it")
    if changes := [f"{key} was {saved[key]} and is now {now}" for key, now in identity.items() if saved[key] != now]:
        same_data = saved["data"] == identity.get("data", saved["data"])
        hint = "" if same_data else " (the data is the training proteins, after clusters and validation)"
        raise InputError(f"{folder} holds a different run: {'; '.join(changes)}{hint}. Choose another --output_dir")


def claim(folder: Path, identity: dict[str, Any]) -> None:
    with writing(folder):
        write_json(folder / RUN, {"format_version": FORMAT_VERSION, **identity})


def defaults_at_start(folder: Path, resume_flag: Any, cools_down: bool) -> dict[str, Any]:
    """Those that the run in ``folder`` began with, or the run that it is about to branch from."""
    if own := store.newest_with_manifest(folder):
        return store.read_manifest(own)["defaults"]
    if isinstance(named := resuming.read_request(resume_flag), Path) and store.newest_with_manifest(named) == named:
        return store.read_manifest(named)["defaults"] | ({} if cools_down else {"timed": {}})  # Its hours are its own.
    return _read_ours(folder / RUN, "defaults").get("defaults", {}) if (folder / TRAIN_RESULTS).exists() else {}


def first_stage(checkpoint: Path) -> list[dict[str, Any]]:
    """For a checkpoint of version 1, which lists no stages."""
    tokens_per_step = store.read_manifest(checkpoint).get("flags", {}).get("tokens_per_step")
    data = _read_ours(checkpoint.parent / RUN, "data").get("data", "")
    return [Stage(0, 0, tokens_per_step, data)._asdict()] if tokens_per_step else []


def finished_at(folder: Path) -> int:
    """The step of the model that the folder holds; 0 if it holds none."""
    return read_json(folder / TRAIN_RESULTS).get("global_step", 0)


def starting_point(folder: Path, resume_flag: Any, identity: dict[str, Any]) -> tuple[Path | None, str | None]:
    """The checkpoint to continue from, and the named one that the run went on from.

    A named checkpoint counts only until the run has one of its own, so that the same command continues it.
    """
    request, origin = resuming.read_request(resume_flag), read_json(folder / RUN).get(ORIGIN)
    checkpoint = resuming.newest_usable(folder, even_diverged=False)
    if checkpoint is None and request is True:
        raise InputError(f"No valid checkpoint found in output directory ({folder})")
    if checkpoint is not None and str(resume_flag).lower() == "false":
        raise InputError(
            f"starting anew would delete {checkpoint}. Choose another --output_dir; to continue, leave out "
            "--resume_from_checkpoint"
        )
    if isinstance(request, Path):
        named = request.resolve()
        if checkpoint is None or checkpoint.resolve() == named:
            checkpoint = resuming.choose_checkpoint(request, folder)
            if (named.parent / RUN).exists():
                check_same_run(named.parent, {key: value for key, value in identity.items() if key != "data"})
        elif origin != str(named):
            raise InputError(
                f"going on from {request} would abandon {checkpoint}. To branch, choose another --output_dir; "
                "to continue, leave out --resume_from_checkpoint"
            )
        origin = str(named)
    _check_nothing_is_abandoned(folder, checkpoint)
    return checkpoint, origin if checkpoint else None


def _check_nothing_is_abandoned(folder: Path, start: Path | None) -> None:
    """Later checkpoints that cannot be resumed may still hold the best weights that there are."""
    own_start = start is not None and start.resolve().parent == folder.resolve()
    for later in store.newest_first(folder):
        if own_start and store.step_of(later) <= store.step_of(start):  # type: ignore[arg-type]
            return
        if (later / store.UNFINISHED).exists() or not (defect := store.defect(later)):
            continue
        weights_only = (
            (later / store.MANIFEST).exists() and not store.damage(later) and not any(later.glob("optimizer*"))
        )
        if weights_only and "optimizer.pt" not in store.read_manifest(later)["files"]:
            defect = "it was saved with --save_only_model"
        elif own_start:
            continue
        raise InputError(
            f"{later} cannot be resumed ({defect}), and training again would delete it. Choose another --output_dir; "
            f"--model_name_or_path {later} starts from its weights"
        )
    if start is None and finished_at(folder):
        raise InputError(f"{folder} is finished and has no checkpoint to continue from; choose another --output_dir")


def publish(folder: Path) -> None:
    """Move the staged files in. At no moment are there results beside a model that they do not belong to."""
    staged = sorted(
        (folder / STAGING).iterdir(), key=lambda file: (file.name == TRAIN_RESULTS, file.name == EVAL_RESULTS)
    )
    for file in staged:
        flush(file)
    for pattern in (TRAIN_RESULTS, EVAL_RESULTS, *_WEIGHTS):
        for old in folder.glob(pattern):
            old.unlink()
    for file in staged:  # The last one marks the run as finished.
        file.replace(folder / file.name)
    flush(folder)


@contextmanager
def staging(folder: Path, is_main_process: bool) -> Iterator[Path]:
    """An empty folder for the final files, which is gone afterwards."""
    staged = folder / STAGING
    try:
        with writing(folder):
            if is_main_process:
                shutil.rmtree(staged, ignore_errors=True)
                staged.mkdir()
            yield staged
    finally:
        if is_main_process:
            shutil.rmtree(staged, ignore_errors=True)
