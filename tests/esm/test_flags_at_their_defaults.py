"""A flag that is typed with its default value keeps its type when the run's record fills the arguments."""

import dataclasses

from hf_lr_extras.cli.flags import build_arguments, training_flags
from hf_lr_extras.esm.pretraining.arguments import PretrainArguments
from hf_lr_extras.esm.pretraining.command import Command
from hf_lr_extras.plan.plan import Plan


def filled_from_record(words):
    flags = training_flags(words)
    record = Command.read(flags).record
    args = build_arguments(PretrainArguments, flags | {"run_defaults": record.defaults})
    args.fill_from(Plan.of(record))
    return args


def test_no_switch_or_number_comes_back_from_the_record_as_text(tmp_path):
    needed = ["--train_file=proteins.fasta", f"--output_dir={tmp_path}"]
    defaults = {
        item.name: item.default
        for item in dataclasses.fields(PretrainArguments)
        if item.init and type(item.default) in (bool, int, float) and item.name != "save_total_limit"
    }
    assert {"fp16", "push_to_hub", "ddp_broadcast_buffers", "offset"} <= defaults.keys()

    args = filled_from_record([*needed, *(f"--{name}={value}" for name, value in defaults.items())])

    assert [name for name in defaults if isinstance(getattr(args, name), str)] == []
