"""Settings for the tests and the doctests: eight CPU devices and a strict JAX."""

import gc
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["KERAS_BACKEND"] = "jax"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Turns off LLVM's optimizer, which tiny arrays do not repay. XLA's own passes still run.
# Child processes inherit this. The fixture in tests/user_settings.py undoes it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Without cached bytecode, each of the many child processes would compile the library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import replicax as rx

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Many tests compile the same programs, and a second run compiles almost none.
jax.config.update("jax_compilation_cache_dir", f"{os.path.dirname(__file__)}/.pytest_cache/jax")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules are loaded. Its examples would then depend
# on the tests that ran before, whatever the seed.
providers._get_local_constants = lambda: providers._local_constants

# The fixtures whose processes serve many tests, and the group that their tests run in.
SHARED_JOBS = {"cluster": "servers", "hosts": "hosts", "two_hosts": "hosts", "three_hosts": "hosts"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives one xdist worker all the tests of a shared job or of a file, so each starts once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            jobs = [SHARED_JOBS[name] for name in item.fixturenames if name in SHARED_JOBS]
            item.add_marker(pytest.mark.xdist_group(jobs[0] if jobs else item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # The garbage collector need not walk the imported libraries again and again.


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, rx=rx)
