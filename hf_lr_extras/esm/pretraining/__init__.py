"""Masked-LM pretraining, from flags to a model in the output folder. ``recipes`` imports no torch."""
