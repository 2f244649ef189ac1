"""Optimizers, losses, random keys and checkpoints."""
