"""``hf-lr-extras pretrain``."""

import time
from pathlib import Path
from typing import Any

from hf_lr_extras.cli.flags import OWN_FLAGS, build_arguments, help_texts, print_help, training_flags
from hf_lr_extras.esm.pretraining import presets, recipes
from hf_lr_extras.files import read_json
from hf_lr_extras.plan.plan import parse_length_flag
from hf_lr_extras.settings import InputError, overridden, present
from hf_lr_extras.trainer.checkpoints import store

_ABOUT = """Pretrain, continue or evaluate an ESM-2 protein model. The same command again continues a stopped run.
A YAML or JSON file of flags may come first. --help_all lists the other flags of TrainingArguments that apply.

example:
  hf-lr-extras pretrain --train_file proteins.fasta.gz --model_size 8M \\
      --tokens_per_step 65536 --max_steps "3 epochs" --output_dir esm2-8M"""
_SECTIONS = {
    "data": (
        *("train_file", "validation_file", "dataset_name", "cluster_file", "validation_share", "max_eval_samples"),
        *("train_weights", "sequence_column", "alphabet", "cache_dir"),
    ),
    "model and length": (
        "model_size",
        "model_name_or_path",
        "recipe",
        "max_steps",
        "max_length",
        "tokens_per_step",
        "seed",
    ),
    "optimizer and schedule": (
        *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "optim", "optim_args"),
        *("weight_decay", "mlm_probability", "cooldown", "plugin"),
    ),
    "memory and speed": ("tokens_per_batch", "bf16", "torch_compile", "gradient_checkpointing"),
    "an assay to follow": ("wild_type", "mutations", "offset"),
    "output": ("output_dir", "resume_from_checkpoint", "logging_steps", "eval_steps", "save_steps", "report_to"),
}


def main(argv: list[str]) -> None:
    started = time.monotonic()
    flags = training_flags(argv, recipes.ALTERNATIVES)
    if flags.keys() & {"help", "help_all"}:
        return _print_help("help_all" in flags)
    if "cooldown" in flags:
        flags = _over_the_checkpoints_flags(flags)
    recipes.plan_pretraining(flags)  # Most mistakes show here, seconds before torch is imported.

    import transformers

    from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
    from hf_lr_extras.esm.pretraining.run import pretrain
    from hf_lr_extras.trainer.engines import leave_together

    transformers.logging.disable_progress_bar()  # Those of loading and saving; the run keeps its own.
    pretrain(build_arguments(PretrainArguments, flags), started)
    leave_together()


def _over_the_checkpoints_flags(typed: dict[str, Any]) -> dict[str, Any]:
    """In a cooldown, the flags that are not typed are those of the run that it starts from."""
    named = Path(str(typed.get("resume_from_checkpoint")))
    is_named = str(named).lower() not in ("none", "true", "false")
    beside_it = f"{named.resolve().parent}-cooled-{named.name.rpartition('-')[2]}"
    typed = {"output_dir": beside_it if is_named else "trainer_output"} | typed
    output = Path(typed["output_dir"])
    checkpoint = store.newest_with_manifest(output)
    if checkpoint is None and is_named:
        if store.newest_with_manifest(named) != named:
            raise InputError(f"resume_from_checkpoint: {named} is not a whole checkpoint, like out/checkpoint-500")
        checkpoint = named
    if checkpoint is None:
        raise InputError(
            "--cooldown starts from a checkpoint: give --resume_from_checkpoint, or the run's --output_dir"
        )
    manifest = store.read_manifest(checkpoint)
    begun, length = manifest.get("cooldown"), str(parse_length_flag("cooldown", typed["cooldown"]))
    if begun and begun["typed"] != length and is_named and checkpoint.resolve() != named.resolve():
        raise InputError(
            f"{output} holds a cooldown of {begun['typed']}. For one of {length}, give another --output_dir"
        )
    if (saved := manifest.get("command")) is None:  # Version 1 has only these.
        identity = read_json(checkpoint.parent / "run.json")
        saved = {name: value for name, value in manifest["flags"].items() if name != "steps_per_epoch"}
        saved |= {name: identity.get(name) for name in ("seed", "data_seed", "max_length")}
        saved["model_size" if identity.get("model") in presets.PRESETS else "model_name_or_path"] = identity.get(
            "model"
        )
    return overridden(present(saved), typed, recipes.ALTERNATIVES)


def _print_help(everything: bool) -> None:
    from hf_lr_extras.esm.pretraining.arguments import REFUSED, WITHOUT_EFFECT, PretrainArguments

    texts = help_texts(PretrainArguments) | OWN_FLAGS
    sections = {title: {name: texts.pop(name) for name in names} for title, names in _SECTIONS.items()}
    if everything:
        sections["others"] = {name: text for name, text in texts.items() if name not in (*REFUSED, *WITHOUT_EFFECT)}
    print_help("hf-lr-extras pretrain [CONFIG] [--flag value ...]", _ABOUT, sections)
