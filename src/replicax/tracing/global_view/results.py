"""What a `strategy.jit` step returns and changes, and where those arrays go."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath, PyTreeDef

from replicax.core import arrays, nnx_graph
from replicax.core.nnx_graph import AttributeChanges, NnxGraph
from replicax.core.state_tree import StateTree, is_equinox_module
from replicax.core.trees import common_ending, path_names
from replicax.tracing.arguments import Shared, Static
from replicax.tracing.global_view.arguments import GlobalArguments

Flattened: TypeAlias = tuple[list[Any], PyTreeDef]


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class ResultForm:
    """How to rebuild a step's result, and write back its changes, from the flat outputs."""

    tree: PyTreeDef
    settings: dict[int, Any]  # The Python numbers of Equinox modules, by their leaf's number.
    returned_objects: dict[int, int]  # For a leaf that is an NNX object, its number in the graph.
    graphdef: Any  # That of the arguments' NNX objects, followed by new ones that are returned.
    attributes: AttributeChanges
    # For each leaf of the outputs, its path in the result, or else in the arguments.
    paths: list[tuple[KeyPath, bool]]

    def finish(
        self, graph: NnxGraph | None, leaves: list[Any], updates: dict[int, Any], new: list[Any]
    ) -> Any:
        """The result. `graph` holds the caller's NNX objects, which are updated in place."""
        objects = graph.objects if graph else []
        if graph is not None:
            graph.update(updates)
            if self.attributes:
                graph.set_attributes(self.attributes)
        if self.graphdef is not None:
            shared = NnxGraph(objects).holders
            made = nnx_graph.build_objects(self.graphdef, [*shared, *new])
            objects = objects + made[len(objects) :]
        for index, setting in self.settings.items():
            leaves[index] = setting
        for index, number in self.returned_objects.items():
            leaves[index] = objects[number]
        return self.tree.unflatten(leaves)


def call_flat(fn: Callable[..., Any], arguments: GlobalArguments, values: Sequence[Any]) -> Any:
    """Calls `fn` on new NNX objects. Returns a `ResultForm`, and then what its `finish` takes."""
    (args, kwargs), objects = arguments.form.build_with_objects(arguments.leaves_with(values))
    before = NnxGraph(objects) if objects else None
    old_attributes = before.plain_attributes() if before else {}
    old_contents = [jax.tree.flatten(value) for value in before.values] if before else []
    result = StateTree.of(fn(*args, **kwargs))
    count, result_paths = result.form.outer.num_leaves, result.paths()
    leaves, modules = result.leaves[:count], result.enclosing(is_equinox_module)
    pairs = zip(arguments.leaves, arguments.kinds)
    statics = {id(leaf) for leaf, kind in pairs if isinstance(kind, Static)}
    settings = {
        index: leaf
        for index, (leaf, module) in enumerate(zip(leaves, modules))
        if (module is not None and isinstance(leaf, arrays.NUMBER_TYPES))
        or (type(leaf) in (float, complex) and id(leaf) in statics)
    }
    given, returned = len(objects), {}
    for index in result.form.objects_at:
        if not any(leaves[index] is known for known in objects):
            objects.append(leaves[index])
        returned[index] = next(i for i, known in enumerate(objects) if known is leaves[index])
    leaves = [None if i in settings or i in returned else x for i, x in enumerate(leaves)]
    paths = [(path, False) for path, x in zip(result_paths, leaves) if x is not None]
    updates, attributes = (
        _changes(arguments, before, old_attributes, old_contents) if before else ({}, {})
    )
    paths += _paths_of_updates(arguments, updates)
    graphdef, new = None, []
    if len(objects) > given:
        joint, shared = NnxGraph(objects), len(before.values) if before else 0
        graphdef, new = joint.graphdef, joint.values[shared:]
        for path, value in zip(joint.paths[shared:], new):
            paths += [(nnx_graph.key_path(path), False)] * len(jax.tree.leaves(value))
    form = ResultForm(result.form.outer, settings, returned, graphdef, attributes, paths)
    return form, leaves, updates, new


