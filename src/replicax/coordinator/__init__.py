"""Keeps the released path `replicax.coordinator.local_cluster.LocalCluster` importable."""
