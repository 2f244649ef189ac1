"""Jobs that fail: every process ends by itself, and says why."""

import re

import pytest

pytestmark = pytest.mark.slow

TWO = {"worker": 2}
LOOP = """
strategy = rx.MultiWorkerMirroredStrategy(stuck_timeout={stuck})
with strategy.scope():
    count = rx.Variable(0, name="count", synchronization="on_read", aggregation="sum")
def step():
    return count.assign_add(1).value
for number in range(40):
    if number == 20 and index == {culprit}:
        {fault}
    int(strategy.reduce("sum", strategy.run(step), axis=None))
print("finished")
"""


def run_loop(start_tasks, fault, culprit=1):
    results = start_tasks(LOOP.format(fault=fault, culprit=culprit, stuck=600), TWO).results()
    for status, output in results:
        assert status != 0, output
        assert "finished\n" not in output
    return [output for _, output in results]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_killed_host_is_named(start_tasks, culprit):
    outputs = run_loop(start_tasks, "os.kill(os.getpid(), signal.SIGKILL)", culprit)
    assert f"worker {culprit} died" in outputs[1 - culprit]
    assert f"worker {1 - culprit} died" not in outputs[1 - culprit]


def test_one_hosts_error_reaches_the_other(start_tasks):
    outputs = run_loop(start_tasks, "raise KeyError('no such column')")
    assert "worker 1 failed with KeyError: 'no such column'" in outputs[0]


def test_only_the_chief_reads_in_a_steady_loop(start_tasks):
    for output in run_loop(start_tasks, "print(count.numpy())", culprit=0):
        assert re.search(r"worker 0: read .*count.*\n  worker 1: run step", output)


def test_only_the_chief_reads_after_the_others_have_finished(start_tasks):
    script = """
    strategy = rx.MultiWorkerMirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
    with strategy.scope():
        table = rx.Variable(np.ones(8), name="table")
    if strategy.extended.should_checkpoint:
        table.numpy()
    """
    results = start_tasks(script, TWO).results()
    assert results[0][0] != 0
    for _, output in results:
        assert re.search(r"worker 0: read .*table.*\n  worker 1: has finished", output)


ENDLESS_STEP = """
strategy = rx.MultiWorkerMirroredStrategy(stuck_timeout=3)
def fetch():
    time.sleep(600 * index)
    return np.float32(1)
def step():
    x = jax.pure_callback(fetch, jax.ShapeDtypeStruct((), np.float32))
    return rx.get_replica_context().all_reduce("sum", x)
strategy.run(step).block_until_ready()
"""
SLOW_TO_COMPILE = """
strategy = rx.MultiWorkerMirroredStrategy(stuck_timeout=3)
def step():
    time.sleep(5 * index)
    return rx.get_replica_context().all_reduce("sum", 1)
print("sum", int(strategy.local_results(strategy.run(step))[0]))
"""


def test_stuck_hosts_end_the_job_and_one_that_compiles_does_not(start_tasks):
    # These jobs mostly sleep, so they run side by side.
    stuck_loop = LOOP.format(fault="time.sleep(600)", culprit=1, stuck=3)
    jobs = [start_tasks(script, TWO) for script in (stuck_loop, ENDLESS_STEP, SLOW_TO_COMPILE)]
    stuck, endless, compiling = (job.results() for job in jobs)
    for status, output in stuck:
        assert status != 0
        assert "worker 0 is waiting for worker 1" in output
        assert re.search(r"worker 1: is at .*task.py:\d+", output)
    for status, output in endless:
        assert status != 0
        assert re.search(r"waiting or working for .* run step", output)
    for status, output in compiling:
        assert (status, "sum 2" in output) == (0, True), output


def test_a_host_that_never_starts_is_named(start_tasks):
    script = "rx.MultiWorkerMirroredStrategy(startup_timeout=0.5)"
    tasks = start_tasks(script, TWO, [("worker", 0)])
    status, output = tasks.result(0)
    assert status != 0
    assert f"worker 1 ({tasks.cluster['worker'][1]}) did not start within 0.5 s" in output
