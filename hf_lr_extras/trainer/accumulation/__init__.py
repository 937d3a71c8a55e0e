"""Giving a step that is split over micro-batches and ranks the gradient of one large batch.

Each micro-batch's loss is computed as if it were the whole step. ``terms`` reads from the autograd graph what that loss
averaged over, ``counts`` counts the candidates in every micro-batch, ``shares`` finds the one that fits, and
``weighting`` weights each term by its share of that count.
"""
