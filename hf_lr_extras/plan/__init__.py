"""Typed flags, defaults and the size of the data, resolved into one frozen plan. Nothing here imports torch."""
