"""Forecasting the loss under any schedule from a few short runs. Nothing here imports torch."""
