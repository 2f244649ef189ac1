import os

import pytest


@pytest.fixture(autouse=True)
def _no_cluster_in_the_environment():
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(("TF_CONFIG", "SLURM_", "TPU_WORKER_", "CUDA_VISIBLE", "REPLICAX_")):
            del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(saved)
