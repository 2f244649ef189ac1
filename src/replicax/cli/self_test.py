"""`replicax doctor --full`: training, collectives and a checkpoint, against known answers."""

import contextlib
import functools
import platform
import statistics
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

import replicax as rx
from replicax.cluster.roles import join_names

Check = Callable[[], str]  # Says what it found, or raises.
Weights = dict[str, Any]

_FEATURES, _HIDDEN = 8, 32
_MEGABYTES = {"cpu": 4}  # For each replica in the all-reduce that is timed. Accelerators get 64.


def run_checks(
    strategy: rx.Strategy, directory: str | None, show: Callable[[str, str], None]
) -> bool:
    """Runs every check on all hosts, and shows what failed on which. Returns whether all passed."""
    hosts, failed = strategy._replicas.hosts, []
    for label, check in _checks(strategy, directory):
        try:
            with warnings.catch_warnings():  # Each check has a step of its own, on purpose.
                warnings.filterwarnings("ignore", ".*has been traced and compiled")
                finding, error = check(), None
        except Exception as raised:
            finding, error = "", f"{type(raised).__name__}: {raised}".strip()[:1000]
        try:
            reports = hosts.share("self-test", error and [error, platform.node()])
        except RuntimeError:
            # The others still wait inside the check, which ends the job. Only this host knows why.
            if error:
                show(label, f"FAILED on host {hosts.index} ({platform.node()}): {error}")
            raise
        by_error: dict[str, list[str]] = {}
        for host, theirs in enumerate(reports):
            if theirs:
                by_error.setdefault(theirs[0], []).append(f"host {host} ({theirs[1]})")
        for text, where in by_error.items():
            show(label, f"FAILED on {join_names(where)}: {text}")
        if by_error:
            failed.append(label)
        else:
            show(label, finding)
    show("result", f"FAILED: {join_names(list(dict.fromkeys(failed)))}" if failed else "all passed")
    return not failed


def _checks(strategy: rx.Strategy, directory: str | None) -> Iterator[tuple[str, Check]]:
    for name in _collectives(strategy.num_replicas_in_sync):
        yield "collective", functools.partial(_check_collective, strategy, name)
    for view in ("run", "jit"):
        for is_sharded in (False, True):
            yield "training", functools.partial(_check_training, strategy, view, is_sharded)
    yield "checkpoint", functools.partial(_check_checkpoint, strategy, directory)
    yield "bandwidth", functools.partial(_measure_bandwidth, strategy)


def _collectives(count: int) -> dict[str, tuple[Callable[..., Any], Callable[..., Any]]]:
    """Each one's call, and its result on replica `i` from the `rows` of all replicas."""
    return {
        "all_reduce": (lambda c, x: c.all_reduce("sum", x), lambda rows, i: rows.sum(0)),
        "all_reduce max": (lambda c, x: c.all_reduce("max", x), lambda rows, i: rows.max(0)),
        "all_gather": (lambda c, x: c.all_gather(x[:1], axis=0), lambda rows, i: rows[:, 0]),
        "reduce_scatter": (
            lambda c, x: c.reduce_scatter("sum", x, 0),
            lambda rows, i: rows.sum(0)[i : i + 1],
        ),
        "all_to_all": (lambda c, x: c.all_to_all(x, 0, 0), lambda rows, i: rows[:, i]),
        "broadcast": (lambda c, x: c.broadcast(x, count - 1), lambda rows, i: rows[-1]),
    }


def _check_collective(strategy: rx.Strategy, name: str) -> str:
    count = strategy.num_replicas_in_sync
    call, expect = _collectives(count)[name]
    # Small whole numbers, whose sums are exact in any order.
    rows = np.random.default_rng(0).integers(100, size=(count, count), dtype=np.int8).astype("f")
    values = strategy.distribute_values_from_function(lambda c: rows[c.replica_id_in_sync_group])

    def step(x: jax.Array) -> tuple[Any, Any]:
        context = rx.require_replica_context()
        return context.replica_id_in_sync_group, call(context, x)

    for replica, found in strategy.local_results(strategy.run(step, args=(values,))):
        if not np.array_equal(found, wanted := expect(rows, int(replica))):
            raise RuntimeError(f"{name} gave replica {replica} {found}, not {wanted}.")
    return f"ok, {name}"


def _example_losses(weights: Weights, x: jax.Array) -> jax.Array:
    # Accelerators would otherwise multiply in fewer bits than the comparison allows for.
    dot = functools.partial(jnp.dot, precision="highest")
    return jnp.sum((dot(jnp.tanh(dot(x, weights["in"])), weights["out"]) - x) ** 2, axis=1)


