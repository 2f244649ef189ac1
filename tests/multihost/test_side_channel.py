"""The side channel as a tree: its shape, its rounds, and jobs that have a relay."""

import pytest

from replicax.multihost import tree
from replicax.multihost.rounds import Round, spread


@pytest.mark.parametrize("count", [2, 5, 6, 22, 1024])
def test_every_host_has_one_parent_and_none_has_many_children(count):
    paths = [tree.path_to(host, count) for host in range(count)]
    children = [branch.start for path in paths for branch in tree.branches(path[-1])]
    assert sorted(children) == list(range(1, count))
    assert max(len(tree.branches(path[-1])) for path in paths) <= 4
    assert max(map(len, paths)) - 1 == tree.depth(count)


def test_a_round_joins_only_values_that_are_the_same():
    given = Round()
    given.add([[3, 5, 1.0], [0, 2, 1]])
    assert (len(given), 2 in given, 4 in given) == (4, False, True)
    given.add([[2, 3, 1], [5, 6, True]])
    assert repr(given.runs()) == "[[0, 3, 1], [3, 5, 1.0], [5, 6, True]]"
    assert len(spread(given.runs())) == 6


# A chain of three: worker 2 reaches the chief only through worker 1. torchrun's variables name it.
CHAIN = """
chief = resolver.cluster_spec().task_address("worker", 0)
del os.environ["TF_CONFIG"]
os.environ.update(REPLICAX_FAN_OUT="1", WORLD_SIZE="3", RANK=str(index), MASTER_ADDR="127.0.0.1")
os.environ["JAX_COORDINATOR_PORT"] = chief.rpartition(":")[2]
strategy = rx.auto_strategy()
hosts = strategy._replicas.hosts
assert hosts.share("ranks", index // 2) == [0, 0, 1]
"""


@pytest.mark.slow
def test_rounds_and_time_outs_pass_through_a_relay(start_tasks, tmp_path):
    script = f"""{CHAIN}
while index == 1 and not os.path.exists("{tmp_path}/raised"):
    time.sleep(0.01)
try:
    rx.collective_ops.all_reduce(1, 3, 1, 1, timeout=1)
except TimeoutError as error:
    print(error)
    open("{tmp_path}/raised", "w").close()
print("sum", strategy.reduce("sum", index + 1, axis=None))
"""
    for status, output in start_tasks(script, {"worker": 3}).results():
        assert status == 0, output
        assert "before worker 1 came" in output
        assert "sum 6" in output


@pytest.mark.slow
def test_drift_in_a_steady_loop_is_found_before_a_save_could_commit(start_tasks):
    script = f"""{CHAIN}
step = strategy.jit(lambda state: state + 1, donate_argnums=0)
state = jnp.zeros(())
for number in range(12):
    state = step(state + float(index == 2 and number == 11))
hosts.verify_arguments()
print("not", "noticed")
"""
    for status, output in start_tasks(script, {"worker": 3}).results():
        assert status != 0
        assert "worker 0 and worker 1: 11.0\n  worker 2: 12.0" in output
        assert "not noticed" not in output


@pytest.mark.slow
def test_a_killed_relay_is_named_above_and_below(start_tasks):
    script = f"""{CHAIN}
hosts.share("all are here", None)
if index == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(100)
"""
    for status, output in start_tasks(script, {"worker": 3}).results()[::2]:
        assert status != 0
        assert "worker 1 died" in output
