import jax
import pytest


@pytest.fixture(autouse=True)
def _numpy_broadcasting():
    """Keras adds a bias of lower rank to its input."""
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)
