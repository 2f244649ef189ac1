"""What the compiled program overlaps on a slow link. One process is told that it has one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, mirrored, mlp_batches, mlp_params, row_losses, train, train_plain

import replicax as rx
from replicax.core import jax_compat
from replicax.explanation.arguments import program_on
from replicax.explanation.hlo import HloModule

pytestmark = pytest.mark.slow

WIDTH = 256  # The least at which a matrix is summed on its own.
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))


def on_slow_link(replicas, **options):
    strategy = mirrored(replicas, **options)
    strategy._replicas.has_slow_link = True
    return strategy


class Compiled:
    """The operations of a step, or of its first loop, in the order of XLA's schedule."""

    def __init__(self, strategy, step, *args):
        compiled = program_on(None, strategy, step, args).lower().compile()
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        self._executions = list(HloModule(compiled.as_text()).executions())

    def holding(self, opcode, in_loop=False):
        """The operations that are, or that call, one with this opcode."""
        scope = self._executions[0].caller
        if in_loop:
            loop = next(
                n for n, x in enumerate(self._executions) if x.instruction.opcode == "while"
            )
            scope = self._executions[loop + 1].caller
        found, outer, own = [], None, set(scope.instructions.values())
        inner = range(len(self._executions))
        places = [n for n in inner if self._executions[n].instruction in own]
        for each, _, _ in self._executions[places[0] : places[-1] + 1]:
            outer = each if each in own else outer
            found += [outer] * (each.opcode == opcode)
        return found


def awaited(operation, candidates):
    """How many of the candidates must end before the operation can start."""
    before, new = set(), {operation}
    while new:
        new = {x for each in new for x in each.operands} - before
        before |= new
    return len(before & set(candidates))


def training_step(strategy, shapes, loss):
    with strategy.scope():
        params = rx.Variable(shapes)
        optimizer = rx.Optimizer(optax.adam(0.1), params)
    return lambda x: optimizer.apply_gradients(jax.grad(loss)(params.local, x))


def matrices(*shape):
    return jax.ShapeDtypeStruct((*shape, WIDTH, WIDTH), jnp.float32)


@jax.checkpoint
def layer(x, shards):
    return jnp.tanh(x @ rx.unshard(shards)), None


def test_gradients_leave_during_the_backward_pass():
    @jax.jit
    def loss(params, x):
        for name in "badc":  # The pytree's order is not that of the layers.
            x = jnp.tanh(x @ params[name])
        return x.sum()

    strategy, x = on_slow_link(2), np.ones((8, WIDTH), "f4")
    step = Compiled(strategy, training_step(strategy, dict.fromkeys("abcd", matrices()), loss), x)
    sums, products = step.holding("all-reduce"), step.holding("dot")
    # 4 products forward. Each sum then needs one more layer's 2, and the last waits for all.
    assert [awaited(each, products) for each in sums] == [5, 6, 7, 11]
    assert not step.holding("all-gather")
    # No gradient or sum but the last shares memory, which would make the backward pass wait.
    assert 7 <= step.temporary_bytes / (4 * WIDTH**2) < 8


def test_the_global_view_sums_each_gradient_on_its_own():
    strategy = on_slow_link(2)
    grad = strategy.jit(jax.grad(lambda p, x: jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]).sum()))
    params = strategy.place([matrices()] * 2)
    step = Compiled(strategy, grad, params, jax.ShapeDtypeStruct((8, WIDTH), jnp.float32))
    assert len(step.holding("all-reduce")) == 2


def test_each_gather_runs_beside_the_layer_before():
    def unrolled(layers, x):
        for shards in layers:
            x, _ = layer(x, shards)
        return x.sum()

    strategy = on_slow_link(8, variable_partitioner=rx.FullyShardedPartitioner())
    x, count = np.ones((2, WIDTH), "f4"), 10
    step = Compiled(strategy, training_step(strategy, [matrices()] * count, unrolled), x)
    gathers, products = step.holding("all-gather"), step.holding("dot")
    waits = [awaited(each, products) for each in gathers]
    # Nothing needs the last layer's forward pass. Going backward, each layer is gathered again,
    # and has 2 products on the way to the next.
    assert waits == [0, *range(count - 1), *range(count - 1, 3 * count - 3, 2)]
    assert step.temporary_bytes < 7 * 4 * WIDTH**2

    def scanned(layers, x):
        return jax.lax.scan(layer, x, layers)[0].sum()

    step = Compiled(strategy, training_step(strategy, matrices(count), scanned), x)
    (gather,), (product,) = (step.holding(name, in_loop=True) for name in ("all-gather", "dot"))
    assert awaited(product, [gather]) == awaited(gather, [product]) == 0
    assert step.temporary_bytes < 7 * 4 * WIDTH**2


@pytest.mark.parametrize(("shard_state", "row_counts"), [("auto", [1]), (True, [6, 6])])
def test_overlapped_sums_give_one_devices_result(shard_state, row_counts):
    sizes = (WIDTH, WIDTH + 1, WIDTH, WIDTH)
    params, batches = mlp_params(sizes), mlp_batches(row_counts, sizes)
    weights, optimizer = train(on_slow_link(2), CLIPPED, params, batches, shard_state=shard_state)
    assert_close(weights.value, train_plain(CLIPPED, params, batches))
    is_sharded = any(layout.sharded_dims for layout in optimizer.state._storage.layouts)
    assert is_sharded == (shard_state is True)


