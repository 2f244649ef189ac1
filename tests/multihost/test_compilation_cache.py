"""A restarted job finds all its programs in JAX's persistent cache, in every process."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def _run(workers, cache, hash_seed):
    """For each process: its losses, the programs that it asked the cache for, and the hits."""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONHASHSEED": str(hash_seed),
    }
    launcher = ["-m", "replicax", "launch", "--workers", str(workers)] if workers > 1 else []
    command = [sys.executable, *launcher, pathlib.Path(__file__).with_name("cached_job.py")]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = sorted(line for line in done.stdout.splitlines() if "[[" in line)
    return [json.loads(line[line.index("[[") :]) for line in lines]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_restarted_job_compiles_nothing(workers, tmp_path):
    first, second = (_run(workers, tmp_path, hash_seed) for hash_seed in (1, 2))
    assert len(first) == len(second) == workers
    for (losses, asked, hits), (again, asked_again, hits_again) in zip(first, second):
        assert again == losses
        assert asked - hits >= 3  # The step in each view, and the `reduce`.
        assert hits_again == asked_again >= 3


def test_a_renamed_layer_runs_when_only_one_host_has_a_cache(tmp_path):
    def job():
        import jax
        from jax.experimental.compilation_cache import compilation_cache

        strategy = rx.MultiWorkerMirroredStrategy(stuck_timeout=20)
        if strategy.is_chief:
            jax.config.update("jax_compilation_cache_dir", str(tmp_path))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            compilation_cache.reset_cache()
        totals = []
        for name in ("dense", "renamed"):

            def step(x, name=name):
                with jax.named_scope(name):
                    return rx.get_replica_context().all_reduce("sum", 3 * x)

            totals.append(float(strategy.local_results(strategy.run(step, (1.0,)))[0]))
        return totals

    assert rx.launch(job, workers=2, devices_per_worker=1) == [[6.0, 6.0]] * 2
    assert list(tmp_path.glob("jit_step*"))
