"""``hf-lr-extras pretrain``."""

import transformers

from hf_lr_extras.cli.flags import parse_arguments
from hf_lr_extras.esm.arguments import PretrainArguments
from hf_lr_extras.trainer.engines import leave_together

_FIRST = (
    *("train_file", "validation_file", "dataset_name", "output_dir", "model_size", "model_name_or_path", "max_steps"),
    *("max_length", "tokens_per_step", "tokens_per_batch", "cluster_file", "learning_rate"),
)
_ABOUT = """Pretrain, continue or evaluate an ESM-2 protein model. The same command again continues a stopped run.

example:
  hf-lr-extras pretrain --train_file proteins.fasta.gz --model_size 8M \\
      --tokens_per_step 65536 --max_steps "3 epochs" --output_dir esm2-8M"""


def main(argv: list[str]) -> None:
    usage = "%(prog)s [CONFIG] [flags]"
    args = parse_arguments(
        PretrainArguments, argv, _FIRST, prog="hf-lr-extras pretrain", usage=usage, description=_ABOUT
    )

    from hf_lr_extras.esm.pretrain import pretrain

    transformers.logging.disable_progress_bar()  # Those of loading and saving; the run keeps its own.
    pretrain(args)
    leave_together()