def test_sums_in_a_loop_keep_their_values_and_callbacks():
    strategy, calls = on_slow_link(2), []

    def one_pass(x, _):
        context = rx.get_replica_context()
        x += context.replica_id_in_sync_group
        first = context.all_reduce("sum", x)
        jax.debug.callback(lambda _: calls.append("first"), first[0, 0])
        second = context.all_reduce("sum", (x * x).astype("int32"))
        return context.all_reduce("sum", first + second), None

    result = strategy.run(lambda: jax.lax.scan(one_pass, jnp.ones((WIDTH, WIDTH)), length=2)[0])
    want = 1
    for _ in range(2):
        want = 2 * sum(x + x * x for x in (want, want + 1))
    np.testing.assert_array_equal(result.array, np.full((2, WIDTH, WIDTH), want))
    jax.effects_barrier()
    assert len(calls) == 4


def test_prefetching_gives_one_devices_result():
    """With padding, copies of shards, a short batch, and a layer that is used twice."""

    def losses(params, batch):
        @jax.checkpoint
        def block(x, shards):
            p = rx.unshard(shards)
            y = jnp.tanh(x @ p["w"] + p["b"][None])
            return y, y.sum(axis=1)

        x, _ = block(batch["x"], params["first"])
        x, sums = jax.lax.scan(block, x, params["stack"], reverse=True)
        x, _ = block(x, jax.tree.map(lambda s: s[1], params["stack"]))
        return row_losses([rx.unshard(params["last"])], batch | {"x": x}) + sums[0] - sums[2]

    first, *stack, last = mlp_params((5,) * 6)
    params = {"first": first, "stack": jax.tree.map(lambda *x: np.stack(x), *stack), "last": last}
    batches = mlp_batches([3], (5, 5))
    strategy = on_slow_link(4, variable_partitioner=rx.fixed_size_partitioner(2, axis=-1))
    with strategy.scope():
        weights = rx.Variable(params)
        optimizer = rx.Optimizer(CLIPPED, weights)

    def step(batch):
        grads = jax.grad(lambda p: rx.compute_average_loss(losses(p, batch)))(weights.local)
        optimizer.apply_gradients(grads)

    for batch in strategy.distribute_dataset(batches):
        strategy.run(step, (batch,))
    assert_close(weights.value, train_plain(CLIPPED, params, batches, losses))


def test_a_step_with_compiler_options_can_be_transformed():
    strategy = on_slow_link(2)

    def total(scale):
        return strategy.reduce("sum", strategy.run(jnp.square, (scale,)), axis=None)

    assert jax.jit(total)(3.0) == total(3.0) == 18
    assert jax.grad(total)(3.0) == 12


def test_layers_that_cannot_be_prefetched_stay_right():
    """One that the layer before chooses, and those of a loop that counts for itself."""

    def losses(stack, batch, total=lambda x: x):
        x, _ = layer(batch["x"], stack[0])
        x, _ = layer(x, stack[1 + (total(x.sum()) > 0).astype("int32")])
        x = jax.lax.fori_loop(0, 3, lambda i, x: layer(x, stack[i])[0], x)
        return jnp.sum((x - batch["y"]) ** 2, axis=1)

    def on_replica(stack, batch):
        total = lambda x: rx.get_replica_context().all_reduce("sum", x)  # noqa: E731
        return rx.compute_average_loss(losses(stack, batch, total))

    stack, batches = np.stack([p["w"] for p in mlp_params((4,) * 4)]), mlp_batches([4, 4], (4, 4))
    strategy = on_slow_link(2, variable_partitioner=rx.fixed_size_partitioner(2, axis=-1))
    with strategy.scope():
        weights = rx.Variable(stack)
        optimizer = rx.Optimizer(CLIPPED, weights)

    def step(batch):
        optimizer.apply_gradients(jax.grad(on_replica)(weights.local, batch))

    for batch in strategy.distribute_dataset(batches):
        strategy.run(step, (batch,))
    assert_close(weights.value, train_plain(CLIPPED, stack, batches, losses))


@pytest.mark.skipif(not jax_compat.ORDERS_COLLECTIVES_ACROSS_THREADS, reason="none is handed over")
@pytest.mark.parametrize("rows", [(8,), (2, 4)])
def test_a_sum_comes_last_in_its_branch(rows):
    """The runtime hands the later operations to another thread, and gloo blocks the one it gets."""

    def loss(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x).sum()

    strategy, x = on_slow_link(2), np.ones((*rows, WIDTH), "f4")
    step = training_step(strategy, [matrices()] * 3, loss)
    text = program_on(None, strategy, step, (x,)).lower().compile().as_text()
    branches = [x for x in text.split("\n\n") if " all-reduce(" in x]
    assert [x.partition(" all-reduce(")[0].count(" fusion(") for x in branches] == [12] * 3
