"""Optimizers, each a registered description. ``registry`` and ``settings`` import no torch."""
