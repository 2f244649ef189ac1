"""The arrays that an Optimizer trains, found in a pytree of Variables."""

from collections.abc import Sequence
from typing import Any, cast

import jax

from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.embedding import IndexedSlices
from replicax.variables.layout import Layout
from replicax.variables.shard import Shard
from replicax.variables.variable import Variable


class ParameterTree:
    """The float arrays of some Variables, in a fixed order. Optax sees None for other leaves."""

    def __init__(self, tree: Any, variables: Sequence[Variable]) -> None:
        self._tree = tree
        self._structures = [variable._structure for variable in variables]
        self._labels = [variable._label for variable in variables]
        # For each array: the number of its Variable, and its number within that.
        self.places = [
            (v, i)
            for v, variable in enumerate(variables)
            for i, dtype in enumerate(jax.tree.leaves(variable.dtype))
            if arrays.is_inexact(dtype)
        ]
        if not self.places:
            raise ValueError(
                "The Optimizer's Variables hold no float array. Give them a float dtype."
            )
        layouts = self.select([variable._storage.layouts for variable in variables])
        self.types = [jax.ShapeDtypeStruct(layout.shape, layout.dtype) for layout in layouts]
        numbered = self.build(range(len(self.places)))
        self._is_lookahead = _is_lookahead(numbered)
        # For each array, the one whose gradient trains it.
        self._leaders = list(range(len(self.places)))
        if self._is_lookahead:
            for slow, fast in zip(jax.tree.leaves(numbered.slow), jax.tree.leaves(numbered.fast)):
                self._leaders[slow] = fast
            numbered = numbered.fast
        self.gradient_paths = {i: path for path, i in jax.tree.flatten_with_path(numbered)[0]}

    def select(self, by_variable: Sequence[Sequence[Any]]) -> list[Any]:
        """From something for each array of each Variable, that of each trained array."""
        return [by_variable[v][i] for v, i in self.places]

    def label(self, index: int) -> str:
        v, i = self.places[index]
        return self._structures[v].label(self._labels[v], i)

    def build(self, values: Sequence[Any]) -> Any:
        """The pytree that Optax sees."""
        by_variable: list[list[Any]] = [[None] * len(s.paths) for s in self._structures]
        for (v, i), value in zip(self.places, values, strict=True):
            by_variable[v][i] = value
        return self._tree.unflatten(
            structure.build(held, with_static=False)
            for structure, held in zip(self._structures, by_variable)
        )

    def build_gradients(self, grads: Sequence[Any]) -> Any:
        """The pytree of gradients that Optax sees. Under lookahead, only fast weights have one."""
        tree = self.build(grads)
        return tree.fast if self._is_lookahead else tree

    def trained_by(self, grads: Sequence[Any]) -> list[bool]:
        """For each array, whether these gradients train it. None freezes it."""
        return [grads[leader] is not None for leader in self._leaders]

    def match_gradients(self, grads: Any) -> list[Any]:
        """Like `match`, but None may stand for a whole subtree."""
        numbered = self.build(range(len(self.places)))
        if self._is_lookahead:
            grads = type(numbered)(grads.fast if _is_lookahead(grads) else grads, None)
        try:
            entries = self.match(grads)
        except ValueError as mismatch:
            try:
                entries = self.match(_with_none_at_leaves(self._in_own_container(grads), numbered))
            except ValueError:
                raise mismatch from None
        if all(entry is None for entry in entries):
            raise ValueError(
                "Every gradient is None, so nothing would be trained. Pass what `jax.grad` gives "
                "for the Variables' values."
            )
        return entries

    def _in_own_container(self, grads: Any) -> Any:
        """With `argnums`, `jax.grad` gives a tuple for Variables that are in a list."""
        container = (self._tree.node_data() or [None])[0]
        is_sequence = container in (list, tuple) and type(grads) in (list, tuple)
        return container(grads) if is_sequence else grads

    def match(self, grads: Any) -> list[Any]:
        """What `grads` has for each trained array."""
        try:
            entries = self._tree.flatten_up_to(self._in_own_container(grads))
        except (ValueError, TypeError) as error:
            raise ValueError(
                "The gradients do not have the structure of the Optimizer's Variables, "
                f"{str(self._tree)[:300]}. Pass what `jax.grad` gives for their values. "
                f"{str(error)[:300]}"
            ) from None
        triples = zip(self._structures, entries, self._labels)
        return self.select([s.match(g, "The gradient", label) for s, g, label in triples])


class Parameters(ParameterTree):
    """A `ParameterTree` together with its Variables."""

    def __init__(self, variables: Any) -> None:
        self.variables, tree = jax.tree.flatten(variables, lambda x: isinstance(x, Variable))
        _check_variables(self.variables)
        super().__init__(tree, self.variables)

    def refuse_pairs(self, grads: Any) -> None:
        """TensorFlow's optimizers take `zip(gradients, variables)`."""
        first = grads[0] if type(grads) in (list, tuple) and grads else None
        second = first[1] if type(first) is tuple and len(first) == 2 else None
        if isinstance(grads, zip) or any(second is variable for variable in self.variables):
            raise ValueError(
                "The gradients do not have the structure of the Optimizer's Variables: they are "
                "pairs of a gradient and a Variable. Pass only the gradients, as `jax.grad` gives "
                "them."
            )

    def without_variables(self) -> ParameterTree:
        return ParameterTree(self._tree, self.variables)

    def layouts(self) -> list[Layout]:
        return self.select([variable._storage.layouts for variable in self.variables])

    def device_storages(self) -> list[DeviceStorage]:
        return [cast(DeviceStorage, variable._storage) for variable in self.variables]

    def planned_layouts(self, replicas: ReplicaMesh | None) -> list[Layout]:
        """How the arrays would lie on these replicas."""
        return self.select([s.plan(replicas if s.owner else None) for s in self.device_storages()])


def _is_lookahead(tree: Any) -> bool:
    import optax

    return isinstance(tree, optax.LookaheadParams)


def _with_none_at_leaves(grads: Any, like: Any) -> Any:
    """`grads`, in which each None has become the subtree of `like` with None for its leaves."""

    def is_gradient(node: Any) -> bool:
        is_array = isinstance(node, (Shard, IndexedSlices)) or arrays.is_number_list(node)
        return node is None or is_array

    def spread(gradient: Any, subtree: Any) -> Any:
        return jax.tree.map(lambda _: None, subtree) if gradient is None else gradient

    return jax.tree.map(spread, grads, like, is_leaf=is_gradient)


def _check_variables(variables: Sequence[Any]) -> None:
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"An Optimizer trains Variables, but got a {type(variable).__name__}. Wrap the "
                "parameters in `rx.Variable`, inside `strategy.scope()`."
            )
        if not variable.trainable or variable.synchronization.name == "ON_READ":
            raise ValueError(
                f"{variable._label} is sync-on-read or has trainable=False, so it cannot be "
                "trained. Leave it out of the Optimizer."
            )
    if len(set(map(id, variables))) < len(variables):
        raise ValueError("A Variable is given to the Optimizer twice. List each one once.")
    if len({id(v._strategy) for v in variables if v._strategy is not None}) > 1:
        raise ValueError(
            "The Optimizer's Variables belong to different strategies. Make them in one scope."
        )
