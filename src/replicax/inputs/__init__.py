"""From iterables of batches to per-replica batches on their devices."""
