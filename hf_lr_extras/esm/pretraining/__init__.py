"""Masked-LM pretraining, from flags to a model in the output folder. ``presets`` imports no torch."""
