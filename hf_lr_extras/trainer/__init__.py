"""The Trainer and its arguments. ``recipe``, ``optimizer_options``, ``advice`` and ``checkpoints`` import no torch."""
