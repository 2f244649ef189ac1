"""`Strategy.place`: lays out arrays that stay in the user's own pytrees and NNX objects."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from replicax.core import arrays, nnx_graph
from replicax.core.array_paths import without_box_keys
from replicax.core.mesh import ReplicaMesh, outside_user_mesh, sharding_of
from replicax.core.state_tree import StateTree, TreeForm, is_optax_state
from replicax.core.trees import common_ending, path_names
from replicax.variables import conversions, partitioners
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout
from replicax.variables.partitioners import AnyPartitioner, ChosenSpec
from replicax.variables.placement import choose_layout, unpadded
from replicax.variables.variable import Variable

_ARRAYS = (*arrays.ARRAY_TYPES, jax.ShapeDtypeStruct)


class ArraysToPlace:
    """A tree without its arrays, and what is known of each of those."""

    def __init__(self, state: StateTree, numbers: Sequence[int]) -> None:
        paths, annotations = without_box_keys(state.paths(), state.form.outer), state.annotations()
        in_optax = state.enclosing(is_optax_state)
        self.form: TreeForm = state.form
        self.numbers = numbers
        left_out = {*numbers, *state.form.objects_at}
        self.others = [None if i in left_out else x for i, x in enumerate(state.leaves)]
        self.paths = [paths[i] for i in numbers]
        self._annotations = [annotations[i] for i in numbers]
        self._is_optimizer_state = [
            in_optax[i] is not None or "opt_state" in path_names(paths[i]) for i in numbers
        ]

    def layouts(
        self,
        types: Sequence[Any],
        specs: Sequence[PartitionSpec],
        partitioner: AnyPartitioner | None,
        replicas: ReplicaMesh,
    ) -> list[Layout]:
        """The arrays' layouts. They have no padding, which the user's own code would see."""
        shapes = [tuple(x.shape) for x in types]
        root = self.form.outer.node_data()
        start = int(root is not None and root[0] is tuple)  # As in `(model, optimizer)`.
        paths = [path[start:] for path in self.paths]
        chosen = partitioners.choices_for([partitioner] * len(types), paths, types)
        layouts: list[Layout] = []
        for own, owner in enumerate(self._owners(shapes)):
            i = own if owner is None or specs[own] else owner
            given, choice = specs[i] or self._annotations[i] or PartitionSpec(), chosen[i]
            if self._is_optimizer_state[i]:
                # A factored moment has its parameter's name and annotation, but fewer dimensions.
                given = given if len(given) <= len(shapes[i]) else PartitionSpec()
                if isinstance(choice, ChosenSpec) and len(choice.spec) > len(shapes[i]):
                    choice = None
            layout = choose_layout(paths[i], shapes[i], types[own].dtype, choice, replicas, given)
            layouts.append(unpadded(layout, None if self._is_optimizer_state[own] else choice))
        return layouts

    def _owners(self, shapes: Sequence[arrays.Shape]) -> list[int | None]:
        """For an array of an optimizer's state, the parameter whose path ends most like its own."""
        names, parameters = list(map(path_names, self.paths)), collections.defaultdict(list)
        for i, is_state in enumerate(self._is_optimizer_state):
            if not is_state:
                parameters[shapes[i], names[i][-1:]].append(i)
        return [
            max(
                parameters[shapes[i], names[i][-1:]] if is_state else (),
                key=lambda other: common_ending(names[i], names[other]),
                default=None,
            )
            for i, is_state in enumerate(self._is_optimizer_state)
        ]

    def leaves_with(self, placed: Sequence[Any]) -> list[Any]:
        leaves = list(self.others)
        for index, array in zip(self.numbers, placed, strict=True):
            leaves[index] = array
        return leaves


def _open(tree: Any) -> tuple[StateTree, ArraysToPlace, list[Any]]:
    state = StateTree.of(tree, lambda node: isinstance(node, Variable))
    numbers = [i for i, leaf in enumerate(state.leaves) if isinstance(leaf, _ARRAYS)]
    return state, ArraysToPlace(state, numbers), [state.leaves[i] for i in numbers]


@outside_user_mesh
def place(tree_or_function: Any, partitioner: AnyPartitioner | None, replicas: ReplicaMesh) -> Any:
    is_function = callable(tree_or_function) and not nnx_graph.is_nnx_object(tree_or_function)
    if is_function and (
        isinstance(tree_or_function, functools.partial)
        or jax.tree_util.all_leaves([tree_or_function])
    ):
        found = []

        def make_arrays() -> tuple[Any, ...]:
            with nnx_graph.without_eager_sharding():
                _, to_place, values = _open(tree_or_function())
            found.append(to_place)
            return tuple(values)

        with jax.sharding.use_abstract_mesh(replicas.mesh.abstract_mesh):
            initial = InitialValue.of(make_arrays, "`place`", None, None, itertools.count())
        placed = _placed(initial, found[0], partitioner, replicas)
        return found[0].form.build(found[0].leaves_with(placed))
    state, to_place, values = _open(tree_or_function)
    initial = InitialValue.of(tuple(values), "`place`", None, None, itertools.count())
    leaves = to_place.leaves_with(_placed(initial, to_place, partitioner, replicas))
    for index in state.form.objects_at:
        leaves[index] = state.leaves[index]
    return state.update(leaves)


def _placed(
    initial: InitialValue,
    to_place: ArraysToPlace,
    partitioner: AnyPartitioner | None,
    replicas: ReplicaMesh,
) -> list[Any]:
    layouts = to_place.layouts(initial.leaves, initial.specs(replicas), partitioner, replicas)
    partitioners.report_unused_rules(partitioner)
    if initial.is_abstract:
        return [_abstract(x, layout, replicas) for x, layout in zip(initial.leaves, layouts)]
    if not layouts:
        return []
    storage = DeviceStorage("The tree given to `place`", layouts, replicas)
    storage.initialize(initial)
    return [conversions.padded_view(x, y, replicas) for x, y in zip(storage.arrays, layouts)]


def _abstract(x: Any, layout: Layout, replicas: ReplicaMesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(replicas))


def placed_types(
    state: StateTree,
    numbers: Sequence[int],
    partitioner: AnyPartitioner | None,
    replicas: ReplicaMesh,
) -> list[jax.ShapeDtypeStruct]:
    """How some leaves would lie if they had been placed on these replicas."""
    values = [state.leaves[i] for i in numbers]
    specs = [replicas.spec_of(sharding_of(x)) for x in values]
    layouts = ArraysToPlace(state, numbers).layouts(values, specs, partitioner, replicas)
    return [_abstract(x, layout, replicas) for x, layout in zip(values, layouts)]
