"""``hf-lr-extras pretrain``."""

import time

from hf_lr_extras.cli.flags import OWN_FLAGS, build_arguments, declared_flags, help_texts, print_help, training_flags
from hf_lr_extras.esm.pretraining import recipes
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.esm.pretraining.flags import REFUSED, WITHOUT_EFFECT, AllFlags, check_flags

_ABOUT = """Pretrain, continue or evaluate an ESM-2 protein model. The same command again continues a stopped run.
When you resume, extend, branch or cool down a run, flags that you leave out keep their saved values.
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
        *("weight_decay", "mlm_probability", "cooldown", "cooldown_shape", "ema_decay", "plugin"),
    ),
    "memory and speed": ("tokens_per_batch", "bf16", "torch_compile", "gradient_checkpointing"),
    "an assay to follow": ("wild_type", "mutations", "mutation_column", "score_column", "offset"),
    "output": ("output_dir", "resume_from_checkpoint", "logging_steps", "eval_steps", "save_steps", "report_to"),
}


def main(argv: list[str]) -> None:
    started = time.monotonic()
    flags = training_flags(argv, (*recipes.ALTERNATIVES, ("cooldown", "max_steps", "num_train_epochs")))
    if flags.keys() & {"help", "help_all"}:
        return _print_help("help_all" in flags)
    # Bad flags are refused here, seconds before torch is imported.
    command = Command.read(declared_flags(AllFlags, flags))
    recipes.checked_plan(command.record)
    check_flags(command.record.typed)

    import transformers

    from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
    from hf_lr_extras.esm.pretraining.run import pretrain
    from hf_lr_extras.trainer.launch import leave_together

    transformers.logging.disable_progress_bar()  # Those of loading and saving; the run keeps its own.
    for_this_command = flags | {"output_dir": str(command.output), "run_defaults": command.record.defaults}
    pretrain(command, build_arguments(PretrainArguments, command.record.typed | for_this_command), started)
    leave_together()


def _print_help(everything: bool) -> None:
    texts = help_texts(AllFlags) | OWN_FLAGS
    sections = {title: {name: texts.pop(name) for name in names} for title, names in _SECTIONS.items()}
    if everything:
        sections["others"] = {name: text for name, text in texts.items() if name not in (*REFUSED, *WITHOUT_EFFECT)}
    print_help("hf-lr-extras pretrain [CONFIG] [--flag value ...]", _ABOUT, sections)