def _problem(replicas: int) -> tuple[Weights, list[np.ndarray], optax.GradientTransformation]:
    """Weights, batches of which the last is short, and an optimizer that has state."""
    rng = np.random.default_rng(0)
    shapes = {"in": (_FEATURES, _HIDDEN), "out": (_HIDDEN, _FEATURES)}
    weights = {name: 0.2 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    sizes = (4 * replicas, 4 * replicas, replicas + 1)
    batches = [rng.standard_normal((rows, _FEATURES), np.float32) for rows in sizes]
    return weights, batches, optax.sgd(0.02, momentum=0.9)


@functools.cache
def _on_one_device(replicas: int) -> Weights:
    weights, batches, transformation = _problem(replicas)

    @jax.jit
    def train(weights: Weights) -> Weights:
        state = transformation.init(weights)
        for x in batches:
            grads = jax.grad(lambda w, x: _example_losses(w, x).mean())(weights, x)
            updates, state = transformation.update(grads, state)
            weights = optax.apply_updates(weights, updates)
        return weights

    return jax.device_get(train(weights))


def _check_training(strategy: rx.Strategy, view: str, is_sharded: bool) -> str:
    initial, batches, transformation = _problem(strategy.num_replicas_in_sync)
    with strategy.scope():
        partitioner = rx.FullyShardedPartitioner() if is_sharded else None
        weights = rx.Variable(initial, partitioner=partitioner)
        optimizer = rx.Optimizer(transformation, weights)

    def step(x: jax.Array) -> None:
        gradient = jax.grad(lambda w: rx.compute_average_loss(_example_losses(w, x)))
        optimizer.apply_gradients(gradient(weights.value))

    train = strategy.jit(step) if view == "jit" else lambda x: strategy.run(step, args=(x,))
    for batch in strategy.distribute_dataset(batches):
        train(batch)
    found, wanted = weights.numpy(), _on_one_device(strategy.num_replicas_in_sync)
    error = np.max([np.abs(found[name] - wanted[name]).max() for name in wanted])
    what = f"strategy.{view}, {'sharded' if is_sharded else 'mirrored'}, with a short batch"
    if not error < 1e-4:
        raise RuntimeError(f"{what}: the weights differ from one device's by {error:.1e}.")
    return f"ok, {what}: within {error:.0e} of one device"


def _check_checkpoint(strategy: rx.Strategy, directory: str | None) -> str:
    hosts = strategy._replicas.hosts
    if directory is None and hosts.count > 1:
        return "skipped: name a directory that all hosts share, with --checkpoint-dir"
    name = hosts.share("folder", f"replicax-doctor-{uuid.uuid4().hex[:8]}")[0]
    folder = epath.Path(directory or tempfile.gettempdir()) / name
    values = np.arange(64.0 * strategy.num_replicas_in_sync, dtype=np.float32).reshape(-1, 8)
    with strategy.scope():
        table = rx.Variable(values, partitioner=rx.FullyShardedPartitioner())
    try:
        with rx.CheckpointManager(str(folder), {"table": table}) as manager:
            manager.save(1)
            manager.wait()
            table.assign(np.zeros_like(values))
            manager.restore()
        is_equal = np.array_equal(table.numpy(), values)  # It waits until all hosts have read.
    finally:
        with contextlib.suppress(OSError):  # Each host tries, in case they do not share it.
            folder.rmtree()
    if not is_equal:
        raise RuntimeError(f"What was restored from {folder} is not what was saved.")
    return f"ok, saved and restored in {folder.parent}"


def _measure_bandwidth(strategy: rx.Strategy) -> str:
    count = strategy.num_replicas_in_sync
    if count == 1:
        return "skipped: there is one replica"
    megabytes = _MEGABYTES.get(jax.default_backend(), 64)
    block = np.ones(megabytes * 250_000, np.float32)
    values = strategy.distribute_values_from_function(lambda _: block)
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        strategy.reduce("sum", values, axis=None).block_until_ready()
        seconds.append(time.perf_counter() - started)
    median = statistics.median(seconds[1:])  # The first call compiles.
    # In a ring each replica sends this much, so the rate compares with that of one link.
    sent = 2 * (count - 1) / count * megabytes / 1000
    return (
        f"all-reduce of {megabytes} MB on {count} replicas in {1000 * median:.1f} ms: "
        f"{sent / median:.2f} GB/s of bus bandwidth"
    )
