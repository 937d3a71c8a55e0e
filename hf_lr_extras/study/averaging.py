"""The mean of several models' weights, one tensor at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError

from hf_lr_extras.files import write_json
from hf_lr_extras.plan import record
from hf_lr_extras.settings import InputError
from hf_lr_extras.study.saved_models import SavedPart, open_model
from hf_lr_extras.weight_files import write_weights

_NOT_OF_THE_MODEL = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}
_SCRATCH_PREFIX = ".averaging-"


def average(folders: list[Path], output: Path) -> None:
    """Write the mean of the models into ``output``. It has the last model's dtype, config and tokenizer."""
    try:
        with _staged(output) as staging:
            models = list(map(open_model, folders))
            for other in models[1:]:
                _check_alike(models[0], other)
            for place in models[-1]:
                _write_mean([model[place] for model in models], staging / place)
            _write_shared_record(folders, staging)
    except (OSError, SafetensorError) as error:
        raise InputError(f"output_dir: cannot write {output}: {getattr(error, 'strerror', None) or error}") from None


def _write_shared_record(folders: list[Path], output: Path) -> None:
    """The mean of one pretraining run's models keeps that run's record, and with it the held-out proteins."""
    *others, last = map(record.read_saved, folders)
    if last.get("splits") and all(other.get("splits") == last["splits"] for other in others):
        write_json(output / record.FILE, last | {"data": None})  # The folder is a model, not a run to continue.


@contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """A scratch folder whose content goes to ``output`` once it is whole."""
    target = output.resolve()
    for place in (target.parent, target):
        _remove_abandoned_scratch(place)
    if (exists := target.exists()) and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"output_dir: {output} is not empty, and nothing is overwritten; choose another")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=target if exists else target.parent, prefix=_SCRATCH_PREFIX) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        (staging := Path(scratch, "model")).mkdir()
        yield staging
        if not exists:
            staging.rename(target)
            return
        # An existing folder may be a working folder or a mount point, so it is filled and not replaced.
        # The config goes last, since no model loads without one.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(target / path.name)


def _remove_abandoned_scratch(place: Path) -> None:
    """A running ``average`` holds the lock in its scratch folder. The lock of a killed one is free."""
    for scratch in place.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError), FileLock(scratch / "lock", timeout=0):  # A lock's timeout is an OSError.
            shutil.rmtree(scratch)


def _check_alike(first: dict[Path, SavedPart], other: dict[Path, SavedPart]) -> None:
    if differing := first.keys() ^ other.keys():
        folders = f"{first[Path()].folder} and {other[Path()].folder}"
        raise InputError(f"the models do not match: only one of {folders} has the module {min(differing)}")
    for place, ours in first.items():
        theirs = other[place]
        for what, left, right in (("weight", ours.shapes, theirs.shapes), ("setting", ours.config, theirs.config)):
            for key in sorted((left.keys() | right.keys()) - _NOT_OF_THE_MODEL):
                if left.get(key) != right.get(key):
                    raise InputError(
                        f"the models do not match: the {what} {key} is {left.get(key, 'absent')} in {ours.folder}, "
                        f"but {right.get(key, 'absent')} in {theirs.folder}"
                    )


def _write_mean(parts: list[SavedPart], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if shapes := parts[-1].shapes:
        outline = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        write_weights(folder, outline, ((name, _mean(parts, name)) for name in shapes))
    for path in parts[-1].other_files:
        shutil.copyfile(path, folder / path.name)


def _mean(parts: list[SavedPart], name: str) -> torch.Tensor:
    """The last model's tensor plus the mean difference from it, which leaves a mask of infinities as it is."""
    *earlier, last = parts
    reference = last.tensor(name)
    if reference.is_floating_point() and reference.itemsize == 1:
        raise InputError(f"{last.folder} is quantised: {name} is {reference.dtype}. Average before quantising")
    if not (reference.is_floating_point() or reference.is_complex()):
        # A single integer is a counter, such as a batch norm's. Larger integer tensors are indices, or quantised.
        if reference.numel() > 1 and not all(torch.equal(part.tensor(name), reference) for part in earlier):
            raise InputError(f"{name} holds integers that differ between the models. Average before quantising")
        return reference
    if reference.isnan().any():
        raise _not_finite(last, name)
    total = torch.zeros_like(reference, dtype=torch.promote_types(reference.dtype, torch.float32))
    for part in earlier:
        difference = part.tensor(name).to(total.dtype).sub_(reference)
        if not difference.sum().isfinite():  # One sum rules out any value that is not finite, and costs far less.
            tensor = part.tensor(name).to(total.dtype)
            is_equal = tensor == reference
            if not (tensor.isfinite() | is_equal).all():
                raise _not_finite(part, name)
            difference.masked_fill_(is_equal, 0)
        total += difference
    if not total.isfinite().all():
        raise _not_finite(last, name)
    return total.div_(len(parts)).add_(reference).to(reference.dtype)


def _not_finite(part: SavedPart, name: str) -> InputError:
    return InputError(f"{part.folder}: the weight {name} is not finite, so its run had diverged; leave it out")
