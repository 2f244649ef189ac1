"""Optimizers, losses and random keys."""
