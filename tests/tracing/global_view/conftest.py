import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _broadcasting_as_models_use_it():
    with jax.numpy_rank_promotion("allow"):
        yield
