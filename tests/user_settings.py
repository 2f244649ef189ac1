"""A fixture for tests that run users' code, such as models and the manual's examples."""

import jax
import pytest


@pytest.fixture(autouse=True)
def user_settings(monkeypatch):
    """Allows NumPy's broadcasting. Halves compile times, in new processes too, on tiny models."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.numpy_rank_promotion("allow"):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
