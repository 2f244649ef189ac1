"""Runs one step on replicas whose batches have different shapes."""
