"""A fixture for tests that run users' code, such as models and the manual's examples."""

import jax
import pytest


@pytest.fixture(autouse=True)
def user_settings(monkeypatch):
    """JAX as users have it, in new processes too: NumPy's broadcasting and every optimization."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.numpy_rank_promotion("allow"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)
