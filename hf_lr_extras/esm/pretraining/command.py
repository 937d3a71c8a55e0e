"""What one ``pretrain`` command asks for: the run that it belongs to, and that run's record. No torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_lr_extras.esm.pretraining import folder, presets, recipes
from hf_lr_extras.esm.pretraining.flags import AllFlags
from hf_lr_extras.plan import inheritance
from hf_lr_extras.plan.flags import with_absolute_paths
from hf_lr_extras.plan.record import Record
from hf_lr_extras.settings import InputError, present
from hf_lr_extras.trainer.checkpoints import choice, store
from hf_lr_extras.trainer.fields import with_annotated_types

_FIXED_FOR_BRANCHES = ("recipe", "initialization", "alphabet", "seed", "data_seed", "max_length")
_LENGTHS = {"max_steps", "num_train_epochs"}
_NAMES_OF_RUN = ("run_name", "push_to_hub", "hub_")
"""A branch does not take over the flags that begin like this, or it would publish over its origin."""


@dataclass(frozen=True)
class Command:
    output: Path
    resume: Path | bool | None
    typed: dict[str, Any]
    """The flags of this command that go into the record, with their annotated types and absolute paths."""
    record: Record
    """The flags that are typed now, over those of the earlier run."""
    saved_record: Record | None = None
    """The record of the run that is continued, branched from or evaluated."""
    continues_folder: bool = False
    only_evaluates: bool = False

    @classmethod
    def read(cls, flags: dict[str, Any]) -> "Command":
        flags = with_annotated_types(AllFlags, flags)
        resume = choice.read_request(flags.get("resume_from_checkpoint"))
        output = Path(
            os.path.abspath(os.path.expanduser(str(flags.get("output_dir") or _default_output(flags, resume))))
        )
        typed = {name: value for name, value in flags.items() if name not in inheritance.NEVER_INHERITED}
        typed = with_absolute_paths(typed, Path.cwd())
        if "model_size" in typed:
            typed["model_size"] = presets.model_label(typed)
        model = flags.get("model_name_or_path") or typed.get("model_size")

        own = folder.record_of_run(output)
        if own is None and _asks_only_to_evaluate(flags):
            return cls._evaluating(output, typed)
        earlier = own or _record_to_branch_from(resume, typed)
        if "cooldown" in typed:
            _check_cooldown(typed, earlier)
        if earlier is None:
            return cls(output, resume, typed, replace(recipes.new_record(typed), model=str(model or "tiny")))
        _check_same_run(earlier, typed, model, output if own else None)
        record = inheritance.inherit(earlier, typed)
        if typed.keys() & _LENGTHS:  # A typed length ends a cooldown, even if the run had that length before.
            record = replace(
                record, typed={k: v for k, v in record.typed.items() if not k.startswith("cooldown") or k in typed}
            )
        return cls(output, resume, typed, record, earlier, continues_folder=bool(own))

    @classmethod
    def _evaluating(cls, output: Path, typed: dict[str, Any]) -> "Command":
        """Without a validation file, a model of ours is evaluated on the proteins that its run held out."""
        run = None if "validation_file" in typed else folder.record_of_model(Path(typed["model_name_or_path"]))
        if run is None:
            return cls(output, None, typed, recipes.new_record(typed), only_evaluates=True)
        own = {name: value for name, value in run.values.items() if name in ("max_length", "max_eval_samples")}
        own |= present(run.splits[-1].flags | ({"train_weights": None} if "train_file" in typed else {}))
        record = recipes.new_record(inheritance.inherit(Record(with_annotated_types(AllFlags, own), {}), typed).typed)
        return cls(output, None, typed, replace(record, splits=run.splits), run, only_evaluates=True)


def _default_output(flags: dict[str, Any], resume: Path | bool | None) -> str:
    if "cooldown" in flags and isinstance(resume, Path):
        return f"{resume.resolve().parent}-cooled-{resume.name.rpartition('-')[2]}"
    return "trainer_output"


def _asks_only_to_evaluate(flags: dict[str, Any]) -> bool:
    has_length = flags.keys() & {*_LENGTHS, "cooldown"}
    do_eval, do_train = (bool(flags.get(name)) for name in ("do_eval", "do_train"))
    has_training_data = flags.keys() & {"train_file", "dataset_name", "resume_from_checkpoint"}
    if "model_name_or_path" not in flags or not (do_eval or "validation_file" in flags):
        return False
    return not has_training_data or (do_eval and not do_train and not has_length)


def _record_to_branch_from(resume: Path | bool | None, typed: dict[str, Any]) -> Record | None:
    if not isinstance(resume, Path):
        return None
    if defect := store.defect(resume, verify_checksums=False):
        raise InputError(
            f"resume_from_checkpoint: {resume} is not a whole checkpoint, like out/checkpoint-500: {defect}"
        )
    if (record := folder.record_of_model(resume)) is None:
        raise InputError(f"resume_from_checkpoint: {resume} is not a checkpoint of hf-lr-extras pretrain")
    kept = {name: value for name, value in record.typed.items() if not name.startswith(_NAMES_OF_RUN)}
    # A length in time that is typed for a branch counts from this command's start.
    return replace(
        record, typed=kept, named_start=None, fixed_steps=None if "max_steps" in typed else record.fixed_steps
    )


def _check_cooldown(typed: dict[str, Any], earlier: Record | None) -> None:
    if earlier is None:
        raise InputError(
            "--cooldown starts from a checkpoint: give --resume_from_checkpoint, or the run's --output_dir"
        )
    if lengths := typed.keys() & _LENGTHS:
        raise InputError(f"--{min(lengths)} has no effect beside --cooldown, which ends the run after its own length")


def _check_same_run(earlier: Record, typed: dict[str, Any], model: Any, own_folder: Path | None) -> None:
    """A branch may change the data and the tokens in a step. In the run's own folder, neither may change."""
    fixed = {*_FIXED_FOR_BRANCHES, "tokens_per_step"} if own_folder else set(_FIXED_FOR_BRANCHES)
    fixed -= {"alphabet"} if "model_name_or_path" in earlier.typed else set()  # The model itself decides that.
    changes = list(inheritance.changes(earlier, {name: typed[name] for name in sorted(fixed & typed.keys())}).values())
    same_path = typed.get("model_name_or_path", "") == earlier.typed.get("model_name_or_path")
    if model is not None and str(model) != earlier.model and not same_path:
        changes.insert(0, f"model was {earlier.model} and is now {model}")
    if changes and own_folder:
        raise folder.different_run(own_folder, "; ".join(changes))
    if changes:
        raise InputError(f"the checkpoint belongs to a different run: {'; '.join(changes)}")
