"""Lets Keras read a distributed dataset, whose replicas' rows it sees joined into whole batches."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from replicax.core.mesh import ReplicaMesh, cached_per_mesh
from replicax.core.values import PerReplica, ReplicaSpec
from replicax.inputs.dataset import DistributedDataset
from replicax.inputs.iterator import DistributedIterator
from replicax.integrations.keras import keras_compat, ownership
from replicax.tracing.global_view import rows


@cached_per_mesh
def _joiner(replicas: ReplicaMesh, specs: tuple[ReplicaSpec, ...]) -> Callable[..., Any]:
    for spec in specs:
        if not spec.padded_shape or len({s[1:] for s in spec.shapes if s[0]}) > 1:
            raise ValueError(
                f"Keras joins the replicas' rows into one batch, but an array is {spec} on them. "
                "Give it an axis of rows, and pad its other axes to one length."
            )
    shapes = [rows.joined_shape(spec, 0, "x") for spec in specs]

    def join(stacked: Sequence[jax.Array]) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(replicas.mesh.abstract_mesh):
            return [rows.join(x, spec, 0, shape) for x, spec, shape in zip(stacked, specs, shapes)]

    shardings = [replicas.replicated if n % replicas.size else replicas.split for n, *_ in shapes]
    compiled = jax.jit(join, out_shardings=shardings)
    description = f"join the rows of {', '.join(map(str, specs))} for Keras"

    def call(stacked: Sequence[jax.Array]) -> list[jax.Array]:
        replicas.hosts.announce(description)
        return compiled(stacked)

    return call


def joined(tree: Any, replicas: ReplicaMesh) -> Any:
    """`tree`, with each PerReplica as one array of all replicas' rows."""
    leaves, structure = jax.tree.flatten(tree)
    if not (values := [x for x in leaves if type(x) is PerReplica]):
        return tree
    join = _joiner(replicas, tuple(x._spec.on(replicas) for x in values))
    results = iter(join([x._array for x in values]))
    return structure.unflatten(next(results) if type(x) is PerReplica else x for x in leaves)


def weights_of_classes(y: Any, class_weight: Mapping[int, float], replicas: ReplicaMesh) -> Any:
    if not isinstance(y, jax.Array | np.ndarray):
        raise ValueError("`class_weight` needs batches of (x, y), with one array of labels as y.")
    if isinstance(y, jax.Array):
        y = replicas.place(y, replicas.replicated)
    return keras_compat.weights_of_classes(y, class_weight)


class DistributedDataAdapter(keras_compat.DataAdapter):
    """Gives Keras the batches of a distributed dataset or iterator."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(
        self,
        dataset: DistributedDataset | DistributedIterator,
        class_weight: Mapping[int, float] | None,
        replicas: ReplicaMesh,
    ) -> None:
        self._dataset, self._class_weight, self._replicas = dataset, class_weight, replicas
        self._started: Iterator[Any] | None = None

    @property
    def num_batches(self) -> int | None:
        with contextlib.suppress(TypeError):
            return len(self._dataset)  # type: ignore[arg-type]
        return None

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = map(self._whole, self._one_pass())
        if super_batch:
            return keras_compat.stack_batches(batches, super_batch, stack_fn=jnp.stack)
        return batches

    def _one_pass(self) -> Iterator[Any]:
        started, self._started = self._started or iter(self._dataset), None
        call = ownership.calls.innermost
        if call is None or call.has_begun:
            yield from started
            return
        # Keras only looks at a batch, to build the model. The first epoch goes on with this pass.
        first = list(itertools.islice(started, 1))
        self._started = itertools.chain(first, started)
        yield from first

    def _whole(self, batch: Any) -> Any:
        batch = joined(batch, self._replicas)
        if self._class_weight is None:
            return batch
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        if sample_weight is not None:
            raise ValueError("The batches hold sample weights already. Leave out `class_weight`.")
        return x, y, weights_of_classes(y, self._class_weight, self._replicas)


def adapt_data(original: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(x, DistributedDataset | DistributedIterator):
        return original(x, *args, **options)
    call = ownership.calls.innermost
    if call is None or call.strategy is None:
        raise ValueError(
            "The dataset is distributed, but the model was built outside any scope. Build or load "
            "it inside `with strategy.scope():`, or pass the data as it was before."
        )
    for name in ("y", "sample_weight"):
        if options.get(name) is not None:
            raise ValueError(
                f"A distributed dataset gives whole batches, so `{name}` cannot be passed beside "
                "it. Let it yield (x, y) or (x, y, sample_weight)."
            )
    return DistributedDataAdapter(x, options.get("class_weight"), call.strategy._replicas)
