"""Rewrites of a checked step that let its collectives run beside its arithmetic."""
