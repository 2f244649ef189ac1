import jax
import pytest


@pytest.fixture(autouse=True)
def _broadcast_as_users_do():
    with jax.numpy_rank_promotion("allow"):
        yield
