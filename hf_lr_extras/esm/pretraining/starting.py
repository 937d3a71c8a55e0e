"""Choosing the checkpoint that ``pretrain`` resumes from, and refusing choices that would delete saved work."""

from pathlib import Path

from hf_lr_extras.esm.pretraining import folder
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.plan import inheritance
from hf_lr_extras.settings import InputError
from hf_lr_extras.trainer.checkpoints import choice, store
from hf_lr_extras.trainer.checkpoints.checkpoint import Checkpoint


def starting_point(command: Command, check: choice.CheckpointCheck) -> Checkpoint | None:
    """The folder's own newest checkpoint beats a named one, so that repeating a branch's command resumes it."""
    output, named = command.output, command.resume if isinstance(command.resume, Path) else None
    own = choice.newest(output, check)
    own = None if own is None or store.diverged(own.folder) else own
    if own is None and command.resume is True:
        raise InputError(f"No valid checkpoint found in output directory ({output})")
    if own is not None and command.resume is False:
        raise InputError(
            f"starting anew would delete {own.folder}. Choose another --output_dir; to continue, leave out "
            "--resume_from_checkpoint"
        )
    if named and command.continues_folder and not (own and own.folder.resolve() == named.resolve()):
        _check_is_origin(command, named, own)
    origin = Path(command.record.origin.path) if command.continues_folder and command.record.origin else None
    return own or choice.choose(named or origin, output, check)


def _check_is_origin(command: Command, named: Path, own: Checkpoint | None) -> None:
    """Refuse a checkpoint that the run in the output folder did not go on from."""
    output, origin, earlier = command.output, command.record.origin, command.saved_record
    assert earlier is not None
    if own is None and named.resolve().parent == output.resolve():
        return
    was_named_before = str(named.resolve()) == command.record.named_start
    is_origin = was_named_before or (origin is not None and origin.path == str(named.resolve()))
    if (
        not was_named_before and origin and origin.checksum and named.is_dir()
    ):  # The origin may have been moved, or trained anew.
        was_at_same_path, is_origin = is_origin, Checkpoint.open(named).as_origin().checksum == origin.checksum
        if was_at_same_path and not is_origin:
            raise folder.different_run(output, f"it went on from other weights than {named} holds now")
    if not is_origin:
        raise InputError(
            f"going on from {named} would abandon {own.folder if own else output}. To branch, choose another "
            "--output_dir; to continue, leave out --resume_from_checkpoint"
        )
    length = command.typed.get("cooldown")
    if earlier.cooldown and length is not None and not inheritance.same_value(length, earlier.typed["cooldown"]):
        raise InputError(
            f"{output} holds a cooldown of {earlier.cooldown.typed}. For one of {length}, give another --output_dir"
        )


def check_nothing_is_abandoned(output: Path, start: Checkpoint | None) -> None:
    """Later checkpoints that cannot be resumed may still hold the best weights that there are."""
    continues = start is not None and start.is_in(output)
    for later in store.newest_first(output):
        if start is not None and continues and store.step_of(later) <= start.step:
            return
        if (later / store.UNFINISHED).exists() or not (defect := store.defect(later)):
            continue
        if (later / store.MANIFEST).exists() and not store.defect(later, needs_optimizer=False):
            defect = "it was saved with --save_only_model"
        elif continues:  # A damaged checkpoint after a whole one is simply made again.
            continue
        raise InputError(
            f"{later} cannot be resumed ({defect}), and training again would delete it. Choose another --output_dir; "
            f"--model_name_or_path {later} starts from its weights"
        )
    if start is None and folder.finished_at(output):
        raise InputError(f"{output} is finished and has no checkpoint to continue from; choose another --output_dir")
