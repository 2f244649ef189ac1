"""The namespace `d` that cases use, once over TensorFlow and once over replicax."""

import itertools
import os
import re

import numpy as np

DEVICE_COUNT = 8
MISSING_FEATURE = (AttributeError, NameError, ImportError, NotImplementedError)
WRONG_SIGNATURE = re.compile(r"unexpected keyword argument|positional argument|takes no arguments")


class Raised:
    """What `d.attempt` returns for a call that raises."""

    def __init__(self, error):
        self.error = error

    def __repr__(self):
        return f"raises {type(self.error).__name__}({str(self.error)[:200]!r})"


def is_missing_feature(error):
    """True for errors that show a gap in the backend, not a refusal of bad input."""
    return (
        isinstance(error, MISSING_FEATURE)
        or (isinstance(error, TypeError) and bool(WRONG_SIGNATURE.search(str(error))))
        or type(error).__module__ in ("jax.errors", "jax._src.errors")
    )


def to_numpy(value):
    """Copies one tensor, variable or number to the host."""
    array = np.array(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind not in "biuf":
        raise AssertionError(f"expected a plain array, got a {type(value).__name__}")
    return array


def map_leaves(fn, *trees):
    first = trees[0]
    if isinstance(first, dict):
        return {k: map_leaves(fn, *(t[k] for t in trees)) for k in first}
    if isinstance(first, (list, tuple)):
        return tuple(map_leaves(fn, *items) for items in zip(*trees))
    return None if first is None else fn(*trees)


def narrow(value):
    """A NumPy array with 32-bit numbers."""
    array = np.asarray(value)
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))


class Backend:
    """Shorthands written against the public API, the same for both backends."""

    _keys = itertools.count(1000)

    def devices(self, n):
        return [f"CPU:{i}" for i in range(n)]

    def mirrored(self, n):
        return self.MirroredStrategy(self.devices(n))

    def central(self, n):
        return self.CentralStorageStrategy(self.devices(n), "CPU:0")

    def per_replica(self, strategy, values):
        """A distributed value that holds values[i] on replica i."""
        return strategy.experimental_distribute_values_from_function(
            lambda ctx: self.constant(values[ctx.replica_id_in_sync_group])
        )

    def local(self, strategy, value):
        """A host copy of experimental_local_results, which later writes leave alone."""
        return map_leaves(to_numpy, strategy.experimental_local_results(value))

    def replica_id(self, dtype="int32"):
        return self.cast(self.get_replica_context().replica_id_in_sync_group, dtype)

    def new_key(self):
        """A group or instance key for collective_ops that nothing has used yet."""
        return next(self._keys)

    def attempt(self, fn, *args, **kwargs):
        """Returns fn's result, or Raised. Any error outside `attempt` fails the case."""
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            if is_missing_feature(error):
                raise
            return Raised(error)

    def cluster_def_hex(self, spec):
        return spec.as_cluster_def().SerializeToString(deterministic=True).hex()


