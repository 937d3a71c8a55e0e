"""Saving and resuming. ``store`` imports no torch."""
