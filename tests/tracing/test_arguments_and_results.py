"""What goes into a program is the caller's to reuse, and what comes out holds no tracer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools import local, mirrored, variable

import replicax as rx


def aligned(size=64):
    """A buffer whose memory a CPU device would share."""
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]


def refilled(count):
    buffer = aligned()
    for i in range(count):
        buffer[:] = i
        yield {"x": buffer}


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_buffer_that_is_refilled_is_copied_on_every_path(replicas):
    strategy = mirrored(replicas)

    def first(batch):
        return batch["x"][0]

    batches = refilled(replicas + 1)
    values = strategy.distribute_values_from_function(lambda _: next(batches))
    next(batches)
    assert [x["x"][0] for x in local(strategy, values)] == list(range(replicas))
    assert local(strategy, strategy.run_steps(first, refilled(3), 3))[0] == [0, 1, 2]
    pairs, batches = rx.function(lambda it: [*map(first, [next(it), next(it)])]), refilled(6)
    assert np.ravel([pairs(batches) for _ in range(3)]).tolist() == list(range(6))

    def slow(batch):  # It reads the batch long after the call has returned.
        late = jax.lax.fori_loop(0, 20, lambda _, a: a @ a, jnp.eye(64))
        return (late @ batch["x"])[0]

    for call in (lambda b: strategy.run(slow, (b,)), rx.function(slow), strategy.jit(slow)):
        results = [call(batch) for batch in refilled(4)]
        assert [local(strategy, x)[0] for x in results] == [0, 1, 2, 3]
    buffer = aligned(64 * replicas).reshape(replicas, 64)
    with strategy.scope():
        made = [rx.PerReplica(list(buffer)), rx.PerReplica.from_array(buffer, strategy)]
    buffer[:] = 1
    assert not any(x.array.any() for x in made)


@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class WithStaticField:
    loss: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    "wrap",
    [Metrics, lambda x: {"a": Metrics([{"b": x}])}, lambda x: lambda: x, WithStaticField],
    ids=["dataclass", "nested", "closure", "static field"],
)
def test_a_result_that_hides_a_traced_array_is_refused(wrap):
    strategy = mirrored(2)
    count = variable(strategy, 0)

    def step(x):
        count.assign_add(1)
        return wrap(x + 1)

    for call in (lambda x: strategy.run(step, (x,)), rx.function(step), strategy.jit(step)):
        with pytest.raises(TypeError, match=r"holds a traced array.*register_dataclass"):
            call(1.0)
    assert int(count) == 0
    assert strategy.run(lambda: Metrics("plain")) == Metrics("plain")


def test_a_function_loops_over_a_dataset_anew_on_each_call():
    strategy, traces = mirrored(2), []
    total = variable(strategy, 0, aggregation="sum")
    dataset = strategy.distribute_dataset([np.arange(4), np.arange(4, 8), np.arange(8, 11)])

    def step(x):
        traces.append(len(x))
        total.assign_add(x.sum())
        return x.sum()

    @rx.function
    def epoch(dataset):
        total.assign_add(100)
        return [strategy.reduce("sum", strategy.run(step, (x,)), axis=None) for x in dataset]

    @rx.function
    def first_two(steps):
        batches = iter(dataset)
        return [strategy.reduce("sum", next(batches), axis=0) for _ in range(2)], next(steps)

    steps = iter(range(3))
    for call in range(3):
        assert list(map(int, epoch(dataset))) == [6, 22, 27]
        assert jax.tree.map(int, first_two(steps)) == ([6, 22], call)
    assert (int(total), sorted(traces)) == (3 * 155, [1, 2, 2])
    with pytest.raises(RuntimeError, match="for ever"):
        rx.function(lambda: strategy.run(lambda: next(iter(dataset))))()
