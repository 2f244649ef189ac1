"""Hosts that go different ways all raise, each shows every version, and the job can go on."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def reduce_other_keys(strategy, host):
    x = strategy.run(lambda: 1.0)
    strategy.reduce("sum", {"a": x} if host else {"a": x, "b": x}, axis=None)


def reduce_other_shapes(strategy, host):
    both = strategy.run(lambda: (jnp.ones(2), jnp.ones(3)))
    strategy.reduce("sum", both[host], axis=None)


def reduce_another_way(strategy, host):
    strategy.reduce("max" if host else "sum", strategy.run(lambda: 1.0), axis=None)


def run_other_steps(strategy, host):
    def train():
        return 1.0

    def evaluate():
        return 1.0

    strategy.run(evaluate if host else train)


def jit_with_other_constants(strategy, host):
    (x,) = strategy.distribute_dataset([np.ones(4)])
    strategy.jit(lambda x: (x * (host + 2)).sum())(x)


def run_other_lambdas(strategy, host):
    if host:
        strategy.run(lambda: 1.0)
    else:
        strategy.run(lambda: 2.0)


def branch_inside_the_step(strategy, host):
    def step(x):
        return rx.get_replica_context().all_reduce("sum", x) if host else x

    strategy.run(step, args=(1.0,))


def print_on_the_chief_beside_a_collective(strategy, host):
    def step(x):
        if host == 0:
            jax.debug.print("{}", x)
        return rx.get_replica_context().all_reduce("sum", x)

    strategy.run(step, args=(1.0,))


def reduce_a_constant_of_its_own(strategy, host):
    strategy.run(lambda x: rx.get_replica_context().all_reduce("sum", x + host), args=(1.0,))


def write_a_constant_of_its_own(strategy, host):
    with strategy.scope():
        weight = rx.Variable(1.0)
    strategy.run(lambda: weight.assign(weight * (0.5 + host)))


def pass_other_arguments(strategy, host):
    strategy.run(lambda rate: rate, args=(0.25 + host,))


def mix_its_number_into_a_global_array(strategy, host):
    with strategy.scope():
        weight = rx.Variable(1.0)
    weight.assign(weight.value + host)


def mix_its_number_into_the_global_view(strategy, host):
    double = strategy.jit(lambda x: 2 * x)
    double(double(1.0) + host)


@functools.cache
def strategy_with_a_model_axis(spans_hosts=False):
    """Each host holds a whole array that is split along the model axis, or else half of one."""
    grid = np.reshape(jax.devices(), (2, 2))
    mesh = jax.sharding.Mesh(grid.T if spans_hosts else grid, ("replica", "model"))
    return rx.MultiWorkerMirroredStrategy(mesh=mesh)


def split_along_model(strategy):
    sharding = jax.NamedSharding(strategy.mesh, jax.P("model"))
    return jax.make_array_from_callback((4,), sharding, np.arange(4, dtype="f").__getitem__)


def mix_its_number_into_a_split_argument(_, host):
    strategy = strategy_with_a_model_axis()
    strategy.jit(lambda x: 2 * x)(split_along_model(strategy) + host)


def mix_its_number_into_a_split_constant(_, host):
    strategy = strategy_with_a_model_axis()
    constant = split_along_model(strategy) + host
    strategy.jit(lambda: 2 * constant)()


def mix_its_number_into_a_split_initial_value(_, host):
    strategy = strategy_with_a_model_axis()
    with strategy.scope():
        rx.Variable(split_along_model(strategy) + host)


def reduce_a_plain_value_on_the_chief(_, host):
    mesh = jax.sharding.Mesh(jax.devices()[::2], "replica")
    strategy = rx.MultiWorkerMirroredStrategy(mesh=mesh)
    strategy.run(lambda: 1.0) if host else strategy.reduce("mean", 1.0)


def pass_other_results(strategy, host):
    both = strategy.jit(lambda x: (x, 2 * x))(1.0)
    strategy.run(lambda x: x, args=(both[host],))


def assign_other_values(strategy, host):
    with strategy.scope():
        rx.Variable(0, name="epoch").assign(40 + host)


def make_other_variables(strategy, host):
    with strategy.scope():
        rx.Variable(np.zeros(2 + host, np.float32))


def read_other_metrics(strategy, host):
    with strategy.scope():
        metrics = [rx.Variable(0, synchronization="on_read", aggregation="sum") for _ in range(2)]
    metrics[host].numpy()


def distribute_other_structures(strategy, host):
    strategy.distribute_values_from_function(lambda _: {"a": 1} if host else {"a": 1, "b": 2})


CASES = {
    reduce_other_keys: r"worker 0: \{'a': reduce SUM .*, 'b': .*\n  worker 1: \{'a': [^,]*\}",
    reduce_other_shapes: r"worker 0: reduce .* float32\[2\]\n  worker 1: reduce .* float32\[3\]",
    reduce_another_way: r"worker 0: reduce SUM.*\n  worker 1: reduce MAX",
    run_other_steps: r"worker 0: run train .*\n  worker 1: run evaluate",
    run_other_lambdas: r"worker 0: run <lambda> of line.*\n  worker 1: run <lambda> of line",
    jit_with_other_constants: r"(?s)worker 0: run <lambda>.*worker 1: .*closed-over value",
    branch_inside_the_step: r"worker 0: run step .*\n  worker 1: run step",
    print_on_the_chief_beside_a_collective: r"(?s)worker 0: run step .*worker 1: .*jax.debug.print",
    reduce_a_constant_of_its_own: r"(?s)worker 0: .*worker 1: .*closed-over value",
    write_a_constant_of_its_own: r"(?s)worker 0: .*worker 1: .*closed-over value",
    pass_other_arguments: r"(?s)worker 0: 0.25\n  worker 1: 1.25.*distribute_values_from_function",
    mix_its_number_into_a_global_array: r"worker 0: 1.0\n  worker 1: 2.0",
    mix_its_number_into_the_global_view: r"worker 0: 2.0\n  worker 1: 3.0",
    mix_its_number_into_a_split_argument: r"worker 0: a sharded array with.*\n  worker 1: a shar",
    mix_its_number_into_a_split_constant: r"(?s)worker 0: .*worker 1: .*closed-over value",
    mix_its_number_into_a_split_initial_value: r"(?s)start Variable.*worker 0: a sharded array",
    reduce_a_plain_value_on_the_chief: r"worker 0: reduce a plain value.*\n  worker 1: run",
    pass_other_results: r"worker 0: results of earlier calls.*\n  worker 1: results",
    assign_other_values: r"(?s)epoch.*worker 0: 40\n  worker 1: 41",
    make_other_variables: r"worker 0: .*float32\[2\]\n  worker 1: .*float32\[3\]",
    read_other_metrics: r"worker 0: read .*\n  worker 1: read",
    distribute_other_structures: r"worker 0: .*'b'.*\n  worker 1: .*\{'a': \*\}",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_all_raise_and_show_each_version(two_hosts, case):
    def work(strategy):
        with pytest.raises(RuntimeError, match=CASES[case]):
            case(strategy, jax.process_index())
        return float(strategy.reduce("sum", strategy.run(lambda: 1.0), axis=None))

    assert two_hosts(work) == [4, 4]


def test_a_variable_made_from_a_replicated_array_starts_from_the_chiefs(two_hosts):
    def work(strategy):
        own = strategy.jit(lambda: jnp.ones(4))() + jax.process_index()
        with strategy.scope():
            made = [rx.Variable(own, partitioner=x) for x in (None, rx.FullyShardedPartitioner())]
        outside = rx.Variable(own)
        read = strategy.jit(lambda: outside.value)()
        return [np.asarray(x).tolist() for x in (*(v.numpy() for v in made), read)]

    assert two_hosts(work) == [[[1] * 4] * 3] * 2


@pytest.mark.parametrize("spans_hosts", [False, True])
def test_equal_split_arguments_pass_in_a_steady_loop(two_hosts, spans_hosts):
    def work(_):
        strategy = strategy_with_a_model_axis(spans_hosts)
        double, x = strategy.jit(lambda x: 2 * x), split_along_model(strategy)
        for _ in range(6):
            x = double(x + 1)
        strategy._replicas.hosts.verify_arguments()
        return float(strategy.jit(jnp.sum)(x))

    assert two_hosts(work) == [64 * 6 + 4 * 126] * 2


def test_shards_are_compared_between_the_hosts_that_hold_them(start_tasks):
    script = """
    strategy = rx.MultiWorkerMirroredStrategy(mesh={"data": 2, "model": 2}, axis_name="data")
    sharding = jax.NamedSharding(strategy.mesh, jax.P("model"))
    step = strategy.jit(jnp.sum)
    for number in range(9):
        values = np.arange(4.0) + (number == 7 and index == 3)
        step(jax.make_array_from_callback((4,), sharding, values.__getitem__)).block_until_ready()
        print("done", number)
    """
    for status, output in start_tasks(script, {"worker": 4}).results():
        assert status != 0
        assert "done 6" in output
        assert "different plain arguments" in output


def test_harmless_differences_are_allowed(two_hosts):
    def work(strategy):
        host = jax.process_index()

        @functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["fn"])
        @dataclasses.dataclass
        class State:
            x: float
            fn: object  # Its `repr` holds an address, which differs between processes.

        def step(state):
            if host == 0:
                jax.debug.callback(lambda _: None, state.x)
            return State(state.x + host, state.fn)

        result = strategy.reduce("sum", strategy.run(step, (State(1.0, lambda: None),)))
        return float(result.x)

    assert two_hosts(work) == [6, 6]


def test_hosts_may_reach_a_step_from_different_lines(two_hosts):
    def work(strategy):
        square = jax.jit(jnp.square)

        def step(x):
            return rx.get_replica_context().all_reduce("sum", square(x))

        if jax.process_index() == 0:
            square(1.0)
            return float(strategy.reduce("max", strategy.run(step, (3.0,))))
        return float(strategy.reduce("max", strategy.run(step, (3.0,))))

    assert two_hosts(work) == [36, 36]
