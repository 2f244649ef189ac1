"""What fails on one host fails on all, and the job can go on."""

import os
import resource

import jax
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def test_a_full_disk_or_a_damaged_shard_on_one_host(tmp_path):
    def job():
        strategy, host = rx.MultiWorkerMirroredStrategy(), jax.process_index()
        with strategy.scope():
            table = rx.Variable(np.ones(100_001, "f"), partitioner=rx.FixedShardsPartitioner(2))
            keys = rx.KeyStream(0)
        loose = rx.Variable(3.0)
        manager = rx.CheckpointManager(tmp_path, {"table": table, "keys": keys, "loose": loose})
        errors = []

        def attempt(*calls):
            try:
                for call in calls:
                    call()
            except (OSError, ValueError) as error:
                errors.append(f"{type(error).__name__}: {error}")

        manager.save(1)
        manager.wait()
        table.assign_add(np.ones(100_001))
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        if host == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
        attempt(lambda: manager.save(2), manager.wait)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        steps = manager.all_steps()
        manager.save(3)
        manager.wait()
        if host == 1:
            os.truncate(tmp_path / "3/default/table/c/1", 100)
        table.assign_add(np.ones(100_001))
        attempt(manager.restore)
        kept = set(table.numpy().tolist())
        manager.restore(1)
        manager.save(4)  # Left to the end of the process.
        return errors, steps, kept, set(table.numpy().tolist())

    for (full, damaged), steps, kept, restored in rx.launch(job, workers=2):
        assert full.startswith("OSError: Step 2 could not be saved") and "too large" in full
        assert damaged.startswith("ValueError") and "'table' from step 3" in damaged
        assert (steps, kept, restored) == ([1], {3.0}, {1.0})
    table, loose = rx.Variable(np.zeros(100_001, "f")), rx.Variable(0.0)
    manager = rx.CheckpointManager(tmp_path, {"table": table, "loose": loose})
    assert manager.restore(items=["table", "loose"]) == 4
    assert (set(table.numpy().tolist()), float(loose)) == ({1.0}, 3.0)
    assert sorted(os.listdir(tmp_path)) == ["1", "3", "4"]
