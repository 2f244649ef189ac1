"""Measures replicax beside its peers. See docs/performance.md."""
