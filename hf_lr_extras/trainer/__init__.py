"""The Trainer and its arguments."""
