"""Part of the checkpoint format: ``training_args.bin`` of version 1 pickles its class under this path."""

from hf_lr_extras.esm.pretraining.arguments import PretrainArguments as PretrainArguments
