"""All that the library knows of Flax NNX. It never imports Flax before the user has."""

import contextlib
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from replicax.core import jax_compat
from replicax.core.trees import path_names

GraphPath: TypeAlias = tuple[str | int, ...]
# The plain attributes that a step has set, as `model.eval()` does, by the path of their object.
AttributeChanges: TypeAlias = dict[GraphPath, dict[str, Any]]


def loaded_nnx() -> Any:
    """The module `flax.nnx`, or None if no NNX object can exist yet."""
    return sys.modules.get("flax.nnx")


def is_nnx_object(value: object) -> bool:
    """True for what `nnx.jit` updates in place: modules, optimizers, metrics and NNX Variables."""
    nnx = loaded_nnx()
    return nnx is not None and isinstance(value, (nnx.Pytree, nnx.Variable))


def without_eager_sharding() -> contextlib.AbstractContextManager[Any]:
    """Lets NNX make annotated Variables and leave their placement to us."""
    nnx = loaded_nnx()
    return nnx.use_eager_sharding(False) if nnx else contextlib.nullcontext()


def is_for_want_of_a_mesh(error: ValueError) -> bool:
    """Whether NNX could not shard a new annotated Variable. Only the text shows it."""
    return loaded_nnx() is not None and "mesh context or metadata is required" in str(error)


def annotated_spec(box: Any) -> PartitionSpec | None:
    """What `with_partitioning` says of an NNX Variable or of a Linen parameter's box."""
    nnx, meta = loaded_nnx(), sys.modules.get("flax.core.meta")
    if nnx and isinstance(box, nnx.Variable) and box.get_metadata().get("out_sharding"):
        return nnx.get_partition_spec(box).get_raw_value()
    return box.get_partition_spec() if meta and type(box) is meta.Partitioned else None


def build_objects(graphdef: Hashable, values: Sequence[Any]) -> list[Any]:
    """New objects around these values. An NNX Variable among them is shared, not copied."""
    return loaded_nnx().unflatten(graphdef, list(values), copy_variables=False)


class NnxGraph:
    """Some NNX objects, flattened together, so that a tied Variable appears once."""

    def __init__(self, objects: Sequence[Any]) -> None:
        nnx = loaded_nnx()
        self.objects = list(objects)
        self.graphdef, flat = nnx.flatten(self.objects, graph=True)
        if not jax_compat.is_eager() and self._make_tracers_data(set(flat.paths)):
            self.graphdef, flat = nnx.flatten(self.objects, graph=True)
        self.paths: Sequence[GraphPath] = flat.paths  # Each starts with its object's number.
        self.holders: Sequence[Any] = flat.leaves  # NNX Variables, or bare arrays.
        self.values = [x.get_raw_value() if isinstance(x, nnx.Variable) else x for x in flat.leaves]

    def _make_tracers_data(self, data: set[GraphPath]) -> bool:
        """NNX takes an array attribute for a static one if it is first set while it is traced."""
        found = [
            (module, name, value)
            for path, module in self._modules().items()
            for name, value in vars(module).items()
            if isinstance(value, jax.core.Tracer) and (*path, name) not in data
        ]
        for module, name, value in found:
            setattr(module, name, loaded_nnx().data(value))
        return bool(found)

    def update(self, values: Mapping[int, Any]) -> None:
        """Writes some values, given by their numbers, into the objects."""
        nnx = loaded_nnx()
        for index, value in values.items():
            if isinstance(holder := self.holders[index], nnx.Variable):
                holder.set_raw_value(value)
            else:
                first, *path = self.paths[index]
                state = nnx.from_flat_state([(tuple(path), value)])
                try:
                    nnx.update(self.objects[int(first)], state)
                except ValueError:  # NNX cannot write into a tuple or another immutable pytree.
                    self._rebuild_attribute(self.paths[index], value)

    def _rebuild_attribute(self, path: GraphPath, value: Any) -> None:
        """Gives a module a copy of one of its pytrees, with `value` at the end of `path`."""
        modules = self._modules()
        depth = max(n for n in range(len(path)) if path[:n] in modules)
        attributes, (name, *inside) = vars(modules[path[:depth]]), map(str, path[depth:])
        pairs, tree = jax.tree.flatten_with_path(attributes[name], is_nnx_object)
        leaves = [leaf for _, leaf in pairs]
        leaves[[path_names(keys) for keys, _ in pairs].index(tuple(inside))] = value
        attributes[name] = tree.unflatten(leaves)

    def plain_attributes(self) -> AttributeChanges:
        """The attributes of each module that hold a flag, a number or a name."""
        return {
            path: {k: v for k, v in vars(node).items() if isinstance(v, _PLAIN_TYPES)}
            for path, node in self._modules().items()
        }

    def set_attributes(self, changes: AttributeChanges) -> None:
        modules = self._modules()
        for path, attributes in changes.items():
            for name, value in attributes.items():
                setattr(modules[path], name, value)

    def _modules(self) -> dict[GraphPath, Any]:
        nnx = loaded_nnx()
        nodes = nnx.iter_graph(self.objects, graph=True)
        return {path: node for path, node in nodes if isinstance(node, nnx.Pytree)}


_PLAIN_TYPES = (bool, int, float, str, type(None))


def key_path(path: GraphPath) -> jax.tree_util.KeyPath:
    keys = jax.tree_util
    return tuple(keys.SequenceKey(k) if isinstance(k, int) else keys.GetAttrKey(k) for k in path)
