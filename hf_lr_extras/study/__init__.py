"""Working with the output folders of any Trainer: comparing runs, forecasting from them, and averaging checkpoints."""