def _changes(
    arguments: GlobalArguments,
    before: NnxGraph,
    old_attributes: AttributeChanges,
    old_contents: Sequence[Flattened],
) -> tuple[dict[int, Any], AttributeChanges]:
    """The values and the plain attributes that the step has changed in its NNX arguments."""
    after, changed = NnxGraph(before.objects), {}
    if after.graphdef != before.graphdef:
        for path, attributes in after.plain_attributes().items():
            old = old_attributes.get(path, {})
            if new := {k: v for k, v in attributes.items() if k in old and old[k] is not v}:
                changed[path] = new
        after.set_attributes({p: {k: old_attributes[p][k] for k in changed[p]} for p in changed})
        if NnxGraph(before.objects).graphdef != before.graphdef:
            raise ValueError(_changed_structure(arguments, before, after))
        after.set_attributes(changed)
    # A donated array is gone, so its object needs the output even if that is the same.
    start, numbers = arguments.tree.num_leaves, arguments.state.value_numbers()
    donated = {n for n, flag in zip(numbers, arguments.is_donated[start:]) if flag}
    pairs = enumerate(zip(old_contents, after.values))
    return {i: new for i, (old, new) in pairs if i in donated or _differs(new, old)}, changed


def _differs(value: Any, old: Flattened) -> bool:
    """Compares leaves, since a Variable may hold a dict or a list that the step writes into."""
    leaves, tree = jax.tree.flatten(value)
    return tree != old[1] or any(x is not y for x, y in zip(leaves, old[0]))


def _changed_structure(arguments: GlobalArguments, before: NnxGraph, after: NnxGraph) -> str:
    where = "an NNX object among its arguments"
    for first, *path in sorted(set(before.paths) ^ set(after.paths), key=str)[:1]:
        argument = arguments.path(arguments.form.objects_at[int(first)])
        where = f"{argument}, at {'.'.join(map(str, path))}"
    return (
        f"The step changes the structure of {where}, so each call would need another program. "
        "Make all attributes in `__init__`, and take out what `sow` adds with `nnx.pop` before "
        "the step returns."
    )


def _paths_of_updates(
    arguments: GlobalArguments, updates: dict[int, Any]
) -> list[tuple[KeyPath, bool]]:
    by_value = collections.defaultdict(list)
    inner_paths = arguments.state.paths()[arguments.tree.num_leaves :] if updates else []
    for number, path in zip(arguments.state.value_numbers(), inner_paths):
        by_value[number].append(path)
    return [
        (by_value[number][i] if i < len(by_value[number]) else (), True)
        for number in sorted(updates)
        for i in range(len(jax.tree.leaves(updates[number])))
    ]


def output_shardings(
    arguments: GlobalArguments, outputs: Sequence[tuple[KeyPath, bool, arrays.Shape] | None]
) -> list[NamedSharding]:
    """State comes out as it went in, and all else whole. None stands for a result with rows.

    A result is the state of the argument that has its shape and whose path ends most like its own.
    """
    all_paths, whole = arguments.state.paths(), arguments.replicas.replicated
    by_path, by_name = {}, collections.defaultdict(list)
    for index, kind in zip(arguments.arrays_at, arguments.array_kinds):
        if isinstance(kind, Shared) and kind.sharding and not arguments.is_batch(kind):
            path = all_paths[index]
            by_path[path, kind.shape] = kind.sharding
            by_name[kind.shape, path_names(path[2:])[-1:]].append(
                (path_names(path[2:]), kind.sharding)
            )
    taken: collections.Counter[int] = collections.Counter()
    shardings = []
    for output in outputs:
        if output is None or output[1]:
            shardings.append(by_path.get((output[0], output[2]), whole) if output else whole)
            continue
        names, shape = path_names(output[0]), output[2]
        # An argument that is a bare array has no path, so any result of its shape may be it.
        known = by_name.get((shape, names[-1:])) or by_name.get((shape, ())) or [((), whole)]
        best = max(known, key=lambda each: (common_ending(each[0], names), -taken[id(each)]))
        taken[id(best)] += 1
        shardings.append(best[1])
    return shardings