class TensorFlow(Backend):
    def __init__(self):
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        import tensorflow as tf
        from tensorflow.python.ops import collective_ops

        tf.get_logger().setLevel("ERROR")
        # An iterator made in a function blocks a thread for each device, and hangs on few cores.
        tf.config.threading.set_inter_op_parallelism_threads(4 * DEVICE_COUNT)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * DEVICE_COUNT,
        )
        self._tf = tf
        self.collective_ops = collective_ops
        for module, names in [
            (
                tf,
                "Variable VariableSynchronization VariableAggregation "
                "IndexedSlices where cast reshape stack matmul",
            ),
            (tf.nn, "compute_average_loss scale_regularization_loss"),
            (tf.train, "ClusterSpec"),
            (
                tf.distribute,
                "OneDeviceStrategy get_strategy has_strategy "
                "in_cross_replica_context get_replica_context ReduceOp "
                "InputContext InputReplicationMode CrossDeviceOps NcclAllReduce "
                "HierarchicalCopyAllReduce ReductionToOneDevice RunOptions DistributedValues",
            ),
            (
                tf.distribute.experimental,
                "CentralStorageStrategy ValueContext "
                "CommunicationOptions CommunicationImplementation",
            ),
            (tf.compat.v1, "AUTO_REUSE get_variable get_variable_scope variable_scope"),
            (
                tf.distribute.cluster_resolver,
                "SimpleClusterResolver TFConfigClusterResolver UnionResolver SlurmClusterResolver",
            ),
        ]:
            for name in names.split():
                setattr(self, name, getattr(module, name))
        partitioners = tf.distribute.experimental.partitioners
        for name in ("FixedShardsPartitioner", "MinSizePartitioner", "MaxSizePartitioner"):
            setattr(self, name, self._on_numpy_types(getattr(partitioners, name)))
        for name in ("fixed_size", "min_max_variable", "variable_axis_size"):
            name += "_partitioner"
            setattr(self, name, self._on_numpy_types(getattr(tf.compat.v1, name)))

    def variable_store(self):
        """A context in which `get_variable` knows no name yet. It shards only in graph mode."""
        return self._tf.Graph().as_default()

    def shard_shapes(self, variable):
        return [shard.shape.as_list() for shard in variable]

    def MirroredStrategy(self, devices, cross_device_ops=None):
        # The default uses collective group 1 in every instance, so two strategies of
        # different sizes in one process would abort each other's collectives.
        return self._tf.distribute.MirroredStrategy(
            devices, cross_device_ops=cross_device_ops or self._tf.distribute.ReductionToOneDevice()
        )

    def _on_numpy_types(self, make_partitioner):
        def make(*args, **kwargs):
            partitioner = make_partitioner(*args, **kwargs)
            return lambda shape, dtype, **axis: partitioner(
                shape=self._tf.TensorShape(shape), dtype=self._tf.as_dtype(dtype), **axis
            )

        return make

    def function(self, fn):
        return self._tf.function(fn, autograph=False)

    def looping_function(self, fn):
        """Like `function`, for one with a `for` over a dataset, which needs AutoGraph."""
        return self._tf.function(fn)

    def dataset_of_scalars(self, values):
        return self._tf.data.Dataset.from_tensor_slices(narrow(values))

    def constant(self, value):
        return self._tf.constant(narrow(value))

    def sum(self, x, axis=None):
        return self._tf.reduce_sum(x, axis)

    def grad(self, fn, x):
        with self._tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        return self._tf.nest.map_structure(self._tf.convert_to_tensor, tape.gradient(y, x))

    def dataset_from_batches(self, batches):
        """The usual `from_tensor_slices(rows).batch(n)`; only the last batch may be short."""
        sizes = [len(self._tf.nest.flatten(batch)[0]) for batch in batches]
        assert set(sizes[:-1]) <= {sizes[0]} and sizes[-1] <= sizes[0], sizes
        rows = map_leaves(lambda *parts: narrow(np.concatenate(parts)), *batches)
        return self._tf.data.Dataset.from_tensor_slices(rows).batch(sizes[0])

    def broadcast_from_first(self, t, *group):
        """Replica 0 sends, the others receive. group is (size, group_key, instance_key)."""
        if self._tf.get_static_value(self.get_replica_context().replica_id_in_sync_group) == 0:
            return self.collective_ops.broadcast_send(t, t.shape, t.dtype, *group)
        return self.collective_ops.broadcast_recv(t.shape, t.dtype, *group)


class Replicax(Backend):
    def __init__(self):
        import replicax as rx

        rx.set_cpu_device_count(DEVICE_COUNT)
        import jax
        import jax.numpy as jnp

        self._rx, self._jax, self._jnp = rx, jax, jnp
        self.where, self.reshape, self.stack = jnp.where, jnp.reshape, jnp.stack
        self.matmul, self.sum = jnp.matmul, jnp.sum

    def __getattr__(self, name):
        return getattr(self._rx, name)

    def variable_store(self):
        return self.mirrored(4).scope()

    def shard_shapes(self, variable):
        return [list(shard.shape) for shard in variable.shards]

    def looping_function(self, fn):
        return self._rx.function(fn)

    def dataset_of_scalars(self, values):
        return list(narrow(values))

    def constant(self, value):
        return self._jnp.asarray(narrow(value))

    def cast(self, x, dtype):
        return self._jnp.asarray(x).astype(dtype)

    def grad(self, fn, x):
        return self._jax.grad(fn)(x)

    def dataset_from_batches(self, batches):
        return [map_leaves(narrow, batch) for batch in batches]

    def broadcast_from_first(self, t, *group):
        """The function is traced once, so it holds both halves; replica 0 is the sender."""
        sent = self.collective_ops.broadcast_send(t, t.shape, t.dtype, *group)
        received = self.collective_ops.broadcast_recv(t.shape, t.dtype, *group)
        return self.where(self.replica_id() == 0, sent, received)


BACKENDS = {"tensorflow": TensorFlow, "replicax": Replicax}
