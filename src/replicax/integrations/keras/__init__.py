"""Keras 3 on a strategy. Keras computes on whole arrays, and XLA partitions each step."""

# Keras comes first, since importing it runs `activate`, which needs this folder's other modules.
import keras as _keras  # noqa: F401
