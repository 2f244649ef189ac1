"""Cluster descriptions, the start-up of processes, and the checks between hosts."""
