"""Corpora, recipes and the training loop."""
