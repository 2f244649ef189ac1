import jax
import pytest

import replicax as rx


@pytest.fixture(scope="session")
def cluster():
    """Two workers and two servers, for the tests that kill nothing."""
    with pytest.MonkeyPatch.context() as patch:  # The tasks compile many of the same programs.
        patch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        resolver = rx.local_cluster(workers=2, ps=2)
    with resolver:
        yield resolver


@pytest.fixture
def strategy(cluster):
    with rx.ParameterServerStrategy(cluster, timeout=120) as strategy:
        yield strategy


@pytest.fixture
def coordinator(strategy):
    return rx.ClusterCoordinator(strategy)


@pytest.fixture
def alone(cluster):
    """A coordinator that knows only the first worker, so that its calls run in order."""
    jobs = cluster.cluster_spec().as_dict()
    spec = rx.ClusterSpec({"worker": jobs["worker"][:1], "ps": jobs["ps"]})
    with rx.ParameterServerStrategy(rx.SimpleClusterResolver(spec), timeout=120) as strategy:
        yield rx.ClusterCoordinator(strategy)
