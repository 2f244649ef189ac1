"""Lays out an Optimizer's state."""

import dataclasses
import math

from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh
from replicax.training.optimizer.parameters import Parameters
from replicax.training.optimizer.rule import UpdateRule
from replicax.variables.layout import Layout
from replicax.variables.packs import default_packs

# From this size on, sharing the update between replicas saves more than its all-gather costs.
AUTO_SHARD_BYTES = 256 << 10


class StateForm:
    """The pytree of an Optax state, and which parameter each of its arrays goes with."""

    def __init__(self, rule: UpdateRule, parameters: Parameters) -> None:
        self._parameters = parameters
        self.structure, self.types = rule.state_structure, rule.state_types
        # Optax keeps such arrays in copies of the gradients' pytree, so their paths end alike.
        by_path = {path: i for i, path in parameters.gradient_paths.items()}
        self.owners: list[int | None] = []
        for path, leaf in zip(self.structure.paths, self.types):
            alike = (by_path.get(path[start:]) for start in range(len(path) + 1))
            fitting = (
                i for i in alike if i is not None and parameters.types[i].shape == leaf.shape
            )
            self.owners.append(next(fitting, None))

    def plan(self, shard_state: bool | str, replicas: ReplicaMesh | None) -> list[Layout]:
        homes = [
            _layout_of_state(layout, shard_state, replicas)
            for layout in self._parameters.planned_layouts(replicas)
        ]
        # Each copy of the parameters' pytree is packed like their gradients, so that the update
        # can run on whole packs.
        pack_of = {i: n for n, pack in enumerate(default_packs(homes)) for i in pack}
        layouts = []
        for path, leaf, owner in zip(self.structure.paths, self.types, self.owners):
            if owner is None:
                layouts.append(Layout(leaf.shape, leaf.dtype))
                continue
            copy = path[: len(path) - len(self._parameters.gradient_paths[owner])]
            pack = (copy, pack_of[owner]) if owner in pack_of else None
            layouts.append(dataclasses.replace(homes[owner], dtype=leaf.dtype, pack=pack))
        return layouts


def _layout_of_state(
    layout: Layout, shard_state: bool | str, replicas: ReplicaMesh | None
) -> Layout:
    """State follows a sharded parameter. That of a mirrored one may be sharded, as in ZeRO-1."""
    is_large = math.prod(layout.shape) * layout.dtype.itemsize >= AUTO_SHARD_BYTES
    # On a slow link an all-reduce is faster. All of it can overlap the backward pass, and gloo
    # sends it both ways at once, which it does not do for a scatter or a gather.
    pays = is_large and not (replicas and replicas.has_slow_link)
    wanted = pays if shard_state == "auto" else shard_state
    free = [i for i, length in enumerate(layout.shape) if length > 1 and not layout.axes_of(i)]
    if not wanted or replicas is None or replicas.size == 1:
        return layout
    if layout.sharded_dims or not free or 0 in layout.shape:
        return layout
    # The axis with the least padding. The first wins a tie: its shards are contiguous in memory.
    axis = min(free, key=lambda i: -layout.shape[i] % replicas.size / layout.shape[i])
    counts = arrays.with_length(
        [1] * len(layout.shape), axis, min(replicas.size, layout.shape[axis])
    )
    sharded = layout.sharded_over({axis: replicas.sub_axis(replicas.size)})
    return dataclasses.replace(sharded, shard_counts=counts)
