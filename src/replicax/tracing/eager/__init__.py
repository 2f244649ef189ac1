"""Runs a step's Python code on real arrays under `jax.disable_jit()`, for debugging."""
