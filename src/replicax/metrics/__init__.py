"""Metrics that each replica adds to by itself, and that are combined only when they are read."""

from replicax.metrics.adapter import Adapter
from replicax.metrics.confusion_matrix import ConfusionMatrix
from replicax.metrics.sums import Mean, Sum

__all__ = ["Adapter", "ConfusionMatrix", "Mean", "Sum"]
