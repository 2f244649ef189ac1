"""Tests with real launchers and real links. They need root; `make test-cluster` runs them."""

import os

import pytest
from host_jobs import no_cluster_in_the_environment  # noqa: F401
from namespaces import Network, why_no_namespaces


@pytest.fixture
def network(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    os.environ["PYTHONUNBUFFERED"] = "1"
    with Network(tmp_path) as made:
        yield made
