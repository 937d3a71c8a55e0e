"""Working with the output folders of any Trainer: comparing runs, and averaging checkpoints."""
